"""Each feature on a usual input and on one ten times as large. Time should grow no faster than the work."""

import os
import tempfile
from pathlib import Path

from airflow.sdk import task

from airflow_hpc_provider.lifecycle.delivery import download
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from airflow_hpc_provider.operators.slurm import SlurmOperator
from airflow_hpc_provider.trace import read_trace, write_trace
from benchmarks.rig import timed
from tests.faults.driver import WORKER_FILES
from tests.jobs import new_dag
from tests.labs.dagtest import run_dag


def numbers(count):
    return list(range(count))


def doubled(values):
    return [2 * value for value in values]


def growth(rig):
    os.environ["AIRFLOW_CONN_BENCH"] = rig.slurm.connection()
    with tempfile.TemporaryDirectory() as folder, rig.access.open() as backend:
        record = rig.run(script="true").traces()[0]

        def files(count):
            rig.slurm.ssh.run(f"mkdir -p in{count} && cd in{count} && seq {count} | xargs touch")
            return f"~/in{count}/*"

        def submit_array(count):
            items = [f"sample {number}" for number in range(count)]
            staging = {"copy_output_data": ["out > $SHARED/$HPC_ITEM.txt"], "outputs": {"out": "out"}}
            rig.submit(backend, script="true", array=items, array_pack=100, job_queue="parked", **staging)

        def run_array(count):
            with new_dag() as dag:
                SlurmOperator(task_id="t", hpc_conn_id="bench", script="true", array=count, array_pack=500)
            assert len(run_dag(dag).xcom("t", "traces")) == count

        def call_function(count):
            with new_dag() as dag:
                task.slurm(doubled, hpc_conn_id="bench")(task(numbers)(count))
            assert len(run_dag(dag).xcom("doubled")) == count

        def link_inputs(count):
            rig.run(script="true", link_input_data=[files(count)])

        def copy_outputs(count):
            rig.run(script=f"seq {count} | xargs touch", copy_output_data=["* > $SHARED/copies"])

        def download_outputs(count):
            results = rig.run(
                script=f"seq {count} | xargs touch", download_output_data=[f"* > {folder}/{count}"]
            )
            download(backend, WORKER_FILES, results, TaskLog(SILENT))

        def print_lines(count):
            rig.run(script=f"seq {count}")

        def trace_file(count):
            write_trace([record] * count, path := Path(folder, "trace.txt"))
            read_trace(path)

        def list_jobs(count):
            rig.submit(backend, script="true", array=count, job_queue="parked")
            backend.list_jobs(60, None, "parked")

        # The first DAG also makes Airflow's database.
        call_function(1)
        sizes = {submit_array: 10_000, run_array: 10_000, call_function: 10_000}
        sizes |= {link_inputs: 500, copy_outputs: 500}
        sizes |= {download_outputs: 1000, print_lines: 1_000_000, trace_file: 10_000, list_jobs: 1000}
        for feature, usual in sizes.items():
            counts = [rig.scaled(usual), 10 * rig.scaled(usual)]
            small, large = (timed(lambda count=count, feature=feature: feature(count)) for count in counts)
            name = feature.__name__.replace("_", " ")
            print(f"  {name}: {counts[0]:,} in {small:.2f} s, {counts[1]:,} in {large:.2f} s", flush=True)
            rig.slurm.cancel_all()
