"""Trace records in Nextflow's vocabulary, and the files that hold them. Nothing here imports Airflow."""

from __future__ import annotations

from airflow_hpc_provider.trace.fields import DEFAULT_FIELDS, FIELDS, TraceError
from airflow_hpc_provider.trace.reading import read_trace
from airflow_hpc_provider.trace.record import TraceRecord
from airflow_hpc_provider.trace.writing import write_trace

__all__ = ["DEFAULT_FIELDS", "FIELDS", "TraceError", "TraceRecord", "read_trace", "write_trace"]
