"""Runs scripts over paramiko, as channels of one shared connection."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import paramiko
from paramiko.buffered_pipe import BufferedPipe, PipeTimeout

from airflow_hpc_provider.cluster.transports.base import Process, Transport
from airflow_hpc_provider.cluster.transports.bootstrap import REMOTE_COMMAND, BashProcess, Script, Streams
from airflow_hpc_provider.cluster.transports.credentials import Credentials
from airflow_hpc_provider.cluster.transports.logins import SESSION_PATIENCE, LoginGate, retry_drops
from airflow_hpc_provider.cluster.transports.settings import Settings
from airflow_hpc_provider.cluster.transports.ssh_connection import SSH_ERRORS, Connection
from airflow_hpc_provider.cluster.transports.ssh_session import Session
from airflow_hpc_provider.exceptions import HpcError, Unreachable

_ERROR_CHUNK = 1024 * 1024
_RECHECK_SECONDS = 0.5


class ParamikoTransport(Transport):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._credentials = Credentials(settings)
        self._gate = LoginGate()
        self._changed = threading.Condition()
        self._connections: list[Connection] = []
        self._last_opened = 0.0
        self._closing = threading.Event()

    def start(self, script: str, *, login: bool = False) -> Process:
        prepared = Script(script, login=login)
        session, channel = self._open_channel()
        streams = _ChannelStreams(session, channel, self._settings.host, self._announce_free_session)
        with suppress(*SSH_ERRORS):  # The streams will show the loss.
            session.execute(channel, REMOTE_COMMAND)
        return BashProcess(streams, prepared, self._settings.host)

    def close(self) -> None:
        with self._changed:
            connections, self._connections = self._connections, []
            self._closing.set()
            self._closing = threading.Event()
            self._changed.notify_all()
        for connection in connections:
            connection.close()

    def _open_channel(self) -> tuple[Session, paramiko.Channel]:
        """Full connections (sshd's MaxSessions) are waited for while their queue moves; then one is added."""
        closing, began = self._closing, time.monotonic()
        while not closing.is_set():
            tried = list(self._connections)
            for connection in tried:
                if channel := self._try_channel(connection):
                    return connection.session, channel
            with self._changed:
                waited = time.monotonic() - max(began, self._last_opened)
                if self._connections and waited < SESSION_PATIENCE:
                    self._changed.wait(_RECHECK_SECONDS)
                    continue
            with self._gate.turn():
                if closing.is_set() or any(connection not in tried for connection in self._connections):
                    continue
                return self._add_connection(closing)
        raise Unreachable(f"The connection to {self._settings.host} was closed.")

    def _add_connection(self, closing: threading.Event) -> tuple[Session, paramiko.Channel]:
        settings = self._settings
        connection = retry_drops(
            lambda: Connection(settings, self._credentials), settings.conn_timeout, closing
        )
        channel = self._try_channel(connection)
        with self._changed:
            if channel and not closing.is_set():
                self._connections.insert(0, connection)
                self._changed.notify_all()
                return connection.session, channel
        connection.close()
        raise Unreachable(f"Logged in to {settings.host}, but could not open a session to run commands in.")

    def _try_channel(self, connection: Connection) -> paramiko.Channel | None:
        """None if the connection is full, or dead; a dead one is dropped."""
        began = time.monotonic()
        try:
            channel = connection.session.open_session()
        except SSH_ERRORS as error:
            silent = time.monotonic() - began >= self._settings.conn_timeout
            if silent or not connection.session.is_active() or not isinstance(error, paramiko.SSHException):
                with self._changed:
                    self._connections = [other for other in self._connections if other is not connection]
                connection.close()
            return None
        with self._changed:
            self._last_opened = time.monotonic()
            self._connections.sort(key=lambda other: other is not connection)
        return channel

    def _announce_free_session(self) -> None:
        with self._changed:
            self._changed.notify()


class _ChannelStreams(Streams):
    def __init__(
        self, session: Session, channel: paramiko.Channel, host: str, on_release: Callable[[], None]
    ) -> None:
        self._session = session
        self._channel = channel
        self._host = host
        self._on_release = on_release

    def send(self, data: memoryview, timeout: float) -> int:
        # The channel's one timeout belongs to the writer; readers wait on the buffers.
        self._channel.settimeout(timeout)
        self._session.wire.caller.timeout = max(timeout, 1)
        try:
            return self._channel.send(bytes(data[: self._channel.out_max_packet_size]))
        except TimeoutError:
            raise
        except SSH_ERRORS:
            return 0
        finally:
            del self._session.wire.caller.timeout

    def close_input(self) -> None:
        with suppress(*SSH_ERRORS):
            self._channel.shutdown_write()

    def receive(self, size: int, timeout: float) -> bytes:
        return self._take(self._channel.in_buffer, size, timeout)

    def receive_errors(self) -> bytes:
        return self._take(self._channel.in_stderr_buffer, _ERROR_CHUNK, None)

    def _take(self, buffer: BufferedPipe[bytes], size: int, timeout: float | None) -> bytes:
        try:
            data = buffer.read(size, timeout)
        except PipeTimeout:
            raise TimeoutError from None
        with suppress(*SSH_ERRORS):
            self._session.acknowledge(self._channel, len(data))
        return data

    def failure(self, errors: str) -> HpcError | None:
        # The streams end a moment before a dying session says so, or a live one sends the shell's status.
        self._channel.status_event.wait(self._session.auth_timeout)
        if self._channel.exit_status >= 0:
            return None
        return Unreachable(f"Lost the connection to {self._host} before bash started. {errors}".strip())

    def close(self, *, finished: bool) -> None:
        self._channel.in_buffer.close()
        self._channel.in_stderr_buffer.close()
        # Telling the server can block on a stalled connection.
        threading.Thread(target=self._release, name="hpc-close", daemon=True).start()

    def _release(self) -> None:
        with suppress(*SSH_ERRORS):
            self._channel.close()
        self._on_release()
