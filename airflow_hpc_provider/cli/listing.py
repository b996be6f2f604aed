"""``jobs`` and ``cancel``."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import NamedTuple

from airflow_hpc_provider.cli.connection import WITHOUT_A_TASK, connection_command, hook_of
from airflow_hpc_provider.cli.console import note, show, timestamp
from airflow_hpc_provider.cli.folders import ask_scheduler, find_folders
from airflow_hpc_provider.cli.owners import Owners
from airflow_hpc_provider.exceptions import InvalidArgument, JobNotFound
from airflow_hpc_provider.jobs.backend import Backend
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.states import JobInfo
from airflow_hpc_provider.jobs.units import parse_time
from airflow_hpc_provider.lifecycle.blocking import cancel_job
from airflow_hpc_provider.lifecycle.outsider import ref_by_id, whole_job

_ONLY_IN_DATA = ("name", "map_index", "folder")
"""Too wide for a terminal."""


@dataclass
class Row:
    job_id: str
    name: str | None
    state: str
    reason: str | None
    submitted: str | None
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: int | None = None
    task_state: str | None = None
    task_waiting: bool | None = None
    folder: str | None = None


class Listed(NamedTuple):
    row: Row
    manifest: Manifest | None


@connection_command
def jobs(args: Namespace) -> None:
    since = parse_time("--since", args.since) if args.since else 0
    with hook_of(args).backend() as backend:
        listed = _list(backend, since)
    _show(listed, args)
    if since == 0 and any(row.task_waiting is False for row, _ in listed):
        note(f"To end the jobs that no task waits for: airflow hpc cancel {args.conn_id} --orphans")


@connection_command
def cancel(args: Namespace) -> None:
    if bool(args.job_ids) == args.orphans:
        raise InvalidArgument("Give either the ids of the jobs to cancel, or --orphans.")
    with hook_of(args).backend() as backend:
        live = {one.row.job_id: one for one in _list(backend, 0)}
        if unknown := [job_id for job_id in args.job_ids if job_id not in live]:
            raise JobNotFound(
                f"Nothing was cancelled, since this connection has no live job {', '.join(unknown)}. "
                f"See: airflow hpc jobs {args.conn_id}"
            )
        chosen = [
            one
            for job_id, one in live.items()
            if job_id in args.job_ids or (args.orphans and one.row.task_waiting is False)
        ]
        # Going through the folder also stops the parts of an array that are not yet submitted.
        for manifest in {one.manifest.path: one.manifest for one in chosen if one.manifest}.values():
            cancel_job(backend, manifest)
        if others := [ref_by_id(one.row.job_id) for one in chosen if not one.manifest]:
            backend.cancel(others)
    _show(chosen, args)
    note(f"Jobs told to end: {len(chosen)}. The table shows them as they were.")


def _list(backend: Backend, since: int) -> list[Listed]:
    """All of the login's jobs, ours or not. An array is one row."""
    by_id = _by_id(row for row in backend.list_jobs(since, None, None) if since or not row.state.ended)
    folders = [
        folder
        for folder in find_folders(backend, with_outcome=bool(since))
        if not folder.outcome or any(job_id in by_id for *_, job_id in folder.outcome.batches)
    ]
    ask_scheduler(backend, folders)
    manifests = {}
    for folder in sorted(folders, key=lambda folder: folder.manifest.created):
        for job_id, rows in _by_id(folder.rows).items():
            # A job on another cluster or in another region is known only through its folder.
            if any(not row.state.ended for row in rows) or (job_id in by_id and since):
                by_id[job_id], manifests[job_id] = rows, folder.manifest
    owners = Owners()
    return [_listed(whole_job(rows), manifests.get(job_id), owners) for job_id, rows in by_id.items()]


def _by_id(rows: Iterable[JobInfo]) -> dict[str, list[JobInfo]]:
    grouped: dict[str, list[JobInfo]] = {}
    for row in rows:
        grouped.setdefault(row.job_id, []).append(row)
    return grouped


def _listed(job: JobInfo, manifest: Manifest | None, owners: Owners) -> Listed:
    row = Row(job.job_id, job.name, str(job.state), job.reason, timestamp(job.submit_time))
    if manifest:
        row.folder = manifest.path
        row.task_state, row.task_waiting = owners.of(manifest)
    if manifest and manifest.deployment != WITHOUT_A_TASK:
        row.dag_id, row.run_id = manifest.dag_id, manifest.run_id
        row.task_id, row.map_index = manifest.task_id, manifest.map_index
    return Listed(row, manifest)


def _show(listed: list[Listed], args: Namespace) -> None:
    rows = [asdict(row) for row, _ in listed]
    for row in rows if args.output == "table" else ():
        name, map_index, _ = map(row.pop, _ONLY_IN_DATA)
        if row["task_id"] is None:
            row["task_id"] = name and f"({name})"
        elif map_index >= 0:
            row["task_id"] += f" ({map_index})"
    show(rows, args)
