"""Resource requirement strings. bsub may refuse a repeated ``-R`` or section, so all are merged into one."""

from __future__ import annotations

import re
from collections.abc import Sequence

from airflow_hpc_provider.exceptions import InvalidArgument

_SECTION = re.compile(r"\b(select|order|rusage|span|same|cu|affinity)\s*\[([^\]]*)\]")
_TIMING = ("duration", "decay")


def section(requirement: str, name: str) -> str | None:
    return next((body for found, body in _SECTION.findall(requirement) if found == name), None)


def reserved(requirement: str, resource: str) -> str | None:
    """The amount of a resource in the ``rusage`` section, as it is written."""
    found = re.search(rf"\b{resource}\s*=\s*([^:,|\s]+)", section(requirement, "rusage") or "")
    return found[1] if found else None


def merge(requirements: Sequence[str]) -> str:
    """Every ``select`` must hold. Elsewhere an earlier string beats a later, resource by resource."""
    requirements = [text for text in requirements if text.strip()]
    if len(requirements) < 2:
        return "".join(requirements)
    selections: list[str] = []
    usages: list[str] = []
    others: dict[str, str] = {}
    for text in requirements:
        if "{" in text:
            raise InvalidArgument(
                f"The requirement -R {text!r} has several parts in braces, so it cannot be merged with "
                f"{' '.join(other for other in requirements if other != text)!r}. Put everything in that one "
                "string, and leave out cpus, nodes, memory and disk."
            )
        # Text outside any section is a selection.
        selections.append(_SECTION.sub("", text).strip())
        for name, body in _SECTION.findall(text):
            if name == "select":
                selections.append(body.strip())
            elif name == "rusage":
                usages.append(body)
            else:
                others.setdefault(name, body)
    selections = list(dict.fromkeys(filter(None, selections)))
    selection = " && ".join(f"({term})" for term in selections) if selections[1:] else "".join(selections)
    sections = {"select": selection, "rusage": _merge_usages(usages), **others}
    return " ".join(f"{name}[{body}]" for name, body in sections.items() if body)


def _merge_usages(usages: Sequence[str]) -> str:
    choices = [""]
    for usage in usages:
        choices = [_add_usage(choice, other) for choice in choices for other in usage.split("||")]
    return "||".join(dict.fromkeys(choices))


def _add_usage(usage: str, weaker: str) -> str:
    """A duration applies to all that is joined to it by colons, so such a group stays apart."""
    groups = [_items(group) for group in usage.split(",")]
    taken = {name for group in groups for name in group}
    for group in map(_items, weaker.split(",")):
        timing = {name: item for name, item in group.items() if name in _TIMING}
        resources = {name: item for name, item in group.items() if name not in taken and name not in timing}
        if not timing and groups[-1].keys().isdisjoint(_TIMING):
            groups[-1].update(resources)
        elif resources:
            groups.append(resources | timing)
    return ",".join(":".join(group.values()) for group in groups if group)


def _items(group: str) -> dict[str, str]:
    return {item.partition("=")[0].strip(): item.strip() for item in group.split(":") if item.strip()}
