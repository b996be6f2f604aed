"""Turning users' text into bash words."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from airflow_hpc_provider.exceptions import InvalidArgument

Value = str | int | bool | None | Sequence[str]

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_ESCAPED = re.compile(r"[\x00-\x1f\x7f'\\]")


def quote(text: str) -> str:
    """One word, on one line."""
    if not _CONTROL.search(text):
        return shlex.quote(text)
    if "\0" in text:
        raise InvalidArgument("A name, argument or value holds a NUL character, which no shell can pass on.")
    return "$'" + _ESCAPED.sub(lambda found: f"\\{ord(found[0]):03o}", text) + "'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def assignments(values: Mapping[str, Value], separator: str = "\n") -> str:
    """None and False become empty, and a sequence becomes an array."""
    return separator.join(f"{name}={_literal(value)}" for name, value in values.items())


def _literal(value: Value) -> str:
    if value is None or value is False:
        return "''"
    if isinstance(value, int):
        return str(int(value))
    return quote(value) if isinstance(value, str) else f"({join(value)})"
