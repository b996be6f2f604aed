"""The last steps on the worker: downloads, and deleting the sources of moves."""

from __future__ import annotations

import time

from airflow_hpc_provider.exceptions import RemoteError, StagingFailed
from airflow_hpc_provider.jobs.backend import Backend, Pattern
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.lifecycle.results import Results
from airflow_hpc_provider.lifecycle.task_log import TaskLog
from airflow_hpc_provider.lifecycle.worker_files import WorkerFiles
from airflow_hpc_provider.staging.transfers import check_targets, parents


def download(backend: Backend, worker: WorkerFiles, results: Results, log: TaskLog) -> None:
    transfers = list(
        dict.fromkeys(transfer for element in results.elements for transfer in element.transfers())
    )
    check_targets(transfers, "outputs")
    failed = [element for element in results.elements if element.verdict.state is not State.COMPLETED]
    if results.manifest.own_indices and failed and not any(element.files for element in failed):
        # In a shared folder, a good element's glob also matches what a failed one left half written.
        return
    if not (downloads := [transfer for transfer in transfers if transfer.action == "download"]):
        return
    sources = [transfer.source for transfer in downloads]
    moved = {transfer.source: transfer.target for transfer in transfers if transfer.action == "move"}
    # An earlier try may have got as far as deleting the source of a move.
    sources = [moved.get(source, source) for source in sources]
    _await_files(backend, sources, log)
    try:
        worker.write(backend.get(sources), [transfer.target for transfer in downloads])
    except (RemoteError, StagingFailed) as error:
        raise StagingFailed(
            f"The download failed: {error}\nThe results are still in {results.manifest.directory}. "
            "A retry downloads them again without running the job."
        ) from error
    more = f" and {len(downloads) - 1:,} more" if len(downloads) > 1 else ""
    log.info("Downloaded %s%s", downloads[0].target, more)


def _await_files(backend: Backend, paths: list[str], log: TaskLog) -> None:
    """The job has seen them on its node, but NFS may hide them from this host for a while."""
    deadline = time.monotonic() + backend.file_delay
    while time.monotonic() < deadline:
        matches = backend.match([Pattern(path, is_glob=False) for path in paths])
        if not (paths := [path for path, found in zip(paths, matches, strict=True) if not found]):
            return
        log.once("late", "Waiting up to %d s for %s to show up.", backend.file_delay, paths[0])
        time.sleep(1)


def finish_moves(backend: Backend, results: Results, log: TaskLog) -> None:
    """Until the task has succeeded a move is a copy, so that no failure or retry can lose its source."""
    inputs = [transfer for element in results.elements for transfer in element.inputs]
    outputs = [t for element in results.elements for t in element.transfers() if t.action != "download"]
    sources = {t.source for t in (*inputs, *outputs) if t.action == "move" and t.source != t.target}
    delivered = {t.target for t in outputs}
    needed = {*delivered, *(t.source for t in inputs if t.action == "link"), results.manifest.directory}
    needed |= {t.target for t in inputs if t.action == "move"} - sources
    sources -= {holder for path in needed for holder in (path, *parents(path))}
    # A result may have been put back where an input came from.
    sources = {source for source in sources if delivered.isdisjoint(parents(source))}
    checked = sorted(sources & results.details.moved.keys())
    for source, now in zip(checked, backend.fingerprint(checked), strict=True):
        if now is not None and now != results.details.moved[source]:
            log.warning(
                "%s has changed since the job was submitted, so it was copied but not deleted.", source
            )
            sources.remove(source)
    try:
        backend.remove(sorted(sources))
    except RemoteError as error:
        raise StagingFailed(
            f"A moved file has reached its target, but its source could not be deleted: {error}"
        ) from error
