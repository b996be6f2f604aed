"""Which units of a job are open or have ended, and which scheduler job runs each. No I/O."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from airflow_hpc_provider.jobs.journal import Journal
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.states import JobInfo, JobRef
from airflow_hpc_provider.jobs.verdicts import Ending
from airflow_hpc_provider.lifecycle.judge import Unit
from airflow_hpc_provider.lifecycle.submitter import Submitted


class Ledger:
    def __init__(self, manifest: Manifest, batches: Sequence[Submitted]) -> None:
        """``batches`` is the submitter's own list, which grows."""
        self._manifest, self._batches = manifest, batches
        self.open: dict[int, Unit] = {}
        """The units of which anything is known, beyond that they are queued."""
        self.ended: dict[int, Ending] = {}
        self.claimants: set[str] = set()
        """The jobs that ran the units which have ended."""

    def unit(self, number: int) -> Unit:
        return self.open.setdefault(number, Unit())

    def close(self, number: int, ending: Ending) -> str | None:
        """Returns the id of the unit's job."""
        self.ended[number] = ending
        if claimant := self.open.pop(number, Unit()).journal.job_id:
            self.claimants.add(claimant)
        batch = self._batch_of(number)
        return claimant or (batch.ref.job_id if batch else None)

    def has_ended(self, batch: Submitted) -> bool:
        return all(number in self.ended for number in batch.numbers)

    def refs(self) -> list[JobRef]:
        """The jobs to ask the scheduler about."""
        refs = {batch.ref for batch in self._batches if not self.has_ended(batch)}
        refs.update(
            self._place(number, batch)[0] for number in self.open if (batch := self._batch_of(number))
        )
        uses_steps = any(unit.journal.uses_steps for unit in self.open.values())
        return [replace(ref, wants_accounting=self._manifest.wants_accounting or uses_steps) for ref in refs]

    def rows(self, answers: Mapping[JobRef, list[JobInfo]]) -> Iterator[tuple[int, JobInfo | None]]:
        """Each open unit that there was an answer about, with None if the scheduler does not know it."""
        is_array = self._manifest.is_array
        by_index = {
            replace(ref, wants_accounting=False): {row.index if is_array else None: row for row in rows}
            for ref, rows in answers.items()
        }
        for batch in list(self._batches):
            for number in batch.numbers:
                ref, index = self._place(number, batch)
                if number not in self.ended and (rows := by_index.get(ref)) is not None:
                    yield number, rows.get(index) or rows.get(None)

    def _batch_of(self, number: int) -> Submitted | None:
        position = bisect_right(self._batches, number, key=lambda batch: batch.first)
        batch = self._batches[position - 1] if position else None
        return batch if batch and number in batch.numbers else None

    def _place(self, number: int, batch: Submitted) -> tuple[JobRef, int]:
        """A job and an array index. Where a duplicate claimed the unit first, it is the one to follow."""
        own = self._manifest.own_indices
        index = own[number] if own else number - batch.first + self._manifest.first_index
        journal = self.open[number].journal if number in self.open else _NO_JOURNAL
        if journal.job_id in (None, "", batch.ref.job_id):
            return batch.ref, index
        # It may be left from an attempt that cut the array into other batches.
        claimed = journal.array_index
        return replace(batch.ref, job_id=str(journal.job_id)), index if claimed is None else claimed


_NO_JOURNAL = Journal()
