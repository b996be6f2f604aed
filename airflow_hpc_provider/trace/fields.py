"""The fields of a trace record, and the kind of value that each holds."""

from __future__ import annotations

from typing import Literal

from airflow_hpc_provider.exceptions import HpcError

Kind = Literal["str", "num", "date", "time", "mem", "perc"]
"""Text, a count, epoch milliseconds, milliseconds, bytes, or a percentage."""

Value = str | int | float | None

FIELDS: dict[str, Kind] = {
    "task_id": "str",
    "hash": "str",
    "native_id": "str",
    "process": "str",
    "module": "str",
    "container": "str",
    "tag": "str",
    "name": "str",
    "status": "str",
    "exit": "num",
    "submit": "date",
    "start": "date",
    "complete": "date",
    "duration": "time",
    "realtime": "time",
    "%cpu": "perc",
    "%mem": "perc",
    "rss": "mem",
    "vmem": "mem",
    "peak_rss": "mem",
    "peak_vmem": "mem",
    "rchar": "mem",
    "wchar": "mem",
    "syscr": "num",
    "syscw": "num",
    "read_bytes": "mem",
    "write_bytes": "mem",
    "attempt": "num",
    "workdir": "str",
    "script": "str",
    "scratch": "str",
    "queue": "str",
    "cpus": "num",
    "memory": "mem",
    "disk": "mem",
    "time": "time",
    "env": "str",
    "error_action": "str",
    "vol_ctxt": "num",
    "inv_ctxt": "num",
    "hostname": "str",
    "cpu_model": "str",
    "accelerator": "num",
    "accelerator_type": "str",
    "executor": "str",
    "machine_type": "str",
    "zone": "str",
    "price_model": "str",
}

DEFAULT_FIELDS = (
    *("task_id", "hash", "native_id", "name", "status", "exit", "submit"),
    *("duration", "realtime", "%cpu", "peak_rss", "peak_vmem", "rchar", "wchar"),
)

STATUSES = ("NEW", "SUBMITTED", "RUNNING", "COMPLETED", "FAILED", "ABORTED", "CACHED")


class TraceError(HpcError, ValueError):
    """A trace file cannot be read, or a field, format or time zone does not exist."""
