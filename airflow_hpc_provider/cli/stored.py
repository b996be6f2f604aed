"""
XCom values that common.io's backend keeps in object storage.

The backend's own ``deserialize_value`` is not called: it builds whatever objects a task has described, and
this process can write to Airflow's database.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from airflow.configuration import conf
from airflow.sdk import ObjectStoragePath

from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.ui.store import Run, plain_value

_AT_ONCE = 16


def fetch_stored(run: Run) -> None:
    """Replace each reference by its value. One to a missing file, or to any other place, stays."""
    if not (location := conf.get("common.io", "xcom_objectstorage_path", fallback=None)):
        return
    base = ObjectStoragePath(location)
    prefix = str(base).rstrip("/") + "/"

    def fetch(reference: str) -> Any:
        try:
            with (base / reference.removeprefix(prefix).lstrip("/")).open("rb", compression="infer") as file:
                return plain_value(file.read())
        except FileNotFoundError:
            return reference
        except Exception as error:  # Each file system has errors of its own.
            raise HpcError(
                f"Could not fetch the XCom value {reference}: {error}\n"
                "Run this command with the workers' access to that storage."
            ) from error

    wanted = [
        (one.xcom, key)
        for one in run.tries
        if one.is_stored_elsewhere
        for key, value in one.xcom.items()
        if isinstance(value, str) and value.startswith(prefix) and ".." not in value.split("/")
    ]
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        values = threads.map(fetch, [xcom[key] for xcom, key in wanted])
        for (xcom, key), value in zip(wanted, values, strict=True):
            xcom[key] = value
