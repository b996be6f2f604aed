"""Run Airflow tasks as jobs on SLURM, LSF and Google Batch.

Airflow imports this module while it discovers providers, so it imports nothing.
"""

__version__ = "0.1.0"
