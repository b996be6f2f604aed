"""
Reading what the wrapper recorded for one unit.

A journal has a line per event: its kind, then tab-separated ``name=value`` fields, in which a backslash,
tab or newline is escaped. A requeue adds another ``start``.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_ESCAPE = re.compile(r"\\(.)")
_UNESCAPED = {"t": "\t", "n": "\n"}


class Fields(dict[str, str]):
    __slots__ = ()

    def number(self, name: str) -> int | None:
        try:
            return int(self[name])
        except (KeyError, ValueError):
            return None


@dataclass(slots=True)
class ElementResult:
    fields: Fields
    files: list[tuple[int, str]]
    """What each output directive matched, by the directive's position."""
    start: Fields
    """The run of the wrapper that it belongs to."""


@dataclass(slots=True)
class Journal:
    job_id: str | None = None
    array_index: int | None = None
    """The scheduler's own, in that job."""
    runs: int = 0
    start: Fields = field(default_factory=Fields)
    end: Fields | None = None
    results: dict[int, ElementResult] = field(default_factory=dict)
    logs: dict[tuple[int, str], tuple[str, int]] = field(default_factory=dict)
    """By index and stream, the path and starting offset of output that is not in the usual place."""

    @property
    def uses_steps(self) -> bool:
        return bool(self.end and self.end.get("steps"))


def parse_journal(text: str) -> Journal:
    journal = Journal()
    # What follows the last newline is still being written.
    for line in text.split("\n")[:-1]:
        kind, *words = line.split("\t")
        if "\\" in line:
            words = [_ESCAPE.sub(lambda found: _UNESCAPED.get(found[1], found[1]), word) for word in words]
        fields, files = Fields(), []
        for word in words:
            name, _, value = word.partition("=")
            position, _, path = value.partition(":")
            if name == "file" and position.isdecimal():
                files.append((int(position), path))
            else:
                fields[name] = value
        index = fields.number("index")
        if kind == "claim":
            journal.job_id, journal.array_index = fields.get("job"), index
        elif kind == "start":
            if "afresh" in fields or fields.number("elements") == 1:
                journal.results.clear()
            journal.runs, journal.start, journal.end = journal.runs + 1, fields, None
        elif kind == "end":
            journal.end = fields
        elif kind == "element" and index is not None:
            journal.results[index] = ElementResult(fields, files, journal.start)
        elif kind == "log" and index is not None and "path" in fields:
            journal.logs[index, fields.get("stream", "")] = fields["path"], fields.number("from") or 0
    return journal
