"""Runs scripts over paramiko, as channels of one shared connection."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

import paramiko
from paramiko.buffered_pipe import BufferedPipe, PipeTimeout

from airflow_hpc_provider.cluster.transports.bootstrap import OUTAGE_STATUS, REMOTE_COMMAND, Streams
from airflow_hpc_provider.cluster.transports.credentials import Credentials
from airflow_hpc_provider.cluster.transports.pool import Connection, Full, Gone, PooledTransport
from airflow_hpc_provider.cluster.transports.settings import Settings
from airflow_hpc_provider.cluster.transports.ssh_session import Session
from airflow_hpc_provider.cluster.transports.ssh_tunnel import SSH_ERRORS, Tunnel
from airflow_hpc_provider.exceptions import HpcError, Unreachable

_ERROR_CHUNK = 1024 * 1024


class ParamikoTransport(PooledTransport):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._credentials = Credentials(settings)

    def _connect(self, *, others_are_full: bool) -> Connection:
        return _Connection(Tunnel(self._settings, self._credentials), self._settings)


class _Connection(Connection):
    def __init__(self, tunnel: Tunnel, settings: Settings) -> None:
        self._tunnel = tunnel
        self._settings = settings

    def open(self) -> Streams:
        session = self._tunnel.session
        try:
            channel = session.open_session()
            session.execute(channel, REMOTE_COMMAND)
        except paramiko.SSHException as error:
            # A refusal, or a reply stuck behind a large transfer, is no reason to end the other commands.
            heard = time.monotonic() - session.wire.last_heard < self._settings.conn_timeout / 2
            raise (Full if heard and session.is_active() else Gone)(str(error)) from error
        except SSH_ERRORS as error:
            raise Gone(str(error)) from error
        return _ChannelStreams(session, channel, self._settings.host)

    def close(self) -> None:
        self._tunnel.close()


class _ChannelStreams(Streams):
    def __init__(self, session: Session, channel: paramiko.Channel, host: str) -> None:
        self._session = session
        self._channel = channel
        self._host = host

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
        if 0 <= self._channel.exit_status < OUTAGE_STATUS:
            return None
        return Unreachable(f"Lost the connection to {self._host} while starting bash. {errors}".strip())

    def close(self, *, finished: bool) -> None:
        self._channel.in_buffer.close()
        self._channel.in_stderr_buffer.close()
        # Telling the server can block on a stalled connection.
        threading.Thread(target=self._release, name="hpc-close", daemon=True).start()

    def _release(self) -> None:
        with suppress(*SSH_ERRORS):
            self._channel.close()
