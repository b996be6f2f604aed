"""Suggests a request that fits what a task's jobs used."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.trace.summary import CACHED, Job

MEMORY_HEADROOM = 1.25
TIME_HEADROOM = 2
"""Also covers the worst slowdown from cutting the CPUs to the mean number in use."""

_MEBIBYTE, _MINUTE = 2**20, 60_000
_BUSY = 0.75
_CPU_NOISE = 0.1


class Suggestion(NamedTuple):
    arguments: str
    """As they are written in an operator."""
    caveat: str | None


def suggest(jobs: Sequence[Job]) -> Suggestion | None:
    """None until a job has completed, or run out of memory or time."""
    done = [job for job in jobs if job.state in (State.COMPLETED, CACHED)]
    finished = {job.name for job in done}
    starved = [job for job in jobs if job.state == State.OUT_OF_MEMORY and job.memory]
    late = [job for job in jobs if job.state == State.TIME_LIMIT and job.time_limit]
    # A job that hit its limit needs more than that. Unless a retry showed how much, guess double.
    memory = [job.peak_memory * MEMORY_HEADROOM for job in done if job.peak_memory] + [
        (job.memory or 0) * (MEMORY_HEADROOM if job.name in finished else 2) for job in starved
    ]
    time = [job.ran * TIME_HEADROOM for job in done if job.ran is not None] + [
        (job.time_limit or 0) * TIME_HEADROOM for job in late
    ]
    cpus = [_cpus(job.cores, job.cpus) for job in done if job.cores is not None]

    has_ranks = any(job.has_ranks for job in jobs)
    arguments = []
    if cpus and not has_ranks:
        arguments.append(f"cpus={max(cpus)}")
    if memory and not has_ranks:
        arguments.append(f'memory="{_memory_text(max(memory))}"')
    if time:
        arguments.append(f'time_limit="{_time_text(max(time))}"')
    if not arguments:
        return None

    caveat = None
    if any(job.name not in finished for job in starved + late):
        caveat = "A guess: a job hit its limit, so its real need is unknown."
    elif has_ranks:
        caveat = "CPUs and memory are left out, since the figures cover several ranks."
    elif any(job.name not in finished for job in jobs):
        caveat = "From the completed jobs only."
    return Suggestion(", ".join(arguments), caveat)


def _cpus(cores: float, requested: int | None) -> int:
    needed = max(math.ceil(cores - _CPU_NOISE), 1)
    return max(requested, needed) if requested and cores >= requested * _BUSY else needed


def _round_up(value: float, step: int) -> int:
    return max(math.ceil(value / step), 1) * step


def _memory_text(size: float) -> str:
    mebibytes = size / _MEBIBYTE
    rounded = _round_up(mebibytes, 256 if mebibytes <= 2048 else 1024)
    return f"{rounded}M" if rounded % 1024 else f"{rounded // 1024}G"


def _time_text(milliseconds: float) -> str:
    minutes = milliseconds / _MINUTE
    rounded = _round_up(minutes, 5 if minutes <= 60 else 30 if minutes <= 240 else 60)
    return f"{rounded}m" if rounded % 60 else f"{rounded // 60}h"
