"""The Google backend: Batch runs the jobs, and a bucket holds their folders."""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_hpc_provider.exceptions import HpcError, InvalidArgument, RemoteError
from airflow_hpc_provider.google.arguments import CloudArguments
from airflow_hpc_provider.google.batch import BatchService, Message, short_id
from airflow_hpc_provider.google.bucket import Buckets
from airflow_hpc_provider.google.definitions import OURS, TOKEN_LABEL, Place
from airflow_hpc_provider.google.files import BucketFiles, for_each
from airflow_hpc_provider.google.planning import job_for_attempt, plan_job
from airflow_hpc_provider.google.status import job_rows
from airflow_hpc_provider.jobs.attempts import CANCELLED, Attempt, format_attempt
from airflow_hpc_provider.jobs.backend import Batch
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.request import Plan, Request
from airflow_hpc_provider.jobs.states import Accepted, Answer, Busy, JobInfo, JobRef, Refused, State, Unclear

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

_FULL_NAME = re.compile(r"projects/([^/]+)/locations/([^/]+)/jobs/([^/]+)")
_ACCEPTED = re.compile(r"Submitted Batch job (\S+) in (\S+)")
_STATUSES: dict[type[Refused | Busy | Unclear], int] = {Refused: 1, Busy: 2, Unclear: 3}
_REMEMBERED_SECONDS = 3600
# Two days queued and fourteen running.
_LONGEST_LIFE = 16 * 86400


def _recorded(answer: Answer) -> tuple[str, int]:
    if isinstance(answer, Accepted):
        return f"Submitted Batch job {answer.job_id} in {answer.cluster}", 0
    return answer.message, _STATUSES[type(answer)]


class GoogleBackend(BucketFiles):
    name = "google"

    def __init__(
        self,
        credentials: Credentials,
        project: str | None,
        *,
        work_dir: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        poll_interval: float = 60,
        api_endpoint: str | None = None,
        storage_endpoint: str | None = None,
    ) -> None:
        super().__init__(Buckets(credentials, storage_endpoint), work_dir, poll_interval)
        self.project = project
        self.defaults = defaults or {}
        self.poll_interval = poll_interval
        self.service = BatchService(credentials, api_endpoint)
        self._remembered: dict[str, tuple[float, bytes, list[JobInfo]]] = {}

    def _default_place(self) -> Place:
        return CloudArguments.parse(self.defaults).place(self.project)

    @property
    def home_cluster(self) -> str | None:
        with contextlib.suppress(InvalidArgument):
            return str(self._default_place())
        return None

    def _locate(self, job: JobRef) -> tuple[Place, str]:
        if full_name := _FULL_NAME.fullmatch(job.job_id):
            return Place(full_name[1], full_name[2]), full_name[3]
        return Place.parse(job.cluster) if job.cluster else self._default_place(), job.job_id

    def job_url(self, job: JobRef) -> str:
        place, job_id = self._locate(job)
        return place.console_url(job_id)

    def advice_if_unstarted(self, job: JobRef) -> str:
        return (
            "The container never got as far as the script. Unless Batch names another cause above, the image "
            "could not be pulled or has no bash, or the VM's service account cannot use a bucket. The "
            f"details are under Logs at {self.job_url(job)}"
        )

    def plan(self, request: Request) -> Plan:
        return plan_job(request, CloudArguments.parse(request.cloud), self.project)

    def submit(self, folder: JobFolder, batch: Batch) -> None:
        (submission,) = self.read_texts([folder.submission(batch.group)])
        if submission is None:
            raise RemoteError(f"Could not submit the job: its folder {folder.path} is gone.")
        record = folder.attempt(batch.number)
        claim = Attempt(batch, int(time.time()), None, 0)
        if not self._buckets.write_bytes(record, format_attempt(claim).encode(), only_if_new=True):
            return
        # Only after the claim: whoever cancels writes this file, and then looks for claims.
        if self._buckets.describe(folder.cancelled):
            reply, status = CANCELLED, 0
        else:
            reply, status = _recorded(self.service.create(*job_for_attempt(submission, folder.token, batch)))
        self._buckets.write_bytes(record, format_attempt(claim._replace(reply=reply, status=status)).encode())

    def read_answer(self, reply: str, status: int) -> Answer:
        if accepted := _ACCEPTED.fullmatch(reply):
            return Accepted(accepted[1], accepted[2])
        return next((kind for kind, known in _STATUSES.items() if known == status), Unclear)(reply)

    def query(self, jobs: Sequence[JobRef]) -> dict[JobRef, list[JobInfo]]:
        places: dict[Place, dict[JobRef, str]] = collections.defaultdict(dict)
        for job in jobs:
            place, job_id = self._locate(job)
            places[place][job] = job_id
        rows: dict[JobRef, list[JobInfo]] = {}
        failures: list[HpcError] = []
        for place, ids in places.items():
            # One region's outage, or one project's refusal, must not hide the jobs of another.
            try:
                rows |= self._query_place(place, ids)
            except HpcError as error:
                failures.append(error)
        if failures and not rows:
            raise failures[0]
        oldest = time.monotonic() - _REMEMBERED_SECONDS
        self._remembered = {uid: kept for uid, kept in self._remembered.copy().items() if kept[0] > oldest}
        return rows

    def _query_place(self, place: Place, ids: Mapping[JobRef, str]) -> dict[JobRef, list[JobInfo]]:
        labels = {OURS: "job"} if all(job.token or job.cluster for job in ids) else {}
        live = {short_id(job): job for job in self.service.jobs(place, labels, live=True)}

        def rows(ref: JobRef) -> list[JobInfo]:
            job = live.get(ids[ref]) or self.service.get(place, ids[ref])
            if job is None or (ref.token and job.labels.get(TOKEN_LABEL) != ref.token):
                return []
            return self._rows(place, job)

        return dict(zip(ids, for_each(rows, ids), strict=True))

    def _rows(self, place: Place, job: Message) -> list[JobInfo]:
        """A job's tasks are listed only when its status has changed."""
        version = job.status.SerializeToString(deterministic=True)
        _, known_version, rows = self._remembered.get(job.uid, (0, b"", []))
        unplaced = any(row.state is State.RUNNING and not row.nodes for row in rows)
        if version != known_version or unplaced:
            started = any(group.counts for group in job.status.task_groups.values())
            rows = job_rows(job, self.service.tasks(job) if started else [], place)
        self._remembered[job.uid] = time.monotonic(), version, rows
        return rows

    def find(self, job: JobRef) -> list[str]:
        jobs = self.service.jobs(self._locate(job)[0], {TOKEN_LABEL: job.token or ""})
        return sorted(map(short_id, jobs))

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        for_each(lambda job: self.service.cancel(*self._locate(job)), jobs)

    def list_jobs(self, since: int, user: str | None, job_queue: str | None) -> list[JobInfo]:
        if user or job_queue:
            raise InvalidArgument("Batch jobs have neither a user nor a job_queue to be listed by.")
        place, cutoff = self._default_place(), time.time() - since
        jobs = {short_id(job): job for job in self.service.jobs(place, {}, live=True)}
        if since:
            recent = itertools.takewhile(
                lambda job: job.create_time.seconds >= cutoff - _LONGEST_LIFE, self.service.jobs(place, {})
            )
            jobs |= {short_id(job): job for job in recent if job.update_time.seconds >= int(cutoff)}
        listed = for_each(lambda job_id: self._rows(place, jobs[job_id]), sorted(jobs))
        return [row for rows in listed for row in rows]

    def describe(self) -> str:
        place = self._default_place()
        next(self.service.jobs(place, {OURS: "job"}, live=True), None)
        return f"Google Batch v1 in {place}"

    def close(self) -> None:
        super().close()
        self.service.close()
