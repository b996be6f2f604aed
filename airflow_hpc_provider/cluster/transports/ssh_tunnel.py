"""One logged-in paramiko session, with the jump hosts and proxy command under it."""

from __future__ import annotations

import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress

import paramiko
from paramiko.ssh_exception import IncompatiblePeer

from airflow_hpc_provider.cluster.transports.credentials import Credentials
from airflow_hpc_provider.cluster.transports.host_trust import HostTrust
from airflow_hpc_provider.cluster.transports.pipes import hang_up
from airflow_hpc_provider.cluster.transports.pool import Dropped
from airflow_hpc_provider.cluster.transports.settings import Settings
from airflow_hpc_provider.cluster.transports.ssh_config import Hop, find_route
from airflow_hpc_provider.cluster.transports.ssh_messages import explain_ssh
from airflow_hpc_provider.cluster.transports.ssh_session import Session
from airflow_hpc_provider.exceptions import HpcError, InvalidArgument, Unreachable

SSH_ERRORS = (paramiko.SSHException, OSError, EOFError)
_KEEPALIVE_SECONDS = 30


class Tunnel:
    def __init__(self, settings: Settings, credentials: Credentials) -> None:
        self._settings = settings
        self._timeout = settings.conn_timeout
        self._resources = ExitStack()
        self._sessions: list[Session] = []
        self._proxy: _Proxy | None = None
        route = find_route(settings)
        try:
            for hop in route:
                is_target = hop is route[-1]
                session = self._greet(hop, HostTrust(hop, settings, is_target=is_target))
                credentials.log_in(session, hop, is_target=is_target)
                session.set_keepalive(_KEEPALIVE_SECONDS)
        except BaseException:
            self.close()
            raise
        self.session = self._sessions[-1]

    def close(self) -> None:
        # Nearest first: with the socket gone, nothing further along can block on sending.
        for session in self._sessions:
            session.wire.close()
            session.close()
        self._resources.close()

    def _greet(self, hop: Hop, trust: HostTrust) -> Session:
        session = Session(self._reach(hop), self._settings, trust.order)
        self._sessions.append(session)
        began = time.monotonic()
        try:
            session.start_client(timeout=self._timeout)
            key = session.get_remote_server_key()
        except IncompatiblePeer as error:
            raise InvalidArgument(
                f"paramiko shares no algorithm with {hop} ({error}). Check the connection's ciphers and "
                "disabled_algorithms, or set transport to 'openssh'."
            ) from None
        except SSH_ERRORS as error:
            if time.monotonic() - began >= self._timeout:
                raise Unreachable(f"{hop} gave no SSH greeting within {self._timeout:g} s.") from None
            failure = self._proxy and len(self._sessions) == 1 and self._proxy.failure(hop)
            raise failure or Dropped(f"{hop} hung up before the login.") from error
        trust.verify(key)
        return session

    def _reach(self, hop: Hop) -> socket.socket | paramiko.Channel:
        try:
            if self._sessions:
                return self._sessions[-1].open_channel("direct-tcpip", (hop.host, hop.port), ("127.0.0.1", 0))
            if hop.proxy_command:
                self._proxy = _Proxy(hop.proxy_command, self._resources)
                return self._proxy.link
            link = socket.create_connection((hop.host, hop.port), self._timeout)
            self._resources.enter_context(link)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except ConnectionResetError as error:
            raise Dropped(f"{hop} hung up before the login.") from error
        except (*SSH_ERRORS, UnicodeError) as error:
            origin = " from the jump host" if self._sessions else ""
            raise Unreachable(f"Could not connect to {hop}{origin}: {error}") from error
        return link


class _Proxy:
    """A ProxyCommand on a socket pair. paramiko's own uses select(), which fails above descriptor 1,023."""

    def __init__(self, command: str, resources: ExitStack) -> None:
        self._errors = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.link, far_end = socket.socketpair()
        resources.enter_context(self.link)
        with far_end:
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", command],
                stdin=far_end.fileno(),
                stdout=far_end.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )
        resources.callback(hang_up, self._child, signal.SIGTERM)

    def failure(self, hop: Hop) -> HpcError | None:
        with suppress(subprocess.TimeoutExpired):
            if self._child.wait(1):
                self._errors.seek(0)
                return explain_ssh(self._errors.read().decode(errors="replace"), f"{hop} by its ProxyCommand")
        return None
