"""The hook for SLURM."""

from __future__ import annotations

from airflow_hpc_provider.hooks.hpc import HpcHook


class SlurmHook(HpcHook):
    """``HpcHook`` for a connection that is taken to run SLURM."""

    scheduler = "slurm"
