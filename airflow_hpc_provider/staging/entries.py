"""Staging entries as users write them, and the directives that they become."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.staging.placeholders import (
    Placeholders,
    Verbatim,
    refuse_shell_variable,
    varies_by_element,
    without_placeholders,
)

_GLOB = re.compile(r"[*?]|\[.+\]", re.DOTALL)


class Directive(NamedTuple):
    """An entry with its placeholders filled in. Its paths may still be relative."""

    action: str
    """upload, download, link, copy, move, or output for a name in ``outputs``."""
    source: str
    target: str
    is_glob: bool = False
    into: bool = False
    """The target is a folder, in which each match keeps its own name."""
    optional: bool = False

    def target_for(self, match: str) -> str:
        return posixpath.join(self.target, base_name(match)) if self.into else self.target


@dataclass(frozen=True, slots=True)
class Entry:
    action: str
    source: str
    target: str | None = None
    optional: bool = False

    @property
    def varies(self) -> bool:
        return varies_by_element(self.source) or varies_by_element(self.target or "")

    def resolve(self, placeholders: Placeholders) -> Directive:
        is_glob = not isinstance(self.source, Verbatim) and bool(
            _GLOB.search(without_placeholders(self.source))
        )
        source = placeholders.expand(self.source, glob.escape if is_glob else str).rstrip("/") or "/"
        if self.action == "output":
            return Directive(self.action, source, self.target or "", is_glob, optional=self.optional)
        target = "" if self.target is None else placeholders.expand(self.target)
        into = is_glob or target in {"", "."} or target.endswith("/")
        return Directive(self.action, source, target.rstrip("/") or target, is_glob, into, self.optional)


def base_name(path: str) -> str:
    name = path.rstrip("/").rpartition("/")[2]
    if name in {"", ".", ".."}:
        raise InvalidArgument(f"{path!r} has no name of its own to stage it under; write '{path} > NAME'.")
    return name


def flatten(value: object) -> Iterator[Any]:
    """The leaves of nested sequences. None, as from an optional output, is no leaf."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        for item in value:
            yield from flatten(item)
    elif value is not None:
        yield value


def as_text(name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    # An ObjectStoragePath is a path without being os.PathLike.
    if isinstance(value, int | float | os.PathLike) or hasattr(value, "protocol"):
        return str(value)
    raise InvalidArgument(f"{name} holds {value!r}, where text or a path is needed.")


def parse_entries(name: str, value: object) -> tuple[Entry, ...]:
    """``name`` is that of a list, like ``link_input_data``."""
    action, direction, _ = name.split("_")
    return tuple(
        _entry(name, action, *_split(name, one), may_be_optional=direction == "output")
        for item in flatten(value)
        for one in _each_source(name, item)
    )


def parse_outputs(value: object) -> tuple[Entry, ...]:
    """Each entry's target is the output's name."""
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"outputs={value!r} must map names to paths, like {{'bam': 'out.bam'}}.")
    return tuple(
        _entry("outputs", "output", as_text("outputs", path), Verbatim(name), may_be_optional=True)
        for name, path in value.items()
    )


def _each_source(name: str, item: object) -> list[object]:
    """Several sources may share one target, in which ``*`` stands for each one's position."""
    sources = item.get("source", "") if isinstance(item, Mapping) else ""
    if not isinstance(item, Mapping) or not (sources is None or isinstance(sources, list | tuple)):
        return [item]
    # An output that an element did not make still takes its number.
    sources = [source for nested in sources or () for source in list(flatten(nested)) or [None]]
    target = item.get("target")
    # Equally wide, so that a glob finds them in order.
    numbers = (str(position).zfill(len(str(len(sources) - 1))) for position in range(len(sources)))
    return [
        {**item, "source": source, "target": _numbered(name, target, number)}
        for source, number in zip(sources, numbers, strict=True)
        if source is not None
    ]


def _numbered(name: str, target: object, number: str) -> object:
    if target is None or isinstance(target, Verbatim):
        return target
    return as_text(name, target).replace("*", number)


def _split(name: str, item: object) -> tuple[str, str | None]:
    if isinstance(item, Mapping):
        if "source" not in item or not set(item) <= {"source", "target"}:
            raise InvalidArgument(
                f"{name} holds a mapping with the keys {sorted(item)}, where 'source' and 'target' are "
                "needed. To pass one output of an upstream task, write task.output['name']."
            )
        target = item.get("target")
        return as_text(name, item["source"]), None if target is None else as_text(name, target)
    if isinstance(item, Verbatim) or not isinstance(item, str):
        return Verbatim(as_text(name, item)), None
    source, *targets = (part.strip() for part in item.split(">"))
    if len(targets) > 1:
        raise InvalidArgument(
            f"{item!r} in {name} has more than one '>'. Write 'source > target', or "
            "{'source': ..., 'target': ...} for names that hold a '>'."
        )
    return source, targets[0] if targets else None


def _entry(name: str, action: str, source: str, target: str | None, *, may_be_optional: bool) -> Entry:
    optional = may_be_optional and source.endswith("?") and not isinstance(source, Verbatim)
    if optional:
        source = source[:-1]
    if not source or target == "":
        raise InvalidArgument(f"An entry of {name} has an empty {'target' if source else 'source'}.")
    refuse_shell_variable(source)
    refuse_shell_variable(target or "")
    return Entry(action, source, target, optional)
