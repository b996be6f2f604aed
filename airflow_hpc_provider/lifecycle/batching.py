"""Many callers, one round trip."""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, Generic, TypeVar

from airflow_hpc_provider.exceptions import AccessDenied, CannotRun, Unreachable

Item = TypeVar("Item")
Result = TypeVar("Result")

OUTAGES = (Unreachable, AccessDenied, CannotRun)
"""Errors that say nothing about any one job."""

# Callers of one round trip wake in one turn of the event loop, which must stay short.
_CALLERS_PER_TRIP = 200


def spawn_shared(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Airflow routes logs by context, and shared work belongs to no task's log."""
    return asyncio.create_task(work, context=contextvars.Context())


async def in_turns(items: Iterable[Item], per_turn: int, pause: float = 0) -> AsyncIterator[Item]:
    """Lets the event loop do other work after every so many items."""
    for position, item in enumerate(items, 1):
        yield item
        if position % per_turn == 0:
            await asyncio.sleep(pause)


class Batcher(Generic[Item, Result]):
    """Gathers the requests that arrive while one is under way, and sends them together."""

    def __init__(self, send: Callable[[list[Item]], Awaitable[Sequence[Result] | None]]) -> None:
        self._send = send
        self._waiting: deque[tuple[Sequence[Item], asyncio.Future[list[Result]]]] = deque()
        self._sender: asyncio.Task[None] | None = None

    async def __call__(self, items: Sequence[Item]) -> list[Result]:
        if not items:
            return []
        reply: asyncio.Future[list[Result]] = asyncio.get_running_loop().create_future()
        self._waiting.append((items, reply))
        if self._sender is None or self._sender.done():
            self._sender = spawn_shared(self._drain())
        return await reply

    def close(self) -> None:
        if self._sender:
            self._sender.cancel()

    async def _drain(self) -> None:
        while self._waiting:
            await self._serve(
                [self._waiting.popleft() for _ in range(min(len(self._waiting), _CALLERS_PER_TRIP))]
            )

    async def _serve(self, callers: list[tuple[Sequence[Item], asyncio.Future[list[Result]]]]) -> None:
        try:
            results = list(await self._send([item for items, _ in callers for item in items]) or ())
        except Exception as error:
            for caller in callers:
                if not isinstance(error, OUTAGES) and len(callers) > 1:
                    # One job's full disk or bad id is not its neighbours' problem.
                    await self._serve([caller])
                elif not caller[1].done():
                    caller[1].set_exception(error)
            return
        position = 0
        for items, reply in callers:
            if not reply.done():
                reply.set_result(results[position : position + len(items)])
            position += len(items)
