"""What it costs to wait."""

import asyncio
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.rig import show
from tests.labs.base import wait_until

# Two of our rounds, which are 60 to 66 s apart.
WINDOW = 126


def _connections(rig):
    port = rig.slurm.ssh.port
    return sum(c.status == "ESTABLISHED" and c.laddr.port == port for c in psutil.net_connections())


def _load(rig, seconds=WINDOW):
    """Connections, then logins and controller requests a minute."""
    logins, requests = rig.slurm.ssh.logins(), rig.slurm.requests().total()
    time.sleep(seconds)
    rates = (rig.slurm.ssh.logins() - logins, rig.slurm.requests().total() - requests)
    return _connections(rig), *(count * 60 / seconds for count in rates)


_LOADS = ("connections", "logins a minute", "controller requests a minute")


def hundred_waiting(rig):
    count = rig.scaled(100)
    bodies = [
        (
            "SlurmOperator.partial(task_id='t', hpc_conn_id='ours', partition='parked')"
            f".expand(script=['true'] * {count})"
        ),
        (
            "SSHRemoteJobOperator.partial(task_id='t', ssh_conn_id='peer')"
            f".expand(command=['sbatch --wait -p parked --wrap true'] * {count})"
        ),
    ]
    loads = []
    with rig.airflow(slots=4) as airflow:
        for body, window in zip(bodies, (WINDOW, 64), strict=True):
            run = airflow.start_dag(body)
            wait_until(
                lambda run=run: sum(t["state"] == "deferred" for t in run.tasks()) == count,
                timeout=900,
                interval=3,
            )
            time.sleep(15)
            loads.append(_load(rig, window))
            run.mark(None, "failed")
            rig.slurm.cancel_all()
            airflow.stop_triggerer()
            airflow.restore_triggerer()
    for what, ours, theirs in zip(_LOADS, *loads, strict=True):
        show(f"{count} tasks deferred", ours, what, SSHRemoteJobOperator=theirs)


def one_triggerer(rig):
    """Our triggers in one event loop, as a triggerer runs them, but without its own costs."""
    from airflow_hpc_provider.triggers.slurm import SlurmTrigger

    os.environ["AIRFLOW_CONN_BENCH"] = rig.slurm.connection()
    manifests = []
    for count in (rig.scaled(1000), rig.scaled(10_000)):
        with rig.access.open() as backend, ThreadPoolExecutor(2) as threads:
            more = range(count - len(manifests))
            manifests += threads.map(
                lambda _: rig.submit(backend, script="true", job_queue="parked").to_json(), more
            )
        task = {"dag_id": "d", "run_id": "r", "task_id": "t", "map_index": -1, "try_number": 1}
        triggers = (SlurmTrigger(hpc_conn_id="bench", manifest=manifest, task=task) for manifest in manifests)
        asyncio.run(_wait(rig, triggers, count))


async def _wait(rig, triggers, count):
    process, stalls = psutil.Process(), [0.0]

    async def watch_the_loop():
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.02)
            stalls.append(time.perf_counter() - before - 0.02)

    gc.collect()
    memory, tasks = process.memory_info().rss, []
    for trigger in triggers:
        tasks.append(asyncio.create_task(trigger.follow()))
        await asyncio.sleep(0)
    await asyncio.sleep(15 + count / 300)
    tasks.append(asyncio.create_task(watch_the_loop()))
    cpu = time.process_time()
    loads = await asyncio.to_thread(_load, rig)
    for what, value in zip(_LOADS, loads, strict=True):
        show(f"{count:,} waiting", value, what)
    show(f"{count:,} waiting", 100 * (time.process_time() - cpu) / WINDOW, "% of a core")
    show(f"{count:,} waiting", 1000 * max(stalls), "ms, longest stall of the event loop")
    show(f"{count:,} waiting", (process.memory_info().rss - memory) / count / 1000, "kB each")
    assert not any(task.done() for task in tasks)
