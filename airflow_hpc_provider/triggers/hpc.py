"""Triggers for any backend. All that use one connection share one login and one scheduler query."""

from __future__ import annotations

import asyncio
import json
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict
from functools import partial
from pkgutil import resolve_name
from typing import Any, ClassVar

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.hpc import HpcHook
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.states import JobInfo
from airflow_hpc_provider.jobs.verdicts import Outcome
from airflow_hpc_provider.lifecycle.follower import Follower
from airflow_hpc_provider.lifecycle.outsider import follow_outsider, ref_by_id
from airflow_hpc_provider.lifecycle.results import files_for_results
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from airflow_hpc_provider.lifecycle.watcher import Watcher, shared_watcher
from airflow_hpc_provider.xcom import LiveXCom

# A result this small travels in the event, so that the worker need not log in.
_INLINE_BYTES = 64 * 1024
_INLINE_UNITS = 20
_CANCEL_SECONDS = 60

# The event loop holds its tasks only weakly.
_cancellations: set[asyncio.Task[None]] = set()
# When a trigger comes back to a triggerer that has run it before, Airflow empties the log written there.
_shown_before_this_process: dict[tuple[str, int], str | None] = {}


class ConnectedTrigger(BaseTrigger):
    hook_class: ClassVar[type[HpcHook]] = HpcHook

    def __init__(
        self, hpc_conn_id: str | None, impersonation_chain: str | Sequence[str] | None, deadline: float | None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.hpc_conn_id = hpc_conn_id
        self.impersonation_chain = impersonation_chain
        self.deadline = deadline

    @property
    @abstractmethod
    def job(self) -> str:
        """Names the job in a message."""

    @abstractmethod
    async def follow(self) -> dict[str, Any]:
        """Wait for the job, and return the event's payload."""

    @abstractmethod
    async def cancel(self, watcher: Watcher) -> None:
        """Returns once the scheduler has been told."""

    def hook(self) -> HpcHook:
        hook = self.hook_class(self.hpc_conn_id, self.impersonation_chain)
        hook.may_imply_local = False
        return hook

    def _serialize(self, **arguments: Any) -> tuple[str, dict[str, Any]]:
        shared = {name: getattr(self, name) for name in ("hpc_conn_id", "impersonation_chain", "deadline")}
        return f"{type(self).__module__}.{type(self).__qualname__}", shared | arguments

    @asynccontextmanager
    async def _watcher(self, log: TaskLog) -> AsyncIterator[Watcher]:
        """A connection that cannot be read just now is no reason to give up a job."""
        async with AsyncExitStack() as stack:
            while True:
                try:
                    watcher = await stack.enter_async_context(shared_watcher(self.hook().access))
                    break
                except Exception as error:
                    log.once("connection", "Waiting for the connection to be readable: %s", error)
                    await asyncio.sleep(15)
            yield watcher

    async def _overdue(self, work: asyncio.Task[Any]) -> bool:
        await asyncio.wait(
            [work], timeout=None if self.deadline is None else max(self.deadline - time.time(), 0)
        )
        return not work.done()

    async def cancel_patiently(self) -> None:
        """Waits out any outage."""
        log = TaskLog(self.log.log)
        try:
            async with self._watcher(log) as watcher:
                await self.cancel(watcher)
        except HpcError as error:
            log.warning("Could not cancel %s: %s", self.job, error)
        else:
            log.info("Cancelled %s", self.job)

    async def on_kill(self) -> None:
        """Airflow allows half a minute. After that the attempt goes on for as long as this process lives."""
        _cancellations.add(task := asyncio.create_task(self.cancel_patiently()))
        task.add_done_callback(_cancellations.discard)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            self.log.warning(
                "Could not cancel %s yet. The triggerer keeps trying. To check, run: airflow hpc jobs %s",
                self.job,
                self.hpc_conn_id,
            )
            raise


def restore_trigger(path: str, arguments: dict[str, Any]) -> ConnectedTrigger:
    """The reverse of ``serialize``."""
    trigger_class: type = resolve_name(path)
    if not issubclass(trigger_class, ConnectedTrigger):
        raise TypeError(f"{path} is not a trigger of this provider.")
    return trigger_class(**arguments)


class HpcTrigger(ConnectedTrigger):
    """
    Waits for the job of an operator, relaying its output, and submits whatever the worker could not.

    :param manifest: The text of the job folder's ``job.json``.
    :param task: The task instance, for XCom: ``dag_id``, ``run_id``, ``task_id``, ``map_index``,
        ``try_number``.
    :param deadline: Epoch seconds at which the job is cancelled, from ``execution_timeout``.
    """

    def __init__(
        self,
        *,
        hpc_conn_id: str | None,
        manifest: str,
        task: dict[str, Any],
        deadline: float | None = None,
        impersonation_chain: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(hpc_conn_id, impersonation_chain, deadline)
        self.manifest = manifest
        self.task_key = task

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return self._serialize(manifest=self.manifest, task=self.task_key)

    @property
    def job(self) -> str:
        return f"the job in {Manifest.from_json(self.manifest).path}"

    async def run(self) -> AsyncIterator[TriggerEvent]:
        event = await self.follow()
        _shown_before_this_process.pop(self._log_key(Manifest.from_json(self.manifest)), None)
        yield TriggerEvent(event)

    def _log_key(self, manifest: Manifest) -> tuple[str, int]:
        return manifest.folder.token, self.task_key["try_number"]

    async def follow(self) -> dict[str, Any]:
        log, manifest = TaskLog(self.log.log), Manifest.from_json(self.manifest)
        event: dict[str, Any] = {"manifest": self.manifest, "hpc_conn_id": self.hpc_conn_id}
        async with (
            self._watcher(log) as watcher,
            LiveXCom(self.task_key, manifest, self.hpc_conn_id, watcher) as xcom,
        ):
            follower = Follower(
                watcher,
                manifest,
                log,
                show_output_in_try=self.task_key["try_number"],
                on_change=xcom.update,
                rewind=partial(_shown_before_this_process.setdefault, self._log_key(manifest)),
            )
            following = asyncio.create_task(follower.run())
            try:
                if await self._overdue(following):
                    log.warning("The task's execution_timeout has passed, so the job is being cancelled.")
                    event["timed_out"] = True
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_CANCEL_SECONDS):
                            await follower.cancel()
                            await asyncio.wait([following])
                    if not following.done():
                        return event
                return event | await _result_of(watcher, manifest, following.result())
            except HpcError as error:
                return event | {"error": str(error)}
            finally:
                following.cancel()

    async def cancel(self, watcher: Watcher) -> None:
        manifest = Manifest.from_json(self.manifest)
        _shown_before_this_process.pop(self._log_key(manifest), None)
        await Follower(watcher, manifest, TaskLog(SILENT)).cancel()


async def _result_of(watcher: Watcher, manifest: Manifest, outcome: Outcome) -> dict[str, Any]:
    result: dict[str, Any] = {"outcome": await watcher.session.in_thread(outcome.to_json)}
    if manifest.elements <= _INLINE_UNITS:
        paths = files_for_results(manifest)
        texts = await watcher.session.read_texts(paths)
        if sum(len(text or "") for text in texts) <= _INLINE_BYTES:
            # As JSON text, since a file name that is not UTF-8 would not survive the database.
            result["files"] = json.dumps(dict(zip(paths, texts, strict=True)))
    return result


class HpcJobTrigger(ConnectedTrigger):
    """
    Waits for a job that is known only by its id.

    :param owns_job: Cancel it when the task is killed or the deadline passes. A sensor never does.
    """

    def __init__(
        self,
        *,
        hpc_conn_id: str | None,
        job_id: str,
        cluster: str | None = None,
        owns_job: bool = False,
        deadline: float | None = None,
        impersonation_chain: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(hpc_conn_id, impersonation_chain, deadline)
        self.job_id = job_id
        self.cluster = cluster
        self.owns_job = owns_job

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return self._serialize(job_id=self.job_id, cluster=self.cluster, owns_job=self.owns_job)

    @property
    def job(self) -> str:
        return f"job {self.job_id}"

    async def run(self) -> AsyncIterator[TriggerEvent]:
        yield TriggerEvent(await self.follow())

    async def follow(self) -> dict[str, Any]:
        """The event holds one of ``job``, ``timed_out`` and ``error``."""
        log = TaskLog(self.log.log)
        async with self._watcher(log) as watcher:
            following = asyncio.create_task(
                follow_outsider(watcher, ref_by_id(self.job_id, self.cluster), log)
            )
            try:
                if await self._overdue(following):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self.on_kill(), _CANCEL_SECONDS)
                    return {"timed_out": True}
                return {"backend": watcher.session.backend.name, "job": _plain(following.result())}
            except HpcError as error:
                return {"error": str(error)}
            finally:
                following.cancel()

    async def cancel(self, watcher: Watcher) -> None:
        await watcher.session.cancel([ref_by_id(self.job_id, self.cluster)])

    async def on_kill(self) -> None:
        if self.owns_job:
            await super().on_kill()


def _plain(job: JobInfo) -> dict[str, Any]:
    return {**asdict(job), "state": str(job.state), "notes": [text for _, text in job.notes]}
