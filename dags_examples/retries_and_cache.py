"""A job that runs out of memory and is retried with more. A second run of the DAG takes it from the cache."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("retries_and_cache"):
    SlurmOperator(
        task_id="sort",
        hpc_conn_id="cluster",
        script="seq 3000000 | sort --buffer-size=400M --parallel=1 -r | sed -n 1p > last.txt",
        outputs={"last": "last.txt"},
        memory=["50M", "500M"],
        retries=1,
        retry_delay=timedelta(seconds=1),
        cache=True,
    )
