"""The page that shows a run's jobs, in Airflow or as a file of its own."""

from __future__ import annotations

from airflow_hpc_provider.trace.report.run_page import Served, render_run

__all__ = ["Served", "render_run"]
