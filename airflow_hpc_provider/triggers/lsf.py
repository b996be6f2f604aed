"""The trigger for LSF."""

from __future__ import annotations

from airflow_hpc_provider.hooks.lsf import LsfHook
from airflow_hpc_provider.triggers.hpc import HpcTrigger


class LsfTrigger(HpcTrigger):
    """Waits for a job of ``LsfOperator``."""

    hook_class = LsfHook
