"""The soak's workers and triggerer: real processes, so that SIGKILL means what it does in the field."""

import asyncio
import itertools
import os
import signal
import threading
from functools import partial

from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.lifecycle.blocking import cancel_job, despite_outages
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from tests.faults import driver

CALLS = ("list_folders", "read_texts", "put", "write_texts", "submit", "query", "find", "cancel")


def publish(path, text):
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text)
    draft.rename(path)


def doom(backend, call_number, delay):
    """Die so many seconds after the start of that call."""
    numbers = itertools.count()

    def counted(call, *arguments, **options):
        if next(numbers) == call_number:
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
        return call(*arguments, **options)

    for name in CALLS:
        setattr(backend, name, partial(counted, getattr(backend, name)))


def launch(connection, task, try_number, arguments, store, death):
    """``store`` stands for the task state store, and holds the manifest."""
    log = TaskLog(SILENT)
    previous = JobFolder(Manifest.from_json(store.read_text()).path) if store.exists() else None
    with driver.read_access(connection).open() as backend:
        if death:
            doom(backend, *death)
        launcher = driver.launcher_for(backend, task, try_number, arguments, log)
        launched = despite_outages(lambda: launcher.prepare(previous), log)
        publish(store, launched.manifest.to_json())
        launcher.submit(launched)


def cancel(connection, manifest):
    with driver.read_access(connection).open() as backend:
        despite_outages(lambda: cancel_job(backend, Manifest.from_json(manifest)), TaskLog(SILENT))


def triggerer(connection, deferred, events):
    """Follows each manifest in ``deferred`` for as long as it is there, and answers in ``events``."""

    async def trigger(name):
        manifest = Manifest.from_json((deferred / name).read_text())
        try:
            outcome = await driver.follow(partial(driver.read_access, connection), manifest, TaskLog(SILENT))
            publish(events / name, f"{outcome.verdict.state} {outcome.verdict.exit_code}")
        except Exception as error:
            publish(events / name, repr(error))

    async def serve():
        triggers = {}
        while True:
            names = {name for name in os.listdir(deferred) if not name.startswith(".")}
            for name in triggers.keys() - names:
                triggers.pop(name).cancel()
            for name in names - triggers.keys():
                triggers[name] = asyncio.create_task(trigger(name))
            await asyncio.sleep(0.1)

    asyncio.run(serve())
