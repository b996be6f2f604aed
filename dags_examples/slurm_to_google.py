"""
Pass a file from a SLURM job to a container on Google Cloud.

It needs a connection named ``cluster`` and a Google one named ``google``; see docs/google.md. Neither side
can see the other's files, so the file travels through ``params.handover``: a folder that all Airflow
workers share, or a URL such as ``gs://google@BUCKET/handover``.
"""

from airflow.sdk import DAG

from airflow_hpc_provider.operators.life_sciences import LifeSciencesOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator

NUMBERS = "{{ params.handover }}/{{ run_id }}/numbers.txt"

with DAG("slurm_to_google", params={"handover": "/tmp/airflow-hpc-handover"}) as dag:
    generate = SlurmOperator(
        task_id="generate",
        hpc_conn_id="cluster",
        script="seq 1000 > numbers.txt",
        download_output_data=[{"source": "numbers.txt", "target": NUMBERS}],
    )
    add_up = LifeSciencesOperator(
        task_id="add_up",
        hpc_conn_id="google",
        container="debian:12-slim",
        script="awk '{ sum += $1 } END { print sum }' numbers.txt | tee sum.txt",
        preemptible=True,
        upload_input_data=[{"source": NUMBERS, "target": "numbers.txt"}],
        outputs={"sum": "sum.txt"},
    )
    generate >> add_up
