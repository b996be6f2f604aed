"""Staging entries and placeholders, resolved to paths. No Airflow and no I/O."""
