"""SLURM 22.05 and later."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from airflow_hpc_provider.cluster.schedulers.base import BOUNDED, Dialogue, Reply, Scheduler
from airflow_hpc_provider.cluster.schedulers.slurm.plan import plan_job
from airflow_hpc_provider.cluster.schedulers.slurm.replies import (
    ACCOUNTING_FIELDS,
    QUEUE_FORMAT,
    Row,
    parse_accounting,
    parse_queue,
    read_submission,
)
from airflow_hpc_provider.exceptions import InvalidArgument, RemoteError, Unreachable
from airflow_hpc_provider.jobs.request import Plan, Request
from airflow_hpc_provider.jobs.shell import join
from airflow_hpc_provider.jobs.states import Answer, JobInfo, JobRef

# Filters in a profile would hide jobs, or silently defeat scancel.
_CLEAN_ENVIRONMENT = (
    'unset "${!SQUEUE_@}" "${!SACCT_@}" "${!SCANCEL_@}"; export SLURM_TIME_FORMAT=%s SLURM_BITSTR_LEN=0\n'
)
_MINE = '--user="$(id -un)"'
_IDS_PER_CALL = 5000
# How far a job's submit time may lie from our own record of it.
_CLOCK_SLACK = 300


class Slurm(Scheduler):
    name = "slurm"

    def inspect_site(self) -> Dialogue[dict[str, Any]]:
        config = _answered("scontrol", (yield _command(["scontrol", "show", "config"])))
        limits = re.findall(r"MaxArraySize\s*=\s*(\d+)|max_array_tasks=(\d+)", config)
        return {"max_array_size": min((int(size or tasks) for size, tasks in limits), default=1000) or 1}

    def plan(self, request: Request, site: Mapping[str, Any]) -> Plan:
        return plan_job(request, site)

    def read_answer(self, reply: str, status: int) -> Answer:
        return read_submission(reply, status)

    def query(self, jobs: Sequence[JobRef]) -> Dialogue[dict[JobRef, list[JobInfo]]]:
        answers: dict[JobRef, list[JobInfo]] = {}
        failure: Unreachable | None = None
        for cluster, refs in _by_cluster(jobs).items():
            try:
                answers |= yield from self._query_cluster(cluster, refs)
            except Unreachable as error:
                failure = error
        if failure and not answers:
            raise failure
        return answers

    def _query_cluster(
        self, cluster: str | None, refs: list[JobRef]
    ) -> Dialogue[dict[JobRef, list[JobInfo]]]:
        queued = yield from self._queued(cluster, refs)
        # Accounting knows why a job ended, and remembers array elements that the controller has dropped.
        past = [
            ref
            for ref, rows in queued.items()
            if not rows or any(r.state.ended or r.index is not None for r in rows)
        ]
        recorded: list[Row] = []
        has_accounting = True
        for start in range(0, len(past), _IDS_PER_CALL):
            ids = ",".join(sorted({_parent_id(ref) for ref in past[start : start + _IDS_PER_CALL]}))
            reply = yield _accounting(cluster, f"--jobs={ids}")
            has_accounting &= reply.status == 0
            is_down = reply.status and "disabled" not in reply.stdout + reply.stderr
            if is_down:
                # Our own jobs leave a journal. For any other, accounting is all there is.
                queued = {ref: rows for ref, rows in queued.items() if rows or ref.token}
            recorded += parse_accounting(reply.stdout)
        history = _match(past, recorded, in_queue=False)
        return {
            ref: _merge(rows, history.get(ref, []), has_accounting=has_accounting)
            for ref, rows in queued.items()
        }

    def _queued(self, cluster: str | None, refs: list[JobRef]) -> Dialogue[dict[JobRef, list[JobInfo]]]:
        # Asking by user costs the controller least, however many jobs there are.
        selection = _MINE
        if any(ref.token is None for ref in refs):
            ids = sorted({_parent_id(ref) for ref in refs})
            # For a single id that it does not know, squeue fails as it does in an outage.
            selection = f"--jobs={','.join([*ids, ids[0]])}" if len(ids) <= _IDS_PER_CALL else ""
        reply = yield _queue(cluster, selection)
        return _match(refs, parse_queue(_answered("squeue", reply)), in_queue=True)

    def find(self, job: JobRef) -> Dialogue[list[str]]:
        token = job.token or ""
        rows = list(parse_queue(_answered("squeue", (yield _queue(job.cluster, _MINE)))))
        if token in (job.name or "") and not any(token in (row.info.name or "") for row in rows):
            reply = yield _accounting(job.cluster, f"-X {join([f'--name={job.name}'])} -S now-1day -E now")
            rows += parse_accounting(reply.stdout)
        return sorted(
            {r.info.job_id for r in rows if token in r.comment or token in (r.info.name or "")}, key=int
        )

    def cancel(self, jobs: Sequence[JobRef]) -> Dialogue[None]:
        for cluster, refs in _by_cluster(jobs).items():
            # Looking first keeps us from cancelling a stranger's job that has inherited an id.
            queued = yield from self._queued(cluster, refs)
            if live := sorted(
                {ref.job_id for ref, rows in queued.items() if any(not r.state.ended for r in rows)}
            ):
                reply = yield _command(["scancel", *_on(cluster), *live])
                if "permission denied" in reply.stderr.lower():
                    raise RemoteError(f"scancel was refused: {reply.stderr.strip()}")
                if not re.search("already complet|Invalid job id", reply.stderr):
                    _answered("scancel", reply)

    def list_jobs(self, since: int, user: str | None, job_queue: str | None) -> Dialogue[list[JobInfo]]:
        filters = join([f"--user={user}"]) if user else _MINE
        filters += f" {join([f'--partition={job_queue}'])}" if job_queue else ""
        reply = yield f"date +%s\n{_queue(None, filters)}"
        if "Invalid user" in reply.stderr:
            raise InvalidArgument(f"The cluster has no user {user!r}.")
        clock, _, listing = _answered("squeue", reply).partition("\n")
        recorded = yield _accounting(None, f"-X {filters} -S now-{since} -E now")
        if "disabled" not in recorded.stdout + recorded.stderr:
            _answered("sacct", recorded)
        by_id: dict[str, tuple[list[JobInfo], list[JobInfo]]] = defaultdict(lambda: ([], []))
        for source, rows in enumerate((parse_queue(listing), parse_accounting(recorded.stdout))):
            for row in rows:
                by_id[row.info.job_id][source].extend(row.expanded())
        jobs = (
            job for job_id in sorted(by_id, key=int) for job in _merge(*by_id[job_id], has_accounting=True)
        )
        return [
            job for job in jobs if not job.state.ended or (job.end_time or int(clock)) >= int(clock) - since
        ]

    def describe(self) -> Dialogue[str]:
        _answered("squeue", (yield _queue(None, _MINE)))
        return _answered("squeue", (yield _command(["squeue", "--version"]))).strip().splitlines()[-1]


def _command(words: Iterable[str], rest: str = "") -> str:
    return f"{_CLEAN_ENVIRONMENT}{BOUNDED} {join(words)} {rest}"


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _queue(cluster: str | None, selection: str) -> str:
    return _command(["squeue", "-h", "-a", "-t", "all", "-o", QUEUE_FORMAT, *_on(cluster)], selection)


def _accounting(cluster: str | None, selection: str) -> str:
    return _command(["sacct", "-n", "-P", "-o", ",".join(ACCOUNTING_FIELDS), *_on(cluster)], selection)


def _answered(command: str, reply: Reply) -> str:
    if reply.status:
        raise Unreachable(f"{command} failed: {reply.stderr.strip()[-500:] or 'it gave no answer in time'}")
    return reply.stdout


def _by_cluster(jobs: Sequence[JobRef]) -> dict[str | None, list[JobRef]]:
    clusters = defaultdict(list)
    for job in jobs:
        clusters[job.cluster].append(job)
    return clusters


def _parent_id(ref: JobRef) -> str:
    if not (found := re.fullmatch(r"(\d+)(_\d+)?", ref.job_id, re.ASCII)):
        raise InvalidArgument(f"{ref.job_id!r} is not a SLURM job id, such as '812' or '812_3'.")
    return found[1]


def _match(refs: Sequence[JobRef], rows: Iterable[Row], *, in_queue: bool) -> dict[JobRef, list[JobInfo]]:
    by_id = defaultdict(list)
    for row in rows:
        by_id[row.info.job_id].append(row)
    matched = {}
    for ref in refs:
        ours = (row for row in by_id.get(_parent_id(ref), ()) if _is_ours(ref, row, in_queue=in_queue))
        element = ref.job_id.partition("_")[2]
        matched[ref] = [
            job for row in ours for job in row.expanded() if not element or job.index == int(element)
        ]
    return matched


def _is_ours(ref: JobRef, row: Row, *, in_queue: bool) -> bool:
    """A script may rename its job, and accounting may not keep comments."""
    name, submitted = row.info.name or "", row.info.submit_time
    if ref.token is None or ref.token in name or ref.token in row.comment:
        return True
    if ref.submitted is None or submitted is None or submitted < ref.submitted - _CLOCK_SLACK:
        return False
    is_another_of_ours = re.search(r"[-:][0-9a-f]{12}$", name) or "airflow-hpc:" in row.comment
    return not is_another_of_ours and (
        name == ref.name or (in_queue and submitted <= ref.submitted + _CLOCK_SLACK)
    )


def _merge(queued: list[JobInfo], recorded: list[JobInfo], *, has_accounting: bool) -> list[JobInfo]:
    """The queue wins, since accounting lags. The components of a heterogeneous job become one row."""
    now, before = _one_per_index(queued), _one_per_index(recorded)
    # What the controller has forgotten cannot still be running.
    merged = {index: job for index, job in before.items() if job.state.ended}
    for index, job in now.items():
        past = merged.get(index)
        agrees = past and (past.native_state, past.submit_time) == (job.native_state, job.submit_time)
        if job.state.ended and past and agrees:
            merged[index] = replace(past, reason=past.reason or job.reason)
        else:
            merged[index] = replace(job, usage={}) if job.state.ended and not has_accounting else job
    return [merged[index] for index in sorted(merged, key=lambda index: index or 0)]


def _one_per_index(jobs: list[JobInfo]) -> dict[int | None, JobInfo]:
    """A live component wins, then one that did not complete."""
    return {
        job.index: job
        for job in sorted(jobs, key=lambda job: (not job.state.ended, job.state != "completed"))
    }
