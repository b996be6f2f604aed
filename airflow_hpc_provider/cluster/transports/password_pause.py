"""Keeps a refused password from being sent again, by any of Airflow's processes on this machine."""

from __future__ import annotations

import fcntl
import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PAUSE_SECONDS = 15 * 60
# Longer than PAM delays a refusal. Past that, the holder may be the thread that a kill has interrupted.
_TURN_SECONDS = 10


class PasswordPause:
    """Where the home folder cannot be written, it holds for this process alone."""

    def __init__(self, account: str, password: str) -> None:
        # Enough to notice a corrected password, and too little to check guesses against.
        hint = hashlib.sha256(f"{account} {password}".encode()).hexdigest()[:4]
        self.file = Path.home() / ".cache/airflow-hpc" / f"{account}.{hint}.refused"
        self._refused_at = 0.0

    def begin(self) -> None:
        self._refused_at = time.time()
        with suppress(OSError):
            self.file.touch(0o600)

    @property
    def is_on(self) -> bool:
        refused_at = self._refused_at
        with suppress(OSError):
            refused_at = max(refused_at, self.file.stat().st_mtime)
        return time.time() - refused_at < _PAUSE_SECONDS

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Tasks that start together wait to learn how the first one fared."""
        with ExitStack() as held:
            with suppress(OSError):
                self.file.parent.mkdir(0o700, parents=True, exist_ok=True)
                lock = held.enter_context(self.file.with_suffix(".lock").open("a"))
                deadline = time.monotonic() + _TURN_SECONDS
                while time.monotonic() < deadline:
                    with suppress(BlockingIOError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.02)
            yield
