"""One watcher per login: one listener for markers and one scheduler query, however many jobs wait."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from weakref import WeakKeyDictionary

from airflow_hpc_provider.exceptions import HpcError, RemoteError, Unreachable
from airflow_hpc_provider.jobs.backend import Backend
from airflow_hpc_provider.jobs.states import JobInfo, JobRef
from airflow_hpc_provider.lifecycle.batching import OUTAGES, in_turns, spawn_shared
from airflow_hpc_provider.lifecycle.session import Access, Session

QUERY_SPACING = 5
# The next task of a pipeline usually comes within this time, and then needs no new login.
_LINGER_SECONDS = 120
_WAKE_AT_ONCE = 100
_PER_TURN = 1000
_EARLY_TOKENS = 10_000

log = logging.getLogger(__name__)


class Subscription:
    """What the watcher has for one waiting job."""

    def __init__(
        self, refs: Callable[[], Sequence[JobRef]], on_trouble: Callable[[str | None], None]
    ) -> None:
        self.refs = refs
        # Called in the subscriber's context, so that Airflow writes to its task's log.
        context = contextvars.copy_context()
        self.on_trouble: Callable[[str | None], None] = lambda cause: context.run(on_trouble, cause)
        self.wake = asyncio.Event()
        self.markers: list[str] = []
        self.rows: dict[JobRef, list[JobInfo]] | None = None
        self.sweep = True
        """Markers may have been missed, so look at the whole folder."""
        self.error: HpcError | None = None


class Watcher:
    def __init__(self, session: Session) -> None:
        self.session = session
        session.on_trouble = self._broadcast_trouble
        self._subscriptions: set[Subscription] = set()
        self._by_token: dict[str, set[Subscription]] = defaultdict(set)
        self._early_markers: dict[str, list[str]] = {}
        """By token, those that came before their subscriber, who would otherwise never remove them."""
        self._failed_queries = 0
        self._hurried: dict[Subscription, float] = {}
        self._schedule_changed = asyncio.Event()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._trouble: str | None = None
        self._submission_turn = asyncio.Lock()
        self._refused_at = float("-inf")
        self._room_may_be_free = asyncio.Event()
        self.users = 0
        self.closer: asyncio.Task[None] | None = None

    @property
    def spacing(self) -> float:
        return min(QUERY_SPACING, self.session.backend.poll_interval)

    @contextmanager
    def subscribed(
        self, subscription: Subscription, token: str | None = None, events: str | None = None
    ) -> Iterator[None]:
        if "poll" not in self._tasks:
            self._tasks["poll"] = spawn_shared(self._poll())
        if events and events not in self._tasks:
            self._tasks[events] = spawn_shared(self._listen(events))
        self._subscriptions.add(subscription)
        self._by_token[token or ""].add(subscription)
        subscription.markers += self._early_markers.pop(token or "", ())
        if self._trouble:
            subscription.on_trouble(self._trouble)
        try:
            yield
        finally:
            self._subscriptions.remove(subscription)
            self.stop_hurrying(subscription)
            self._by_token[token or ""].remove(subscription)
            if not self._by_token[token or ""]:
                del self._by_token[token or ""]

    def hurry(self, subscription: Subscription, delay: float) -> None:
        """Ask the scheduler about this job soon, together with all others that are in a hurry."""
        due = time.monotonic() + delay
        if due < self._hurried.get(subscription, float("inf")):
            self._hurried[subscription] = due
            self._schedule_changed.set()

    def stop_hurrying(self, subscription: Subscription) -> None:
        self._hurried.pop(subscription, None)

    @asynccontextmanager
    async def turn_to_submit(self) -> AsyncIterator[None]:
        """After a refusal, jobs that wait for room take turns: one try per interval, or when a job ends."""
        async with self._submission_turn:
            with suppress(TimeoutError):
                remaining = self._refused_at + self.session.backend.poll_interval - time.monotonic()
                await asyncio.wait_for(self._room_may_be_free.wait(), max(remaining, 0))
            await asyncio.sleep(self._refused_at + self.spacing - time.monotonic())
            yield

    def note_refusal(self) -> None:
        self._refused_at = time.monotonic()
        self._room_may_be_free.clear()

    def note_job_ended(self) -> None:
        self._room_may_be_free.set()

    def close(self, *, close_backend: bool = True) -> None:
        for task in self._tasks.values():
            task.cancel()
        self.session.close(close_backend=close_backend)

    def _broadcast_trouble(self, trouble: str | None) -> None:
        self._trouble = trouble
        loop = asyncio.get_running_loop()
        for position, subscription in enumerate(self._subscriptions):
            # Writing to a task log blocks the loop for a moment, so spread them out.
            loop.call_later(position / 500, subscription.on_trouble, trouble)

    async def _listen(self, events: str) -> None:
        while True:
            try:
                await self._relay_markers(events)
            except HpcError:
                await asyncio.sleep(self.spacing * random.uniform(0.7, 1.3))
            except Exception:
                log.exception("Listening to %s failed, and starts again", events)
                await asyncio.sleep(QUERY_SPACING)

    async def _relay_markers(self, events: str) -> None:
        markers: Iterator[list[str]] | None = None

        def receive(backend: Backend) -> list[str]:
            nonlocal markers
            markers = markers or backend.markers(events)
            if (names := next(markers, None)) is None:
                raise Unreachable("The listener for job events has stopped.")
            return names

        await self._deliver(await self.session.call_once("listen", receive))
        # Whatever happened while nobody listened is in the job folders.
        await self._wake(list(self._subscriptions), {}, sweep=True)
        while True:
            await self._deliver(await self.session.call_once("listen", receive))

    async def _deliver(self, names: list[str]) -> None:
        async for name in in_turns(names, _PER_TURN):
            token = name.partition(".")[0]
            for subscription in self._by_token.get(token, ()):
                subscription.markers.append(name)
                subscription.wake.set()
            if token not in self._by_token:
                self._early_markers.setdefault(token, []).append(name)
                if len(self._early_markers) > _EARLY_TOKENS:
                    del self._early_markers[next(iter(self._early_markers))]

    async def _poll(self) -> None:
        last_query = float("-inf")
        next_round = time.monotonic() + self.session.backend.poll_interval
        while True:
            # A scheduler that does not answer is often overloaded, so hurry less and less.
            spacing = self.spacing * 2 ** min(self._failed_queries, 10)
            hurried_at = max(min(self._hurried.values(), default=float("inf")), last_query + spacing)
            if (wait := min(next_round, hurried_at) - time.monotonic()) > 0:
                self._schedule_changed.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._schedule_changed.wait(), wait)
                continue
            everyone = time.monotonic() >= next_round
            soon = time.monotonic() + 0.25
            due = [subscription for subscription, at in self._hurried.items() if at <= soon]
            for subscription in due:
                del self._hurried[subscription]
            await self._query(list(self._subscriptions) if everyone else due, sweep=everyone)
            last_query = time.monotonic()
            if everyone:
                next_round = last_query + self.session.backend.poll_interval * random.uniform(1, 1.1)

    async def _query(self, subscriptions: list[Subscription], *, sweep: bool) -> None:
        asked = [(one, refs) async for one in in_turns(subscriptions, _PER_TURN) if (refs := one.refs())]
        answers: dict[Subscription, dict[JobRef, list[JobInfo]]] = {}
        try:
            if asked:
                await self._ask(asked, answers)
                self._failed_queries = 0
            elif sweep:
                self.session.stop_waiting("query")
        except (*OUTAGES, RemoteError) as error:
            # No answer changes no state.
            self._failed_queries += 1
            self.session.note_failure("query", error)
        except Exception as error:
            log.exception("The scheduler query failed")
            self._failed_queries += 1
            self.session.note_failure(
                "query", Unreachable(f"The scheduler's reply could not be read: {error!r}")
            )
        await self._wake(subscriptions, answers, sweep=sweep)

    async def _ask(
        self,
        asked: list[tuple[Subscription, Sequence[JobRef]]],
        answers: dict[Subscription, dict[JobRef, list[JobInfo]]],
    ) -> None:
        refs = list({ref for _, own in asked for ref in own})
        try:
            rows = await self.session.call_once("query", lambda backend: backend.query(refs))
        except (*OUTAGES, RemoteError):
            raise
        except HpcError as error:
            # Something is wrong with one job, such as a sensor's id. Find which, and spare the rest.
            if middle := len(asked) // 2:
                await self._ask(asked[:middle], answers)
                await self._ask(asked[middle:], answers)
            else:
                asked[0][0].error = error
            return
        async for subscription, own in in_turns(asked, _PER_TURN):
            answers[subscription] = {ref: rows[ref] for ref in own if ref in rows}

    @staticmethod
    async def _wake(
        subscriptions: list[Subscription],
        answers: dict[Subscription, dict[JobRef, list[JobInfo]]],
        *,
        sweep: bool,
    ) -> None:
        async for subscription in in_turns(subscriptions, _WAKE_AT_ONCE, pause=0.01):
            subscription.rows = answers.get(subscription, subscription.rows)
            subscription.sweep |= sweep
            subscription.wake.set()


_watchers: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, Watcher]] = WeakKeyDictionary()


@asynccontextmanager
async def shared_watcher(read_access: Callable[[], Access]) -> AsyncIterator[Watcher]:
    """The running event loop's watcher for a connection. ``read_access`` may block."""
    watchers = _watchers.setdefault(asyncio.get_running_loop(), {})
    access = await asyncio.to_thread(read_access)
    if access.key not in watchers:
        # Opening connects nothing, so the loser of a race has cost nothing.
        backend = await asyncio.to_thread(access.open)
        if access.key not in watchers:
            watchers[access.key] = Watcher(Session(backend, access, read_access))
            watchers[access.key].closer = spawn_shared(_close_when_idle(watchers, access.key))
    watcher = watchers[access.key]
    watcher.users += 1
    try:
        yield watcher
    finally:
        watcher.users -= 1


async def _close_when_idle(watchers: dict[str, Watcher], key: str) -> None:
    """Also closes the watcher when its event loop ends, which cancels this task."""
    try:
        idle_checks = 0
        while idle_checks < 4:
            await asyncio.sleep(_LINGER_SECONDS / 4)
            idle_checks = 0 if watchers[key].users else idle_checks + 1
    finally:
        watchers.pop(key).close()
