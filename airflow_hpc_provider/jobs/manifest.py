"""``job.json``: all that is needed to submit, watch and cancel a job."""

from __future__ import annotations

import json
from bisect import bisect_left
from dataclasses import asdict, dataclass
from typing import Any

from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.jobs.layout import FORMAT_VERSION, JobFolder
from airflow_hpc_provider.jobs.ranges import expand_ranges
from airflow_hpc_provider.jobs.states import JobRef


@dataclass(frozen=True, slots=True)
class Group:
    """Consecutive units that ask for the same resources. A unit is one scheduler job or array task."""

    first: int
    units: int
    indices: str
    """Of the elements that they run, as ranges."""
    rungs: tuple[int, int] = (0, 0)
    """Steps taken up the memory and time ladders."""
    ranks: int | None = None
    cpus: int | None = None
    """Of the whole job."""
    memory: int | None = None
    disk: int | None = None
    time_limit: int | None = None
    gpus: int | None = None
    gpu_type: str | None = None


@dataclass(frozen=True, slots=True)
class Manifest:
    path: str
    backend: str
    name: str
    events: str
    shared: str
    directory: str
    """Where the payload runs. Elements of ``array`` run in numbered folders inside it."""
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    deployment: str
    created: int
    """Epoch seconds."""
    groups: tuple[Group, ...]
    elements: int = 1
    """In the whole array, with those that an earlier try finished."""
    is_array: bool = False
    pack: int = 1
    own_indices: tuple[int, ...] = ()
    first_index: int = 0
    max_array_size: int = 1000
    one_batch_at_a_time: bool = False
    job_queue: str | None = None
    cluster: str | None = None
    wants_accounting: bool = False
    predecessors: tuple[str, ...] = ()
    """Folders of earlier tries, which must have ended before this job is submitted."""
    format: int = FORMAT_VERSION

    @property
    def folder(self) -> JobFolder:
        return JobFolder(self.path)

    @property
    def units(self) -> int:
        return sum(group.units for group in self.groups)

    def group_of(self, unit: int) -> Group:
        return next(group for group in self.groups if unit < group.first + group.units)

    def indices_of(self, unit: int) -> tuple[int, ...]:
        group = self.group_of(unit)
        indices = expand_ranges(group.indices)
        if self.own_indices:
            # A script's own array is submitted whole, also when only some of it has to run again.
            position = bisect_left(indices, unit)
            return (unit,) if indices[position : position + 1] == (unit,) else ()
        start = (unit - group.first) * self.pack
        return indices[start : start + self.pack]

    def ref(self, job_id: str, submitted: int | None, cluster: str | None = None) -> JobRef:
        return JobRef(job_id, self.folder.token, self.name, submitted, cluster or self.cluster)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Manifest:
        values: dict[str, Any] = json.loads(text)
        if values["format"] > FORMAT_VERSION:
            raise HpcError(
                f"The job folder {values['path']} has format {values['format']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade airflow-hpc-provider on every worker and triggerer."
            )
        values["groups"] = [Group(**group | {"rungs": tuple(group["rungs"])}) for group in values["groups"]]
        return cls(**{name: tuple(item) if isinstance(item, list) else item for name, item in values.items()})  # type: ignore[arg-type]
