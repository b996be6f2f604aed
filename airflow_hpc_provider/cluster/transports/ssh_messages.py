"""What the system ssh's complaints mean."""

from __future__ import annotations

import re

from airflow_hpc_provider.cluster.transports.pool import Dropped
from airflow_hpc_provider.exceptions import AccessDenied, HpcError, InvalidArgument, Unreachable

_BAD_HOST_KEY = re.compile(r"Host key verification failed|REVOKED HOST KEY")
_DENIED = re.compile(r"Permission denied \(|Too many authentication failures")
_MISCONFIGURED = re.compile(r"[Bb]ad configuration option|Bad owner or permissions|Unable to negotiate")
_NO_ROUTE = re.compile(
    r"connect to host|Could not resolve|open failed|timed out|refused|No route|not found|No such|loop via"
)
_DROPPED = re.compile(r"(kex|ssh)_exchange_identification|Connection (closed|reset) by|banner exchange")


def explain_ssh(errors: str, where: str) -> HpcError:
    """The error for an ssh that gave up before running anything."""
    said = " ".join(word for word in errors.split() if word.strip("@"))[-1500:] or "nothing"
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
