"""The trigger for SLURM."""

from __future__ import annotations

from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.triggers.hpc import HpcTrigger


class SlurmTrigger(HpcTrigger):
    """Waits for a job of ``SlurmOperator``."""

    hook_class = SlurmHook
