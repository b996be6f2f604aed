"""Transfers between exact paths, and the rule that no two share a target."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from airflow_hpc_provider.exceptions import StagingFailed


class Transfer(NamedTuple):
    source: str
    target: str
    action: str


def is_url(path: str) -> bool:
    return "://" in path and path.partition("://")[0].isalnum()


def is_absolute(path: str) -> bool:
    return path.startswith("/") or is_url(path)


def under(folder: str, path: str) -> str:
    """``path`` itself if it is absolute."""
    if is_absolute(path):
        return path
    root, separator, rest = folder.partition("://") if is_url(folder) else ("", "", folder)
    return root + separator + posixpath.normpath(posixpath.join(rest, path))


def relative_to(folder: str, path: str) -> str | None:
    """None unless ``path`` lies inside ``folder``."""
    return path[len(folder) + 1 :] if path.startswith(f"{folder}/") else None


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def check_targets(transfers: Iterable[Transfer], kind: str) -> None:
    """Refuse two sources with one target, and a target that would be written through a link."""
    by_target: dict[str, Transfer] = {}
    for transfer in transfers:
        other = by_target.setdefault(transfer.target, transfer)
        if other != transfer:
            raise StagingFailed(
                f"Two {kind} have the same target, {transfer.target}: {other.source} and {transfer.source}. "
                "Give one another name, as in 'source > target', or number a list of them, as in "
                "{'source': task.output['name'], 'target': 'part*.txt'}. In an array, put $HPC_INDEX in "
                "the target."
            )
    links = {target for target, transfer in by_target.items() if transfer.action == "link"}
    depths = {link.count("/") for link in links}
    for target in by_target:
        if links and target.count("/") > min(depths) and (link := links.intersection(parents(target))):
            raise StagingFailed(
                f"The target {target} lies inside the link {min(link)}, so it would be written into the "
                "linked folder. Copy that folder instead, or choose another target."
            )
