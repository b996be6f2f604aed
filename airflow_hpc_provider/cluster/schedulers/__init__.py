"""Schedulers by the name that a connection gives them."""

from __future__ import annotations

from pkgutil import resolve_name

from airflow_hpc_provider.cluster.schedulers.base import Scheduler
from airflow_hpc_provider.exceptions import InvalidArgument

SCHEDULERS = {
    "slurm": "slurm:Slurm",
    "lsf": "lsf:Lsf",
    "local": "local:Local",
}


def scheduler_named(name: str) -> type[Scheduler]:
    if name not in SCHEDULERS:
        raise InvalidArgument(
            f"The connection's scheduler is {name!r}; it must be one of {', '.join(SCHEDULERS)}."
        )
    scheduler: type[Scheduler] = resolve_name(f"{__name__}.{SCHEDULERS[name]}")
    return scheduler
