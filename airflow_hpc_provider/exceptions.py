"""The errors that this provider raises."""

from __future__ import annotations


class HpcError(Exception):
    """Base class. The message names the cause and, where there is one, the fix."""


class InvalidArgument(HpcError, ValueError):
    """An operator argument or connection setting is wrong, or this backend cannot honour it."""


class SubmitRejected(HpcError):
    """The scheduler refused the job, and would refuse it again."""


class JobFailed(HpcError):
    """A job ended in any state but ``completed``."""

    def __init__(
        self, message: str, state: str = "failed", exit_code: int | None = None, reason: str | None = None
    ) -> None:
        super().__init__(message)
        self.state = str(state)
        self.exit_code = exit_code
        self.reason = reason


class StagingFailed(JobFailed):
    """An input or output could not be put in place."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "staging_failed")


class JobNotFound(HpcError, LookupError):
    """The scheduler answered, and knows no such job."""


class Unreachable(HpcError):
    """The host, scheduler or service gave no answer. This says nothing about any job; try again."""


class AccessDenied(HpcError):
    """A login, host key or credential was refused. Trying again at once could lock the account."""


class RemoteError(HpcError):
    """A file or shell operation ran on the backend and failed, as on a full disk."""


class CannotRun(RemoteError):
    """bash or a scheduler's command would not start. Where a job is already waiting, this is an outage."""
