"""Values as text, digit for digit as Nextflow prints them."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from airflow_hpc_provider.trace.fields import FIELDS, TraceError, Value

MISSING = "-"
MEMORY_UNITS = ("B", "KB", "MB", "GB", "TB", "PB", "EB", "ZB")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_DATE_PARTS = {
    "yyyy": "%Y",
    "yy": "%y",
    "MMMM": "%B",
    "MMM": "%b",
    "MM": "%m",
    "dd": "%d",
    "EEEE": "%A",
    "EEE": "%a",
    "HH": "%H",
    "hh": "%I",
    "mm": "%M",
    "ss": "%S",
    "a": "%p",
    "Z": "%z",
    "z": "%Z",
}
_DATE_TOKEN = re.compile(r"'((?:[^']|'')*)'|([A-Za-z])\2*|.", re.DOTALL)


def format_string(value: Value) -> str:
    return MISSING if value is None or value == "" else str(value)


def format_number(value: Value) -> str:
    return MISSING if value is None else str(value)


def format_duration(milliseconds: float | None) -> str:
    """``999ms``, ``59.9s`` or ``1d 2h 3s``, rounded half up."""
    if milliseconds is None:
        return MISSING
    if milliseconds < 0:
        raise ValueError(f"A duration cannot be negative: {milliseconds}")
    whole = int(milliseconds)
    if whole < 1000:
        return f"{whole}ms"
    if whole < 60_000:
        return f"{(whole + 50) // 100 / 10:g}s"
    minutes, seconds = divmod((whole + 500) // 1000, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = ((days, "d"), (hours, "h"), (minutes, "m"), (seconds, "s"))
    return " ".join([f"{count}{unit}" for count, unit in parts if count])


def format_memory(size: float | str | None) -> str:
    """Bytes as ``1023 B`` or ``192.5 MB``, in powers of 1024. Text that is no number stays as it is."""
    if size is None:
        return MISSING
    if isinstance(size, str) and not size.isdecimal():
        return size
    whole = int(size)
    if whole < 0:
        raise ValueError(f"A size cannot be negative: {size}")
    if whole == 0:
        return "0"
    power = min((whole.bit_length() - 1) // 10, len(MEMORY_UNITS) - 1)
    return f"{whole / 1024**power:.1f}".removesuffix(".0") + f" {MEMORY_UNITS[power]}"


def format_percent(value: Value) -> str:
    """One decimal, rounded half up from a 32-bit float, so 0.25 and 0.35 both give ``0.3%``."""
    if value is None:
        return MISSING
    try:
        (single,) = struct.unpack("f", struct.pack("f", float(value)))
        return f"{math.floor(single * 10 + 0.5) / 10:.1f}%"
    except (ValueError, OverflowError):
        return MISSING


def format_date(epoch_ms: float | None, pattern: str | None = None, timezone: tzinfo = UTC) -> str:
    """``pattern`` is in Java's notation, and defaults to ``yyyy-MM-dd HH:mm:ss.SSS``."""
    if not epoch_ms:
        return MISSING
    moment = (EPOCH + timedelta(milliseconds=epoch_ms)).astimezone(timezone)
    if not pattern:
        return moment.isoformat(" ", "milliseconds")[:23]
    return _DATE_TOKEN.sub(partial(_date_part, moment), pattern)


def _date_part(moment: datetime, token: re.Match[str]) -> str:
    text = token[0]
    if token[1] is not None:
        return token[1].replace("''", "'") or "'"
    if not token[2]:
        return text
    if text == "SSS":
        return f"{moment.microsecond // 1000:03}"
    if text == "XXX":
        return moment.isoformat(timespec="seconds")[19:].replace("+00:00", "Z")
    if text in _DATE_PARTS:
        return moment.strftime(_DATE_PARTS[text])
    if text * 2 in _DATE_PARTS:
        return str(int(moment.strftime(_DATE_PARTS[text * 2])))
    raise TraceError(
        f"{text!r} in the date pattern {token.string!r} is not supported. "
        f"Use {', '.join(_DATE_PARTS)}, SSS or XXX, and put other letters in single quotes."
    )


def time_zone(name: str | tzinfo) -> tzinfo:
    if isinstance(name, tzinfo):
        return name
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise TraceError(f"Unknown time zone {name!r}. Use a name such as UTC or Europe/Berlin.") from None


_FORMATTERS: dict[str, Callable[[Any], str]] = {
    "str": format_string,
    "num": format_number,
    "date": format_date,
    "time": format_duration,
    "mem": format_memory,
    "perc": format_percent,
}


def column_formatter(column: str, raw: bool, timezone: str | tzinfo) -> tuple[str, Callable[[Any], str]]:
    """The field and formatter of a column written ``field``, ``field:kind`` or ``field:date:pattern``."""
    name, kind, pattern = [*column.strip().split(":", 2), "", ""][:3]
    if name not in FIELDS:
        raise TraceError(f"{name!r} is not a trace field. The fields are: {', '.join(FIELDS)}.")
    if kind and kind not in _FORMATTERS:
        raise TraceError(f"{kind!r} in {column!r} is not a format. Use one of: {', '.join(_FORMATTERS)}.")
    if FIELDS[name] == "str":
        if kind not in ("", "str", "num"):
            raise TraceError(f"{name!r} holds text, which cannot be formatted as {kind!r}.")
        return name, format_string
    kind = kind or ("num" if raw else FIELDS[name])
    if kind != "date":
        return name, _FORMATTERS[kind]
    formatter = partial(format_date, pattern=pattern, timezone=time_zone(timezone))
    formatter(1)  # A bad pattern fails here, before anything is written.
    return name, formatter
