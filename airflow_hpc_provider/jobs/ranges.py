"""Sets of array indices as text, like ``1-5:2,8``."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

_RANGE = re.compile(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", re.ASCII)


@lru_cache(maxsize=16)
def expand_ranges(text: str, limit: int = 5_000_000) -> tuple[int, ...]:
    """Ascending and without repeats. Raises ``ValueError`` for other text, or more than ``limit`` indices."""
    indices: set[int] = set()
    for part in text.split(",") if text else ():
        if not (found := _RANGE.fullmatch(part.strip())):
            raise ValueError(f"{part!r} is not an index or a range")
        span = range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if span[limit:] or len(indices) + len(span) > limit:
            raise ValueError(f"it has more than {limit:,} indices")
        indices.update(span)
    return tuple(sorted(indices))


def compress_ranges(ascending: Iterable[int]) -> str:
    runs = (
        [index for _, index in run]
        for _, run in groupby(enumerate(ascending), lambda pair: pair[1] - pair[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
