"""The Google-only arguments, checked."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.google.definitions import Place, checked_labels, region_of
from airflow_hpc_provider.jobs.units import parse_flag, parse_size


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name}={value!r} is not text.")
    return value.strip()


def _words(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, list | tuple):
        return tuple(_text(name, item) for item in value)
    return tuple(re.findall(r"[^,\s]+", _text(name, value)))


def _labels(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"{name}={value!r} is not a mapping such as {{'team': 'genomics'}}.")
    return checked_labels({str(key): str(text) for key, text in value.items()}, name)


_PARSERS: dict[str, Callable[[str, object], object]] = {
    "zones": _words,
    "preemptible": parse_flag,
    "use_private_address": parse_flag,
    "boot_disk_size": parse_size,
    "labels": _labels,
}


@dataclass(frozen=True)
class CloudArguments:
    project_id: str = ""
    location: str = ""
    zones: tuple[str, ...] = ()
    machine_type: str = ""
    preemptible: bool = False
    cpu_platform: str = ""
    boot_disk_size: int = 0
    use_private_address: bool = False
    network: str = ""
    subnetwork: str = ""
    service_account: str = ""
    entrypoint: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {
            name: _PARSERS.get(name, _text)(name, value)
            for name, value in arguments.items()
            if name in cls.__dataclass_fields__ and value not in (None, "")
        }
        return cls(**values)

    def place(self, default_project: str | None) -> Place:
        if not (project := self.project_id or default_project):
            raise InvalidArgument("No Google project is named. Set project_id, or the connection's project.")
        regions = {region_of(zone, "zones") for zone in self.zones}
        if region := regions & set(self.zones):
            raise InvalidArgument(f"zones holds the region {region.pop()!r}. Give a region as location.")
        if self.location:
            regions.add(region_of(self.location, "location"))
            if self.location not in regions:
                raise InvalidArgument(f"location={self.location!r} is a zone. Give zones as zones.")
        if not regions:
            raise InvalidArgument(
                "No Google region is named. Set location, such as 'europe-west4', on the operator or in the "
                "connection's defaults. Choose the bucket's region: data that leaves it is charged for."
            )
        if len(regions) > 1:
            raise InvalidArgument(
                f"location and zones span {' and '.join(sorted(regions))}, but a Batch job has one region."
            )
        return Place(project, regions.pop())
