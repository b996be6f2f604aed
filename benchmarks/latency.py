"""From a job's last instruction, which writes the time, to the moment that its end is acted on."""

import asyncio
import os
import random
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import submitit

from benchmarks.rig import epoch, show


def durations(count):
    """Far enough apart that two cores handle one end at a time, and out of step with any polling."""
    return [15 + 2.5 * number + random.Random(number).random() for number in range(count)]


def scripts(folder, name, count):
    return [
        f"sleep {seconds:.2f}; date +%s.%N > {folder}/{name}.{n}"
        for n, seconds in enumerate(durations(count))
    ]


def delay(folder, name, moments):
    return median(moment - float(Path(folder, f"{name}.{n}").read_text()) for n, moment in enumerate(moments))


def noticed(rig):
    home, count = rig.slurm.ssh.home, rig.scaled(20)

    async def notice(manifest):
        await rig.follow(manifest)
        return time.time()

    async def notice_all(manifests):
        return await asyncio.gather(*map(notice, manifests))

    with rig.access.open() as backend:
        manifests = [rig.submit(backend, script=script) for script in scripts(home, "ours", count)]
    os.environ["SLURM_CONF"] = str(rig.slurm.env["SLURM_CONF"])
    executor = submitit.SlurmExecutor(folder=home / "submitit")
    executor.update_parameters(time=10, mem="500M")
    jobs = [executor.submit(os.system, script) for script in scripts(home, "submitit", count)]
    with ThreadPoolExecutor(count) as threads:
        theirs = threads.map(lambda job: (job.result(), time.time())[1], jobs)
        ours = asyncio.run(notice_all(manifests))
    show(
        f"job end to noticed over SSH, median of {count}",
        delay(home, "ours", ours),
        "s",
        submitit_on_the_login_node=delay(home, "submitit", theirs),
    )


def task_success(rig):
    home, count = rig.slurm.ssh.home, rig.scaled(16)

    def peer(name, launcher, options=""):
        commands = [f"{launcher} {shlex.quote(script)}" for script in scripts(home, name, count)]
        return f"{name}.partial(task_id='t', ssh_conn_id='peer', {options}).expand(command={commands})"

    bodies = {
        "ours": "SlurmOperator.partial(task_id='t', hpc_conn_id='ours')"
        f".expand(script={scripts(home, 'ours', count)})",
        "SSHRemoteJobOperator": peer("SSHRemoteJobOperator", "srun bash -c", rig.peer_folder),
        "SSHOperator": peer("SSHOperator", "sbatch --wait --wrap", "cmd_timeout=None"),
    }
    delays = {}
    with rig.airflow(slots=count) as airflow:
        for name, body in bodies.items():
            ends = _ends(airflow.start_dag(body), 15 + 2.5 * count)
            delays[name] = delay(home, name, ends)
        floor = _floor(airflow, count)
    show(
        f"job end to task success, median of {count}", delays.pop("ours"), "s", **delays, Airflow_alone=floor
    )


def _ends(run, seconds):
    # Asking Airflow meanwhile would slow it down.
    time.sleep(seconds + 15)
    assert run.wait() == "success"
    return [epoch(task["end_date"]) for task in sorted(run.tasks(), key=lambda task: task["map_index"])]


def _floor(airflow, count):
    """A task that does nothing but wait for a moment in the triggerer, and resume."""
    moments = [time.time() + seconds for seconds in durations(count)]
    (airflow.folder / "modules/floor.py").write_text(_FLOOR)
    run = airflow.start_dag(f"__import__('floor').Wait.partial(task_id='t').expand(moment={moments})")
    return median(end - moment for end, moment in zip(_ends(run, 15 + 2.5 * count), moments, strict=True))


_FLOOR = """
import asyncio, time
from airflow.sdk import BaseOperator
from airflow.triggers.base import BaseTrigger, TriggerEvent

class Until(BaseTrigger):
    def __init__(self, moment):
        super().__init__()
        self.moment = moment
    def serialize(self):
        return "floor.Until", {"moment": self.moment}
    async def run(self):
        await asyncio.sleep(self.moment - time.time())
        yield TriggerEvent(True)

class Wait(BaseOperator):
    def __init__(self, moment, **kwargs):
        super().__init__(**kwargs)
        self.moment = moment
    def execute(self, context):
        self.defer(trigger=Until(self.moment), method_name="done")
    def done(self, context, event):
        pass
"""
