"""An sbatch script, unedited: MPI on two nodes, with its own name, limits and log file."""

from airflow.sdk import DAG

from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("existing_script"):
    SlurmOperator(
        task_id="ring",
        hpc_conn_id="cluster",
        script_file="data/ring.sbatch",
        arguments=["100"],
        upload_input_data=["data/ring.c"],
    )
