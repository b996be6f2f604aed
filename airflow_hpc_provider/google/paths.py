"""``gs://`` URLs, and where a running job finds them."""

from __future__ import annotations

import re

from airflow_hpc_provider.exceptions import InvalidArgument

SCHEME = "gs://"
MOUNTS = "/mnt/disks/"
"""The only folder in which Batch's default image can mount a volume."""

_URL = re.compile(r"gs://([a-z0-9][a-z0-9._-]+[a-z0-9])(?:/([^\r\n]*))?")


def split_url(url: str) -> tuple[str, str]:
    """(bucket, object name)."""
    if not (parts := _URL.fullmatch(url)):
        raise InvalidArgument(
            f"{url!r} is not a place in Cloud Storage. Write gs://BUCKET/PATH, with no line break in it. "
            "A Google job cannot see the files of the worker or a cluster: send those with upload_input_data."
        )
    return parts[1], parts[2] or ""


def mounted(url: str) -> str:
    return MOUNTS + url.removeprefix(SCHEME) if url.startswith(SCHEME) else url


def unmounted(path: str) -> str:
    return SCHEME + path.removeprefix(MOUNTS) if path.startswith(MOUNTS) else path
