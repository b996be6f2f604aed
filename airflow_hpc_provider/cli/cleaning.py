"""``clean``: deleting the folders of old jobs. Any doubt keeps a folder."""

from __future__ import annotations

import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from posixpath import dirname

from airflow_hpc_provider.cli.connection import connection_command, hook_of
from airflow_hpc_provider.cli.console import note, show, timestamp
from airflow_hpc_provider.cli.folders import Folder, ask_scheduler, find_folders, through_links
from airflow_hpc_provider.cli.leftovers import Cache, local_records
from airflow_hpc_provider.cli.owners import Owners
from airflow_hpc_provider.cli.stored import fetch_stored
from airflow_hpc_provider.exceptions import AccessDenied, HpcError
from airflow_hpc_provider.jobs.backend import Backend
from airflow_hpc_provider.jobs.journal import parse_journal
from airflow_hpc_provider.jobs.layout import shared_prefix
from airflow_hpc_provider.jobs.units import parse_time
from airflow_hpc_provider.staging.transfers import parents
from airflow_hpc_provider.ui.store import live_runs, read_run

_SHARED = shared_prefix("").partition("-")[0] + "-"


@connection_command
def clean(args: Namespace) -> None:
    cutoff = time.time() - parse_time("--older-than", args.older_than)
    with hook_of(args).backend() as backend:
        every = find_folders(backend)
        old = [f for f in every if f.manifest.created < cutoff and args.dag_id in (None, f.manifest.dag_id)]
        owners = None if args.any_deployment else Owners()
        cache = Cache(backend, owners.deployments if owners else ["*"])
        ended = _deletable(backend, every, old, cutoff, owners, cache)
        shared = _shared_folders(backend, every, ended)
        entries = cache.leftovers(every, ended, with_strays=not args.dag_id)
        records = local_records(backend, ended, cutoff, with_strays=not args.dag_id)
        rows = [
            *(_row(folder.path, "job", folder, ended[folder]) for folder in ended),
            *(_row(path, "shared", folder) for path, folder in shared.items()),
            *(_row(path, "cache") for path in entries),
            *(_row(path, "local") for path in records),
        ]
        show(rows, args)
        if not args.yes:
            note(f"Paths to delete: {len(rows):,}." + (" Add --yes to delete them." if rows else ""))
            return
        # Job folders last: after an interruption, only they would lead to the shared ones again.
        backend.remove([*entries, *records, *shared, *(folder.path for folder in ended)])
        tasks = sorted({dirname(folder.path) for folder in ended})
        backend.remove_empty([*tasks, *sorted(set(map(dirname, tasks)))])
    note(f"Paths deleted: {len(rows):,}.")


def _row(path: str, kind: str, job: Folder | None = None, ended: float | None = None) -> dict[str, object]:
    return {"kind": kind, "dag_id": job and job.manifest.dag_id, "ended": timestamp(ended), "path": path}


def _deletable(
    backend: Backend,
    every: Sequence[Folder],
    old: Sequence[Folder],
    cutoff: float,
    owners: Owners | None,
    cache: Cache,
) -> dict[Folder, float]:
    """Those of ``old`` that may go, each with the time at which its job ended."""
    left, reasons = list(old), Counter[str]()

    def keep(reason: str, folders: Iterable[Folder]) -> bool:
        kept = set(folders)
        left[:] = [folder for folder in left if folder not in kept]
        reasons[reason] += len(kept)
        return bool(kept)

    if owners:
        keep(
            "another Airflow made them; see --any-deployment",
            (f for f in left if owners.is_foreign(f.manifest)),
        )
    linked = through_links(backend, [folder.path for folder in left])
    keep("their path leads through a link", (f for f in left if f.path in linked))

    runs = {_run(folder) for folder in left}
    try:
        ask_scheduler(backend, [folder for folder in every if not folder.outcome and _run(folder) in runs])
    except AccessDenied:
        raise
    except HpcError as error:
        note(f"The scheduler gave no answer: {error}")
    busy = {_run(folder) for folder in every if not folder.has_ended}
    keep("a job of their run is live, or may be", (f for f in left if _run(f) in busy))

    live = live_runs()
    used = _holding(_directories_of(live, cache))
    keep(
        "a DAG run that has not finished uses them",
        (f for f in left if (f.manifest.dag_id, f.manifest.run_id) in live or f.path in used),
    )

    ended = _end_times(backend, left)
    left[:] = [folder for folder in left if ended[folder] < cutoff]
    while keep("a job that stays has its workdir or array results there", _needed_by_others(every, left)):
        pass
    for reason, count in (+reasons).items():
        note(f"Keeping {count:,} of the old folders, because {reason}.")
    return {folder: ended[folder] for folder in left}


def _run(folder: Folder) -> str:
    return dirname(dirname(folder.path))


def _holding(paths: Iterable[str]) -> set[str]:
    return {holder for path in paths for holder in (path, *parents(path))}


def _directories_of(runs: Iterable[tuple[str, str]], cache: Cache) -> list[str]:
    """After a cache hit, a run uses the folder of a job from another run."""
    tries = []
    for dag_id, run_id in runs:
        if run := read_run(dag_id, run_id, keys=["job", "job_details"]):
            fetch_stored(run)
            tries += run.tries
    directories = [str(one.mapping("job")["workdir"]) for one in tries if one.has_job]
    # Where a custom XCom backend hides which folder a task took, it may be any in the cache.
    if any(one.is_stored_elsewhere and not one.has_job for one in tries):
        directories += cache.folder_of.values()
    return directories


def _needed_by_others(every: Sequence[Folder], going: Sequence[Folder]) -> list[Folder]:
    staying = set(every).difference(going)
    workdirs = _holding(folder.manifest.directory for folder in staying)
    # The retry of an array runs only what failed. The other results are in the earlier tries.
    arrays = {dirname(folder.path) for folder in staying if folder.manifest.is_array}
    return [folder for folder in going if folder.path in workdirs or dirname(folder.path) in arrays]


def _end_times(backend: Backend, folders: Sequence[Folder]) -> dict[Folder, float]:
    """The latest time that anything is known to have happened in each."""
    units = [(folder, unit) for folder in folders for unit in range(folder.manifest.units)]
    latest: dict[Folder, float] = {}
    for folder in folders:
        endings = folder.outcome.endings.values() if folder.outcome else folder.rows
        latest[folder] = max([folder.manifest.created, *(ending.end_time or 0 for ending in endings)])
    texts = backend.read_texts([folder.manifest.folder.journal(unit) for folder, unit in units])
    for (folder, _), text in zip(units, texts, strict=True):
        journal = parse_journal(text or "")
        latest[folder] = max(latest[folder], ((journal.end or journal.start).number("at") or 0) / 1000)
    return latest


def _shared_folders(backend: Backend, every: Sequence[Folder], going: Iterable[Folder]) -> dict[str, Folder]:
    """Those of the runs that will have nothing else left, not even a job folder that is half written."""
    paths = {folder.path for folder in going}
    runs = {_run(folder): folder for folder in going}
    inside = {
        run: [f"{run}/{name}" for name in names or ()]
        for run, names in zip(runs, backend.list_folders(list(runs)), strict=True)
    }
    tasks = [path for run in runs for path in inside[run] if not path.startswith(f"{run}/{_SHARED}")]
    occupied = {
        dirname(task)
        for task, names in zip(tasks, backend.list_folders(tasks), strict=True)
        if any(f"{task}/{name}" not in paths for name in names or ())
    }
    workdirs = _holding(folder.manifest.directory for folder in every if folder.path not in paths)
    shared = {
        path: folder
        for run, folder in runs.items()
        for path in inside[run]
        if run not in occupied and path.startswith(f"{run}/{_SHARED}") and path not in workdirs
    }
    return {
        path: shared[path]
        for path, is_link in zip(shared, backend.are_links(list(shared)), strict=True)
        if not is_link
    }
