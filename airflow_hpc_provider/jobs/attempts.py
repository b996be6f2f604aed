"""
The record of attempts to submit a job.

``attempts/N`` is created exclusively before the scheduler is asked. Its first line is
``GROUP FIRST UNITS EPOCH_SECONDS``. The scheduler's reply follows, then a last line ``exit STATUS``.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from airflow_hpc_provider.jobs.backend import Batch

CANCELLED = "cancelled before submission"
SUBMIT_SECONDS = 150
"""The bound on a submit command. sbatch itself retries for two minutes when the controller is full."""

_RECORD = re.compile(r"(\d+) (\d+) (\d+) (\d+)\n(?:(.*)\nexit (\d+)\n\Z)?", re.DOTALL)


class Attempt(NamedTuple):
    batch: Batch
    time: int
    reply: str | None
    """None while the command runs, or if it was killed."""
    status: int


def parse_attempt(number: int, text: str) -> Attempt | None:
    """None if the claim's first line has not been written."""
    if not (record := _RECORD.match(text)):
        return None
    group, first, units, time = map(int, record.group(1, 2, 3, 4))
    return Attempt(Batch(number, group, first, units), time, record[5], int(record[6] or 0))


def format_attempt(attempt: Attempt) -> str:
    claim = f"{attempt.batch.group} {attempt.batch.first} {attempt.batch.units} {attempt.time}\n"
    return claim if attempt.reply is None else f"{claim}{attempt.reply}\nexit {attempt.status}\n"
