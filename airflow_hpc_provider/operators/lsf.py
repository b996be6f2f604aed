"""The operator for LSF."""

from __future__ import annotations

from airflow_hpc_provider.links import HpcLink
from airflow_hpc_provider.operators.hpc import HpcOperator


class LsfOperator(HpcOperator):
    """Run a job on IBM Spectrum LSF or volclava. The arguments are those of ``HpcOperator``."""

    operator_extra_links = (HpcLink(),)
    trigger_path = "airflow_hpc_provider.triggers.lsf:LsfTrigger"
