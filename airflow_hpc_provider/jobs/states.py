"""Job states, and what a scheduler says about a job."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    PENDING = "pending"
    HELD = "held"
    RUNNING = "running"
    SUSPENDED = "suspended"
    COMPLETED = "completed"
    FAILED = "failed"
    OUT_OF_MEMORY = "out_of_memory"
    TIME_LIMIT = "time_limit"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    NODE_FAILURE = "node_failure"
    STAGING_FAILED = "staging_failed"
    LOST = "lost"

    @property
    def ended(self) -> bool:
        return self not in _LIVE


_LIVE = frozenset({State.PENDING, State.HELD, State.RUNNING, State.SUSPENDED})


@dataclass(frozen=True, slots=True)
class JobRef:
    """A job to ask about. Ids are reused, so the other fields tell ours from a stranger's."""

    job_id: str
    token: str | None = None
    """In the job's name or comment. None for a job that was submitted elsewhere."""
    name: str | None = None
    submitted: int | None = None
    """Epoch seconds by the backend's clock, from just before submission."""
    cluster: str | None = None
    wants_accounting: bool = False
    """Its work ran in steps that the wrapper cannot see: fill in ``JobInfo.usage`` once it has ended."""


@dataclass(frozen=True, slots=True)
class JobInfo:
    """A scheduler's view of one job, or of one element of an array. Times are epoch seconds."""

    job_id: str
    state: State
    index: int | None = None
    """The scheduler's own array index."""
    name: str | None = None
    user: str | None = None
    job_queue: str | None = None
    native_state: str | None = None
    reason: str | None = None
    """Why it waits or why it ended, in the scheduler's words."""
    hopeless: bool = False
    """It is queued, but cannot start unless someone changes the job or the cluster."""
    exit_code: int | None = None
    """128 plus the signal where a signal ended it."""
    nodes: str | None = None
    submit_time: int | None = None
    start_time: int | None = None
    end_time: int | None = None
    notes: tuple[tuple[int, str], ...] = ()
    """(logging level, text) in order of time. Each is written to the task log once."""
    usage: dict[str, int | float | str | None] | None = None
    """Trace fields that only the scheduler knows. None until it has its final figures."""


@dataclass(frozen=True, slots=True)
class Accepted:
    job_id: str
    cluster: str | None = None
    warning: str = ""


@dataclass(frozen=True, slots=True)
class Refused:
    """No job was made, and the same request would be refused again."""

    message: str


@dataclass(frozen=True, slots=True)
class Busy:
    """No job was made, for a reason that passes: a full quota, or a scheduler that is down."""

    message: str
    quota: bool = False
    """A smaller array might be accepted."""


@dataclass(frozen=True, slots=True)
class Unclear:
    """A job may have been made. Look for its token before submitting again."""

    message: str


Answer = Accepted | Refused | Busy | Unclear
