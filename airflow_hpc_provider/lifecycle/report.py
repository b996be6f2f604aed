"""Telling the task log and the UI how a job is doing."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_hpc_provider.jobs.backend import Span
from airflow_hpc_provider.jobs.journal import Journal
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.ranges import expand_ranges
from airflow_hpc_provider.jobs.secrets import mask
from airflow_hpc_provider.jobs.states import JobInfo, State
from airflow_hpc_provider.jobs.verdicts import Ending, Verdict, element_verdicts, own_verdict
from airflow_hpc_provider.lifecycle.explain import explain, headline
from airflow_hpc_provider.lifecycle.output import log_location, readable, whole_lines
from airflow_hpc_provider.lifecycle.session import Session
from airflow_hpc_provider.lifecycle.task_log import TaskLog

FAILURES_IN_FULL = 5
FAILURES_LISTED = 100
PROGRESS_SECONDS = 10
_EVIDENCE_BYTES = 4096


class Failure(NamedTuple):
    element: int
    verdict: Verdict
    message: str | None = None


@dataclass
class Status:
    """A job as XCom shows it. Times are epoch milliseconds."""

    job_id: str | None = None
    state: State = State.PENDING
    reason: str | None = None
    exit_code: int | None = None
    submit: int | None = None
    start: int | None = None
    complete: int | None = None
    node: str | None = None
    queue: str | None = None
    message: str | None = None
    done: int = 0
    failed: int = 0
    failures: list[Failure] = field(default_factory=list)

    def progress(self, total: int) -> dict[str, Any]:
        failures = [
            {"index": f.element, **f.verdict._asdict(), "state": str(f.verdict.state)} for f in self.failures
        ]
        return {"total": total, "done": self.done, "failed": self.failed, "failures": failures}


class Reporter:
    def __init__(
        self, session: Session, manifest: Manifest, log: TaskLog, on_change: Callable[[Status], None]
    ) -> None:
        self._session, self._manifest, self._log, self._on_change = session, manifest, log, on_change
        self._earlier = manifest.elements - sum(
            len(expand_ranges(group.indices)) for group in manifest.groups
        )
        self.status = Status(queue=manifest.job_queue, done=self._earlier)
        self._settled = self._earlier
        self._causes: Counter[State] = Counter()
        self._runs = 0
        self._pace_from: tuple[float, int] | None = None
        self._progress_at, self._progress_shown = time.monotonic(), (self._earlier, 0)

    def submission(self, job_id: str | None, submit_time: int | None, waiting_for: str | None) -> None:
        status = self.status
        reason = status.reason if status.job_id else waiting_for
        if (job_id, reason) != (status.job_id, status.reason):
            status.job_id, status.reason = job_id, reason
            status.submit = submit_time and submit_time * 1000
            self._on_change(status)

    def started(self, journal: Journal) -> None:
        status = self.status
        if journal.runs <= self._runs or (self._manifest.is_array and status.start):
            return
        self._runs = journal.runs
        status.start, status.node = journal.start.number("at"), journal.start.get("node")
        status.state, status.reason = State.RUNNING, None
        again = f" again, after a requeue (run {journal.runs})" if journal.runs > 1 else ""
        where = f" on {status.node}" if status.node and not self._manifest.is_array else ""
        self._log.info("Job %s is running%s%s", journal.job_id, where, again)
        if journal.end is None or self._manifest.is_array:
            self._on_change(status)

    def scheduler_says(self, rows: Iterable[JobInfo], *, has_result: bool = False) -> None:
        shown: JobInfo | None = None
        for row in rows:
            for level, note in row.notes:
                self._log.once(note, "%s", note, level=level)
            if not row.state.ended and (shown is None or row.state is State.RUNNING):
                shown = row
        if shown is None:
            return
        status = self.status
        status.queue = shown.job_queue or status.queue
        # The wrapper tells of a start, and between an array's elements the state means little.
        if shown.state is State.RUNNING and (has_result or status.state is not State.SUSPENDED):
            return
        if self._manifest.is_array and status.start and shown.state is State.PENDING and not shown.hopeless:
            return
        if (shown.state, shown.reason) != (status.state, status.reason):
            self._announce(shown)
            status.state, status.reason = shown.state, shown.reason
            self._on_change(status)

    def _announce(self, row: JobInfo) -> None:
        text = f"Job {row.job_id} is {row.state}" + (f": {row.reason}" if row.reason else "")
        if row.hopeless:
            text += ". It cannot start as it is: change its request, or ask the cluster's administrators."
        if row.state is self.status.state:
            self._log.once(text, "%s", text, level=logging.WARNING if row.hopeless else logging.INFO)
        else:
            self._log.log(logging.WARNING if row.hopeless else logging.INFO, "%s", text)

    async def unit_ended(self, unit: int, job_id: str | None, journal: Journal, ending: Ending) -> None:
        verdicts, silent = element_verdicts(journal, ending)
        for index in self._manifest.indices_of(unit):
            self._settled += 1
            if (verdict := verdicts.get(index, silent)).state is State.COMPLETED:
                continue
            self._causes[verdict.state] += 1
            message = None
            if self._causes.total() <= FAILURES_IN_FULL:
                message = await self._explain(unit, index, job_id, journal, ending, verdict)
                if self._manifest.is_array:
                    self._log.warning("%s", message)
            if len(self.status.failures) < FAILURES_LISTED:
                self.status.failures.append(Failure(index, verdict, message))

    def progress(self, open_journals: Iterable[Journal], *, force: bool = False) -> None:
        now, status, total = time.monotonic(), self.status, self._manifest.elements
        if not self._manifest.is_array or not (force or now - self._progress_at >= PROGRESS_SECONDS):
            return
        under_way = [
            own_verdict(result).state for journal in open_journals for result in journal.results.values()
        ]
        status.done = self._settled + len(under_way)
        status.failed = self._causes.total() + sum(state is not State.COMPLETED for state in under_way)
        if (status.done, status.failed) == self._progress_shown:
            return
        since, done_then = self._pace_from = self._pace_from or (now, status.done)
        text = f"{status.done:,} of {total:,} done" + (f", {status.failed:,} failed" if status.failed else "")
        if done_then < status.done < total:
            text += (
                f", about {_roughly((total - status.done) * (now - since) / (status.done - done_then))} left"
            )
        self._log.info("%s", text)
        self._progress_at, self._progress_shown = now, (status.done, status.failed)
        if not force:
            self._on_change(status)

    def conclusion(self) -> tuple[Verdict, str | None]:
        self.progress((), force=True)
        if not self.status.failures:
            return Verdict(State.COMPLETED, None, 0), None
        first = self.status.failures[0]
        if not self._manifest.is_array:
            return first.verdict, first.message
        causes = ", ".join(f"{count:,} {state}" for state, count in self._causes.most_common())
        summary = f"{self._causes.total():,} of {self._manifest.elements:,} elements failed ({causes})"
        message = f"job {self.status.job_id}: {summary}. A retry runs only those. The first:\n{first.message}"
        return first.verdict._replace(reason=summary), message

    async def _explain(
        self, unit: int, index: int, job_id: str | None, journal: Journal, ending: Ending, verdict: Verdict
    ) -> str:
        manifest, backend = self._manifest, self._session.backend
        subject = f"job {job_id}" if job_id else "the job"
        if manifest.is_array:
            subject = f"element {manifest.own_indices[index] if manifest.own_indices else index} of {subject}"
        path, start = log_location(manifest.folder, journal, index, "stderr")
        spans = {"End of stderr": Span(backend.backend_path(path), start, _EVIDENCE_BYTES, from_end=True)}
        if index not in journal.results:
            spans["The scheduler's log"] = Span(
                manifest.folder.scheduler_log, 0, _EVIDENCE_BYTES, from_end=True
            )
        chunks = await self._session.read_spans(list(spans.values()))
        evidence = {
            title: readable(whole_lines(chunk, span.offset))
            for (title, span), chunk in zip(spans.items(), chunks, strict=True)
        }
        first_line = headline(
            subject, verdict, journal.start.get("node") or ending.nodes, manifest.group_of(unit)
        )
        advice = (
            backend.advice_if_unstarted(manifest.ref(job_id, None)) if job_id and not journal.runs else None
        )
        return mask(explain(first_line, verdict, evidence, manifest.path, advice), self._log.secrets)


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    return f"{round(seconds / 60)} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
