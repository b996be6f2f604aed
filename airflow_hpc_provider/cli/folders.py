"""The job folders under a work folder, and what the scheduler says of their jobs."""

from __future__ import annotations

import asyncio
import glob
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from airflow_hpc_provider.cli.console import note
from airflow_hpc_provider.exceptions import HpcError, SubmitRejected
from airflow_hpc_provider.jobs.backend import Backend, Pattern
from airflow_hpc_provider.jobs.layout import TRY_FOLDER, JobFolder, job_folder_pattern
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.states import JobInfo, JobRef
from airflow_hpc_provider.jobs.verdicts import Outcome
from airflow_hpc_provider.lifecycle.blocking import with_watcher
from airflow_hpc_provider.lifecycle.submitter import Step, Submitter
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from airflow_hpc_provider.lifecycle.watcher import Watcher
from airflow_hpc_provider.staging.transfers import parents


@dataclass(eq=False)
class Folder:
    manifest: Manifest
    outcome: Outcome | None
    rows: list[JobInfo] = field(default_factory=list)
    is_answered: bool = False
    """Every submission is accounted for, and ``rows`` is the scheduler's answer about them all."""

    @property
    def path(self) -> str:
        return self.manifest.path

    @property
    def has_ended(self) -> bool:
        return self.outcome is not None or (self.is_answered and all(row.state.ended for row in self.rows))


def find_folders(backend: Backend, *, with_outcome: bool = True) -> list[Folder]:
    every = JobFolder.of_manifest(job_folder_pattern(glob.escape(backend.work_dir)))
    manifests, outcomes = backend.match([Pattern(every.manifest, True), Pattern(every.outcome, True)])
    left_out = set() if with_outcome else set(outcomes)
    places = [
        place
        for place in map(JobFolder.of_manifest, manifests)
        if TRY_FOLDER.fullmatch(place.path.rpartition("/")[2]) and place.outcome not in left_out
    ]
    texts = backend.read_texts([path for place in places for path in (place.manifest, place.outcome)])
    folders = []
    for place, manifest, outcome in zip(places, texts[::2], texts[1::2], strict=True):
        try:
            folder = Folder(
                Manifest.from_json(manifest or ""), Outcome.from_json(outcome) if outcome else None
            )
        except (HpcError, ValueError, LookupError, TypeError) as error:
            note(f"Passing over {place.path}, whose records cannot be read: {error}")
            continue
        # A copy of a job's folder, or a link to one, still names the original.
        if folder.path == place.path:
            folders.append(folder)
    return folders


def through_links(backend: Backend, paths: Sequence[str]) -> set[str]:
    """Those that are links, or lie behind one. The work folder itself may well be one, to a scratch disk."""
    steps = {path: [p for p in (path, *parents(path)) if len(p) > len(backend.work_dir)] for path in paths}
    asked = sorted(set(chain.from_iterable(steps.values())))
    links = {path for path, is_link in zip(asked, backend.are_links(asked), strict=True) if is_link}
    return {path for path in paths if links.intersection(steps[path])}


def ask_scheduler(backend: Backend, folders: Sequence[Folder]) -> None:
    """Fill in ``rows`` and ``is_answered``, with one query for all."""
    # Clusters may share a home folder, and one scheduler knows nothing of another's jobs.
    folders = [folder for folder in folders if folder.manifest.backend == backend.name]

    async def submitted(watcher: Watcher, folder: Folder) -> tuple[list[JobRef], bool]:
        submitter, step = Submitter(watcher, folder.manifest, TaskLog(SILENT)), Step.DONE
        with suppress(SubmitRejected):
            step = await submitter.read_attempts()
        refs = [batch.ref for batch in submitter.batches]
        if submitter.may_have_duplicates:
            refs += await submitter.find_all()
        return list({ref.job_id: ref for ref in refs}.values()), step not in (Step.UNSURE, Step.FOLDER_GONE)

    async def all_submitted(watcher: Watcher) -> list[tuple[list[JobRef], bool]]:
        return await asyncio.gather(*(submitted(watcher, folder) for folder in folders))

    found = with_watcher(backend, all_submitted)
    wanted = [ref for refs, _ in found for ref in refs]
    answers = backend.query(wanted) if wanted else {}
    for folder, (refs, is_sure) in zip(folders, found, strict=True):
        folder.rows = [row for ref in refs for row in answers.get(ref, ())]
        folder.is_answered = is_sure and all(ref in answers for ref in refs)
