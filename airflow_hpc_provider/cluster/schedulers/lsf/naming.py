"""``-J``, which holds both a job's name and its array."""

from __future__ import annotations

import re

from airflow_hpc_provider.exceptions import InvalidArgument

_RANGE = re.compile(r"\s*(\d+)(?:-(\d+)(?::(\d+))?)?\s*")
_ARRAY = re.compile(r"([^\[\]]*)(\[([^\[\]]*)\](?:%\d+)?)")


def split_name(text: str) -> tuple[str, str]:
    """The name, and the ``[indices]%limit`` after it, if any."""
    if array := _ARRAY.fullmatch(text):
        return array[1], array[2]
    return text, ""


def check_name(name: str) -> None:
    if re.search(r"[\[\]\x00-\x1f]", name):
        raise InvalidArgument(
            f"The job name {name!r} holds a control character or a square bracket, which LSF keeps for "
            "arrays. Choose another job_name; for an array, use array=."
        )


def read_indices(array: str, highest: int) -> tuple[int, ...]:
    """volclava would run an array that it cannot read as one plain job, so it is checked here."""
    indices: set[int] = set()
    for part in array[1 : array.index("]")].split(","):
        found = _RANGE.fullmatch(part)
        first, last, step = (
            (int(found[1]), int(found[2] or found[1]), int(found[3] or 1)) if found else (0,) * 3
        )
        if not (1 <= first <= last and step):
            raise InvalidArgument(
                f"-J ...{array} is no list of array indices. LSF counts from 1: write it like "
                "'name[1-100:2,200]%10'."
            )
        if last > highest:
            raise InvalidArgument(
                f"-J ...{array} goes past this site's highest array index, {highest} (MAX_JOB_ARRAY_SIZE). "
                "Use array=, which is split to fit."
            )
        indices.update(range(first, last + 1, step))
    return tuple(sorted(indices))
