"""What a set of jobs used, against what it asked for."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.trace.record import TraceRecord

CACHED = "cached"
UNWATCHED = "unwatched"
"""The task stopped waiting before the job was seen to end."""

_HOUR = 3_600_000
_STATE_OF_STATUS = {
    "NEW": State.PENDING,
    "SUBMITTED": State.PENDING,
    "RUNNING": State.RUNNING,
    "COMPLETED": State.COMPLETED,
    "FAILED": State.FAILED,
    "ABORTED": State.CANCELLED,
    "CACHED": CACHED,
}
_TONES = {
    **dict.fromkeys((State.PENDING, State.HELD, State.SUSPENDED), "waiting"),
    **dict.fromkeys((State.CANCELLED, UNWATCHED, "unknown"), "stopped"),
    State.RUNNING: "running",
    State.COMPLETED: "completed",
    CACHED: "cached",
}
_NEEDED = (
    *("process", "name", "native_id", "status", "exit", "attempt", "hostname", "submit", "start", "complete"),
    *("duration", "realtime", "%cpu", "peak_rss", "rchar", "wchar", "cpus", "memory", "time"),
)


def tone_of(state: str) -> str:
    """The family of a state, which gives it its colour."""
    return _TONES.get(state, "failed")


@dataclass(slots=True)
class Job:
    """One try of a job, or of one element of an array. Times are in milliseconds, sizes in bytes."""

    trace: Mapping[str, Any]
    """As it was given, for the trace table."""
    task: str
    name: str
    job_id: str | None
    state: str
    exit_code: int | None
    attempt: int | None
    node: str | None
    submit: int | None
    start: int | None
    waited: int | None
    ran: int | None
    time_limit: int | None
    cores: float | None
    """The mean number in use."""
    cpus: int | None
    peak_memory: int | None
    memory: int | None
    read: int | None
    written: int | None
    has_ranks: bool = False
    """``cpus`` and ``peak_memory`` then cover several ranks, and are not what one would request."""
    note: str | None = None
    """Why it waits, or how far an array has come."""
    link: str | None = None

    @classmethod
    def of_trace(cls, trace: Mapping[str, Any], state: str | None = None, now: int | None = None) -> Self:
        """``now`` lets the clock of a job that has not ended run on."""
        get = TraceRecord.of_fields(trace, _NEEDED).to_dict().get
        submit, start, ran = get("submit") or None, get("start") or None, get("realtime")
        end = get("complete") or now
        if end is None and submit and get("duration") is not None:
            end = submit + get("duration", 0)
        if start is None and end and ran is not None:
            start = max(end - ran, submit or 0)  # Nextflow's default table has no start column.
        if ran is None and start and end:
            ran = max(end - start, 0)
        dequeued = start or end
        name = get("name") or get("process") or get("native_id") or "job"
        percent = get("%cpu")
        return cls(
            trace=trace,
            task=get("process") or name.partition(" (")[0],
            name=name,
            job_id=get("native_id"),
            state=str(state or _STATE_OF_STATUS.get(get("status", ""), "unknown")),
            exit_code=get("exit"),
            attempt=get("attempt"),
            node=get("hostname"),
            submit=submit,
            start=start,
            waited=max(dequeued - submit, 0) if submit and dequeued else None,
            ran=ran,
            time_limit=get("time") or None,
            cores=None if percent is None else percent / 100,
            cpus=get("cpus") or None,
            peak_memory=get("peak_rss"),
            memory=get("memory") or None,
            read=get("rchar"),
            written=get("wchar"),
        )

    @property
    def tone(self) -> str:
        return tone_of(self.state)

    @property
    def is_live(self) -> bool:
        return self.tone in ("waiting", "running")


class Spread(NamedTuple):
    lowest: float
    lower_quartile: float
    median: float
    upper_quartile: float
    highest: float
    mean: float


def spread(values: Iterable[float | None]) -> Spread | None:
    """None where nothing was measured."""
    known = sorted([value for value in values if value is not None])
    if not known:
        return None
    lower, median, upper = statistics.quantiles(known, method="inclusive") if known[1:] else known * 3
    return Spread(known[0], lower, median, upper, known[-1], statistics.fmean(known))


class Usage(NamedTuple):
    """One resource over a task's jobs."""

    used: Spread | None
    requested: Spread | None
    share: Spread | None
    """Each job's use as a percentage of its own request."""


def usage(pairs: Sequence[tuple[float | None, float | None]]) -> Usage:
    return Usage(
        spread([used for used, _ in pairs]),
        spread([requested for _, requested in pairs]),
        spread([100 * used / requested for used, requested in pairs if used is not None and requested]),
    )


class CoreHours(NamedTuple):
    """Core-hours of the jobs that have ended. A cached job cost this run nothing."""

    used: float = 0
    """CPU time of the completed jobs."""
    idle: float = 0
    """Held by completed jobs, and not used."""
    failed: float = 0
    """Held by jobs that did not complete."""
    unmeasured: float = 0
    """Held by completed jobs whose CPU use is unknown."""

    @property
    def wasted(self) -> float:
        return self.idle + self.failed

    @property
    def total(self) -> float:
        return self.used + self.wasted + self.unmeasured


def core_hours(jobs: Iterable[Job]) -> CoreHours:
    used = idle = failed = unmeasured = 0.0
    for job in jobs:
        if not job.ran or job.is_live or job.state == CACHED:
            continue
        hours = job.ran / _HOUR
        if job.state != State.COMPLETED and job.state != "unknown":
            failed += (job.cpus or job.cores or 0) * hours
        elif job.cores is None:
            unmeasured += (job.cpus or 0) * hours
        else:
            used += job.cores * hours
            idle += max((job.cpus or 0) - job.cores, 0) * hours
    return CoreHours(used, idle, failed, unmeasured)


@dataclass(frozen=True, slots=True)
class TaskSummary:
    name: str
    jobs: Sequence[Job]
    tones: Counter[str]
    core_hours: CoreHours
    cpu: Usage
    memory: Usage
    time: Usage
    read: Usage
    written: Usage

    @property
    def is_measured(self) -> bool:
        return any(one.used for one in (self.cpu, self.memory, self.time, self.read, self.written))


def summarise(name: str, jobs: Sequence[Job]) -> TaskSummary:
    ended = [job for job in jobs if not job.is_live]
    return TaskSummary(
        name,
        jobs,
        Counter([job.tone for job in jobs]),
        core_hours(ended),
        cpu=usage([(job.cores, job.cpus) for job in ended]),
        memory=usage([(job.peak_memory, job.memory) for job in ended]),
        time=usage([(job.ran, job.time_limit) for job in ended]),
        read=usage([(job.read, None) for job in ended]),
        written=usage([(job.written, None) for job in ended]),
    )


def summarise_tasks(jobs: Iterable[Job]) -> list[TaskSummary]:
    """Tasks, and each one's jobs, in order of submission."""
    by_task: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.submit or job.start or float("inf")):
        by_task.setdefault(job.task, []).append(job)
    return [summarise(name, members) for name, members in by_task.items()]
