"""What a worker and a triggerer do for a task, without Airflow around them."""

import asyncio
import threading
from dataclasses import replace

from airflow_hpc_provider.lifecycle.draft import Surroundings
from airflow_hpc_provider.lifecycle.follower import Follower
from airflow_hpc_provider.lifecycle.launch import Launcher
from airflow_hpc_provider.lifecycle.watcher import shared_watcher
from airflow_hpc_provider.lifecycle.worker_files import WorkerFiles

WORKER_FILES = WorkerFiles("/", None)


def read_access(connection):
    """``connection`` is the JSON of an ``AIRFLOW_CONN_`` variable."""
    from airflow.sdk import Connection

    from airflow_hpc_provider.hooks.hpc import HpcHook

    hook = HpcHook("faults")
    hook.get_connection = lambda conn_id: Connection.from_json(connection, conn_id)
    return hook.access()


def launcher_for(backend, task, try_number, arguments, log):
    from airflow_hpc_provider.hooks.arguments import read_spec

    task = replace(task, try_id=f"{task.try_id}/{try_number}", try_number=try_number)
    spec = read_spec(arguments, backend.defaults, "/")
    return Launcher(backend, spec, Surroundings(task, WORKER_FILES, str), log)


async def follow(access, manifest, log, try_number=1):
    async with shared_watcher(access) as watcher:
        follower = Follower(watcher, manifest, log, show_output_in_try=try_number)
        return await follower.run()


class Triggerer:
    """An event loop in a thread. ``start`` takes a coroutine and returns its future."""

    def __init__(self):
        running = threading.Event()

        async def serve():
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            running.set()
            await self._stop.wait()

        self._thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        self._thread.start()
        running.wait()

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()
