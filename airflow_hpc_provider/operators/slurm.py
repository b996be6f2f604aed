"""The operator for SLURM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider.links import HpcLink
from airflow_hpc_provider.operators.hpc import HpcOperator, Text


class SlurmOperator(HpcOperator):
    """
    Run a job on SLURM. The arguments are those of ``HpcOperator``.

    :param partition: Another name for ``job_queue``.
    """

    template_fields: Sequence[str] = (*HpcOperator.template_fields, "partition")
    operator_extra_links = (HpcLink(),)
    trigger_path = "airflow_hpc_provider.triggers.slurm:SlurmTrigger"
    job_arguments = (*HpcOperator.job_arguments, "partition")

    def __init__(self, *, partition: Text = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.partition = partition
