"""Google's exceptions, as the three that a backend raises."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import requests
import urllib3
from google.api_core import exceptions as api
from google.auth import exceptions as auth
from google.cloud.storage.exceptions import DataCorruption  # type: ignore[import-untyped]

from airflow_hpc_provider.exceptions import AccessDenied, RemoteError, Unreachable

_PASSING = (
    api.ServerError,
    api.TooManyRequests,
    api.Aborted,
    api.Cancelled,
    api.RetryError,
    auth.TransportError,
    DataCorruption,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    ConnectionError,
)


def is_passing(error: Exception) -> bool:
    return isinstance(error, _PASSING) or (isinstance(error, auth.GoogleAuthError) and error.retryable)


@contextmanager
def translated(doing: str) -> Iterator[None]:
    """``doing`` completes "Could not ..."."""
    try:
        yield
    except (*_PASSING, api.GoogleAPIError, auth.GoogleAuthError) as error:
        if is_passing(error):
            raise Unreachable(f"Could not {doing}: {error}") from error
        if isinstance(error, api.Unauthorized | api.Forbidden | auth.GoogleAuthError):
            raise AccessDenied(
                f"Could not {doing}: {error} Check the connection's credentials, and their roles."
            ) from error
        raise RemoteError(f"Could not {doing}: {error}") from error
    except ValueError as error:
        # gRPC has no class for this. Another thread closes a backend when its connection is edited.
        if not re.search("closed channel|channel closed", str(error), re.IGNORECASE):
            raise
        raise Unreachable(f"Could not {doing}: the connection has been closed.") from error
