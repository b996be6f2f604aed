"""Detached processes on the host itself, for laptops and trials."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from airflow_hpc_provider import wrapper
from airflow_hpc_provider.cluster.schedulers.base import Dialogue, Scheduler
from airflow_hpc_provider.exceptions import HpcError, InvalidArgument, RemoteError
from airflow_hpc_provider.jobs.layout import local_jobs
from airflow_hpc_provider.jobs.request import Plan, Request, Resources
from airflow_hpc_provider.jobs.shell import join, quote
from airflow_hpc_provider.jobs.states import Accepted, Answer, JobInfo, JobRef, Refused, State, Unclear

_NEEDS_A_CLUSTER = ("gpus", "disk", "job_queue", "account", "options")
_TIMED_OUT = (124, 137)


class Local(Scheduler):
    name = "local"
    file_delay = 1

    @property
    def _root(self) -> str:
        return local_jobs(self.settings["work_dir"])

    def needs_site(self, request: Request) -> bool:
        return False

    def inspect_site(self) -> Dialogue[dict[str, Any]]:
        return {"host": (yield 'printf %s "$HOSTNAME"').stdout}

    def plan(self, request: Request, site: Mapping[str, Any]) -> Plan:
        given = {f.name: value for f in fields(Resources) if (value := getattr(request.resources, f.name))}
        defaults = request.defaults
        if "memory" in given or "memory_per_cpu" in given:
            defaults = replace(defaults, memory=None, memory_per_cpu=None)
        resources = replace(defaults, **given)
        refused = [name for name in _NEEDS_A_CLUSTER if getattr(resources, name)]
        refused += [name for name in ("ranks", "nodes") if (getattr(resources, name) or 1) > 1]
        if refused:
            raise InvalidArgument(
                f"The local scheduler cannot honour {', '.join(refused)}. To run one DAG here and on a "
                "cluster, move such arguments to the defaults of the cluster's connection."
            )
        name = resources.job_name or request.name
        at_once = (
            request.array_limit or f'"$((($(nproc) + {(resources.cpus or 1) - 1}) / {resources.cpus or 1}))"'
        )
        words = [
            self._root,
            f"{request.folder.token} {name}",
            str(resources.time_limit or 0),
            request.folder.scheduler_log,
        ]
        units = '"$1"' if request.is_array else "''"
        return Plan(
            name=name,
            submission=_call(f"local_submit {join(words)} {units} {at_once}"),
            resources=resources,
            adapter=wrapper.source("adapters/local.sh"),
            max_array_size=100_000,
        )

    def read_answer(self, reply: str, status: int) -> Answer:
        if found := re.search(r"^local job (\d+)$", reply, re.MULTILINE):
            return Accepted(found[1])
        return Unclear(reply.strip()) if status in _TIMED_OUT else Refused(reply.strip())

    def _folders(self, jobs: Sequence[JobRef]) -> str:
        for job in jobs:
            if not job.job_id.isdecimal():
                raise InvalidArgument(f"{job.job_id!r} is not the id of a local job.")
        return join(f"{self._root}/{job_id}" for job_id in {job.job_id for job in jobs})

    def _report(self, folders: str, *, here_only: bool = False) -> Dialogue[list[tuple[str, list[JobInfo]]]]:
        """Each job's token and rows."""
        reply = yield _call(f"local_report {folders}")
        here, *jobs = re.split(r"^job ", reply.stdout.removeprefix("host "), flags=re.MULTILINE)
        reports = []
        for job in jobs:
            heading, *elements = job.splitlines()
            job_id, _, _, host, *_, token, _ = heading.split(" ", 9)
            if host == here.strip():
                reports.append((token, list(_rows(heading, elements))))
            elif here_only:
                raise HpcError(
                    f"Local job {job_id} runs on {host}, but is being watched from {here.strip()}. Run "
                    "the worker and the triggerer on one host, give the connection a host, or set "
                    "deferrable=False."
                )
        return reports

    def query(self, jobs: Sequence[JobRef]) -> Dialogue[dict[JobRef, list[JobInfo]]]:
        reports = yield from self._report(self._folders(jobs), here_only=True)
        by_id = {rows[0].job_id: rows for _, rows in reports}
        return {job: by_id.get(job.job_id, []) for job in jobs}

    def find(self, job: JobRef) -> Dialogue[list[str]]:
        reports = yield from self._report(f"{quote(self._root)}/*")
        return [rows[0].job_id for token, rows in reports if token == job.token]

    def cancel(self, jobs: Sequence[JobRef]) -> Dialogue[None]:
        reply = yield _call(f"local_cancel {self._folders(jobs)}")
        if reply.status:
            raise RemoteError(reply.stderr.strip())

    def list_jobs(self, since: int, user: str | None, job_queue: str | None) -> Dialogue[list[JobInfo]]:
        if job_queue:
            raise InvalidArgument("The local scheduler has no job_queue.")
        reports = yield from self._report(f"{quote(self._root)}/*")
        return [
            row
            for _, rows in reports
            for row in rows
            if user in (None, row.user)
            and (not row.state.ended or (row.end_time or row.submit_time or 0) >= time.time() - since)
        ]

    def describe(self) -> Dialogue[str]:
        return f"local processes on {(yield from self.inspect_site())['host']}"


def _call(line: str) -> str:
    return f"{wrapper.source('local_scheduler.sh')}\n{line}\n"


def _rows(heading: str, elements: list[str]) -> Iterator[JobInfo]:
    job_id, alive, cancelled, host, submitted, units, limit, user, _, name = heading.split(" ", 9)
    records = {words[1]: [int(word) for word in words[2:]] for words in map(str.split, elements)}
    for index in [None] if units == "-" else range(int(units)):
        start, _, end, status = [
            *records.get("only" if index is None else str(index), ()),
            None,
            None,
            None,
            None,
        ][:4]
        if status == 0:
            state = State.COMPLETED
        elif status is None and alive == "1":
            state = State.PENDING if start is None else State.RUNNING
        elif cancelled == "1":
            state = State.CANCELLED
        elif status is None:
            state = State.NODE_FAILURE
        elif status in _TIMED_OUT and start and end and 0 < int(limit) <= end - start:
            state = State.TIME_LIMIT
        else:
            state = State.FAILED
        reason = (
            "its processes are gone, as after a restart of the host" if state is State.NODE_FAILURE else None
        )
        yield JobInfo(
            *(job_id, state, index, name, user, None, None, reason),
            exit_code=status,
            nodes=host,
            submit_time=int(submitted),
            start_time=start,
            end_time=end,
            usage={"steps": 0} if state.ended else None,
        )
