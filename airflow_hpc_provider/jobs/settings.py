"""The connection extras that every backend has. A form in the UI saves them all as text."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from airflow_hpc_provider.exceptions import InvalidArgument


def parse_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    value = settings.get("defaults") or {}
    try:
        return dict(json.loads(value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise InvalidArgument(
            'The connection\'s defaults must be a JSON object of operator arguments, like {"account": "lab"}.'
        ) from None


def parse_seconds(settings: Mapping[str, Any], name: str, default: float) -> float:
    if settings.get(name) in (None, ""):
        return default
    try:
        if 0 < (seconds := float(settings[name])) < float("inf"):
            return seconds
    except (TypeError, ValueError):
        pass
    raise InvalidArgument(
        f"The connection's {name} is {settings[name]!r}; it must be a number of seconds above 0."
    )
