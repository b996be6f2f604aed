"""Which folders belong to a task."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_hpc_provider.jobs import layout
from airflow_hpc_provider.jobs.backend import Backend
from airflow_hpc_provider.jobs.layout import JobFolder


@dataclass(frozen=True)
class Task:
    """One try of a task instance."""

    deployment: str
    dag_id: str
    run_id: str
    task_id: str
    try_id: str
    try_number: int = 1
    map_index: int = -1
    instance: str = ""
    """Tells apart the copies of a mapped or looped task."""
    run_key: str = ""
    """Stays the same when the run is cleared."""
    run_started: int = 0
    """Epoch microseconds. Airflow resets it when a finished run is cleared."""
    run_was_cleared: bool = False


@dataclass(frozen=True)
class Places:
    folder: JobFolder
    shared: str
    events: str
    earlier: tuple[JobFolder, ...]
    """Other tries of this task, oldest first."""


def find_places(backend: Backend, task: Task) -> Places:
    run = layout.run_folder(backend.work_dir, task.deployment, task.dag_id, task.run_id)
    tries = layout.task_folder(run, task.task_id, task.instance)
    folder = JobFolder.of_try(tries, task.try_number, layout.digest(task.try_id, task.try_number))
    in_task, *in_run = backend.list_folders([tries, run] if task.run_was_cleared else [tries])
    # A run that was deleted and made again has a new start, and so a new shared folder. A cleared one
    # has a new start too, but keeps the folder that it had.
    prefix = layout.shared_prefix(task.run_key)
    existing = (name for names in in_run for name in names or () if name.startswith(prefix))
    shared = max(existing, default=f"{prefix}{task.run_started:016}")
    numbered = sorted(
        (int(found[1]), found[0]) for name in in_task or () if (found := layout.TRY_FOLDER.fullmatch(name))
    )
    return Places(
        folder,
        f"{run}/{shared}",
        layout.events_folder(backend.work_dir, task.deployment),
        tuple(earlier for _, name in numbered if (earlier := JobFolder(f"{tries}/{name}")) != folder),
    )
