"""What it costs to wait."""

import asyncio
import gc
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

from benchmarks.rig import show, timed
from tests.labs.base import wait_until

# Two of our rounds, which are 60 to 66 s apart.
WINDOW = 126


def _connections(rig):
    port = rig.slurm.ssh.port
    return sum(c.status == "ESTABLISHED" and c.laddr.port == port for c in psutil.net_connections())


@contextmanager
def _measuring_load(rig, seconds):
    """Fills a list with connections, then logins and controller requests a minute."""
    loads, before = [], (rig.slurm.ssh.logins(), rig.slurm.requests().total())
    yield loads
    after = (rig.slurm.ssh.logins(), rig.slurm.requests().total())
    loads += [
        _connections(rig),
        *((now - then) * 60 / seconds for now, then in zip(after, before, strict=True)),
    ]


_LOADS = ("connections", "logins a minute", "controller requests a minute")


def _parked(count):
    operator = "SlurmOperator.partial(task_id='t', hpc_conn_id='ours', partition='parked')"
    return f"{operator}.expand(script=['true'] * {count})"


def _await_deferral(run, count):
    def deferred():
        path = f"/dags/{run.dag_id}/dagRuns/{run.run_id}/taskInstances"
        return run.lab.api("GET", path, state="deferred", limit=1)["total_entries"]

    wait_until(lambda: deferred() == count, timeout=1800, interval=3)


def hundred_waiting(rig):
    count = rig.scaled(100)
    bodies = [
        _parked(count),
        (
            f"SSHRemoteJobOperator.partial(task_id='t', ssh_conn_id='peer', {rig.peer_folder})"
            f".expand(command=['sbatch --wait -p parked --wrap true'] * {count})"
        ),
    ]
    loads = []
    with rig.airflow(slots=4) as airflow:
        for body, window in zip(bodies, (WINDOW, 64), strict=True):
            run = airflow.start_dag(body)
            _await_deferral(run, count)
            time.sleep(15)
            with _measuring_load(rig, window) as load:
                time.sleep(window)
            loads.append(load)
            run.mark(None, "failed")
            rig.slurm.cancel_all()
            airflow.stop_triggerer()
            airflow.restore_triggerer()
    for what, ours, theirs in zip(_LOADS, *loads, strict=True):
        show(f"{count} tasks deferred", ours, what, SSHRemoteJobOperator=theirs)


def real_triggerer(rig):
    """A mapped task in the full Airflow, whose triggerer reports any stall of more than 100 ms."""
    count = rig.scaled(1000)
    with rig.airflow(slots=8) as airflow:
        run = airflow.start_dag(_parked(count))
        _await_deferral(run, count)
        time.sleep(30)
        [supervisor] = airflow.triggerers
        processes = [supervisor, *supervisor.children()]

        def readings():
            logs = "".join(path.read_text() for path in airflow.folder.glob("triggerer*.log"))
            return sum(sum(one.cpu_times()[:2]) for one in processes), logs.count("thread was blocked")

        before = readings()
        with _measuring_load(rig, WINDOW) as loads:
            time.sleep(WINDOW)
        cpu, stalls = (now - then for now, then in zip(readings(), before, strict=True))
        run.mark(None, "failed")
        cancelling = timed(lambda: wait_until(lambda: not rig.slurm.live_jobs(), timeout=900, interval=1))
    for what, value in zip(_LOADS, loads, strict=True):
        show(f"{count:,} deferred", value, what)
    show(f"{count:,} deferred", 100 * cpu / WINDOW, "% of a core, for the whole triggerer")
    show(f"{count:,} deferred", stalls, "stalls of more than 100 ms")
    show(f"{count:,} deferred", cancelling, "s from marking the run until no job is left")


def one_triggerer(rig, count):
    """Our triggers in one event loop, as a triggerer runs them, but without its own costs."""
    from airflow_hpc_provider.triggers.slurm import SlurmTrigger

    os.environ["AIRFLOW_CONN_BENCH"] = rig.slurm.connection()
    count = rig.scaled(count)
    with rig.access.open() as backend, ThreadPoolExecutor(2) as threads:
        manifests = list(
            threads.map(lambda _: rig.submit(backend, script="true", job_queue="parked"), range(count))
        )
    task = {"dag_id": "d", "run_id": "r", "task_id": "t", "map_index": -1, "try_number": 1}
    triggers = (SlurmTrigger(hpc_conn_id="bench", manifest=one.to_json(), task=task) for one in manifests)
    asyncio.run(_wait(rig, triggers, count))


async def _wait(rig, triggers, count):
    # The first brings the imports, the connection and the threads that all share.
    tasks, stalls = [asyncio.create_task(next(triggers).follow())], []
    await asyncio.sleep(5)
    gc.collect()
    tracemalloc.start()
    for trigger in triggers:
        tasks.append(asyncio.create_task(trigger.follow()))
        await asyncio.sleep(0)
    await asyncio.sleep(25 + count / 150)
    gc.collect()
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    with _measuring_load(rig, WINDOW) as loads:
        cpu, end = time.process_time(), time.monotonic() + WINDOW
        while (before := time.monotonic()) < end:
            await asyncio.sleep(0.02)
            stalls.append(time.monotonic() - before - 0.02)
        cpu = time.process_time() - cpu
    for what, value in zip(_LOADS, loads, strict=True):
        show(f"{count:,} waiting", value, what)
    show(f"{count:,} waiting", 100 * cpu / WINDOW, "% of a core")
    show(f"{count:,} waiting", 1000 * max(stalls), "ms, longest stall of the event loop")
    show(f"{count:,} waiting", memory / count / 1000, "kB allocated for each")
    assert not any(task.done() for task in tasks)
