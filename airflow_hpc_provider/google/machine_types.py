"""Choosing a Compute Engine machine for so many CPUs, so much memory and these GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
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
_PLATFORMS = {"^$|automatic|bridge|haswell|broadwell|skylake": _N1, "cascade|ice": _N2, "rome|milan": _N2D}


class Machine(NamedTuple):
    name: str
    cpus: int | None = None
    """None where the name does not tell."""
    memory_mb: int | None = None
    gpus: tuple[str, int] | None = None
    """The type and number of those built in, where known."""

    def holds(self, cpus: int, memory_mb: int) -> bool:
        return cpus <= (self.cpus or cpus) and memory_mb <= (self.memory_mb or memory_mb)

    @property
    def has_gpus(self) -> bool:
        return bool(re.match(r"[ag]\d", self.name))

    @property
    def needs_hyperdisk(self) -> bool:
        return bool(re.match(r"[a-z]4[a-z]?-|z3-|a3-ultragpu-", self.name))

    @property
    def plain_disk_type(self) -> str:
        """The cheapest kind of disk that it takes."""
        if self.needs_hyperdisk:
            return "hyperdisk-balanced"
        return "pd-balanced" if re.match(r"[a-z]3[a-z]?-|g2-", self.name) else "pd-standard"

    @property
    def is_scarce(self) -> bool:
        """Not sold on demand: only as a spot VM, or from a queue and for a week at most."""
        return bool(re.fullmatch(r"a3-highgpu-[124]g", self.name))


def _series(name: str, accelerator: str, cpus: int, memory_gb: int) -> list[Machine]:
    return [Machine(f"{name}-{n}g", cpus * n, memory_gb * 1024 * n, (accelerator, n)) for n in (1, 2, 4, 8)]


# These GPUs come only built into their machines. Smallest first.
_GPU_MACHINES = [
    *_series("a2-highgpu", "nvidia-tesla-a100", 12, 85),
    *_series("a2-ultragpu", "nvidia-a100-80gb", 12, 170),
    *_series("a3-highgpu", "nvidia-h100-80gb", 26, 234),
    *(
        Machine(f"g2-standard-{cpus}", cpus, 4096 * cpus, ("nvidia-l4", n))
        for n, cpus in ((1, 4), (1, 8), (1, 12), (1, 16), (1, 32), (2, 24), (4, 48), (8, 96))
    ),
]
# The others attach to N1 machines. For each number that can be had, the most CPUs that may go with it.
_N1_GPUS = {
    "nvidia-tesla-t4": {1: 48, 2: 48, 4: 96},
    "nvidia-tesla-v100": {1: 12, 2: 24, 4: 48, 8: 96},
    "nvidia-tesla-p100": {1: 16, 2: 32, 4: 96},
    "nvidia-tesla-p4": {1: 24, 2: 48, 4: 96},
}
_GPU_NAMES = {
    **{name.rpartition("-")[2]: name for name in (*_N1_GPUS, "nvidia-tesla-a100")},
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


def _candidates(
    cpus: int, memory_mb: int, cpu_platform: str, gpus: int, accelerator: str
) -> Iterator[Machine]:
    for platforms, family in _PLATFORMS.items():
        if re.search(platforms, cpu_platform, re.IGNORECASE) and (machine := _fit(family, cpus, memory_mb)):
            most_cpus = _N1_GPUS.get(accelerator, {}).get(gpus, 0) if family is _N1 else 0
            if not gpus or (machine.cpus or 0) <= most_cpus:
                yield machine
    for machine in _GPU_MACHINES:
        if machine.gpus == (accelerator, gpus) and machine.holds(cpus, memory_mb):
            yield machine


def derive_machine(
    cpus: int, memory_mb: int | None, cpu_platform: str = "", gpus: int = 0, accelerator: str = ""
) -> Machine:
    """The smallest valid machine that has at least this much."""
    wanted = memory_mb or cpus * _DEFAULT_MB_PER_CPU
    if machine := next(_candidates(cpus, wanted, cpu_platform, gpus, accelerator), None):
        return machine
    wishes = f"cpus={cpus}, {wanted} MB of memory"
    wishes += f", {gpus} {accelerator}" if gpus else ""
    wishes += f", cpu_platform={cpu_platform!r}" if cpu_platform else ""
    limits = ", ".join(f"{n} with up to {most} CPUs" for n, most in _N1_GPUS.get(accelerator, {}).items())
    raise InvalidArgument(
        f"No machine type can be derived for {wishes}. {limits and f'That GPU comes as {limits}. '}"
        "Change these, or name a machine_type from `gcloud compute machine-types list`."
    )


def named_machine(name: str, argument: str = "machine_type") -> Machine:
    """Refuses an impossible custom type now; Batch would take minutes to."""
    if known := next((machine for machine in _GPU_MACHINES if machine.name == name), None):
        return known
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
