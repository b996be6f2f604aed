"""From a request to a Batch job that runs the wrapper in the user's container. No I/O."""

from __future__ import annotations

import json
import posixpath
import re
import shlex
from dataclasses import replace

from airflow_hpc_provider import wrapper
from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.google import NOTICE, definitions
from airflow_hpc_provider.google.arguments import CloudArguments
from airflow_hpc_provider.google.definitions import Json, Place, without_empty
from airflow_hpc_provider.google.machine_types import Machine, accelerator_type, derive_machine, named_machine
from airflow_hpc_provider.google.paths import MOUNTS, SCHEME, mounted, split_url, unmounted
from airflow_hpc_provider.jobs.backend import Batch
from airflow_hpc_provider.jobs.request import Plan, Request, Resources
from airflow_hpc_provider.jobs.units import mebibytes

MOST_TASKS = 100_000
_MOST_PARALLEL = 5000
_GIBIBYTE = 1024**3
# The wrapper enforces time_limit itself, and has this long to copy out what the job has written.
_COPY_OUT_SECONDS = 30 * 60

_DIRECTIVE = re.compile(r"^#(SBATCH|BSUB)\s", re.MULTILINE)
_ARRAY_DIRECTIVE = re.compile(
    r"^#(SBATCH[^#\n]*\s(--array|-a)|BSUB[^#\n]*\s-J\s*[^\s\[]+\[\d).*", re.MULTILINE
)
_MOUNT_OPTIONS = [
    # Uploaded prefixes are folders, and outputs are renamed into place.
    "--implicit-dirs",
    "--rename-dir-limit=1000000",
    # chmod does nothing there, and the image's user need not be root.
    "--file-mode=777",
    "--dir-mode=777",
    "-o allow_other",
]
_NO_MEANING = {
    "job_queue": "Batch has no queues.",
    "account": "Use project_id or labels to say who pays.",
    "node": "Each job gets a new VM; pass files on through the bucket.",
    "options": "Use the Google arguments or container_options.",
}


def _refuse_cluster_resources(wanted: Resources) -> None:
    for name, advice in _NO_MEANING.items():
        if getattr(wanted, name):
            argument = "colocate" if name == "node" else name
            raise InvalidArgument(f"{argument} cannot be honoured on Google. {advice}")
    for name in ("ranks", "nodes"):
        if (getattr(wanted, name) or 1) > 1:
            raise InvalidArgument(
                f"{name} cannot be honoured on Google, where a job is one container on one VM. Use cpus, "
                "and start the ranks from the script."
            )


def _settle(given: Resources, defaults: Resources) -> Resources:
    if given.memory or given.memory_per_cpu:
        defaults = replace(defaults, memory=None, memory_per_cpu=None)
    if given.gpus == 0:
        defaults = replace(defaults, gpu_type=None)
    settled = replace(
        defaults, **{name: value for name, value in vars(given).items() if value not in (None, ())}
    )
    _refuse_cluster_resources(settled)
    if settled.memory_per_cpu:
        return replace(settled, memory=settled.memory_per_cpu * (settled.cpus or 1), memory_per_cpu=None)
    return settled


def _choose_machine(wanted: Resources, cloud: CloudArguments, accelerator: str) -> Machine:
    memory_mb = mebibytes(wanted.memory or 0)
    if not cloud.machine_type:
        if wanted.gpus and not accelerator:
            raise InvalidArgument(
                f"gpus={wanted.gpus} needs a type on Google, such as 't4:{wanted.gpus}', or a machine_type "
                "that has GPUs built in."
            )
        return derive_machine(wanted.cpus or 1, memory_mb, cloud.cpu_platform, wanted.gpus or 0, accelerator)
    machine = named_machine(cloud.machine_type)
    if wanted.gpus and not accelerator and not machine.has_gpus:
        raise InvalidArgument(
            f"{machine.name} has no GPUs built in, so write gpus='t4:{wanted.gpus}' or the like."
        )
    if wanted.gpus and machine.gpus:
        kind, count = machine.gpus
        if wanted.gpus > count or accelerator not in ("", kind):
            raise InvalidArgument(f"gpus does not fit machine_type {machine.name}, which has {count} {kind}.")
    if machine.cpus and (wanted.cpus or 0) > machine.cpus:
        raise InvalidArgument(
            f"cpus={wanted.cpus} is more than the {machine.cpus} of machine_type {machine.name}."
        )
    if machine.memory_mb and memory_mb > machine.memory_mb:
        raise InvalidArgument(
            f"memory is more than the {machine.memory_mb} MB of machine_type {machine.name}."
        )
    return machine


def _container(request: Request, cloud: CloudArguments, has_gpus: bool, memory_mb: int) -> Json:
    if not request.container:
        raise InvalidArgument(
            "A Google job needs a container. Set container to an image that has bash, such as "
            "'debian:12-slim', on the operator or in the connection's defaults."
        )
    image = request.container.removeprefix("docker://")
    if "://" in image or image.startswith(("/", ".", "~")) or image.endswith(".sif"):
        raise InvalidArgument(f"container={image!r} is not a Docker image in a registry, which Google needs.")
    entrypoint = cloud.entrypoint or "bash"
    shell = [] if posixpath.basename(entrypoint) == "bash" else ["bash"]
    # Docker's own 64 MB of /dev/shm is too little for multiprocessing, MPI and PyTorch. This is only a cap.
    options = [f"--shm-size={memory_mb}m", *(("--gpus", "all") if has_gpus else ())]
    return {
        "imageUri": image,
        "entrypoint": entrypoint,
        "commands": [*shell, mounted(request.folder.wrapper)],
        "options": shlex.join([*options, *request.container_options]),
    }


def _volumes(request: Request) -> list[Json]:
    places = map(unmounted, (request.folder.path, request.workdir or "", *request.paths))
    buckets = {split_url(place)[0] for place in places if place.startswith(SCHEME)}
    return [
        {"gcs": {"remotePath": bucket}, "mountPath": MOUNTS + bucket, "mountOptions": _MOUNT_OPTIONS}
        for bucket in sorted(buckets)
    ]


def _instance(wanted: Resources, cloud: CloudArguments, machine: Machine, accelerator: str) -> Json:
    if 0 < cloud.boot_disk_size < definitions.SMALLEST_BOOT_DISK_GB * _GIBIBYTE:
        raise InvalidArgument("boot_disk_size is less than the 30G that Batch's own VM image needs.")
    # Batch ignores a task's extra space once the disk has a size, so add it here.
    size = cloud.boot_disk_size and cloud.boot_disk_size + (wanted.disk or 0)
    return definitions.instance_policy(
        machine,
        spot=cloud.preemptible,
        accelerators=[{"type": accelerator, "count": wanted.gpus}]
        if accelerator and not machine.has_gpus
        else [],
        boot_disk={
            "sizeGb": -(-size // _GIBIBYTE),
            "image": (wanted.gpus or machine.has_gpus) and definitions.DEBIAN,
        },
        minCpuPlatform=cloud.cpu_platform,
    )


def _allocation(cloud: CloudArguments, place: Place, instance: Json) -> Json:
    network = definitions.network_policy(
        place.region, cloud.network, cloud.subnetwork, cloud.use_private_address
    )
    return {
        "location": definitions.allowed_locations(place.region, cloud.zones),
        "instances": [instance],
        "network": network,
        "serviceAccount": without_empty({"email": cloud.service_account}),
        "labels": cloud.labels,
    }


def _notice(request: Request, machine: Machine, cloud: CloudArguments, place: Place) -> str:
    notice = f"{NOTICE} Machine type: {machine.name}{' (spot)' if cloud.preemptible else ''}, in {place}."
    if _DIRECTIVE.search(request.script or ""):
        notice += " The script's #SBATCH and #BSUB lines are only comments here."
    return notice


def plan_job(request: Request, cloud: CloudArguments, default_project: str | None) -> Plan:
    wanted = _settle(request.resources, request.defaults)
    if own_array := _ARRAY_DIRECTIVE.search(request.script or ""):
        raise InvalidArgument(
            f"Google would run this script once, not as the array of {own_array[0].strip()!r}. Remove that "
            "line, and use array= and $HPC_INDEX."
        )
    place = cloud.place(default_project)
    accelerator = accelerator_type(wanted.gpu_type) if wanted.gpus and wanted.gpu_type else ""
    machine = _choose_machine(wanted, cloud, accelerator)
    instance = _instance(wanted, cloud, machine, accelerator)
    has_gpus, memory_mb = instance["installGpuDrivers"], mebibytes(wanted.memory or 0)
    shares_vms = bool(cloud.machine_type and wanted.cpus and not has_gpus and not cloud.boot_disk_size)
    cpus = wanted.cpus or (machine.cpus if cloud.machine_type else 1)
    container = _container(request, cloud, has_gpus, memory_mb or machine.memory_mb or 1024 * (cpus or 1))
    variables = {
        "HPC_BATCH_CPUS": cpus and str(cpus),
        "HPC_BATCH_ARRAY": request.is_array and "1",
        definitions.TIME_LIMIT_VARIABLE: wanted.time_limit and str(wanted.time_limit),
    }
    task = {
        "runnables": [{"container": without_empty(container)}],
        "volumes": _volumes(request),
        "environment": {"variables": without_empty(variables)},
        "computeResource": {
            **definitions.compute_resource(machine, cpus, memory_mb),
            "bootDiskMib": mebibytes(wanted.disk or 0),
        },
        "maxRunDuration": wanted.time_limit
        and definitions.run_duration(wanted.time_limit, "time_limit", instance, _COPY_OUT_SECONDS),
        **(definitions.spot_retries() if cloud.preemptible else {}),
    }
    group = {
        "taskSpec": without_empty(task),
        "parallelism": min(request.array_limit or 0, _MOST_PARALLEL),
        "taskCountPerNode": 0 if shares_vms else 1,
    }
    job = {
        "taskGroups": [without_empty(group)],
        "allocationPolicy": without_empty(_allocation(cloud, place, instance)),
        "labels": {**cloud.labels, **definitions.own_labels(request.folder.token)},
        "logsPolicy": {"destination": "CLOUD_LOGGING"},
    }
    name = wanted.job_name or request.name
    stem = name.removesuffix(request.folder.token)
    return Plan(
        name=name,
        submission=json.dumps({"place": str(place), "name": stem, "job": job}, indent=1),
        resources=replace(wanted, cpus=cpus) if cloud.machine_type else wanted,
        adapter=wrapper.source("adapters/google.sh"),
        max_array_size=MOST_TASKS,
        cluster=str(place),
        runs_container=True,
        wants_accounting=True,
        notice=_notice(request, machine, cloud, place),
    )


def job_for_attempt(submission: str, token: str, batch: Batch) -> tuple[Place, str, Json]:
    """(where, the job's id, the job). The same attempt always gives the same id."""
    planned = json.loads(submission)
    job_id = definitions.job_id_for(planned["name"], f"{token}-{batch.number}")
    job = planned["job"]
    (group,) = job["taskGroups"]
    group["taskCount"] = batch.units
    if "parallelism" in group:
        group["parallelism"] = min(group["parallelism"], batch.units)
    group["taskSpec"]["runnables"][0]["container"]["commands"].append(str(batch.first))
    group["taskSpec"]["environment"]["variables"]["HPC_BATCH_JOB_ID"] = job_id
    return Place.parse(planned["place"]), job_id, job
