"""The shell that runs on the cluster, and the files that configure it for one job."""

from __future__ import annotations

from functools import cache
from importlib.resources import files


@cache
def source(name: str) -> str:
    """The text of a shell file in this package."""
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
