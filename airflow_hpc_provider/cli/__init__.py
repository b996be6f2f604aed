"""``airflow hpc ...``"""
