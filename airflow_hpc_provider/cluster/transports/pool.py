"""Shares one SSH login among a transport's processes, whichever client makes it."""

from __future__ import annotations

import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from weakref import WeakSet

from airflow_hpc_provider.cluster.transports.base import Process, Transport
from airflow_hpc_provider.cluster.transports.bootstrap import BashProcess, Script, Streams
from airflow_hpc_provider.cluster.transports.settings import Settings
from airflow_hpc_provider.exceptions import AccessDenied, HpcError, Unreachable

# How long commands wait at full connections, with none getting in, before another login.
SESSION_PATIENCE = 2.0
MOST_CONNECTIONS = 8
_RECHECK_SECONDS = 0.25
_LONGEST_PAUSE = 4.0


class Dropped(Unreachable):
    """The server hung up before any credential was sent, as sshd does beyond MaxStartups."""


class Full(Unreachable):
    """The connection takes no more sessions (sshd's MaxSessions). The script has not started."""


class Gone(Unreachable):
    """The connection is dead. The script has not started, so it is safe to start it on another."""


class Connection(ABC):
    @abstractmethod
    def open(self) -> Streams:
        """Runs the loader. ``Full`` or ``Gone`` is raised here, or is the failure of the streams."""

    @abstractmethod
    def close(self) -> None: ...


class PooledTransport(Transport):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._changed = threading.Condition()
        self._connections: list[Connection] = []
        self._processes: WeakSet[Process] = WeakSet()
        self._last_progress = 0.0
        self._closing = threading.Event()
        self._one_login = threading.Lock()
        self._login_failure: HpcError | None = None

    @abstractmethod
    def _connect(self, *, others_are_full: bool) -> Connection: ...

    def start(self, script: str, *, login: bool = False) -> Process:
        prepared = Script(script, login=login)
        closing, began = self._closing, time.monotonic()
        fresh = None
        while not closing.is_set():
            with self._changed:
                tried = list(self._connections)
            for connection in tried:
                try:
                    return self._run(connection, prepared)
                except Full:
                    continue
                except Gone:
                    self._discard(connection)
            if fresh and fresh not in self._connections:
                raise Unreachable(f"Lost the connection to {self._settings.host} just after the login.")
            if not self._wait_for_session(began):
                fresh = self._add_connection(tried, closing)
        raise Unreachable(f"The connection to {self._settings.host} was closed.")

    def close(self) -> None:
        with self._changed:
            connections, self._connections = self._connections, []
            processes = list(self._processes)
            self._closing.set()
            self._closing = threading.Event()
            self._changed.notify_all()
        for process in processes:
            process.close()
        for connection in connections:
            connection.close()

    def _run(self, connection: Connection, script: Script) -> Process:
        process = BashProcess(connection.open(), script, self._settings.host)
        process.on_close = self._announce_free_session
        with self._changed:
            self._processes.add(process)
            self._last_progress = time.monotonic()
            self._connections.sort(key=lambda other: other is not connection)
        return process

    def _announce_free_session(self) -> None:
        with self._changed:
            self._changed.notify()

    def _wait_for_session(self, began: float) -> bool:
        with self._changed:
            patient = time.monotonic() - max(began, self._last_progress) < SESSION_PATIENCE
            if not self._connections or not patient:
                return False
            self._changed.wait(_RECHECK_SECONDS)
            return True

    def _discard(self, connection: Connection) -> None:
        with self._changed:
            if connection not in self._connections:
                return
            self._connections.remove(connection)
        connection.close()

    def _add_connection(self, tried: list[Connection], closing: threading.Event) -> Connection | None:
        """None if another thread has just done so. Threads that queued behind a failure do not repeat it."""
        earlier = self._login_failure
        with self._one_login:
            if (failure := self._login_failure) and failure is not earlier:
                raise type(failure)(str(failure))
            with self._changed:
                if closing.is_set() or any(other not in tried for other in self._connections):
                    return None
            try:
                connection = self._log_in(closing)
            except HpcError as error:
                self._login_failure = None if closing.is_set() else error
                raise
            with self._changed:
                if not closing.is_set():
                    self._connections.insert(0, connection)
                    self._last_progress = time.monotonic()
                    self._changed.notify_all()
                    return connection
        connection.close()
        return None

    def _log_in(self, closing: threading.Event) -> Connection:
        busy = f"{self._settings.host} allows no more sessions (sshd's MaxSessions)"
        if (full := len(self._connections)) >= MOST_CONNECTIONS:
            raise Unreachable(f"{busy} on any of {full} connections.")
        try:
            return self._retry_drops(lambda: self._connect(others_are_full=bool(full)), closing)
        except AccessDenied as error:
            if full:
                raise Unreachable(f"{busy}, and refused another login.") from error
            raise

    def _retry_drops(self, attempt: Callable[[], Connection], closing: threading.Event) -> Connection:
        deadline = time.monotonic() + 4 * self._settings.conn_timeout
        longest = 0.25
        while True:
            try:
                return attempt()
            except Dropped as error:
                # Workers whose DAG seeds the ordinary generator would all come back in step.
                pause = random.SystemRandom().uniform(0, longest)
                if time.monotonic() + pause > deadline or closing.wait(pause):
                    raise Unreachable(
                        f"{error} The server may be overloaded (sshd's MaxStartups), or block this address."
                    ) from None
                longest = min(2 * longest, _LONGEST_PAUSE)
