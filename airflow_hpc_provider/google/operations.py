"""A finished Batch job, in the shape of the operation that Life Sciences returned. No I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from airflow_hpc_provider.google.batch import Message
from airflow_hpc_provider.google.definitions import Json
from airflow_hpc_provider.google.pipeline_schema import RunPipelineRequest
from airflow_hpc_provider.google.status import all_events, is_delay, machine_facts, vm_of

_TYPES = "type.googleapis.com/google.cloud.lifesciences.v2beta"


def _events(job: Message, events: Sequence[Message]) -> Iterator[Json]:
    worker = None
    for event in events:
        details = {}
        if is_delay(event):
            details = {"delayed": {"cause": event.description}}
        elif (vm := vm_of(event)) and vm != worker:
            worker, machine_type = vm, machine_facts(job)["machine_type"]
            details = {"workerAssigned": {"zone": vm[0], "instance": vm[1], "machineType": machine_type}}
        yield {"timestamp": event.event_time.ToJsonString(), "description": event.description, **details}


def successful_operation(job: Message, tasks: Sequence[Message], request: RunPipelineRequest) -> Json:
    events = all_events(job, tasks)
    started = next((event.event_time for event in events if vm_of(event)), job.create_time)
    # Any variable may hold a secret, and this goes to XCom.
    variables = {"environment", "encrypted_environment"}
    pipeline = request.pipeline.model_dump(
        mode="json",
        by_alias=True,
        exclude_unset=True,
        exclude={**dict.fromkeys(variables, True), "actions": {"__all__": variables}},
    )
    return {
        "name": job.name,
        "done": True,
        "response": {"@type": f"{_TYPES}.RunPipelineResponse"},
        "metadata": {
            "@type": f"{_TYPES}.Metadata",
            "pipeline": pipeline,
            "labels": request.labels,
            "events": list(_events(job, events))[::-1],
            "createTime": job.create_time.ToJsonString(),
            "startTime": started.ToJsonString(),
            "endTime": (events[-1].event_time if events else job.update_time).ToJsonString(),
        },
    }
