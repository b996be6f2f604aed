"""What Batch says about a job and its tasks, as ``JobInfo`` rows. No I/O."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from google.cloud import batch_v1

from airflow_hpc_provider.google.batch import Message, short_id, state_name
from airflow_hpc_provider.google.definitions import PREEMPTED, TIME_LIMIT_VARIABLE, Place
from airflow_hpc_provider.jobs.states import JobInfo, State

_TaskState = batch_v1.TaskStatus.State
_Provisioning = batch_v1.AllocationPolicy.ProvisioningModel

# Any other state, a cancellation in progress among them, may still have a VM at work.
_JOB_STATES = {
    "QUEUED": State.PENDING,
    "SCHEDULED": State.PENDING,
    "SUCCEEDED": State.COMPLETED,
    "FAILED": State.FAILED,
    "CANCELLED": State.CANCELLED,
}
_FIRST_RESERVED_CODE = 50000
_RESERVED_CODES = {
    PREEMPTED: State.PREEMPTED,
    50002: State.NODE_FAILURE,
    50003: State.NODE_FAILURE,
    50004: State.NODE_FAILURE,
    50005: State.TIME_LIMIT,
    50006: State.NODE_FAILURE,
}
_TERMINATED = 143
_EVENT_LAG_SECONDS = 60
_VM = re.compile(r"zones/([a-z0-9-]+)/instances/([a-z0-9-]+)")
_DELAY = re.compile(r"QUOTA_EXCEEDED|RESOURCE_POOL_EXHAUSTED|resource_exhausted", re.IGNORECASE)


def in_order(events: Iterable[Message]) -> list[Message]:
    return sorted(events, key=lambda event: event.event_time.ToNanoseconds())


def exit_code(event: Message) -> int | None:
    """Job events give it only in words."""
    if event.task_execution.exit_code:
        return int(event.task_execution.exit_code)
    found = re.search(r"with exit code (\d+)", event.description)
    return int(found[1]) if found else None


def vm_of(event: Message) -> tuple[str, str] | None:
    """(zone, instance). Batch has no field for either."""
    found = _VM.search(event.description)
    return (found[1], found[2]) if found else None


def is_delay(event: Message) -> bool:
    return bool(_DELAY.search(event.description))


def _is_trouble(event: Message) -> bool:
    return (
        is_delay(event)
        or "Batch Error" in event.description
        or (exit_code(event) or 0) >= _FIRST_RESERVED_CODE
    )


def _notes(events: Sequence[Message], place: Place) -> Iterator[tuple[int, str]]:
    seen = set()
    for event in events:
        text = f"Batch, {event.event_time.ToDatetime():%H:%M:%S} UTC: {event.description}"
        yield (logging.WARNING if _is_trouble(event) else logging.INFO), text
        if (vm := vm_of(event)) and vm not in seen:
            seen.add(vm)
            command = f"gcloud compute ssh {vm[1]} --zone={vm[0]} --project={place.project}"
            yield logging.INFO, f"Assigned to instance {vm[1]} in zone {vm[0]}. To log in: {command}"


def machine_facts(job: Message) -> dict[str, int | float | str | None]:
    given = [machine for group in job.status.task_groups.values() for machine in group.instances]
    machines = given or [instance.policy for instance in job.allocation_policy.instances]
    spot = machines and machines[0].provisioning_model in (_Provisioning.SPOT, _Provisioning.PREEMPTIBLE)
    machine_type = machines[0].machine_type if machines else ""
    return {"machine_type": machine_type or None, "price_model": "spot" if spot else "standard"}


def _failure(events: Sequence[Message]) -> tuple[State, int | None, str | None]:
    """The last exit code counts: earlier ones were retried."""
    of_tasks = [event for event in events if event.task_execution.exit_code]
    # The job's own event only quotes its task's, but that may be listed late or never.
    ended = any(event.task_state == _TaskState.FAILED for event in of_tasks[-1:])
    for event in reversed(of_tasks if ended else events):
        if code := exit_code(event):
            state = _RESERVED_CODES.get(code, State.FAILED)
            return state, code if code < _FIRST_RESERVED_CODE else None, event.description
    telling = [event for event in events if _is_trouble(event)] or events
    return State.FAILED, None, telling[-1].description if telling else None


def _ran_out_of_time(job: Message, code: int | None, seconds: int) -> bool:
    """The wrapper ends a job at its time_limit with TERM, which Batch reports as any other failure."""
    limit = job.task_groups[0].task_spec.environment.variables.get(TIME_LIMIT_VARIABLE)
    return bool(limit and code == _TERMINATED and seconds >= int(limit) - _EVENT_LAG_SECONDS)


def _row(job: Message, state: State, events: Sequence[Message]) -> JobInfo:
    code, reason = (0 if state is State.COMPLETED else None), None
    if state is State.FAILED:
        state, code, reason = _failure(events)
    elif state is State.PENDING and events and _is_trouble(events[-1]):
        reason = events[-1].description
    zone, instance = next(filter(None, map(vm_of, reversed(events))), (None, None))
    start = next((e.event_time.seconds for e in reversed(events) if " to RUNNING" in e.description), None)
    end = (events[-1].event_time if events else job.update_time).seconds
    if start and _ran_out_of_time(job, code, end - start):
        state, code, reason = State.TIME_LIMIT, None, None
    return JobInfo(
        job_id=short_id(job),
        state=state,
        name=short_id(job),
        native_state=state_name(job),
        reason=reason,
        exit_code=code,
        nodes=instance,
        submit_time=job.create_time.seconds,
        start_time=start,
        end_time=end if state.ended else None,
        usage={**machine_facts(job), "zone": zone} if zone or state.ended else None,
    )


def _task_state(job: Message, job_state: State, task: Message | None) -> State:
    state = task.status.state if task else _TaskState.PENDING
    if state == _TaskState.SUCCEEDED:
        return State.COMPLETED
    if task and state == _TaskState.FAILED:
        codes = [code for event in in_order(task.status.status_events) if (code := exit_code(event))]
        retried = codes[-1:] == [PREEMPTED] and len(codes) <= job.task_groups[0].task_spec.max_retry_count
        return State.PENDING if retried and not job_state.ended else State.FAILED
    if job_state.ended:
        return job_state
    return State.RUNNING if state == _TaskState.RUNNING else State.PENDING


def _is_array(job: Message) -> bool:
    group = job.task_groups[0]
    return bool(group.task_count > 1 or "HPC_BATCH_ARRAY" in group.task_spec.environment.variables)


def all_events(job: Message, tasks: Sequence[Message]) -> list[Message]:
    return in_order(event for source in (*tasks, job) for event in source.status.status_events)


def job_rows(job: Message, tasks: Sequence[Message], place: Place) -> list[JobInfo]:
    """One row, or one per task of an array. The first carries the events."""
    state = _JOB_STATES.get(state_name(job), State.RUNNING)
    if not _is_array(job):
        events = all_events(job, tasks)
        return [replace(_row(job, state, events), notes=tuple(_notes(events, place)))]

    job_events = in_order(job.status.status_events)
    # A job's own failure event quotes one task's exit code, which is no other task's.
    shared = [
        event for event in job_events if not exit_code(event) and " to RUNNING" not in event.description
    ]
    by_index = {int(task.name.rpartition("/")[2]): task for task in tasks}
    rows = []
    for index in range(job.task_groups[0].task_count or 1):
        task = by_index.get(index)
        events = in_order(task.status.status_events) if task else []
        rows.append(replace(_row(job, _task_state(job, state, task), events or shared), index=index))
    troubles = [event for task in tasks for event in task.status.status_events if _is_trouble(event)]
    rows[0] = replace(rows[0], notes=tuple(_notes(in_order([*job_events, *troubles]), place)))
    return rows
