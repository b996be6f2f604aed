"""paramiko's protocol engine, fitted for shared, long-lived connections and bulk data."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import paramiko
from paramiko.common import cMSG_CHANNEL_CLOSE, cMSG_CHANNEL_REQUEST, cMSG_CHANNEL_WINDOW_ADJUST

from airflow_hpc_provider.cluster.transports.settings import Settings

_WINDOW = 16 * 1024 * 1024
_PACKET = 128 * 1024
_READ_AHEAD = 512 * 1024
_FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")

# paramiko logs a traceback for each dropped connection. Whatever matters is raised instead.
_LOG = logging.getLogger(f"{__name__}.paramiko")
_LOG.setLevel(logging.CRITICAL)


class Wire:
    """The socket under a session. Left alone, paramiko waits for ever on a peer that takes nothing."""

    def __init__(self, link: socket.socket | paramiko.Channel, patience: float) -> None:
        self._link = link
        self._patience = patience
        self._received = b""
        self._position = 0
        self._closed = False
        self.last_heard = time.monotonic()
        self.caller = threading.local()

    def send(self, data: bytes) -> int:
        deadline = time.monotonic() + getattr(self.caller, "timeout", self._patience)
        while not self._closed and time.monotonic() < deadline:
            with suppress(TimeoutError):
                return self._link.send(data)
        self.close()  # Half a packet may have gone.
        raise ConnectionAbortedError

    def recv(self, size: int) -> bytes:
        if self._position >= len(self._received):
            self._received, self._position = self._link.recv(_READ_AHEAD), 0
            self.last_heard = time.monotonic()
        data = self._received[self._position : self._position + size]
        self._position += len(data)
        return data

    def settimeout(self, timeout: float) -> None:
        self._link.settimeout(timeout)

    def close(self) -> None:
        self._closed = True
        with suppress(OSError, EOFError, paramiko.SSHException):
            if isinstance(self._link, socket.socket):
                self._link.shutdown(socket.SHUT_RDWR)
        with suppress(OSError, EOFError, paramiko.SSHException):
            self._link.close()


class _Outbox:
    """
    Stands between a channel and its session, and marks the channel's messages.

    In paramiko a channel's close can overtake another thread's last message on it, and sshd then ends the
    whole connection. The mark lets the session drop the late message.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.is_closed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def _send_user_message(self, message: Any) -> None:
        message.outbox = self
        self._session._send_user_message(message)


def _send_on(channel: paramiko.Channel, message: paramiko.Message) -> None:
    outbox: Any = channel.transport
    outbox._send_user_message(message)


class Session(paramiko.Transport):
    auth_timeout: float

    def __init__(
        self,
        link: socket.socket | paramiko.Channel,
        settings: Settings,
        order_host_keys: Callable[[Sequence[str]], tuple[str, ...]],
    ) -> None:
        timeout = settings.conn_timeout
        self.wire = Wire(link, timeout)
        self.farewell = ""
        self._held_back: list[paramiko.Message] = []
        self._order_host_keys = order_host_keys
        wire: Any = self.wire
        super().__init__(
            wire,
            default_window_size=_WINDOW,
            default_max_packet_size=_PACKET,
            disabled_algorithms=settings.disabled_algorithms,
        )
        self.set_log_channel(_LOG.name)
        self.banner_timeout = self.handshake_timeout = self.auth_timeout = self.channel_timeout = timeout
        options = self.get_security_options()
        fastest_first = sorted(options.ciphers, key=lambda cipher: cipher not in _FAST_CIPHERS)
        options.ciphers = [cipher for cipher in settings.ciphers or fastest_first if cipher in fastest_first]

    @property
    def preferred_keys(self) -> tuple[str, ...]:
        return self._order_host_keys(super().preferred_keys)

    def open_channel(self, *arguments: Any, **options: Any) -> paramiko.Channel:
        channel = super().open_channel(*arguments, **options)
        channel.transport = _Outbox(self)  # type: ignore[assignment]
        return channel

    def execute(self, channel: paramiko.Channel, command: str) -> None:
        """``exec_command`` waits a round trip, with no timeout. A refusal closes the channel."""
        message = paramiko.Message()
        message.add_byte(cMSG_CHANNEL_REQUEST)
        message.add_int(channel.remote_chanid)
        message.add_string("exec")
        message.add_boolean(True)
        message.add_string(command)
        _send_on(channel, message)

    def acknowledge(self, channel: paramiko.Channel, size: int) -> None:
        """Lets the server send as much again as was taken from a channel's buffers."""
        if credit := channel._check_add_window(size):  # type: ignore[attr-defined]
            message = paramiko.Message()
            message.add_byte(cMSG_CHANNEL_WINDOW_ADJUST)
            message.add_int(channel.remote_chanid)
            message.add_int(credit)
            _send_on(channel, message)

    def _send_user_message(self, message: paramiko.Message) -> None:
        """
        Holds back the reading thread's replies during a change of keys, which comes every 512 MB.

        paramiko would have that thread wait for the exchange that only it can finish, then drop the session.
        """
        if threading.current_thread() is self and not self.clear_to_send.is_set():
            self._held_back.append(message)
        else:
            super()._send_user_message(message)  # type: ignore[misc]

    def _send_message(self, message: paramiko.Message) -> None:
        # paramiko holds a lock around this for every message of a channel.
        if outbox := getattr(message, "outbox", None):
            if outbox.is_closed:
                return
            outbox.is_closed = message.asbytes().startswith(cMSG_CHANNEL_CLOSE)
        super()._send_message(message)  # type: ignore[misc]

    def _parse_newkeys(self, message: paramiko.Message) -> None:
        super()._parse_newkeys(message)  # type: ignore[misc]
        held_back, self._held_back = self._held_back, []
        for reply in held_back:
            self._send_user_message(reply)

    def _parse_disconnect(self, message: paramiko.Message) -> None:
        message.get_int()
        self.farewell = message.get_string().decode(errors="replace")
