"""Jobs on Google Batch, with their files in Cloud Storage. No Airflow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_hpc_provider.exceptions import HpcError

NOTICE = (
    "Google shut the Life Sciences API down on 2025-07-08, so this job runs on its successor, Cloud Batch."
)


@contextmanager
def google_libraries() -> Iterator[None]:
    """Goes around imports that need the ``google`` extra."""
    try:
        yield
    except ImportError as error:
        raise HpcError(
            f"Google jobs need Google's libraries, and {error.name} is missing. On every worker and "
            "triggerer, run: pip install 'airflow-hpc-provider[google]'"
        ) from error
