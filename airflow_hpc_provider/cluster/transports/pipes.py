"""The streams of a child process."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from airflow_hpc_provider.cluster.transports.bootstrap import Streams
from airflow_hpc_provider.exceptions import HpcError

_PIPE_CHUNK = 256 * 1024


def environment_without_airflow() -> dict[str, str]:
    """Airflow's variables hold secrets, and sbatch would export them to the job."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "_AIRFLOW"))}


def hang_up(child: subprocess.Popen[bytes], signal_number: int = signal.SIGHUP) -> None:
    """Signals the group of a child that has its own session, and reaps the child without waiting for it."""
    if child.poll() is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal_number)
    reap(child)


def reap(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        threading.Thread(target=child.wait, name="hpc-reaper", daemon=True).start()


class _Pipe:
    """One end of a pipe, which one thread may close while another waits on it."""

    def __init__(self, file: IO[bytes] | None, event: int) -> None:
        assert file is not None
        self._file = file
        self._in_use = threading.Lock()
        self._closing = threading.Lock()
        alarm, trigger = os.pipe()
        self._alarm, self._trigger = open(alarm, "rb", 0), open(trigger, "wb", 0)  # noqa: SIM115
        os.set_blocking(file.fileno(), False)
        # select() cannot take descriptors above 1,023.
        self._poll = select.poll()
        self._poll.register(file, event)
        self._poll.register(alarm, select.POLLIN)

    def read(self, size: int, timeout: float | None) -> bytes:
        with self._ready(timeout) as ready:
            return os.read(self._file.fileno(), min(size, _PIPE_CHUNK)) if ready else b""

    def write(self, data: memoryview, timeout: float) -> int:
        with self._ready(timeout) as ready, suppress(BrokenPipeError):
            if ready:
                return os.write(self._file.fileno(), data)
        return 0

    def close(self) -> None:
        with self._closing:
            self._trigger.close()
            with self._in_use:
                self._file.close()
                self._alarm.close()

    @contextmanager
    def _ready(self, timeout: float | None) -> Iterator[bool]:
        with self._in_use:
            milliseconds = None if timeout is None else min(max(timeout, 0) * 1000, 2**31 - 1)
            if not self._trigger.closed and not self._poll.poll(milliseconds):
                raise TimeoutError
            yield not self._trigger.closed


class ChildStreams(Streams):
    """The child has its own session: no terminal to prompt on, and no signals meant for Airflow."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self.child = subprocess.Popen(
            arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env=environment,
            start_new_session=True,
        )
        self._input = _Pipe(self.child.stdin, select.POLLOUT)
        self._output = _Pipe(self.child.stdout, select.POLLIN)
        self._errors = _Pipe(self.child.stderr, select.POLLIN)

    def send(self, data: memoryview, timeout: float) -> int:
        return self._input.write(data, timeout)

    def close_input(self) -> None:
        self._input.close()

    def receive(self, size: int, timeout: float) -> bytes:
        return self._output.read(size, timeout)

    def receive_errors(self) -> bytes:
        return self._errors.read(_PIPE_CHUNK, None)

    def failure(self, errors: str) -> HpcError | None:
        return None

    def close(self, *, finished: bool) -> None:
        # What a finished script left in the background is meant to live on.
        (reap if finished else hang_up)(self.child)
        for pipe in (self._input, self._output, self._errors):
            pipe.close()
