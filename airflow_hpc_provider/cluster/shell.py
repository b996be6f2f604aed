"""Shells that stay open, so that a request costs one round trip and no new login profile."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from typing import NamedTuple

from airflow_hpc_provider.cluster.transports.base import Process
from airflow_hpc_provider.exceptions import CannotRun, RemoteError, Unreachable

# Each request runs in a subshell. Its output is followed by a boundary, its status and its errors.
_SERVE = r"""
while read -r hpc_length && LC_ALL=C read -rN "$hpc_length" hpc_request; do
  { hpc_errors=$(eval "$hpc_request" 2>&1 >&3 3>&- </dev/null); } 3>&1
  printf '\0%s %d %s\0%s\n' BOUNDARY "$?" "${hpc_errors:${#hpc_errors} > 20000 ? -20000 : 0}" BOUNDARY
done
"""


class RawReply(NamedTuple):
    stdout: bytes
    stderr: str
    status: int


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def decode(data: bytes) -> str:
    """File names need not be UTF-8, and must survive the way back."""
    return data.decode(errors="surrogateescape")


class ShellPool:
    def __init__(self, start: Callable[[str], Process], preamble: str, size: int) -> None:
        self._start = start
        self._boundary = secrets.token_hex(8)
        self._script = preamble + _SERVE.replace("BOUNDARY", self._boundary)
        self._idle: list[Process] = []
        # sshd allows ten sessions on a connection.
        self._room = threading.Semaphore(size)

    def run(self, script: str, timeout: float) -> RawReply:
        """``timeout`` bounds silence. Requests must be safe to repeat, as an idle shell may have died."""
        with self._room:
            try:
                idle = self._idle.pop()
            except IndexError:
                return self._ask(self._new_shell(), script, timeout)
            try:
                return self._ask(idle, script, timeout)
            except Unreachable:
                self.close()
                return self._ask(self._new_shell(), script, timeout)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for process in idle:
            process.close()

    def _new_shell(self) -> Process:
        try:
            return self._start(self._script)
        except RemoteError as error:
            raise CannotRun(str(error)) from error

    def _ask(self, process: Process, script: str, timeout: float) -> RawReply:
        boundary, request, reply = b"\0" + self._boundary.encode(), encode(script), bytearray()
        try:
            try:
                process.write(b"%d\n%b" % (len(request), request), timeout)
            except BrokenPipeError:
                raise _ended(process, timeout) from None
            while not reply.endswith(boundary + b"\n"):
                if not (data := process.read(1 << 20, timeout)):
                    raise _ended(process, timeout)
                reply += data
        except BaseException:
            process.close()
            raise
        self._idle.append(process)
        stdout, trailer, _ = bytes(reply).rsplit(boundary, 2)
        status, _, stderr = trailer[1:].decode(errors="replace").partition(" ")
        return RawReply(stdout, stderr, int(status))


def _ended(process: Process, timeout: float) -> Unreachable:
    status, stderr = process.wait(timeout)
    return Unreachable(f"The shell on the cluster ended with status {status}. {stderr.strip()}".strip())
