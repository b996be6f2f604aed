"""
Gets from an account's own shell to a script in a clean bash, the same way on every transport.

Everything is sent at once on standard input: blank lines for a start-up file that reads some, bootstrap.sh,
then the script. A random token on each output stream ends the banners. On standard error it later brings the
exit status, so a status can only have come from the script.
"""

from __future__ import annotations

import re
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from importlib.resources import files

from airflow_hpc_provider.cluster.transports.base import Process
from airflow_hpc_provider.exceptions import HpcError, InvalidArgument, RemoteError, Unreachable

_LOADER = 'while read -r a n; do [ "$a" = "#hpc" ] && break; done; read -r -N "$n" a && eval "${a:1}"'
BASH_ARGUMENTS = ("bash", "--norc", "-c", _LOADER)
# One line, with no backslash or exclamation mark, reads the same in sh, csh, zsh and fish.
REMOTE_COMMAND = f"exec bash --norc -c '{_LOADER}'"

# 254 is sshd's status during maintenance (/etc/nologin) and bash's when it cannot fork; 255 is ssh's own.
OUTAGE_STATUS = 254
START_TIMEOUT = 120.0
ERROR_TAIL = 16 * 1024
_CHUNK = 4 * 1024 * 1024
_SPARE_LINES = 32
_ESCAPES = {byte: f"\\x{byte:02x}" for byte in range(256) if not 32 <= byte < 127 or chr(byte) in "'\\!"}


class Streams(ABC):
    """The raw streams of a command. Waiting too long raises ``TimeoutError``."""

    @abstractmethod
    def send(self, data: memoryview, timeout: float) -> int:
        """How many bytes went; 0 if nothing takes input any more."""

    @abstractmethod
    def close_input(self) -> None: ...

    @abstractmethod
    def receive(self, size: int, timeout: float) -> bytes:
        """Empty at the end, whatever its cause."""

    @abstractmethod
    def receive_errors(self) -> bytes:
        """Blocks. Empty at the end, whatever its cause."""

    @abstractmethod
    def failure(self, errors: str) -> HpcError | None:
        """Once the streams have ended: what went wrong with the connection, if anything did."""

    @abstractmethod
    def close(self, *, finished: bool) -> None:
        """Wakes every thread that waits on the streams."""


class Script:
    """What to send to run a script."""

    def __init__(self, text: str, *, login: bool) -> None:
        if "\0" in text:
            raise InvalidArgument("A shell script cannot hold a NUL character.")
        token = "hpc-" + secrets.token_hex(16)
        greet = f"printf {token}. >&2; printf {token}."
        script = _comment(f"unset hpc_script; {greet}; eval {_quote(text)}")
        loader = f'read -r -N {len(script)} hpc_script && eval "${{hpc_script:1}}"'
        bootstrap = _comment(
            f"hpc_token={token} hpc_login={'1' if login else ''} hpc_loader={_quote(loader)}; "
            f"eval {_bootstrap()}"
        )
        self.token = token.encode()
        self.payload = ("\n" * _SPARE_LINES + f"#hpc {len(bootstrap)}\n{bootstrap}{script}").encode()


class BashProcess(Process):
    """Takes over streams that run the loader, and returns once the script has started."""

    def __init__(self, streams: Streams, script: Script, where: str) -> None:
        self._streams = streams
        self._where = where
        self._greeting = script.token + b"."
        self._farewell = re.compile(script.token + rb":(\d+)\n")
        self._output = memoryview(b"")
        self._errors = b""
        self._last_heard = time.monotonic()
        self._status: int | None = None
        self._ended = threading.Event()
        self._closed = False
        self.on_close: Callable[[], None] = lambda: None
        threading.Thread(target=self._drain_errors, name="hpc-stderr", daemon=True).start()
        try:
            self._begin(script)
        except BaseException:
            self.close()
            raise

    def write(self, data: bytes, timeout: float) -> None:
        try:
            if self._send(data, timeout):
                return
        except TimeoutError:
            if not self._ended.is_set():
                raise self._silence(timeout) from None
        self.wait(timeout)
        raise BrokenPipeError(f"The script on {self._where} has ended.")

    def close_input(self) -> None:
        self._streams.close_input()

    def read(self, size: int, timeout: float) -> bytes:
        if not self._output:
            try:
                self._output = memoryview(self._streams.receive(_CHUNK, timeout))
            except TimeoutError:
                raise self._silence(timeout) from None
        if self._closed:
            raise self._loss()
        if not self._output:
            self.wait(timeout)  # Output that was cut short must not look complete.
        data, self._output = self._output[:size], self._output[size:]
        return bytes(data)

    def wait(self, timeout: float) -> tuple[int, str]:
        began = time.monotonic()
        while not self._ended.wait(max(began, self._last_heard) + timeout - time.monotonic()):
            if time.monotonic() >= self._last_heard + timeout:
                raise self._silence(timeout)
        if self._status is None:
            raise self._loss()
        return self._status, self._error_text()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._streams.close(finished=self._status is not None)
            self.on_close()

    def _send(self, data: bytes, timeout: float) -> bool:
        rest = memoryview(data)
        while rest:
            if self._ended.is_set() or not (sent := self._streams.send(rest, timeout)):
                return False
            rest = rest[sent:]
        return True

    def _begin(self, script: Script) -> None:
        banner = b""
        try:
            self._send(script.payload, START_TIMEOUT)
            while chunk := self._streams.receive(_CHUNK, START_TIMEOUT):
                banner, greeted, output = (banner[-ERROR_TAIL:] + chunk).partition(self._greeting)
                if greeted:
                    self._output = memoryview(output)
                    return
        except TimeoutError:
            raise Unreachable(
                f"bash did not start on {self._where} within {START_TIMEOUT:g} s. It may be overloaded, "
                "or a start-up file such as ~/.bashrc may be waiting for input or starting another shell. "
                f"{self._error_text()}".strip()
            ) from None
        self._ended.wait(START_TIMEOUT)
        if self._closed:
            raise self._loss()
        said = (banner.decode(errors="replace") + self._error_text()).strip()[-2000:]
        raise self._streams.failure(self._error_text()) or RemoteError(
            f"Could not start bash on {self._where}. The account needs bash 4.2 or later on its PATH, "
            f"and start-up files that let a command run. It said: {said or 'nothing'}"
        )

    def _drain_errors(self) -> None:
        try:
            while chunk := self._streams.receive_errors():
                if self._status is None:
                    self._hear(chunk)
        finally:
            self._ended.set()

    def _hear(self, chunk: bytes) -> None:
        self._last_heard = time.monotonic()
        errors = (self._errors + chunk).rpartition(self._greeting)[2]
        if farewell := self._farewell.search(errors):
            self._errors = errors[: farewell.start()][-ERROR_TAIL:]
            self._status = int(farewell[1])
            self._ended.set()
        else:
            self._errors = errors[-2 * ERROR_TAIL :]

    def _error_text(self) -> str:
        return self._errors.decode(errors="replace")

    def _silence(self, timeout: float) -> Unreachable:
        return Unreachable(f"No answer from {self._where} for {timeout:g} s.")

    def _loss(self) -> Unreachable:
        if self._closed:
            return Unreachable(f"The command on {self._where} was closed.")
        return Unreachable(f"Lost the connection to {self._where}, or its shell was killed, in mid-command.")


def _quote(text: str) -> str:
    """A bash word of printable ASCII, so that its length is the same in every locale."""
    return "$'" + text.encode(errors="surrogateescape").decode("latin-1").translate(_ESCAPES) + "'"


def _comment(code: str) -> str:
    """The loaders drop the ``#``. Any other shell that a start-up file leaves reading this runs nothing."""
    return f"#{code}\n"


@cache
def _bootstrap() -> str:
    source = files(__package__).joinpath("bootstrap.sh").read_text()
    return _quote(re.sub(r"(?m)^ *(#.*\n)?", "", source))
