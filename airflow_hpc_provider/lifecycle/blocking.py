"""The lifecycle for callers that are not coroutines: workers, hooks and the command line."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random_exponential

from airflow_hpc_provider.exceptions import Unreachable
from airflow_hpc_provider.jobs.backend import Backend
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.lifecycle.follower import Follower
from airflow_hpc_provider.lifecycle.session import Access, Session
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from airflow_hpc_provider.lifecycle.watcher import Watcher

Result = TypeVar("Result")

OUTAGE_SECONDS = 15 * 60


def with_watcher(backend: Backend, work: Callable[[Watcher], Awaitable[Result]]) -> Result:
    """Run ``work`` on a watcher of its own, which raises in an outage instead of waiting."""

    async def run() -> Result:
        watcher = Watcher(Session(backend, Access("", lambda: backend), None))
        try:
            return await work(watcher)
        finally:
            watcher.close(close_backend=False)

    if asyncio.events._get_running_loop() is None:
        return asyncio.run(run())
    # A signal handler or a notebook has a loop running already.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, asyncio.run, run()).result()


def despite_outages(work: Callable[[], Result], log: TaskLog, seconds: float = OUTAGE_SECONDS) -> Result:
    """``work`` must be safe to repeat."""
    retrying = Retrying(
        retry=retry_if_exception_type(Unreachable),
        wait=wait_random_exponential(0.5, max=10),
        stop=stop_after_delay(seconds),
        before_sleep=lambda attempt: log.once(
            "outage",
            "Waiting for an answer, for up to %d minutes. %s",
            seconds // 60,
            attempt.outcome and attempt.outcome.exception(),
        ),
        reraise=True,
    )
    return retrying(work)


def cancel_within(
    backend: Backend, cancel: Callable[[Watcher], Awaitable[None]], seconds: float = 45
) -> None:
    """Raises ``Unreachable`` if the scheduler could not be told in time."""
    try:
        with_watcher(backend, lambda watcher: asyncio.wait_for(cancel(watcher), seconds))
    except TimeoutError:
        raise Unreachable("The scheduler did not confirm the cancellation in time.") from None


def cancel_job(backend: Backend, manifest: Manifest, seconds: float = 45) -> None:
    cancel_within(backend, lambda watcher: Follower(watcher, manifest, TaskLog(SILENT)).cancel(), seconds)
