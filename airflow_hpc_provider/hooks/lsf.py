"""The hook for LSF."""

from __future__ import annotations

from airflow_hpc_provider.hooks.hpc import HpcHook


class LsfHook(HpcHook):
    """``HpcHook`` for a connection that is taken to run LSF."""

    scheduler = "lsf"
