"""Sizes, times and counts, as people write them."""

from __future__ import annotations

import math
import re
from datetime import timedelta
from decimal import Decimal

from airflow_hpc_provider.exceptions import InvalidArgument

MEBIBYTE = 1024**2

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\.?\s*([KMGTP])(?:i?B)?", re.IGNORECASE | re.ASCII)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", re.ASCII)
_TIME_PART = re.compile(
    rf"{_NUMBER}\.?\s*(?:(d)(?:ays?)?|(h)(?:ours?|rs?)?|(m)(?:in(?:ute)?s?)?|(s)(?:ec(?:ond)?s?)?)(?![a-z])\s*",
    re.IGNORECASE | re.ASCII,
)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_size(name: str, value: object) -> int:
    """Bytes. Units are binary, as SLURM and Nextflow read them."""
    found = _SIZE.fullmatch(value.strip()) if isinstance(value, str) else None
    if not found or not Decimal(found[1]):
        raise InvalidArgument(
            f"{name}={value!r} is not a size above zero with a unit. Write it like '16G', '500 MB' or "
            "'1.5 GiB': a bare number means different things to SLURM and LSF."
        )
    unit: int = 1024 ** ("KMGTP".index(found[2].upper()) + 1)
    return math.ceil(Decimal(found[1]) * unit)


def parse_time(name: str, value: object) -> int:
    """Whole seconds, rounded up."""
    seconds: float | Decimal = 0
    text = value.strip() if isinstance(value, str) else ""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif clock := _CLOCK.fullmatch(text):
        seconds = sum(
            int(part or 0) * unit for part, unit in zip(clock.groups(), _SECONDS.values(), strict=True)
        )
    elif not _TIME_PART.sub("", text):
        seconds = sum(
            Decimal(number) * _SECONDS["".join(unit).lower()] for number, *unit in _TIME_PART.findall(text)
        )
    if seconds <= 0:
        raise InvalidArgument(
            f"{name}={value!r} is not a time above zero with a unit. Write it like '90m', '1h 30m', "
            "'02:00:00', '1-12:00:00' or a timedelta: a bare number, or '1:30', means different things to "
            "SLURM and LSF."
        )
    return math.ceil(seconds)


def parse_count(name: str, value: object, least: int = 1) -> int:
    """Templates render numbers as text, so both are taken."""
    if not re.fullmatch(r"\s*\d+\s*", str(value), re.ASCII) or int(str(value)) < least:
        raise InvalidArgument(f"{name}={value!r} is not a whole number of at least {least}.")
    return int(str(value))


def parse_flag(name: str, value: object) -> bool:
    text = str(value).strip().lower()
    if text not in {"true", "false", "1", "0", "yes", "no"}:
        raise InvalidArgument(f"{name}={value!r} is neither true nor false.")
    return text in {"true", "1", "yes"}


def mebibytes(size: int) -> int:
    return -(-size // MEBIBYTE)
