"""Fixed costs, and a crowd at the door."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from airflow_hpc_provider.lifecycle.blocking import despite_outages
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from benchmarks.rig import show, timed

_IMPORT = """
import time
from airflow.sdk import DAG, BaseOperator
start = time.perf_counter()
import airflow_hpc_provider.operators.slurm
print(time.perf_counter() - start)
"""
# Inside one allocation, so that SLURM's own launch is no part of it.
_WRAPPER = """
for _ in $(seq 30); do
  rm -f "$1"/journals/0 "$1"/outcome.json
  start=$EPOCHREALTIME; bash "$1/run.sh" 0; middle=$EPOCHREALTIME; bash "$1/script"
  echo "$start $middle $EPOCHREALTIME"
done > times
"""


def importing(rig):
    runs = [subprocess.check_output([sys.executable, "-c", _IMPORT]).split()[-1] for _ in range(5)]
    show("importing SlurmOperator after airflow.sdk", 1000 * median(map(float, runs)), "ms")


def wrapper(rig):
    empty = rig.run(script="true").manifest.folder.control
    folder = rig.run(script=_WRAPPER, arguments=[empty]).manifest.path
    with open(f"{folder}/times") as lines:
        times = [list(map(float, line.split())) for line in lines]
    added = median((middle - start) - (end - middle) for start, middle, end in times)
    show("the wrapper adds to an empty job, with its question to SLURM", 1000 * added, "ms")


def crowd(rig):
    """A process for each, as mapped tasks would be on enough workers."""
    count, access = rig.scaled(200), rig.access
    gate = multiprocessing.Barrier(count)

    def submit():
        gate.wait()
        with access.open() as backend:
            manifest = despite_outages(
                lambda: rig.submit(backend, script="true", job_queue="parked"), TaskLog(SILENT)
            )
        if not os.listdir(manifest.folder.attempts):
            # What the worker could not submit in time, the trigger does.
            asyncio.run(_submit_from_trigger(rig, manifest))

    processes = [multiprocessing.Process(target=submit) for _ in range(count)]
    seconds = timed(lambda: ([p.start() for p in processes], [p.join() for p in processes]))
    show(f"{count} submitting at once to a stock sshd", seconds, "s")
    show("jobs lost or made twice", abs(count - len(rig.slurm.live_jobs())), "jobs")


async def _submit_from_trigger(rig, manifest):
    following = asyncio.create_task(rig.follow(manifest))
    attempt = Path(manifest.folder.attempt(0))
    while not (attempt.exists() and "\nexit" in attempt.read_text()):  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.5)
    following.cancel()
