"""A backend for coroutines: its blocking calls run in threads, are batched, and outlast outages."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeVar

from airflow_hpc_provider.exceptions import AccessDenied
from airflow_hpc_provider.jobs.backend import Backend, Batch, Chunk, Span
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.states import JobInfo, JobRef
from airflow_hpc_provider.lifecycle.batching import OUTAGES, Batcher

Result = TypeVar("Result")

_LONGEST_PAUSE = 30
_PAUSES_AFTER_REFUSAL = (60, 300, 900, 3600)


class Access(NamedTuple):
    """A connection as it is now."""

    key: str
    """Changes whenever the connection does. Jobs with one key share one watcher."""
    open: Callable[[], Backend]
    has_password: bool = False


class Session:
    def __init__(self, backend: Backend, access: Access, reread: Callable[[], Access] | None) -> None:
        """With ``reread``, calls wait out an outage. Without it they raise."""
        self.backend = backend
        self.on_trouble: Callable[[str | None], None] = lambda _: None
        self._access, self._reread = access, reread
        self._threads = ThreadPoolExecutor(12, thread_name_prefix="hpc")
        self._failing: dict[Hashable, Exception] = {}
        self._renewing = asyncio.Lock()
        self._refusals = 0
        # These cannot be batched. Hundreds at once would take every thread, and swamp a slow scheduler.
        self._one_by_one = asyncio.Semaphore(2)
        self.read_texts: Batcher[str, str | None] = self._batched(lambda b, paths: b.read_texts(paths))
        self.read_spans: Batcher[Span, Chunk] = self._batched(lambda b, spans: b.read_spans(spans))
        self.list_folders: Batcher[str, list[str] | None] = self._batched(lambda b, p: b.list_folders(p))
        self.write_texts: Batcher[tuple[str, str], None] = self._batched(lambda b, f: b.write_texts(dict(f)))
        self.remove: Batcher[str, None] = self._batched(lambda b, paths: b.remove(paths))
        self.cancel: Batcher[JobRef, None] = self._batched(lambda b, jobs: b.cancel(jobs))

    def _batched(self, send: Callable[..., Result]) -> Batcher:  # type: ignore[type-arg]
        return Batcher(lambda items: self.call(lambda backend: send(backend, items)))  # type: ignore[arg-type,return-value]

    async def submit(self, folder: JobFolder, batch: Batch) -> None:
        async with self._one_by_one:
            await self.call(lambda backend: backend.submit(folder, batch))

    async def find(self, job: JobRef) -> list[str]:
        async with self._one_by_one:
            return await self.call(lambda backend: backend.find(job))

    async def query(self, jobs: Sequence[JobRef]) -> dict[JobRef, list[JobInfo]]:
        """For a rare question. Waiting jobs share the watcher's query."""
        async with self._one_by_one:
            return await self.call(lambda backend: backend.query(jobs))

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def call(self, operation: Callable[[Backend], Result]) -> Result:
        pause = 0.5
        try:
            while True:
                try:
                    return await self.call_once(operation, operation)
                except OUTAGES:
                    if self._reread is None:
                        raise
                await asyncio.sleep(pause * random.uniform(0.7, 1.3))
                pause = min(pause * 2, _LONGEST_PAUSE, self.backend.poll_interval)
        finally:
            self.stop_waiting(operation)

    async def call_once(self, caller: Hashable, operation: Callable[[Backend], Result]) -> Result:
        """Trouble lasts from the first failure until every ``caller`` has had an answer or given up."""
        backend = self.backend
        try:
            result = await self.in_thread(lambda: operation(backend))
        except OUTAGES as error:
            self.note_failure(caller, error)
            if self._reread:
                await self._renew(backend, self._reread, refused=isinstance(error, AccessDenied))
            raise
        self._refusals = 0
        self.stop_waiting(caller)
        return result

    def note_failure(self, caller: Hashable, error: Exception) -> None:
        # A refusal needs someone to act, so it is told even in the middle of an outage.
        first_refusal = isinstance(error, AccessDenied) and not any(
            isinstance(other, AccessDenied) for other in self._failing.values()
        )
        if first_refusal or not self._failing:
            self.on_trouble(str(error))
        self._failing[caller] = error

    def stop_waiting(self, caller: Hashable) -> None:
        if self._failing.pop(caller, None) and not self._failing:
            self.on_trouble(None)

    async def _renew(self, failed: Backend, reread: Callable[[], Access], *, refused: bool) -> None:
        """Pick up an edited connection. A refused password is never tried again; a refused key, rarely."""
        async with self._renewing:
            retry_at = time.monotonic() + _PAUSES_AFTER_REFUSAL[min(self._refusals, 3)]
            self._refusals += refused and self.backend is failed
            while self.backend is failed:
                # The connection may be half edited, or Airflow's API down: keep what we have.
                with suppress(Exception):
                    access = await self.in_thread(reread)
                    due = refused and not access.has_password and time.monotonic() >= retry_at
                    if due or access.key != self._access.key:
                        self.backend, self._access = await self.in_thread(access.open), access
                        await self.in_thread(failed.close)
                if not refused:
                    return
                if self.backend is failed:
                    await asyncio.sleep(min(_LONGEST_PAUSE, failed.poll_interval))

    def close(self, *, close_backend: bool = True) -> None:
        for batcher in (
            self.read_texts,
            self.read_spans,
            self.list_folders,
            self.write_texts,
            self.remove,
            self.cancel,
        ):
            batcher.close()
        if close_backend:
            self._threads.submit(self.backend.close)
        self._threads.shutdown(wait=False)
