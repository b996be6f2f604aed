"""The rules that Google documents for a new Batch job. Shares no code with the provider."""

import re
import uuid

SPOT = 2
JOB_ID = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")
CUSTOM_SHAPES = {
    "": ({1, *range(2, 97, 2)}, 922, 6656),
    "e2-": (set(range(2, 33, 2)), 512, 8192),
    "n2-": ({*range(2, 33, 2), *range(36, 129, 4)}, 512, 8192),
    "n2d-": ({2, 4, 8, *range(16, 97, 16)}, 512, 8192),
}
HYPERDISK_ONLY = {"c4", "c4a", "c4d", "n4", "n4a", "n4d", "m4", "x4", "h4d", "a4", "g4", "z3"}
NO_STANDARD_DISKS = {"a3", "c3", "c3d", "g2", "h3", "m3"}
BUILT_IN_GPUS = {"a2": "a100", "a3": "h100", "g2": "l4"}
# Each GPU's most vCPUs, and the most GPUs of one VM.
N1_GPUS = {"t4": (24, 4), "p4": (24, 4), "v100": (12, 8), "p100": (16, 4)}
PLATFORMS = {
    "custom": ("Sandy Bridge", "Ivy Bridge", "Haswell", "Broadwell", "Skylake"),
    "n2": ("Cascade Lake", "Ice Lake"),
    "n2d": ("Rome", "Milan"),
}
MB_PER_CPU = {"standard": 3840, "highmem": 6656, "highcpu": 921}


class Invalid(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Invalid(message)


def machine_size(machine_type):
    """(vCPUs, MB), where the name tells."""
    if custom := re.fullmatch(r"(\w+-|)custom-(\d+)-(\d+)", machine_type):
        counts, least, most = CUSTOM_SHAPES[custom[1]]
        cpus, memory = int(custom[2]), int(custom[3])
        valid = cpus in counts and memory % 256 == 0 and least * cpus <= memory <= most * cpus
        require(valid, f"machine type {machine_type} is invalid")
        return cpus, memory
    if named := re.fullmatch(r"(\w+)-(standard|highmem|highcpu)-(\d+)", machine_type):
        per_cpu = MB_PER_CPU[named[2]]
        return int(named[3]), int(named[3]) * (per_cpu if named[1] == "n1" else 1 << per_cpu.bit_length())
    known = re.fullmatch(r"|e2-(micro|small|medium)|a[23]-\w+gpu-\d+g", machine_type)
    require(known, f"machine type {machine_type} was not found")
    return None


def check_labels(labels, limit):
    require(len(labels) <= limit, "too many labels")
    for key, value in labels.items():
        require(re.fullmatch(r"(?!goog(le)?-)[a-z][a-z0-9_-]{0,62}", key), f"label key {key} is invalid")
        require(re.fullmatch(r"[a-z0-9_-]{0,63}", value), f"label value {value} is invalid")


def check_gpus(policy, family):
    for gpu in policy.accelerators:
        model = gpu.type_.removeprefix("nvidia-").removeprefix("tesla-").removesuffix("-80gb")
        if family in BUILT_IN_GPUS:
            require(model == BUILT_IN_GPUS[family], f"{policy.machine_type} cannot have {gpu.type_}")
        elif family:
            require(family in ("n1", "custom") and model in N1_GPUS, f"{family} cannot have {gpu.type_}")
            cpus_each, most = N1_GPUS[model]
            require(gpu.count in (1, 2, 4, 8) and gpu.count <= most, f"{gpu.count} {model} cannot be had")
            most_cpus = 96 if gpu.count == most else max(cpus_each * gpu.count, 48 * (model == "t4"))
            require(machine_size(policy.machine_type)[0] <= most_cpus, "too many vCPUs for these GPUs")


def check_machine(instance, spec):
    """Google accepts most of these mistakes, and fails the job minutes later."""
    policy = instance.policy
    family = policy.machine_type.partition("-")[0]
    check_gpus(policy, family)
    new_disks = [disk.new_disk.type_ or "pd-standard" for disk in policy.disks if disk.HasField("new_disk")]
    for kind in (policy.boot_disk.type_ or "pd-balanced", *new_disks):
        refused = "pd-" if family in HYPERDISK_ONLY else "pd-standard" if family in NO_STANDARD_DISKS else "?"
        require(not kind.startswith(refused), f"[{kind}, {policy.machine_type}] features are not compatible")
    if policy.min_cpu_platform and family in PLATFORMS:
        require(policy.min_cpu_platform.endswith(PLATFORMS[family]), f"{family} has no such CPU platform")
    if re.fullmatch("a3-highgpu-[124]g", policy.machine_type) and policy.provisioning_model != SPOT:
        require(policy.reservation, f"{policy.machine_type} is not sold on demand")
        require(spec.max_run_duration.seconds <= 7 * 86400, "it runs for 7 days at most")
    is_debian = policy.boot_disk.image == "batch-debian"
    require(is_debian or not instance.install_ops_agent, "the Ops Agent cannot be installed on this image")
    if any("--gpus" in runnable.container.options for runnable in spec.runnables):
        require(is_debian and instance.install_gpu_drivers, "could not select device driver")


def check_allocation(allocation, spec, region):
    check_labels(allocation.labels, 61)
    for place in allocation.location.allowed_locations:
        inside = re.fullmatch(rf"regions/{region}|zones/{region}-[a-z]", place)
        require(inside, f"allowed location {place} is outside {region}")
    require(len(allocation.instances) == 1, "only instances[0] is supported")
    check_machine(allocation.instances[0], spec)
    policy = allocation.instances[0].policy
    for disk in policy.disks:
        if zone := re.search(r"zones/[^/]+", disk.existing_disk):
            require(allocation.location.allowed_locations == [zone[0]], "VMs must be in their disk's zone")
    if size := machine_size(policy.machine_type):
        wanted = spec.compute_resource
        fits = (wanted.cpu_milli or 2000) <= size[0] * 1000 and (wanted.memory_mib or 2000) <= size[1]
        require(fits, f"machine_type {policy.machine_type} cannot satisfy compute_resource")
    require(not 0 < policy.boot_disk.size_gb < 30, "the boot disk is smaller than its image")
    for interface in allocation.network.network_interfaces:
        require(re.search(r"global/networks/.", interface.network), "network must be a URL")
        subnetwork = re.search(rf"regions/{region}/subnetworks/.", interface.subnetwork)
        require(subnetwork or not interface.subnetwork, "subnetwork must be a URL in the job's region")
        require(subnetwork or not interface.no_external_ip_address, "a private address needs a subnetwork")
    devices = {disk.device_name for disk in policy.disks}
    for volume in spec.volumes:
        require(volume.mount_path.startswith("/mnt/disks/"), "volumes are mounted under /mnt/disks")
        require("://" not in volume.gcs.remote_path, "remote_path must start with the bucket's name")
        require(volume.device_name in {"", *devices}, f"no disk is named {volume.device_name}")


def check_request(request):
    job = request.job
    require(JOB_ID.fullmatch(request.job_id), f"job_id {request.job_id} is invalid")
    require(not request.request_id or uuid.UUID(request.request_id).int, "request_id must not be zero")
    require(job.ByteSize() <= 1 << 20, "the job definition is over 1 MB")
    check_labels(job.labels, 63)
    require(len(job.task_groups) == 1, "only one task group is supported")
    group = job.task_groups[0]
    require(group.task_count <= 100_000, "too many tasks")
    require(group.parallelism <= 5000, "too many parallel tasks")
    spec = group.task_spec
    require(spec.runnables, "runnables are required")
    require(spec.max_run_duration.seconds <= 14 * 86400, "a job runs for 14 days at most")
    require(0 <= spec.max_retry_count <= 10, "max_retry_count must be from 0 to 10")
    require(len(spec.lifecycle_policies) <= 1, "only one lifecycle policy is supported")
    for runnable in spec.runnables:
        require(runnable.container.image_uri or runnable.script.text, "image_uri is required")
    check_allocation(job.allocation_policy, spec, request.parent.rpartition("/")[2])
