"""Choosing a Compute Engine machine for so many CPUs, so much memory and these GPUs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider.exceptions import InvalidArgument

_MEMORY_STEP = 256
_DEFAULT_MB_PER_CPU = 1024


class _Family(NamedTuple):
    prefix: str
    cpu_counts: Sequence[int]
    least_mb_per_cpu: int = 512
    most_mb_per_cpu: int = 8192


_N1 = _Family("custom", (1, *range(2, 97, 2)), 922, 6656)
_E2 = _Family("e2-custom", range(2, 33, 2))
_N2 = _Family("n2-custom", (*range(2, 33, 2), *range(36, 129, 4)))
_N2D = _Family("n2d-custom", (2, 4, 8, *range(16, 97, 16)))
_FAMILIES = {family.prefix: family for family in (_N1, _E2, _N2, _N2D)}


class Machine(NamedTuple):
    name: str
    cpus: int | None = None
    """None where the name does not tell."""
    memory_mb: int | None = None


# These GPUs come only built into certain machines: (GPUs, machine), smallest first.
_GPU_MACHINES = {
    "nvidia-tesla-a100": [(n, Machine(f"a2-highgpu-{n}g", 12 * n, 85 * 1024 * n)) for n in (1, 2, 4, 8)],
    "nvidia-a100-80gb": [(n, Machine(f"a2-ultragpu-{n}g", 12 * n, 170 * 1024 * n)) for n in (1, 2, 4, 8)],
    "nvidia-h100-80gb": [(n, Machine(f"a3-highgpu-{n}g", 26 * n, 234 * 1024 * n)) for n in (1, 2, 4, 8)],
    "nvidia-l4": [
        (n, Machine(f"g2-standard-{cpus}", cpus, 4096 * cpus))
        for n, cpus in ((1, 4), (1, 8), (1, 12), (1, 16), (1, 32), (2, 24), (4, 48), (8, 96))
    ],
}
_N1_GPUS = ("t4", "v100", "p100", "p4")
_GPU_NAMES = {
    **{name: f"nvidia-tesla-{name}" for name in (*_N1_GPUS, "a100")},
    "a100-80gb": "nvidia-a100-80gb",
    "h100": "nvidia-h100-80gb",
    "l4": "nvidia-l4",
}


def accelerator_type(gpu_type: str) -> str:
    """Google's name for a GPU that is named as on a cluster."""
    name = gpu_type.lower()
    if name not in _GPU_NAMES and not name.startswith("nvidia-"):
        raise InvalidArgument(
            f"gpus names the type {gpu_type!r}. On Google, use one of {', '.join(_GPU_NAMES)}, or a full "
            "name from `gcloud compute accelerator-types list`."
        )
    return _GPU_NAMES.get(name, name)


def _fit(family: _Family, cpus: int, memory_mb: int) -> Machine | None:
    for count in family.cpu_counts:
        if count >= cpus and memory_mb <= count * family.most_mb_per_cpu:
            rounded = -(-max(memory_mb, count * family.least_mb_per_cpu) // _MEMORY_STEP) * _MEMORY_STEP
            return Machine(f"{family.prefix}-{count}-{rounded}", count, rounded)
    return None


def _family_for(cpu_platform: str) -> _Family:
    if re.search("cascade|ice", cpu_platform, re.IGNORECASE):
        return _N2
    return _N2D if re.search("rome|milan", cpu_platform, re.IGNORECASE) else _N1


def derive_machine(
    cpus: int, memory_mb: int | None, cpu_platform: str = "", gpus: int = 0, accelerator: str = ""
) -> Machine:
    """The smallest valid machine that has at least this much."""
    wanted = memory_mb or cpus * _DEFAULT_MB_PER_CPU
    if accelerator in _GPU_MACHINES:
        fitting = (
            machine
            for count, machine in _GPU_MACHINES[accelerator]
            if count == gpus and (machine.cpus or 0) >= cpus and (machine.memory_mb or 0) >= wanted
        )
        machine = next(fitting, None)
    else:
        machine = _fit(_family_for(cpu_platform), cpus, wanted)
    if machine is None:
        with_gpus = f" and {gpus} {accelerator}" if gpus else ""
        raise InvalidArgument(
            f"No machine type can be derived for cpus={cpus} and {wanted} MB of memory{with_gpus}. Ask for "
            "less, or name a machine_type from `gcloud compute machine-types list`."
        )
    return machine


def named_machine(name: str, argument: str = "machine_type") -> Machine:
    """Refuses an impossible custom type now; Batch would take minutes to."""
    if not (custom := re.fullmatch(r"(?:n1-)?((?:\w+-)?custom)-(\d+)-(\d+)(-ext)?", name)):
        sized = re.fullmatch(r"\w+-(?:standard|high(?:mem|cpu)|(?:mega|ultra)mem)-(\d+)(?:-\w+)?", name)
        return Machine(name, int(sized[1]) if sized else None)
    cpus, memory_mb = int(custom[2]), int(custom[3])
    if custom[1] in _FAMILIES and not custom[4]:
        nearest = _fit(_FAMILIES[custom[1]], cpus, memory_mb)
        if nearest is None or (nearest.cpus, nearest.memory_mb) != (cpus, memory_mb):
            fix = f"The nearest that exists is {nearest.name}." if nearest else "It is too large."
            raise InvalidArgument(f"{argument}={name!r} is not a valid custom machine type. {fix}")
    return Machine(name, cpus, memory_mb)
