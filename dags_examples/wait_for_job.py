"""Carry on once a job that someone submitted by hand has completed. Trigger it with that job's id."""

from airflow.sdk import DAG

from airflow_hpc_provider.operators.slurm import SlurmOperator
from airflow_hpc_provider.sensors.hpc import HpcJobSensor

with DAG("wait_for_job", params={"job_id": "0"}, default_args={"hpc_conn_id": "cluster"}):
    wait = HpcJobSensor(task_id="wait", job_id="{{ params.job_id }}")
    SlurmOperator(task_id="report", command=["sacct", "--jobs", wait.output, "--format=JobID,State,Elapsed"])
