"""From a Life Sciences pipeline to a Batch job: one task, with a runnable for each action. No I/O."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.google import definitions
from airflow_hpc_provider.google.definitions import Json, checked_labels, region_of, without_empty
from airflow_hpc_provider.google.machine_types import Machine, named_machine
from airflow_hpc_provider.google.paths import MOUNTS
from airflow_hpc_provider.google.pipeline_schema import (
    Action,
    PipelineResources,
    RunPipelineRequest,
    Secret,
    VirtualMachine,
    Volume,
)

_VM = "pipeline.resources.virtualMachine"
_DEFAULT_DISK_GB = 500
_GONE = {
    r"(?<![\w/.-])/google/logs": "Batch sends the actions' output to Cloud Logging instead",
    r"GOOGLE_PIPELINE_FAILED": "Batch does not set it; leave a file on a shared disk instead",
    r"GOOGLE_LAST_EXIT_STATUS": "Batch does not set it; leave a file on a shared disk instead",
}


class Translation(NamedTuple):
    region: str
    job: Json
    warnings: list[str]


def _volumes(vm: VirtualMachine) -> list[Volume]:
    return [*vm.volumes, *(Volume(volume=disk.name, persistent_disk=disk) for disk in vm.disks)]


def _untranslatable(request: RunPipelineRequest) -> Iterator[str]:
    vm = request.pipeline.resources.virtual_machine
    disks = {volume.volume for volume in _volumes(vm)}
    if vm.docker_cache_images:
        yield f"{_VM}.dockerCacheImages: Batch has no such cache; remove it, and the images are pulled"
    if vm.boot_image and vm.enable_stackdriver_monitoring:
        yield f"{_VM}.bootImage: Batch cannot monitor Container-Optimized OS; remove it, or the monitoring"
    if request.pipeline.resources.regions and request.pipeline.resources.zones:
        yield "pipeline.resources: give regions or zones, not both"
    texts = {"pipeline.environment": list(request.pipeline.environment.values())}
    for position, action in enumerate(request.pipeline.actions):
        where = f"pipeline.actions[{position}]"
        if action.credentials:
            yield f"{where}.credentials: Batch cannot decrypt them; copy the image to Artifact Registry"
        if action.pid_namespace:
            yield f"{where}.pidNamespace: Batch has no named process namespaces; merge the actions into one"
        for mount in action.mounts:
            if mount.disk not in disks:
                yield f"{where}.mounts: {_VM} has no disk or volume named {mount.disk!r}"
        texts[f"{where}.commands"] = [action.entrypoint, *action.commands]
        texts[f"{where}.environment"] = list(action.environment.values())
    for where, values in texts.items():
        for pattern, advice in _GONE.items():
            if found := re.search(pattern, "\n".join(values)):
                yield f"{where} uses {found[0]}: {advice}"


def _anchors(vm: VirtualMachine) -> list[str]:
    """The zones and regions of the disks and the subnetwork that the VM must be able to reach."""
    disks = [volume.existing_disk.disk for volume in vm.volumes if volume.existing_disk]
    return re.findall(r"\b(?:zones|regions)/([a-z0-9-]+)/", " ".join([*disks, vm.network.subnetwork]))


def _choose_places(resources: PipelineResources, location: str) -> tuple[str, list[str], list[str]]:
    """(the region, its zones or none for all, warnings). ``location`` only said where the record was kept."""
    anchors = _anchors(resources.virtual_machine)
    allowed = resources.regions + resources.zones or anchors or [location]
    argument = "location" if allowed == [location] else "pipeline.resources"
    region_by_place = {place: region_of(place, argument) for place in allowed + anchors}
    for anchor in anchors:
        # Of a zone and its region, the zone is what both allow.
        allowed = [
            max(place, anchor, key=len)
            for place in allowed
            if place in (anchor, region_by_place[anchor]) or region_by_place[place] == anchor
        ]
    if not allowed:
        raise InvalidArgument(
            f"The pipeline's disks and subnetwork are in {' and '.join(anchors)}, and pipeline.resources "
            "allows no place that reaches them."
        )
    regions = [region_by_place[place] for place in allowed]
    region = location if location in regions else regions[0]
    zones = [place for place in dict.fromkeys(allowed) if place.startswith(f"{region}-")]
    if others := sorted(set(regions) - {region}):
        warning = f"A Batch job has one region, so this one runs in {region} and not in {', '.join(others)}."
        return region, zones, [f"{warning} To use one of those, give it as location."]
    return region, zones, []


def _environment(variables: Mapping[str, str], secret: Secret | None) -> Json:
    return without_empty(
        {"variables": variables, "encryptedVariables": secret and secret.model_dump(by_alias=True)}
    )


def _docker_options(action: Action, asks_for_gpus: bool) -> Iterator[str]:
    for container_port, host_port in action.port_mappings.items():
        yield f"--publish={host_port}:{container_port}" if host_port else f"--publish={container_port}"
    if action.publish_exposed_ports:
        yield "--publish-all"
    if action.enable_fuse:
        yield from ("--cap-add=SYS_ADMIN", "--device=/dev/fuse", "--security-opt=apparmor=unconfined")
    if asks_for_gpus:
        yield from ("--gpus", "all")


def _runnable(action: Action, devices: Mapping[str, str], asks_for_gpus: bool) -> Json:
    mode = ":rshared" if action.enable_fuse else ""
    container = {
        "imageUri": action.image_uri,
        "entrypoint": action.entrypoint,
        "commands": action.commands,
        "volumes": [
            f"{MOUNTS}{devices[mount.disk]}:{mount.path}{':ro' if mount.read_only else mode}"
            for mount in action.mounts
        ],
        "options": shlex.join(_docker_options(action, asks_for_gpus)),
        "blockExternalNetwork": action.block_external_network,
    }
    runnable = {
        "container": without_empty(container),
        "displayName": action.container_name,
        "environment": _environment(action.environment, action.encrypted_environment),
        "timeout": action.timeout and f"{math.ceil(action.timeout)}s",
        "labels": action.labels,
        "ignoreExitStatus": action.ignore_exit_status,
        "background": action.run_in_background,
        "alwaysRun": action.always_run,
    }
    return without_empty(runnable)


def _storage(
    request: RunPipelineRequest, devices: Mapping[str, str], machine: Machine
) -> tuple[list[Json], list[Json]]:
    """(the VM's disks, the task's volumes)."""
    written = {
        mount.disk for action in request.pipeline.actions for mount in action.mounts if not mount.read_only
    }
    disks: list[Json] = []
    mounts = []
    for volume in _volumes(request.pipeline.resources.virtual_machine):
        device = devices[volume.volume]
        mount: Json = {"mountPath": MOUNTS + device}
        mounts.append(mount)
        if volume.nfs_mount:
            server, _, path = volume.nfs_mount.target.partition(":/")
            mount["nfs"] = {"server": server, "remotePath": f"/{path}"}
            continue
        mount["deviceName"] = device
        if volume.existing_disk:
            disks.append({"deviceName": device, "existingDisk": volume.existing_disk.disk})
            mount["mountOptions"] = ["rw" if volume.volume in written else "ro"]
        else:
            disk = volume.persistent_disk
            size = disk.size_gb or (375 if disk.type == "local-ssd" else _DEFAULT_DISK_GB)
            new = {"type": disk.type or machine.plain_disk_type, "sizeGb": size, "image": disk.source_image}
            disks.append({"deviceName": device, "newDisk": without_empty(new)})
    return disks, mounts


def _instance(vm: VirtualMachine, machine: Machine, disks: list[Json]) -> Json:
    needs_debian = vm.accelerators or machine.has_gpus or vm.enable_stackdriver_monitoring
    instance = definitions.instance_policy(
        machine,
        spot=vm.preemptible,
        accelerators=[
            without_empty({"type": gpu.type, "count": gpu.count, "driverVersion": vm.nvidia_driver_version})
            for gpu in vm.accelerators
        ],
        boot_disk={
            "sizeGb": vm.boot_disk_size_gb and max(vm.boot_disk_size_gb, definitions.SMALLEST_BOOT_DISK_GB),
            "image": vm.boot_image or (needs_debian and definitions.DEBIAN),
        },
        minCpuPlatform=vm.cpu_platform,
        disks=disks,
        reservation=vm.reservation,
    )
    return without_empty({**instance, "installOpsAgent": vm.enable_stackdriver_monitoring})


def _allocation(vm: VirtualMachine, region: str, zones: list[str], instance: Json) -> Json:
    network, account = vm.network, vm.service_account
    allocation = {
        "location": definitions.allowed_locations(region, zones),
        "instances": [instance],
        "network": definitions.network_policy(
            region, network.network, network.subnetwork, network.use_private_address
        ),
        "serviceAccount": without_empty(
            {"email": account.email != "default" and account.email, "scopes": account.scopes}
        ),
        "labels": checked_labels(vm.labels, f"{_VM}.labels"),
    }
    return without_empty(allocation)


def translate(request: RunPipelineRequest, location: str) -> Translation:
    if problems := list(_untranslatable(request)):
        raise InvalidArgument("\n- ".join(["This pipeline cannot run on Cloud Batch as it is:", *problems]))
    pipeline, vm = request.pipeline, request.pipeline.resources.virtual_machine
    region, zones, warnings = _choose_places(pipeline.resources, location)
    # A disk's name may hold capitals, and a device's may not.
    devices = {volume.volume: f"disk-{position}" for position, volume in enumerate(_volumes(vm))}
    machine = named_machine(vm.machine_type, f"{_VM}.machineType")
    disks, volumes = _storage(request, devices, machine)
    instance = _instance(vm, machine, disks)
    # A bootImage is Container-Optimized OS, where Batch hands over the GPUs and Docker refuses --gpus.
    asks_for_gpus = "installGpuDrivers" in instance and not vm.boot_image
    task = {
        "runnables": [_runnable(action, devices, asks_for_gpus) for action in pipeline.actions],
        "environment": _environment(pipeline.environment, pipeline.encrypted_environment),
        "volumes": volumes,
        "computeResource": vm.machine_type and definitions.compute_resource(machine),
        "maxRunDuration": definitions.run_duration(math.ceil(pipeline.timeout), "pipeline.timeout", instance),
        **(definitions.spot_retries() if vm.preemptible else {}),
    }
    job = {
        "taskGroups": [{"taskSpec": without_empty(task), "taskCount": 1}],
        "allocationPolicy": _allocation(vm, region, zones, instance),
        "labels": checked_labels(request.labels, "labels"),
        "logsPolicy": {"destination": "CLOUD_LOGGING"},
    }
    if request.pub_sub_topic:
        job["notifications"] = [
            {"pubsubTopic": request.pub_sub_topic, "message": {"type": "JOB_STATE_CHANGED"}}
        ]
    return Translation(region, job, warnings)
