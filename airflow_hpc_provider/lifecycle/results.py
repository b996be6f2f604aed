"""What a job that has ended did, element by element, read from its folder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow_hpc_provider.exceptions import StagingFailed
from airflow_hpc_provider.jobs.backend import Backend
from airflow_hpc_provider.jobs.journal import parse_journal
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.spec import Rungs
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.jobs.verdicts import CLEAN, Outcome, Verdict, element_verdicts
from airflow_hpc_provider.lifecycle.details import Details
from airflow_hpc_provider.lifecycle.elements import output_transfer
from airflow_hpc_provider.lifecycle.records import Record, array_record, job_record, run_record, status_of
from airflow_hpc_provider.staging.entries import Directive
from airflow_hpc_provider.staging.transfers import Transfer, parents, under


@dataclass(slots=True)
class Element:
    index: int
    folder: JobFolder
    """The try that ran it."""
    directory: str
    verdict: Verdict
    rungs: Rungs
    record: Record
    inputs: list[Transfer]
    outputs: list[Directive]
    files: list[tuple[int, str]]
    """What each of ``outputs`` matched, by position."""

    def transfers(self) -> Iterator[Transfer]:
        for position, path in self.files:
            if (directive := self.outputs[position]).action != "output":
                yield output_transfer(directive, path, self.directory)

    def named_outputs(self) -> dict[str, Any]:
        moved = {
            transfer.source: transfer.target for transfer in self.transfers() if transfer.action == "move"
        }

        def final(path: str) -> str:
            source = next((p for p in (path, *parents(path)) if p in moved), None) if moved else None
            return moved[source] + path[len(source) :] if source else path

        named = {}
        for position, directive in enumerate(self.outputs):
            if directive.action == "output":
                paths = sorted(final(path) for found, path in self.files if found == position)
                named[directive.target] = paths if directive.is_glob else next(iter(paths), None)
        return named


@dataclass(frozen=True)
class Results:
    manifest: Manifest
    outcome: Outcome
    details: Details
    elements: list[Element]
    cached: bool = False
    gathered: tuple[Element, ...] = ()
    """Holds ``details.gathered``, once they have been looked for."""

    @property
    def with_outputs(self) -> list[Element]:
        return [*self.elements, *self.gathered]

    def traces(self) -> tuple[Record, list[Record] | None]:
        records = [{**e.record, "status": "CACHED"} if self.cached else e.record for e in self.elements]
        if not self.manifest.is_array:
            return dict(records[0]), None
        verdict = self.outcome.verdict
        whole = job_record(self.manifest, self.manifest.groups[0], self.details.record) | {
            "native_id": self.outcome.job_id,
            "status": "CACHED" if self.cached else status_of(verdict.state),
            "exit": verdict.exit_code,
        }
        return array_record(whole, records)

    def staging(self) -> dict[str, list[dict[str, str]]]:
        inputs = [
            *self.details.uploads,
            *(transfer for element in self.elements for transfer in element.inputs),
        ]
        outputs = (transfer for element in self.with_outputs for transfer in element.transfers())
        return staging_value(inputs, list(outputs))

    def named_outputs(self) -> dict[str, Any]:
        each = [element.named_outputs() for element in self.elements]
        outputs = (
            {name: [named[name] for named in each] for name in each[0]} if self.manifest.is_array else each[0]
        )
        return outputs | {
            name: paths for whole in self.gathered for name, paths in whole.named_outputs().items()
        }


def staging_value(inputs: Sequence[Transfer], outputs: Sequence[Transfer]) -> dict[str, list[dict[str, str]]]:
    return {
        "inputs": [transfer._asdict() for transfer in dict.fromkeys(inputs)],
        "outputs": [transfer._asdict() for transfer in dict.fromkeys(outputs)],
    }


def directory_of(manifest: Manifest, index: int) -> str:
    return (
        f"{manifest.directory}/{index}"
        if manifest.is_array and not manifest.own_indices
        else manifest.directory
    )


def inputs_of(manifest: Manifest, details: Details, index: int) -> list[Transfer]:
    directory = directory_of(manifest, index)
    return [
        Transfer(under(directory, t.source), under(directory, t.target), t.action)
        for t in details.inputs_of(index)
    ]


def files_for_results(manifest: Manifest) -> list[str]:
    return [manifest.folder.details, *map(manifest.folder.journal, range(manifest.units))]


def read_results(
    backend: Backend, manifest: Manifest, outcome: Outcome, known: Mapping[str, str | None] | None = None
) -> Results:
    """``known`` holds files that the trigger has read already, which saves a login."""
    paths = files_for_results(manifest)
    text, *journals = [known[path] for path in paths] if known else backend.read_texts(paths)
    details = Details.from_json(text) if text else Details()
    elements = {
        element.index: element
        for unit, journal in enumerate(journals)
        for element in _unit_elements(manifest, outcome, details, unit, journal or "", backend.backend_path)
    }
    if outcome.verdict.state is State.COMPLETED and not (
        text and all(journals[u] for u in range(manifest.units) if manifest.indices_of(u))
    ):
        raise StagingFailed(
            f"The job succeeded, but its records in {manifest.folder.control} have been deleted."
        )
    if details.earlier:
        earlier = read_ended(backend, JobFolder(details.earlier))
        if earlier is None:
            raise StagingFailed(
                f"{details.earlier} held some elements' results, and is gone. Clear the task to run them all."
            )
        elements = {element.index: element for element in earlier.elements} | elements
        details = replace(
            details,
            uploads=[*earlier.details.uploads, *details.uploads],
            moved=details.moved | earlier.details.moved,
        )
    return Results(manifest, outcome, details, [elements[index] for index in sorted(elements)])


def read_ended(backend: Backend, folder: JobFolder) -> Results | None:
    manifest, outcome = backend.read_texts([folder.manifest, folder.outcome])
    return (
        read_results(backend, Manifest.from_json(manifest), Outcome.from_json(outcome))
        if manifest and outcome
        else None
    )


def _unit_elements(
    manifest: Manifest,
    outcome: Outcome,
    details: Details,
    unit: int,
    text: str,
    backend_path: Callable[[str], str],
) -> Iterator[Element]:
    journal, ending, group = parse_journal(text), outcome.endings.get(unit, CLEAN), manifest.group_of(unit)
    verdicts, silent = element_verdicts(journal, ending)
    first, _, job_id = next(
        (batch for batch in outcome.batches if batch[0] <= unit < batch[0] + batch[1]), (0, 0, None)
    )
    native_id = journal.job_id or job_id
    if manifest.is_array and native_id:
        native_id += (
            f"_{manifest.own_indices[unit] if manifest.own_indices else unit - first + manifest.first_index}"
        )
    for index in manifest.indices_of(unit):
        result, verdict, directory = (
            journal.results.get(index),
            verdicts.get(index, silent),
            directory_of(manifest, index),
        )
        record = job_record(manifest, group, details.record, index if manifest.is_array else None)
        record |= run_record(journal, result, ending, verdict, outcome.submit_time)
        queue = ending.job_queue or outcome.job_queue or journal.start.get("trace.queue")
        record |= {"native_id": native_id, "workdir": directory, "queue": queue}
        outputs = details.outputs_of(index)
        files = [(n, backend_path(path)) for n, path in (result.files if result else ()) if n < len(outputs)]
        inputs = inputs_of(manifest, details, index)
        yield Element(
            index, manifest.folder, directory, verdict, Rungs(*group.rungs), record, inputs, outputs, files
        )
