"""What one try of a task left in XCom, and the jobs that it describes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.trace.summary import CACHED, UNWATCHED, Job, tone_of

_WAITING_STATES = ("deferred", "running", "scheduled", "queued")
"""A task passes through the last two on its way back from the triggerer."""
_FINISHED_STATES = ("success", "failed", "skipped", "upstream_failed", "removed")
_LIVE_STATUS = {State.PENDING: "SUBMITTED", State.HELD: "SUBMITTED"}


@dataclass(slots=True)
class Try:
    id: UUID
    task_id: str
    map_index: int
    region: tuple[UUID, int]
    """Tells apart the copies of a mapped or looped task."""
    number: int
    state: str | None
    is_current: bool
    xcom: dict[str, Any] = field(default_factory=dict)

    # Any task may push anything under these keys, so a value of another shape counts as absent.
    def mapping(self, key: str) -> dict[str, Any]:
        value = self.xcom.get(key)
        return value if isinstance(value, dict) else {}

    def records(self, key: str) -> list[dict[str, Any]]:
        return mappings_in(self.xcom.get(key))

    @property
    def has_job(self) -> bool:
        job = self.mapping("job")
        return "backend" in job and "workdir" in job and isinstance(job.get("state"), str)

    @property
    def is_stored_elsewhere(self) -> bool:
        """A custom XCom backend leaves a reference in place of a value."""
        return str in map(type, self.xcom.values()) and (
            self.has_job or isinstance(self.xcom.get("job_details"), str)
        )

    @property
    def is_waiting(self) -> bool:
        return self.is_current and self.state in _WAITING_STATES

    @property
    def is_finished(self) -> bool:
        return self.state in _FINISHED_STATES

    @property
    def job_state(self) -> str:
        state: str = self.mapping("job")["state"]
        if self.mapping("trace").get("status") == "CACHED":
            return CACHED
        # Nothing can write to XCom once a deferred task is cleared or marked, so that state is stale.
        return UNWATCHED if tone_of(state) in ("waiting", "running") and not self.is_waiting else state

    @property
    def progress(self) -> dict[str, Any]:
        """Empty unless the job is an array."""
        return self.mapping("job_details").get("progress") or {}

    @property
    def failures(self) -> list[dict[str, Any]]:
        return mappings_in(self.progress.get("failures"))

    def whole_job(self, now: int) -> Job:
        """The job, or an array taken as one."""
        state = self.job_state
        is_live = tone_of(state) in ("waiting", "running")
        job = Job.of_trace(self.mapping("trace") or self._trace_so_far(), state, now if is_live else None)
        job.has_ranks = self.mapping("job_details").get("ranks") not in (None, 1)
        if is_live:
            job.note = self.mapping("job").get("reason")
        return job

    def jobs(self, now: int) -> list[Job]:
        """The job, or each element of an array that has ended."""
        whole = self.whole_job(now)
        if (progress := self.progress) and "traces" not in self.xcom:
            # The limit is for each element, and says nothing about the time of the whole.
            whole.time_limit = None
            whole.note = whole.note or f"{progress['done']:,} of {progress['total']:,} elements"
        jobs = ("traces" in self.xcom and self._elements(whole)) or [whole]
        for job in jobs:
            # A cached record names the task that first ran the job.
            job.task, job.has_ranks = self.task_id, whole.has_ranks
        return jobs

    def _elements(self, whole: Job) -> list[Job]:
        causes = {failure.get("index"): failure.get("state") for failure in self.failures}
        return [
            Job.of_trace({**whole.trace, **element}, CACHED if whole.state == CACHED else causes.get(index))
            for index, element in enumerate(self.records("traces"))
        ]

    def _trace_so_far(self) -> dict[str, Any]:
        job, details = self.mapping("job"), self.mapping("job_details")
        if tone_of(self.job_state) in ("waiting", "running"):
            status = _LIVE_STATUS.get(job["state"], "RUNNING")
        else:
            status = {"completed": "COMPLETED", "failed": "FAILED"}.get(tone_of(self.job_state), "ABORTED")
        return {
            **{
                key: details.get(key)
                for key in ("submit", "start", "complete", "queue", "cpus", "memory", "time")
            },
            "process": self.task_id,
            "name": self.task_id if self.map_index < 0 else f"{self.task_id} ({self.map_index})",
            "native_id": job.get("job_id"),
            "status": status,
            "exit": job.get("exit_code"),
            "attempt": self.number,
            "workdir": job["workdir"],
            "hostname": details.get("node"),
            "executor": job["backend"],
        }


def mappings_in(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def every_job(tries: Iterable[Try], now: int) -> Iterator[tuple[Try, Job]]:
    """Each job once, with the last try that reported it."""
    by_instance: dict[object, list[Try]] = {}
    for one in tries:
        if one.has_job:
            by_instance.setdefault((one.task_id, one.region), []).append(one)
    for own in by_instance.values():
        yield from _jobs_of_instance(own, now)


def _jobs_of_instance(tries: list[Try], now: int) -> list[tuple[Try, Job]]:
    """A retry may adopt an earlier job, and repeats the records of earlier tries and finished elements."""
    last = max(tries, key=lambda one: one.number)
    earlier = [Job.of_trace(record) for record in last.records("earlier_traces")]
    recorded = {job.attempt for job in earlier}
    found = {}
    latest = {
        (one.mapping("job")["workdir"], one.mapping("job").get("job_id")): one
        for one in sorted(tries, key=lambda one: one.number)
    }
    for one in latest.values():
        for job in one.jobs(now):
            # The little that a try knew when it stopped watching gives way to the job's own record.
            if job.state != UNWATCHED or (job.job_id and job.attempt not in recorded):
                found[_identity(job)] = one, job
    for job in earlier:
        found.setdefault(_identity(job), (last, job))
    return sorted(found.values(), key=lambda pair: pair[1].attempt or 0)


def _identity(job: Job) -> tuple[object, ...]:
    return job.trace.get("task_id") or job.attempt, job.name, job.state == CACHED
