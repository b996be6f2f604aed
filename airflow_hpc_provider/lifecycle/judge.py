"""Deciding when a unit has ended for good. No I/O."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from airflow_hpc_provider.jobs.journal import Journal
from airflow_hpc_provider.jobs.states import JobInfo, State
from airflow_hpc_provider.jobs.verdicts import CLEAN, Ending, all_succeeded, is_sure_success

# How long a result waits for accounting, whose figures only add to the trace.
_ACCOUNTING_SECONDS = 20
MAY_BE_REQUEUED = (State.PREEMPTED, State.NODE_FAILURE)


@dataclass(slots=True)
class Unit:
    """What is known of a unit that has not ended."""

    journal: Journal = field(default_factory=Journal)
    in_doubt_since: float | None = None
    """When the scheduler first said that it had ended, or did not know it."""
    finished_since: float | None = None
    """When its journal was first seen to end."""
    marked_as_ended: bool = False
    has_row_since_end: bool = False

    @property
    def awaits_scheduler(self) -> bool:
        return self.marked_as_ended or self.journal.end is not None or self.in_doubt_since is not None


@dataclass(frozen=True, slots=True)
class Judge:
    file_delay: float
    spacing: float
    wants_accounting: bool

    def by_journal(self, unit: Unit, now: float) -> Ending | None:
        """Only a sure success needs no word from the scheduler."""
        if unit.journal.end is None:
            unit.finished_since = None
            return None
        unit.finished_since = unit.finished_since or now
        if not is_sure_success(unit.journal) or unit.journal.uses_steps:
            return None
        waited = now - unit.finished_since >= _ACCOUNTING_SECONDS
        return CLEAN if waited or not self.wants_accounting else None

    def by_scheduler(
        self, unit: Unit, row: JobInfo | None, now: float, time_limit: int | None
    ) -> Ending | None:
        """
        ``row`` was fetched before the journal was read. None means that the scheduler knows no such job.
        """
        journal = unit.journal
        if row and not row.state.ended:
            unit.in_doubt_since = None
            if row.usage is not None and not journal.uses_steps and is_sure_success(journal):
                # After a requeue, the first row may be old enough to describe the run before.
                if journal.runs == 1 or unit.has_row_since_end:
                    return replace(Ending.of(row), state=State.COMPLETED, reason=None)
                unit.has_row_since_end = True
            return None
        is_first_word = unit.in_doubt_since is None
        unit.in_doubt_since = unit.in_doubt_since or now
        waited = now - unit.in_doubt_since
        if row is None:
            return None if is_first_word else self._forgotten(journal, waited, time_limit)
        if row.state in MAY_BE_REQUEUED and is_sure_success(journal):
            # Accounting can go on showing the run that was interrupted.
            return CLEAN
        if row.state in MAY_BE_REQUEUED and waited < self.spacing:
            return None
        if journal.uses_steps and row.usage is None and waited < _ACCOUNTING_SECONDS:
            return None
        killed = row.state is State.FAILED and (row.exit_code or 0) > 128
        # After a requeue, the journal that is visible here may still end with the interrupted run.
        is_stale = row.state is State.COMPLETED and any(
            "cut_short" in r.fields for r in journal.results.values()
        )
        is_missing = journal.end is None and row.state in (State.COMPLETED, State.FAILED) and not killed
        result_may_be_late = is_missing or is_stale
        return None if result_may_be_late and waited < self.file_delay else Ending.of(row)

    def _forgotten(self, journal: Journal, waited: float, time_limit: int | None) -> Ending | None:
        if journal.end is None:
            reason = "the scheduler no longer knows it, and it left no result"
            return Ending(State.LOST, reason) if waited >= self.file_delay else None
        ran = ((journal.end.number("at") or 0) - (journal.start.number("at") or 0)) / 1000
        if journal.end.get("signal") and time_limit and ran >= time_limit - 5 and not all_succeeded(journal):
            return Ending(State.TIME_LIMIT, "judging by its run time, since the scheduler no longer knows it")
        return CLEAN
