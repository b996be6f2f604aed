"""IBM Spectrum LSF 9.1 and 10.1, and volclava."""

from __future__ import annotations

from airflow_hpc_provider.cluster.schedulers.lsf.scheduler import Lsf

__all__ = ["Lsf"]
