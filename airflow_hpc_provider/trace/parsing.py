"""Text as values: what Nextflow prints, formatted or raw, and what a spreadsheet makes of it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from functools import partial

from airflow_hpc_provider.trace.fields import FIELDS, STATUSES, Value
from airflow_hpc_provider.trace.formats import EPOCH, MEMORY_UNITS

UNKNOWN_EXIT = 2**31 - 1
LAST_DATE = 253_402_000_000_000
"""Late in the year 9999, where Python's dates end."""

_DECIMAL = r"\d+(?:\.\d+)?"
_WHOLE = re.compile(r"(-?\d+)(?:[.,]00?)?")
_GROUPED = re.compile(r"\d{1,3}(?:(?:[,'\s]\d{3})+|(?:\.\d{3}){2,})")
_EXPONENT = re.compile(r"(\d+(?:[.,]\d+)?)[eE][+-]?\d{1,2}")
_MEMORY = re.compile(rf"({_DECIMAL})\s*([KMGTPEZ]?)(?:i?B)?", re.IGNORECASE)
_CLOCK = re.compile(r"(\d{1,2}):(\d\d):(\d\d)")
_DURATION_PART = re.compile(rf"({_DECIMAL})\s*([a-z]+)\s*")
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern})+")
_MILLISECONDS = {
    **dict.fromkeys(("ms", "milli", "millis"), 1),
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1000),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60_000),
    **dict.fromkeys(("h", "hour", "hours"), 3_600_000),
    **dict.fromkeys(("d", "day", "days"), 86_400_000),
}
_POWERS: dict[str, int] = {unit[:-1]: 1024**power for power, unit in enumerate(MEMORY_UNITS)}
_MILLISECOND = timedelta(milliseconds=1)


def parse_whole(text: str) -> int:
    if text.isdecimal():
        return int(text)
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    if _EXPONENT.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return int(number)
    raise ValueError("expected a whole number")


def parse_count(text: str) -> int:
    if (count := parse_whole(text)) < 0:
        raise ValueError("it cannot be negative")
    return count


def parse_exit(text: str) -> int | None:
    status = parse_whole(text)
    return None if status == UNKNOWN_EXIT else status


def parse_status(text: str) -> str:
    if text.upper() not in STATUSES:
        raise ValueError(f"expected one of {', '.join(STATUSES)}")
    return text.upper()


def parse_memory(text: str) -> int:
    """Bytes, from ``3.5 GB`` or a raw count."""
    size = _MEMORY.fullmatch(text)
    if size and size[2]:
        return math.floor(float(size[1]) * _POWERS[size[2].upper()] + 0.5)
    try:
        return parse_count(size[1] if size else text)
    except ValueError:
        raise ValueError("expected a size such as 3.5 GB, or a number of bytes") from None


def parse_duration(text: str) -> int:
    """Milliseconds, from ``1h 2m``, ``01:02:00`` or a raw count."""
    try:
        if _DURATION.fullmatch(text):
            parts = _DURATION_PART.findall(text)
            return sum([math.floor(float(count) * _MILLISECONDS[unit] + 0.5) for count, unit in parts])
        if clock := _CLOCK.fullmatch(text):
            return ((int(clock[1]) * 60 + int(clock[2])) * 60 + int(clock[3])) * 1000
        return parse_count(text)
    except (KeyError, ValueError):
        raise ValueError("expected a duration such as 1h 2m 3s, or a number of milliseconds") from None


def parse_percent(text: str) -> float:
    # A comma before three digits groups thousands. Any other is a decimal comma.
    number = re.sub(r",(?=\d{3}\b)", "", text).replace(",", ".") if "," in text else text
    try:
        percent = float(number.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise ValueError("expected a percentage such as 98.5%")
    return percent


def parse_date(text: str, timezone: tzinfo = UTC) -> int:
    """Epoch milliseconds, from a year-first date or a raw count."""
    if (rounded := _EXPONENT.fullmatch(text)) and len(rounded[1]) <= 10:
        raise ValueError("a spreadsheet has rounded the time away; use the original file")
    try:
        if text[4:5] in ("-", "/"):
            moment = datetime.fromisoformat(text.replace("/", "-"))
            return epoch_milliseconds(moment if moment.tzinfo else moment.replace(tzinfo=timezone))
        # Anything smaller is a year, a spreadsheet's day number or epoch seconds.
        if 10**11 <= (count := parse_count(text)) <= LAST_DATE:
            return count
    except ValueError:
        pass
    raise ValueError(
        "expected a date such as 2024-01-31 13:45:00.000, or epoch milliseconds; "
        "in a spreadsheet, format the column as yyyy-mm-dd hh:mm:ss.000"
    )


def epoch_milliseconds(moment: datetime) -> int:
    return (moment - EPOCH) // _MILLISECOND


def field_parser(name: str, timezone: tzinfo = UTC) -> Callable[[str], Value]:
    """The parser raises ``ValueError``, saying what it expected."""
    parsers: dict[str, Callable[[str], Value]] = {
        "str": parse_status if name == "status" else str,
        "num": parse_exit if name == "exit" else parse_count,
        "date": partial(parse_date, timezone=timezone),
        "time": parse_duration,
        "mem": parse_memory,
        "perc": parse_percent,
    }
    return parsers[FIELDS[name]]
