"""From resources to bsub's options, and back."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from airflow_hpc_provider.cluster.schedulers.lsf.requirements import reserved, section
from airflow_hpc_provider.cluster.schedulers.lsf.site import Site, read_size
from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.request import Resources


@dataclass(frozen=True)
class Shape:
    """A job's slots, and how they lie on hosts."""

    slots: int = 1
    cpus: int = 1
    """Slots per rank."""
    per_host: int | None = 1
    """None where LSF chooses."""
    span: str | None = None
    """The section that asks for this, if the arguments call for one."""

    @property
    def least_per_host(self) -> int:
        return self.per_host or self.cpus

    @property
    def most_hosts(self) -> int:
        return -(-self.slots // self.least_per_host)


def choose_shape(wanted: Resources, slots_option: str | None, requirement: str, site: Site) -> Shape:
    """``slots_option`` and ``requirement`` are what options and directives say."""
    cpus, nodes = wanted.cpus or 1, wanted.nodes
    if wanted.cpus or wanted.ranks or (nodes and not slots_option):
        ranks = wanted.ranks or nodes or 1
    else:
        ranks = _leading_number(slots_option) or 1
    slots = ranks * cpus
    if nodes:
        per_host = -(-ranks // nodes)
        if -(-ranks // per_host) != nodes:
            raise InvalidArgument(
                f"LSF fills each host with the same number of ranks, so it cannot spread {ranks} ranks over "
                f"exactly nodes={nodes}. Make ranks a multiple of nodes."
            )
        return Shape(slots, cpus, per_host * cpus, f"ptile={per_host * cpus}" if nodes > 1 else "hosts=1")
    if wanted.cpus and ranks == 1:
        return Shape(slots, cpus, slots, "hosts=1" if slots > 1 else None)
    span = (section(requirement, "span") or "").replace(" ", "")
    tile = slots if span == "hosts=1" or slots == 1 else _leading_number(span.partition("ptile=")[2])
    if cpus == 1 or (tile and tile % cpus == 0):
        return Shape(slots, cpus, tile and min(tile, slots))
    # Only span[block] keeps each rank on one host without fixing the number of hosts.
    if site.volclava:
        return Shape(slots, cpus, slots, "hosts=1")
    if site.version and site.version < (9, 1, 3):
        return Shape(slots, cpus, cpus, f"ptile={cpus}")
    return Shape(slots, cpus, None, f"block={cpus}")


def write_memory(wanted: Resources, shape: Shape, site: Site) -> tuple[str, str]:
    """The limit for ``-M``, which reserves nothing, and the amount for ``rusage``, which limits nothing."""
    if wanted.memory:
        per_host, total = wanted.memory, wanted.memory * shape.most_hosts
        largest = per_host
    else:
        per_cpu = wanted.memory_per_cpu or 0
        per_host, total = per_cpu * shape.least_per_host, per_cpu * shape.slots
        largest = per_cpu * (shape.per_host or shape.slots)
    per_slot = -(-per_host // shape.least_per_host)
    # A limit for each process is not divided unless asked: one threaded process may use all the memory.
    if site.memory_scope in ("slot", "process"):
        limit = per_slot
    else:
        limit = total if site.limits_job or site.memory_scope == "job" else largest
    written_limit = site.write_limit(limit)
    reservation = per_slot if shape.slots > 1 and site.is_reserved_per_slot() else per_host
    return written_limit, site.write_usage(reservation)


def write_gpus(wanted: Resources, site: Site) -> str:
    if site.volclava or (site.version and site.version < (10, 1)):
        raise InvalidArgument(
            "gpus needs bsub -gpu, which came with IBM's LSF 10.1. Ask for this site's own GPU resource "
            "instead, as in options=['-R', 'rusage[ngpus=1]']."
        )
    # By default LSF would share them with other jobs.
    return f"num={wanted.gpus}:j_exclusive=yes" + (f":gmodel={wanted.gpu_type}" if wanted.gpu_type else "")


def granted(wanted: Resources, values: Mapping[str, str], shape: Shape, site: Site) -> Resources:
    """Fill in what options and directives ask for. ``values`` holds the settled options by flag."""
    if "-n" in values and not (wanted.cpus or wanted.ranks or wanted.nodes):
        on_one_host = shape.per_host == shape.slots
        wanted = replace(wanted, cpus=shape.slots) if on_one_host else replace(wanted, ranks=shape.slots)
    memory = wanted.memory
    if not memory and not wanted.memory_per_cpu:
        limit = read_size(values.get("-M", ""), site.limit_unit) or 0
        reservation = read_size(reserved(values.get("-R", ""), "mem") or "", site.usage_unit) or 0
        if site.memory_scope == "slot" or (site.memory_scope != "job" and site.reserves_per_slot):
            reservation *= shape.least_per_host
        if site.memory_scope in ("slot", "process"):
            limit *= shape.least_per_host
        memory = (limit if site.limits_job and shape.most_hosts == 1 else reservation) or limit or reservation
    clock = re.match(r"(?:(\d+):)?(\d+)", values.get("-W", ""))
    gpus = re.search(r"\bnum=(\d+)", values.get("-gpu", ""))
    return replace(
        wanted,
        memory=memory or None,
        time_limit=(int(clock[1] or 0) * 60 + int(clock[2])) * 60 if clock else None,
        gpus=int(gpus[1]) if gpus else None,
        job_queue=values.get("-q"),
        account=values.get("-P"),
    )


def _leading_number(text: str | None) -> int | None:
    found = re.match(r"\s*(\d+)", text or "")
    return int(found[1]) if found else None
