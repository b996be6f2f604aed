"""A backend for coroutines: its blocking calls run in threads, are batched, and outlast outages."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from airflow_hpc_provider.exceptions import AccessDenied, HpcError, Unreachable
from airflow_hpc_provider.jobs.backend import Backend, Chunk, Span
from airflow_hpc_provider.jobs.states import JobRef
from airflow_hpc_provider.lifecycle.batching import Batcher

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
        self._failing: set[str] = set()
        self._renewing = asyncio.Lock()
        self._refusals = 0
        self.read_texts: Batcher[str, str | None] = self._batched(
            "read", lambda b, paths: b.read_texts(paths)
        )
        self.read_spans: Batcher[Span, Chunk] = self._batched("spans", lambda b, spans: b.read_spans(spans))
        self.list_folders: Batcher[str, list[str] | None] = self._batched(
            "list", lambda b, p: b.list_folders(p)
        )
        self.write_texts: Batcher[tuple[str, str], None] = self._batched(
            "write", lambda b, f: b.write_texts(dict(f))
        )
        self.remove: Batcher[str, None] = self._batched("remove", lambda b, paths: b.remove(paths))
        self.cancel: Batcher[JobRef, None] = self._batched("cancel", lambda b, jobs: b.cancel(jobs))

    def _batched(self, kind: str, send: Callable[..., Result]) -> Batcher:  # type: ignore[type-arg]
        return Batcher(lambda items: self.call(kind, lambda backend: send(backend, items)))  # type: ignore[arg-type,return-value]

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def call(self, kind: str, operation: Callable[[Backend], Result]) -> Result:
        pause = 0.5
        while True:
            try:
                return await self.call_once(kind, operation)
            except (Unreachable, AccessDenied):
                if self._reread is None:
                    raise
            await asyncio.sleep(pause * random.uniform(0.7, 1.3))
            pause = min(pause * 2, _LONGEST_PAUSE, self.backend.poll_interval)

    async def call_once(self, kind: str, operation: Callable[[Backend], Result]) -> Result:
        backend = self.backend
        try:
            result = await self.in_thread(lambda: operation(backend))
        except (Unreachable, AccessDenied) as error:
            self.note_failure(kind, error)
            if self._reread:
                await self._renew(backend, self._reread, refused=isinstance(error, AccessDenied))
            raise
        self._refusals = 0
        self.note_success(kind)
        return result

    def note_failure(self, kind: str, error: Exception) -> None:
        if not self._failing:
            self.on_trouble(str(error))
        self._failing.add(kind)

    def note_success(self, kind: str) -> None:
        if kind in self._failing:
            self._failing.remove(kind)
            if not self._failing:
                self.on_trouble(None)

    async def _renew(self, failed: Backend, reread: Callable[[], Access], *, refused: bool) -> None:
        """Pick up an edited connection. A refused password is never tried again; a refused key, rarely."""
        async with self._renewing:
            retry_at = time.monotonic() + _PAUSES_AFTER_REFUSAL[min(self._refusals, 3)]
            self._refusals += refused and self.backend is failed
            while self.backend is failed:
                try:
                    access = await self.in_thread(reread)
                    due = refused and not access.has_password and time.monotonic() >= retry_at
                    if due or access.key != self._access.key:
                        self.backend, self._access = await self.in_thread(access.open), access
                        await self.in_thread(failed.close)
                except Exception as error:
                    # The connection is being edited, or Airflow's API is down: keep what we have.
                    self.note_failure(
                        "read", error if isinstance(error, HpcError) else Unreachable(repr(error))
                    )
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
