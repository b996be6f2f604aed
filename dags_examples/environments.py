"""Software from an environment module, and from a container."""

from airflow.sdk import DAG

from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG(
    "environments",
    params={"module": "samtools", "image": "debian:12-slim"},
    default_args={"hpc_conn_id": "cluster"},
):
    with_module = SlurmOperator(
        task_id="with_module",
        modules=["{{ params.module }}"],
        script='echo "$LOADEDMODULES" > loaded.txt',
        outputs={"loaded": "loaded.txt"},
    )
    SlurmOperator(
        task_id="in_container",
        container="{{ params.image }}",
        link_input_data=[with_module.output["loaded"]],
        command=["cat", "loaded.txt"],
    )
