"""A job's life from request to result, written once for every backend. No Airflow."""
