"""Calls to Cloud Batch. Jobs and tasks come back as plain protobuf messages, which are quick to read."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from google.api_core import exceptions as api
from google.api_core.retry import Retry
from google.cloud import batch_v1

from airflow_hpc_provider.exceptions import HpcError, Unreachable
from airflow_hpc_provider.google.definitions import TOKEN_LABEL, Json, Place
from airflow_hpc_provider.google.errors import is_passing, translated
from airflow_hpc_provider.jobs.states import Accepted, Answer, Busy, Refused, Unclear

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

Message = Any

_LIVE = ("QUEUED", "SCHEDULED", "RUNNING", "CANCELLATION_IN_PROGRESS", "DELETION_IN_PROGRESS")
_PAGE_SIZE = 500
_CALL_SECONDS = 30
_RETRY = Retry(is_passing, initial=0.2, maximum=5, timeout=15)


def short_id(job: Message) -> str:
    """Google may answer with the project's number in a name, so only ids compare."""
    return str(job.name.rpartition("/")[2])


def state_name(job: Message) -> str:
    known = job.status.DESCRIPTOR.enum_types_by_name["State"].values_by_number.get(job.status.state)
    return str(known.name) if known else f"STATE_{job.status.state}"


class BatchService:
    def __init__(self, credentials: Credentials, endpoint: str | None) -> None:
        self._client = batch_v1.BatchServiceClient(
            credentials=credentials, client_options={"api_endpoint": endpoint}
        )

    def close(self) -> None:
        self._client.transport.close()  # type: ignore[no-untyped-call]

    def create(self, place: Place, job_id: str, job: Json) -> Answer:
        """Safe to repeat: the id names one job, and finding it there already is success."""
        request = batch_v1.CreateJobRequest(
            parent=place.parent,
            job_id=job_id,
            job=batch_v1.Job.from_json(json.dumps(job)),
            request_id=str(uuid.uuid5(uuid.NAMESPACE_URL, place.job_name(job_id))),
        )
        unanswered: list[Exception] = []
        retry = Retry(_has_no_answer, initial=0.2, maximum=5, timeout=30, on_error=unanswered.append)
        try:
            with translated("submit the job"), contextlib.suppress(api.AlreadyExists):
                self._client.create_job(request, retry=retry, timeout=_CALL_SECONDS)
                return Accepted(job_id, str(place))
            existing = self.get(place, job_id)
        except Unreachable as error:
            refused_for_now = isinstance(error.__cause__, api.ResourceExhausted) and not unanswered
            return Busy(str(error)) if refused_for_now else Unclear(str(error))
        except HpcError as error:
            return Unclear(str(error)) if unanswered else Refused(str(error))
        if existing is None or existing.labels.get(TOKEN_LABEL) != job["labels"][TOKEN_LABEL]:
            return Refused(f"Someone else's job is already named {job_id} in {place}.")
        return Accepted(job_id, str(place))

    def get(self, place: Place, job_id: str) -> Message | None:
        with translated(f"ask Batch about job {job_id}"), contextlib.suppress(api.NotFound):
            job = self._client.get_job(name=place.job_name(job_id), retry=_RETRY, timeout=_CALL_SECONDS)
            return batch_v1.Job.pb(job)
        return None

    def jobs(self, place: Place, labels: Mapping[str, str], *, live: bool = False) -> Iterator[Message]:
        """Newest first."""
        terms = [f'labels."{key}" = "{value}"' for key, value in labels.items()]
        if live:
            terms.append("(" + " OR ".join(f'status.state="{state}"' for state in _LIVE) + ")")
        request = batch_v1.ListJobsRequest(
            parent=place.parent, filter=" AND ".join(terms), order_by="create_time desc", page_size=_PAGE_SIZE
        )
        with translated(f"list the Batch jobs in {place}"):
            for page in _pages(self._client.list_jobs(request, retry=_RETRY, timeout=_CALL_SECONDS)):
                yield from page.jobs

    def tasks(self, job: Message) -> list[Message]:
        """None may be listed for some minutes, or ever if no VM could be made."""
        request = batch_v1.ListTasksRequest(parent=job.task_groups[0].name, page_size=_PAGE_SIZE)
        with translated(f"list the tasks of job {short_id(job)}"), contextlib.suppress(api.NotFound):
            pages = _pages(self._client.list_tasks(request, retry=_RETRY, timeout=_CALL_SECONDS))
            return [task for page in pages for task in page.tasks]
        return []

    def cancel(self, place: Place, job_id: str) -> None:
        """Unlike deleting, this keeps the job's record."""
        with translated(f"cancel job {job_id}"), contextlib.suppress(api.NotFound):
            try:
                self._client.cancel_job(name=place.job_name(job_id), retry=_RETRY, timeout=_CALL_SECONDS)
            except (api.FailedPrecondition, api.InvalidArgument):
                job = self.get(place, job_id)
                if job is not None and state_name(job) in ("QUEUED", "SCHEDULED", "RUNNING"):
                    raise


def _pages(pager: Any) -> Iterator[Message]:
    """Batch answers with what it has, and only notes that a part is missing."""
    for page in pager.pages:
        if page.unreachable:
            raise Unreachable(f"Batch could not reach {', '.join(page.unreachable)}.")
        yield type(page).pb(page)


def _has_no_answer(error: Exception) -> bool:
    return is_passing(error) and not isinstance(error, api.ResourceExhausted)
