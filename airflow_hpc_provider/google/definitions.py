"""The parts of a Batch job's JSON that a wrapped job and a translated pipeline share."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.google.machine_types import Machine

Json = dict[str, Any]

OURS = "airflow-hpc"
"""A label on every job of ours, with the value ``job``, so that one list call finds them all."""
TOKEN_LABEL = "airflow-hpc-token"

TIME_LIMIT_VARIABLE = "HPC_BATCH_SECONDS"

PREEMPTED = 50001
SPOT_RETRIES = 5
SMALLEST_BOOT_DISK_GB = 30
DEBIAN = "batch-debian"
"""Batch's default image for containers takes neither Docker's ``--gpus`` nor the Ops Agent."""

_MOST_LABELS = 58
_LEAST_MEMORY_MB = 256
_REGION = r"[a-z]+-[a-z]+\d+"


class Place(NamedTuple):
    """Where Batch keeps a job. As text, it is a job's ``cluster``."""

    project: str
    region: str

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*text.split("/"))

    def __str__(self) -> str:
        return f"{self.project}/{self.region}"

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    def job_name(self, job_id: str) -> str:
        return f"{self.parent}/jobs/{job_id}"

    def console_url(self, job_id: str) -> str:
        page = f"batch/jobsDetail/regions/{self.region}/jobs/{job_id}/details"
        return f"https://console.cloud.google.com/{page}?project={self.project}"


def region_of(place: str, argument: str) -> str:
    """The region that ``place`` is, or that it is a zone of."""
    if not (found := re.fullmatch(rf"({_REGION})(-[a-z])?", place)):
        raise InvalidArgument(
            f"{argument} holds {place!r}, which is neither a region such as 'europe-west4' nor a zone such "
            "as 'europe-west4-a'."
        )
    return found[1]


def job_id_for(name: str, suffix: str) -> str:
    """As much of ``name`` as fits Batch's rule for ids, then ``suffix``."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    stem = plain if plain[:1].isalpha() else f"job-{plain}"
    return f"{stem[: 62 - len(suffix)].rstrip('-')}-{suffix}"


def checked_labels(labels: Mapping[str, str], argument: str) -> dict[str, str]:
    if len(labels) > _MOST_LABELS:
        raise InvalidArgument(f"{argument} holds {len(labels)} labels, and at most {_MOST_LABELS} fit.")
    for key, value in labels.items():
        if key.startswith(("goog-", "google-", OURS)):
            raise InvalidArgument(f"{argument} holds {key!r}, but goog-, google- and {OURS} are reserved.")
        if not (re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key) and re.fullmatch(r"[a-z0-9_-]{0,63}", value)):
            raise InvalidArgument(
                f"{argument} holds {key!r}: {value!r}. Keys and values take up to 63 lowercase letters, "
                "digits, '_' and '-', and a key starts with a letter."
            )
    return dict(labels)


def own_labels(token: str) -> dict[str, str]:
    return {OURS: "job", TOKEN_LABEL: token}


def without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def allowed_locations(region: str, zones: Sequence[str]) -> Json:
    return {"allowedLocations": [f"zones/{zone}" for zone in zones] or [f"regions/{region}"]}


def compute_resource(machine: Machine, cpus: int | None = None, memory_mb: int | None = None) -> Json:
    """Batch's own default is more than a small machine has. On a VM of its own, a task may use it all."""
    return {"cpuMilli": 1000 * (cpus or machine.cpus or 1), "memoryMib": memory_mb or _LEAST_MEMORY_MB}


def instance_policy(
    machine: Machine, *, spot: bool, accelerators: list[Json], boot_disk: Json, **policy: Any
) -> Json:
    """``policy`` holds further fields of Batch's ``InstancePolicy``."""
    if machine.needs_hyperdisk:
        boot_disk = {**boot_disk, "type": machine.plain_disk_type}
    if machine.is_scarce and not spot and not policy.get("reservation"):
        # This is how a job joins the queue for one.
        policy["reservation"] = "NO_RESERVATION"
    policy |= {
        "machineType": machine.name,
        "provisioningModel": "SPOT" if spot else "STANDARD",
        "accelerators": accelerators,
        "bootDisk": without_empty(boot_disk),
    }
    return {"policy": without_empty(policy), "installGpuDrivers": bool(accelerators) or machine.has_gpus}


def network_policy(region: str, network: str, subnetwork: str, private: bool) -> Json | None:
    if not (network or subnetwork or private):
        return None
    network = network or "default"
    # A private address needs a subnetwork. Those that Google makes take their network's name.
    if private and not subnetwork:
        subnetwork = re.sub(r"global/networks/", "regions/*/subnetworks/", network)
    if subnetwork and "/" not in subnetwork:
        subnetwork = f"regions/*/subnetworks/{subnetwork}"
    interface = {
        "network": network if "/" in network else f"global/networks/{network}",
        "subnetwork": subnetwork.replace("*", region),
        "noExternalIpAddress": private,
    }
    return {"networkInterfaces": [without_empty(interface)]}


def spot_retries() -> Json:
    """Only preemption is retried in place: a VM that merely went silent might still be running."""
    policy = {"action": "RETRY_TASK", "actionCondition": {"exitCodes": [PREEMPTED]}}
    return {"maxRetryCount": SPOT_RETRIES, "lifecyclePolicies": [policy]}


def run_duration(seconds: int, argument: str, instance: Json, grace: int = 0) -> str:
    """Adds as much of ``grace`` as Batch allows."""
    policy = instance["policy"]
    queued = policy.get("reservation") == "NO_RESERVATION" and policy["provisioningModel"] == "STANDARD"
    days = 7 if queued and policy.get("machineType", "").startswith("a3-") else 14
    if seconds > days * 86400:
        raise InvalidArgument(f"{argument} is over {days} days, the longest that Batch lets this job run.")
    return f"{min(seconds + grace, days * 86400)}s"
