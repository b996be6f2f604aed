"""Starting a translated pipeline once per try. With no job folder, Batch's ids and labels hold the truth."""

from __future__ import annotations

from typing import NamedTuple

from airflow_hpc_provider.exceptions import JobNotFound, SubmitRejected, Unreachable
from airflow_hpc_provider.google.batch import BatchService, short_id, state_name
from airflow_hpc_provider.google.definitions import OURS, Json, Place, own_labels
from airflow_hpc_provider.google.operations import successful_operation
from airflow_hpc_provider.google.pipeline_schema import RunPipelineRequest
from airflow_hpc_provider.jobs.states import Accepted, Refused

_TASK_LABEL = f"{OURS}-task"
_WORTH_ADOPTING = ("QUEUED", "SCHEDULED", "RUNNING", "SUCCEEDED")


class PipelineRun(NamedTuple):
    """Stored before the job is asked for."""

    job_id: str
    cluster: str
    token: str
    accepted: bool = False

    @property
    def place(self) -> Place:
        return Place.parse(self.cluster)


def adopt(service: BatchService, previous: PipelineRun) -> PipelineRun | None:
    """None if a retry needs a new job."""
    if job := service.get(previous.place, previous.job_id):
        return previous._replace(accepted=True) if state_name(job) in _WORTH_ADOPTING else None
    # Its request may still land. Asking again under the same id cannot make a second job.
    return None if previous.accepted else previous


def submit(service: BatchService, run: PipelineRun, job: Json, task_key: str, places: set[Place]) -> None:
    """
    First ends the jobs that other tries of this task have in ``places``.

    Raises ``Unreachable`` while anything must be waited for. Safe to repeat.
    """
    earlier = [
        (place, short_id(other))
        for place in places
        for other in service.jobs(place, {_TASK_LABEL: task_key}, live=True)
        if short_id(other) != run.job_id
    ]
    for place, job_id in earlier:
        service.cancel(place, job_id)
    if earlier:
        raise Unreachable(f"Job {earlier[0][1]} of an earlier try must end first, and is being cancelled.")
    labels = {**job["labels"], **own_labels(run.token), _TASK_LABEL: task_key}
    answer = service.create(run.place, run.job_id, {**job, "labels": labels})
    if isinstance(answer, Refused):
        raise SubmitRejected(f"google refused the job: {answer.message}")
    if not isinstance(answer, Accepted):
        raise Unreachable(answer.message)


def read_operation(service: BatchService, run: PipelineRun, request: RunPipelineRequest) -> Json:
    if (job := service.get(run.place, run.job_id)) is None:
        raise JobNotFound(f"Job {run.job_id} succeeded, but was deleted before its events could be read.")
    return successful_operation(job, service.tasks(job), request)
