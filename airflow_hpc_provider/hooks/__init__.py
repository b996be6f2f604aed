"""Hooks that turn an Airflow connection into a backend."""
