"""What a job is, on any backend. No Airflow and no I/O."""
