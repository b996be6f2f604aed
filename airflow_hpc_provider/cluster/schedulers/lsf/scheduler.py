"""The dialogues with LSF's commands."""

from __future__ import annotations

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from airflow_hpc_provider.cluster.schedulers.base import BOUNDED, Dialogue, Reply, Scheduler
from airflow_hpc_provider.cluster.schedulers.lsf import causes, plan, records, replies
from airflow_hpc_provider.cluster.schedulers.lsf.records import Record
from airflow_hpc_provider.cluster.schedulers.lsf.site import INSPECT, Site, read_site
from airflow_hpc_provider.exceptions import InvalidArgument, RemoteError, Unreachable
from airflow_hpc_provider.jobs import shell
from airflow_hpc_provider.jobs.request import Plan, Request
from airflow_hpc_provider.jobs.states import Answer, JobInfo, JobRef, State

RETURN_SECONDS = 600
"""How long a ZOMBI job, or one that ended to be requeued, is given to come back."""
EVENT_FILES = 3
"""How many of its event logs bhist reads. Each can hold 100,000 jobs."""

_DEFAULT_CYCLE_SECONDS = 60
# To bkill, 0 means every job.
_JOB_ID = re.compile(r"([1-9]\d{0,9})(?:\[([1-9]\d{0,9})\])?", re.ASCII)
_COLUMNS = ("-noheader", "-o", f"{' '.join(records.FIELDS)} delimiter='{records.DELIMITER}'")
_Run = tuple[str, int | None, int | None, int | None]


def _command(*words: str) -> str:
    # Without LSB_NTRIES a command waits out an outage. Times are printed with no zone.
    return f"LSB_NTRIES=1 TZ=UTC0 LC_ALL=C {BOUNDED} {shell.join(words)}"


def _bjobs(*words: str) -> str:
    """A reply keeps only the end of standard error, so the ids that are not found are moved out of it."""
    return (
        f"{{ errors=$({_command('bjobs', '-a', *words)} 2>&1 >&3); }} 3>&1; status=$?\n"
        """echo; grep 'is not found' <<<"$errors"; printf %s "$errors" >&2; exit $status"""
    )


def _history(*words: str, files: int = EVENT_FILES) -> Dialogue[list[Record]]:
    """Many login nodes cannot read the event log, so a failure only means that nothing more is known."""
    reply = yield f"{_command('bhist', '-l', '-n', str(files), *words)} 2>/dev/null || true"
    # A record that was cut short has no summary, and may lack its last events.
    return records.read_long(reply.stdout.rpartition("Summary of time")[0], time.time())


def _add_array_signals(found: Iterable[Record]) -> Dialogue[None]:
    """volclava leaves a signal for a whole array out of its elements' histories. Its timeline has it."""
    killed = [
        record
        for record in filter(causes.lacks_cause, found)
        if record.index and record.start_time and (record.exit_code or 0) > 128 and not record.signalled
    ]
    if not killed:
        return
    start = _since(min(record.start_time or 0 for record in killed))
    reply = yield f"{_command('bhist', '-t', '-T', start)} 2>/dev/null | grep -F ', signal <' || true"
    signals = records.read_array_signals(reply.stdout, time.time())
    for record in killed:
        for moment, words in signals.get(record.job_id, ()):
            if (record.start_time or 0) <= moment <= (record.end_time or 0):
                record.signalled = words


def _since(moment: float) -> str:
    return f"{datetime.fromtimestamp(max(moment, 0), UTC):%Y/%m/%d/%H:%M},"


def _by_id(found: Iterable[Record]) -> dict[str, list[Record]]:
    grouped = defaultdict(list)
    for record in found:
        grouped[record.job_id].append(record)
    return grouped


def _records_of(job: JobRef, found: Mapping[str, list[Record]]) -> list[Record]:
    """Ids are reused: keep what carries the token, and of that the latest for each element."""
    job_id, _, index = job.job_id.rstrip("]").partition("[")
    own = [
        record
        for record in found.get(job_id, ())
        if (job.token or "") in record.label and record.status and index in ("", str(record.index))
    ]
    own.sort(key=lambda record: record.submit_time or 0)
    return list({record.index: record for record in own}.values())


def _run(record: Record) -> _Run:
    return record.job_id, record.index, record.start_time, record.end_time


class Lsf(Scheduler):
    name = "lsf"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._has_columns = True
        self._signalled: dict[_Run, str | None] = {}
        self._awaited_since: dict[_Run, float] = {}
        self._done_from: dict[_Run, float] = {}
        """The time from which a DONE is final."""
        self._cycle_seconds: int | None = None

    def needs_site(self, request: Request) -> bool:
        return plan.needs_site(request)

    def inspect_site(self) -> Dialogue[dict[str, Any]]:
        return read_site((yield INSPECT))

    def plan(self, request: Request, site: Mapping[str, Any]) -> Plan:
        return plan.make_plan(request, Site.of(site, self.settings))

    def read_answer(self, reply: str, status: int) -> Answer:
        return replies.read_submission(reply, status)

    def query(self, jobs: Sequence[JobRef]) -> Dialogue[dict[JobRef, list[JobInfo]]]:
        asked = [job for job in jobs if _JOB_ID.fullmatch(job.job_id)]
        answers: dict[JobRef, list[Record]] = {job: [] for job in set(jobs) - set(asked)}
        now = time.time()
        if asked:
            listed, unknown = yield from self._list(*sorted({_bare_id(job) for job in asked}))
            current = _by_id(listed)
            answered = unknown | current.keys()
            answers |= {job: _records_of(job, current) for job in asked if _bare_id(job) in answered}
            yield from self._consult_history(answers, now)
        for memory in (self._signalled, self._awaited_since, self._done_from):
            _trim(memory)
        return {job: [self._info(record, now) for record in found] for job, found in answers.items()}

    def _consult_history(self, answers: dict[JobRef, list[Record]], now: float) -> Dialogue[None]:
        """One bhist call: for jobs that bjobs has forgotten, and for endings that it leaves in doubt."""
        forgotten = [job for job, found in answers.items() if not found and _JOB_ID.fullmatch(job.job_id)]
        listed = [(job, record) for job, found in answers.items() for record in found]
        # Where LSF has columns it also names causes, and none means that the program failed.
        failed = [(job, r) for job, r in listed if causes.lacks_cause(r) and not self._has_columns]
        done = [
            (job, r)
            for job, r in listed
            if causes.looks_successful(r) and self._done_from.get(_run(r), math.inf) > now
        ]
        unexplained = {job for job, record in failed if _run(record) not in self._signalled}
        in_doubt = unexplained | {job for job, _ in done}
        past: dict[str, list[Record]] = {}
        if ids := {_bare_id(job) for job in (*forgotten, *in_doubt)}:
            # The current log has all events of the jobs that bjobs still knows.
            past = _by_id((yield from _history(*sorted(ids), files=EVENT_FILES if forgotten else 1)))
        answers |= {job: _records_of(job, past) for job in forgotten}
        latest = {(job, record.index): record for job in in_doubt for record in _records_of(job, past)}
        yield from _add_array_signals(record for (job, _), record in latest.items() if job in unexplained)
        for job, record in failed:
            self._weigh_exit(record, latest.get((job, record.index), record))
        for job, record in done:
            self._weigh_done(record, latest.get((job, record.index)))
        if unproven := [r for _, r in done if not r.is_to_be_requeued and _run(r) not in self._done_from]:
            wait = 2 * (yield from self._read_cycle()) + 5
            # bjobs gives whole minutes.
            self._done_from |= {_run(r): min(now, (r.end_time or now) + 60) + wait for r in unproven}

    def _weigh_exit(self, record: Record, known: Record) -> None:
        if known.status == "EXIT":
            record.signalled = self._signalled.setdefault(_run(record), known.signalled)
        elif known.start_time == record.start_time:
            # The event log lags behind.
            record.signalled = known.signalled
        else:
            record.signalled = "Signal <REQUEUE> requested since bjobs answered"

    def _weigh_done(self, record: Record, known: Record | None) -> None:
        """A job that exits 0 after brequeue is DONE until the master's next cycle."""
        if known and known.is_to_be_requeued:
            record.signalled = known.signalled
            self._done_from.pop(_run(record), None)
        elif known and known.is_done:
            self._done_from[_run(record)] = 0

    def _read_cycle(self) -> Dialogue[int]:
        if self._cycle_seconds is None:
            reply = yield f"{_command('bparams', '-l')} || true"
            found = re.search(r"MBD_SLEEP_TIME = (\d+)", reply.stdout)
            self._cycle_seconds = int(found[1]) if found else _DEFAULT_CYCLE_SECONDS
        return self._cycle_seconds

    def _info(self, record: Record, now: float) -> JobInfo:
        if causes.may_return(record):
            since = self._awaited_since.setdefault(_run(record), time.monotonic())
            return causes.job_info(record, give_time=time.monotonic() - since < RETURN_SECONDS)
        if record.is_done and self._done_from.get(_run(record), 0) > now:
            reason = "DONE, but bhist cannot yet tell whether it is being requeued"
            return replace(causes.job_info(record, give_time=True), state=State.RUNNING, reason=reason)
        return causes.job_info(record)

    def _list(self, *selection: str) -> Dialogue[tuple[list[Record], set[str]]]:
        """What bjobs lists, and the ids that it says it does not know."""
        if self._has_columns:
            reply = yield _bjobs(*_COLUMNS, *selection)
            found = records.read_rows(reply.stdout, time.time())
            if _is_answer(reply, found):
                return found, records.read_unknown(f"{reply.stdout}\n{reply.stderr}")
        reply = yield _bjobs("-UF", *selection)
        found = records.read_long(reply.stdout, time.time())
        if not _is_answer(reply, found):
            if re.search(r"No such queue|Unknown user|Bad user", reply.stderr):
                raise InvalidArgument(f"bjobs refused the request: {replies.complaint(reply)}")
            raise Unreachable(f"bjobs failed: {replies.complaint(reply)}")
        self._has_columns = False
        return found, records.read_unknown(f"{reply.stdout}\n{reply.stderr}")

    def find(self, job: JobRef) -> Dialogue[list[str]]:
        def ids(found: list[Record]) -> list[str]:
            return sorted({r.job_id for r in found if job.token and job.token in r.label}, key=int)

        # Other names may mean something else to -J, such as a job group.
        by_name = (
            ("-J", job.name) if job.name and re.fullmatch(r"[A-Za-z][\w.-]*", job.name, re.ASCII) else ()
        )
        listed, _ = yield from self._list(*by_name)
        return ids(listed) or ids((yield from _history("-a", *by_name)))

    def cancel(self, jobs: Sequence[JobRef]) -> Dialogue[None]:
        asked = list(jobs)
        if wrong := [job.job_id for job in jobs if not _JOB_ID.fullmatch(job.job_id)]:
            raise InvalidArgument(f"{wrong[0]!r} is not an LSF job id, such as '812' or '812[3]'.")
        if checked := sorted({_bare_id(job) for job in asked if job.token}):
            # bkill cannot be told to check the name, and the id may be another job's by now.
            current = _by_id((yield from self._list(*checked))[0])
            asked = [job for job in asked if _bare_id(job) not in current or _records_of(job, current)]
        if not (ids := sorted({job.job_id for job in asked})):
            return
        reply = yield _command("bkill", *ids)
        if replies.read_kills(reply.stdout + reply.stderr).issuperset(ids):
            return
        error = Unreachable if _was_cut_off(reply) or replies.is_outage(reply.stderr) else RemoteError
        raise error(f"bkill failed: {replies.complaint(reply)}")

    def list_jobs(self, since: int, user: str | None, job_queue: str | None) -> Dialogue[list[JobInfo]]:
        selection = [*(("-u", user) if user else ()), *(("-q", job_queue) if job_queue else ())]
        listed, _ = yield from self._list(*selection)
        cutoff = time.time() - since
        past: list[Record] = []
        if since:
            past = yield from _history("-d", "-C", _since(cutoff), *selection)
            yield from _add_array_signals(past)
        latest = {(record.job_id, record.index): record for record in past}
        for record in listed:
            known = latest.get((record.job_id, record.index))
            if known and known.status == record.status:
                record.signalled = known.signalled
            latest[record.job_id, record.index] = record
        rows = [causes.job_info(record) for record in latest.values()]
        # bjobs gives whole minutes.
        rows = [row for row in rows if not row.state.ended or (since and (row.end_time or 0) >= cutoff - 60)]
        return sorted(rows, key=lambda row: (int(row.job_id), row.index or 0))

    def describe(self) -> Dialogue[str]:
        reply = yield f"{_command('lsid')} && {_command('bparams')} >/dev/null"
        version = re.search(r"^.*(?:LSF|[Ll]ava).* \d+\.\d.*", reply.stdout, re.MULTILINE)
        if reply.status or not version:
            raise Unreachable(f"LSF did not answer: {replies.complaint(reply)}")
        return version[0].partition(",")[0]


def _bare_id(job: JobRef) -> str:
    return job.job_id.partition("[")[0]


def _was_cut_off(reply: Reply) -> bool:
    return reply.status in (124, 137)


def _is_answer(reply: Reply, found: Sequence[Record]) -> bool:
    """False if bjobs refused the call. Notices of an outage can come before an answer, but not after."""
    last_words = reply.stderr.strip().rpartition("\n")[2]
    answered = bool(found) or records.says_no_jobs(f"{reply.stdout}\n{reply.stderr}")
    failed = replies.is_outage(last_words) and not records.says_no_jobs(last_words)
    if _was_cut_off(reply) or (failed and (reply.status or not answered)):
        raise Unreachable(f"bjobs got no answer: {replies.complaint(reply)}")
    return answered


def _trim(memory: dict[_Run, Any], limit: int = 100_000) -> None:
    for key in list(memory)[:-limit] if len(memory) > 2 * limit else ():
        del memory[key]
