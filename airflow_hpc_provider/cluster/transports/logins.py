"""When to log in again, and what the system ssh's complaints mean."""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from airflow_hpc_provider.exceptions import AccessDenied, HpcError, InvalidArgument, Unreachable

T = TypeVar("T")

KEEPALIVE_SECONDS = 30
# How long a command waits for a session on a full connection (sshd's MaxSessions) before another login.
SESSION_PATIENCE = 2.0
_LONGEST_PAUSE = 4.0

_BAD_HOST_KEY = re.compile(r"Host key verification failed|REVOKED HOST KEY")
_DENIED = re.compile(r"Permission denied \(|Too many authentication failures")
_MISCONFIGURED = re.compile(r"[Bb]ad configuration option|Bad owner or permissions|Unable to negotiate")
_NO_ROUTE = re.compile(r"connect to host|Could not resolve|open failed|timed out")
_DROPPED = re.compile(r"(kex|ssh)_exchange_identification|Connection (closed|reset) by|banner exchange")


class Dropped(Unreachable):
    """The server hung up before any credential was sent, as sshd does beyond MaxStartups."""


def retry_drops(attempt: Callable[[], T], conn_timeout: float, closing: threading.Event) -> T:
    deadline = time.monotonic() + 4 * conn_timeout
    longest = 0.25
    while True:
        try:
            return attempt()
        except Dropped as error:
            # Forked workers can share the state of the ordinary generator, and would come back in step.
            pause = random.SystemRandom().uniform(0, longest)
            if time.monotonic() + pause > deadline or closing.wait(pause):
                raise Unreachable(
                    f"{error} The server may be overloaded (sshd's MaxStartups), or may block this address."
                ) from None
            longest = min(2 * longest, _LONGEST_PAUSE)


class LoginGate:
    """One login at a time. Threads that queued behind a failed one share its error and do not repeat it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failure: HpcError | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        earlier = self._failure
        with self._lock:
            if self._failure is not None and self._failure is not earlier:
                raise type(self._failure)(str(self._failure))
            try:
                yield
            except HpcError as error:
                self._failure = error
                raise


def explain_ssh(errors: str, where: str) -> HpcError:
    """The error for an ssh that gave up before running anything."""
    said = " ".join(errors.replace("@@", "").split())[-1500:] or "nothing"
    if _BAD_HOST_KEY.search(errors):
        return AccessDenied(
            f"ssh does not trust a host key on the way to {where}. Check the key with the site, then log in "
            f"once by hand as Airflow's user, or put the key in the connection's host_key. ssh said: {said}"
        )
    if _DENIED.search(errors):
        return AccessDenied(
            f"The login to {where} was refused. If the site asks for a second factor, open a ControlMaster "
            f"connection by hand as Airflow's user; for Kerberos, run kinit. ssh said: {said}"
        )
    if _MISCONFIGURED.search(errors):
        return InvalidArgument(f"ssh's configuration does not work for {where}. ssh said: {said}")
    kind = Dropped if _DROPPED.search(errors) and not _NO_ROUTE.search(errors) else Unreachable
    return kind(f"Could not connect to {where}: {said}")
