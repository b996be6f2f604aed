"""What jobs leave outside their folders: cache entries, and the local scheduler's records."""

from __future__ import annotations

import glob
import json
import re
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from airflow_hpc_provider.cli.folders import Folder, through_links
from airflow_hpc_provider.jobs import layout
from airflow_hpc_provider.jobs.backend import Backend, Pattern
from airflow_hpc_provider.jobs.layout import JobFolder

_ENTRY = re.compile(r"[0-9a-f]{32}")
_LAST_KEY = re.compile(rf"last-[0-9a-f]{{{layout.TOKEN_LENGTH}}}")


class Cache:
    """An entry names a job's folder. A task's last key only serves to explain its next miss."""

    def __init__(self, backend: Backend, deployments: Iterable[str]) -> None:
        """A deployment may be ``*``."""
        self._backend = backend
        patterns = [layout.cache_entry(glob.escape(backend.work_dir), name, "*") for name in deployments]
        paths = list(chain.from_iterable(backend.match([Pattern(text, True) for text in patterns])))
        self._last_keys = [path for path in paths if _LAST_KEY.fullmatch(path.rpartition("/")[2])]
        entries = [path for path in paths if _ENTRY.fullmatch(path.rpartition("/")[2])]
        self.folder_of: dict[str, str] = {}
        for path, text in zip(entries, backend.read_texts(entries), strict=True):
            with suppress(ValueError, LookupError, TypeError):
                self.folder_of[path] = str(json.loads(text or "")["folder"])

    def leftovers(
        self, every: Sequence[Folder], going: Collection[Folder], *, with_strays: bool
    ) -> list[str]:
        """A stray is one whose job's folder is gone already."""
        gone = {folder.path for folder in going}
        unneeded = set(map(self._last_key, going))
        if with_strays:
            unknown = sorted(set(self.folder_of.values()) - {folder.path for folder in every})
            listings = self._backend.list_folders(unknown)
            gone.update(path for path, names in zip(unknown, listings, strict=True) if names is None)
            unneeded.update(self._last_keys)
        unneeded.difference_update(self._last_key(folder) for folder in every if folder not in going)
        paths = [path for path, folder in self.folder_of.items() if folder in gone]
        return _not_linked(self._backend, paths + [path for path in self._last_keys if path in unneeded])

    def _last_key(self, folder: Folder) -> str:
        job = folder.manifest
        return layout.last_cache_key(
            self._backend.work_dir, job.deployment, job.dag_id, job.task_id, job.map_index
        )


def local_records(
    backend: Backend, going: Collection[Folder], cutoff: float, *, with_strays: bool
) -> list[str]:
    """Those of this host's jobs that ended before ``cutoff``, and whose folders are going or gone."""
    if backend.name != "local":
        return []
    rows = backend.list_jobs(int(time.time()), None, None)
    young = {
        row.job_id
        for row in rows
        if not row.state.ended or (row.end_time or row.start_time or row.submit_time or cutoff) >= cutoff
    }
    paths = [
        f"{layout.local_jobs(backend.work_dir)}/{name}"
        for name in sorted({row.job_id for row in rows} - young)
    ]
    # Also the folders that this release cannot read.
    [manifests] = backend.match([Pattern(layout.job_folder_pattern(glob.escape(backend.work_dir)), True)])
    leaving = {folder.path for folder in going}
    staying = {place.token for place in map(JobFolder.of_manifest, manifests) if place.path not in leaving}
    freed = {JobFolder(path).token for path in leaving}
    # A record holds its job's token as a word.
    records = backend.read_texts([f"{path}/job" for path in paths])
    chosen = [
        path
        for path, words in zip(paths, (set((text or "").split()) for text in records), strict=True)
        if not words & staying and (with_strays or words & freed)
    ]
    return _not_linked(backend, chosen)


def _not_linked(backend: Backend, paths: Sequence[str]) -> list[str]:
    linked = through_links(backend, paths)
    return [path for path in paths if path not in linked]
