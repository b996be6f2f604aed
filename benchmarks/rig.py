"""The services that measures share, and running our jobs without Airflow around them."""

import asyncio
import json
import time
import uuid
from contextlib import ExitStack
from datetime import datetime
from functools import cached_property

from airflow_hpc_provider.lifecycle.places import Task
from airflow_hpc_provider.lifecycle.results import read_results
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from tests.faults.driver import follow, launcher_for, read_access
from tests.labs.airflow import AirflowLab
from tests.labs.slurm import SlurmLab

DAG_HEADER = """
from airflow.providers.ssh.operators.ssh import SSHOperator
from airflow.providers.ssh.operators.ssh_remote_job import SSHRemoteJobOperator
from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator
"""


class Rig(ExitStack):
    def __init__(self, scale):
        super().__init__()
        self._scale = scale

    def scaled(self, count):
        return max(2, round(count * self._scale))

    @cached_property
    def slurm(self):
        return self.enter_context(SlurmLab())

    @cached_property
    def access(self):
        return read_access(self.slurm.connection())

    @property
    def peer_folder(self):
        """SSHRemoteJobOperator's default is one folder in /tmp, which an earlier run's user may own."""
        return f"remote_base_dir='{self.slurm.ssh.home}/peer'"

    def airflow(self, slots):
        """A full Airflow, with our connection and the peers'. Use it in a ``with``."""
        return _Airflow(self.slurm, core__parallelism=slots, core__max_map_length=10_000)

    def submit(self, backend, **arguments):
        name = uuid.uuid4().hex
        launcher = launcher_for(
            backend, Task("bench", "bench", name, "job", name), 1, arguments, TaskLog(SILENT)
        )
        launch = launcher.prepare(None)
        launcher.submit(launch)
        return launch.manifest

    def follow(self, manifest):
        return follow(lambda: self.access, manifest, TaskLog(SILENT))

    def run(self, **arguments):
        """Submit, wait and read the results."""
        with self.access.open() as backend:
            manifest = self.submit(backend, **arguments)
            results = read_results(backend, manifest, asyncio.run(self.follow(manifest)))
        assert results.outcome.verdict.state == "completed", results.outcome.message
        return results


class _Airflow(AirflowLab):
    def __init__(self, slurm, **settings):
        super().__init__(**settings)
        self._slurm = slurm

    def start_dag(self, body):
        connection = json.loads(self._slurm.connection())
        self.add_connection("ours", json.dumps(connection))
        login = {name: connection["extra"][name] for name in ("key_file", "host_key")}
        self.add_connection("peer", json.dumps(connection | {"conn_type": "ssh", "extra": login}))
        return self.trigger(self.add_dag(f"{DAG_HEADER}\nwith DAG('d{uuid.uuid4().hex}'):\n    {body}\n"))


def epoch(text):
    return datetime.fromisoformat(text).timestamp()


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show(what, ours, unit, **peers):
    """Lower is better in every measure, so a ratio above 1 is in our favour."""
    print(f"  {what}: {ours:,.3f} {unit}".replace(".000 ", " "), flush=True)
    for name, value in peers.items():
        ratio = f", {value / ours:.2f} times ours" if ours else ""
        print(f"    {name.replace('_', ' ')}: {value:,.3f} {unit}{ratio}".replace(".000 ", " "), flush=True)
