"""The triggers for Google Batch."""

from __future__ import annotations

from airflow_hpc_provider.hooks.life_sciences import LifeSciencesHook
from airflow_hpc_provider.triggers.hpc import HpcJobTrigger, HpcTrigger


class LifeSciencesTrigger(HpcTrigger):
    """Waits for a job of ``LifeSciencesOperator``."""

    hook_class = LifeSciencesHook


class LifeSciencesPipelineTrigger(HpcJobTrigger):
    """Waits for a job of ``LifeSciencesRunPipelineOperator``."""

    hook_class = LifeSciencesHook
