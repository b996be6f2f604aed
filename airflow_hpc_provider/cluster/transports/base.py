"""A transport runs bash somewhere, with streams attached, and does nothing else."""

from __future__ import annotations

from abc import ABC, abstractmethod


class Process(ABC):
    """Every method raises ``Unreachable`` if the connection is lost, or silent for ``timeout`` seconds."""

    @abstractmethod
    def write(self, data: bytes, timeout: float) -> None:
        """Send all of ``data``. Raises ``BrokenPipeError`` if the script has ended."""

    @abstractmethod
    def close_input(self) -> None: ...

    @abstractmethod
    def read(self, size: int, timeout: float) -> bytes:
        """Between 1 and ``size`` bytes of the script's standard output; empty once it has ended."""

    @abstractmethod
    def wait(self, timeout: float) -> tuple[int, str]:
        """The exit status and the end of standard error. A lost connection is never a status."""

    @abstractmethod
    def close(self) -> None:
        """Never raises. Safe to repeat, and wakes a thread that is blocked in ``read``."""


class Transport(ABC):
    """Connects when first used, and again after a loss. Safe to share between threads."""

    @abstractmethod
    def start(self, script: str, *, login: bool = False) -> Process:
        """
        Run ``script`` in bash, in the home folder, whatever the account's own shell is.

        The script appears on no command line. Its streams carry nothing that a profile or banner printed.
        With ``login`` it has the environment of a login shell.

        Raises ``Unreachable``, or ``AccessDenied`` for a refused credential or host key.
        """

    @abstractmethod
    def close(self) -> None:
        """End the connection and every process on it."""
