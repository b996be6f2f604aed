"""The last steps on the worker: an array's common outputs, downloads, and deleting the sources of moves."""

from __future__ import annotations

import glob
import time
from dataclasses import replace

from airflow_hpc_provider.exceptions import RemoteError, StagingFailed
from airflow_hpc_provider.jobs.backend import Backend, Pattern
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.lifecycle.results import Results
from airflow_hpc_provider.lifecycle.task_log import TaskLog
from airflow_hpc_provider.lifecycle.worker_files import WorkerFiles
from airflow_hpc_provider.staging.transfers import check_targets, parents, under


def gather(backend: Backend, results: Results, log: TaskLog) -> Results:
    """Look for the outputs that belong to a whole array, as the wrapper does for those of one element."""
    outputs, directory = results.details.gathered, results.manifest.directory
    succeeded = results.outcome.verdict.state is State.COMPLETED
    if not outputs or not (succeeded or results.details.stage_on_error):
        return results
    patterns = [
        Pattern(under(glob.escape(directory) if o.is_glob else directory, o.source), o.is_glob)
        for o in outputs
    ]
    required = [p for p, output in zip(patterns, outputs, strict=True) if succeeded and not output.optional]
    _await_files(backend, required, log)
    staged = {transfer.target for element in results.elements for transfer in element.inputs}
    files = []
    for position, (pattern, matches) in enumerate(zip(patterns, backend.match(patterns), strict=True)):
        found = [path for path in matches if not (pattern.is_glob and path in staged)]
        if not found and pattern in required:
            raise StagingFailed(
                f"No element made the output {outputs[position].source} in {directory}; if it is "
                "optional, end its name with '?'"
            )
        files += [(position, path) for path in found]
    return replace(results, gathered=(replace(results.elements[0], inputs=[], outputs=outputs, files=files),))


def download(backend: Backend, worker: WorkerFiles, results: Results, log: TaskLog) -> None:
    transfers = list(
        dict.fromkeys(transfer for element in results.with_outputs for transfer in element.transfers())
    )
    check_targets(transfers, "outputs")
    if not (downloads := [transfer for transfer in transfers if transfer.action == "download"]):
        return
    sources = [transfer.source for transfer in downloads]
    moved = {transfer.source: transfer.target for transfer in transfers if transfer.action == "move"}
    # An earlier try may have got as far as deleting the source of a move.
    sources = [moved.get(source, source) for source in sources]
    _await_files(backend, [Pattern(source, is_glob=False) for source in sources], log)
    try:
        worker.write(backend.get(sources), [transfer.target for transfer in downloads])
    except (RemoteError, StagingFailed) as error:
        message = f"The download failed: {error}\nThe results are still in {results.manifest.directory}."
        if results.outcome.verdict.state is State.COMPLETED:
            message += " A retry downloads them again without running the job."
        raise StagingFailed(message) from error
    more = f" and {len(downloads) - 1:,} more" if len(downloads) > 1 else ""
    log.info("Downloaded %s%s", downloads[0].target, more)


def _await_files(backend: Backend, wanted: list[Pattern], log: TaskLog) -> None:
    """NFS may hide what a node has written from this host for a while."""
    deadline = time.monotonic() + backend.file_delay
    while time.monotonic() < deadline:
        matches = backend.match(wanted)
        if not (wanted := [pattern for pattern, found in zip(wanted, matches, strict=True) if not found]):
            return
        log.once("late", "Waiting up to %d s for %s to show up.", backend.file_delay, wanted[0].text)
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
