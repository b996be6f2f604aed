"""``-J``, which holds both a job's name and its array."""

from __future__ import annotations

import re

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.ranges import expand_ranges
from airflow_hpc_provider.jobs.spec import MAX_ELEMENTS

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
    advice = (
        f"LSF counts from 1, and this site's highest array index is {highest}. Write it like "
        "'name[1-100:2,200]%10', or use array=, which is split to fit."
    )
    try:
        indices = expand_ranges(array[1 : array.index("]")], MAX_ELEMENTS)
    except ValueError as error:
        raise InvalidArgument(f"The array {array} in -J cannot be used: {error}. {advice}") from None
    if not indices or indices[0] < 1 or indices[-1] > highest:
        raise InvalidArgument(f"The array {array} in -J cannot be used. {advice}")
    return indices
