"""How the wrapper's record and the scheduler's word together decide the way that a job ended."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from airflow_hpc_provider.jobs.journal import ElementResult, Fields, Journal
from airflow_hpc_provider.jobs.states import JobInfo, State


class Verdict(NamedTuple):
    state: State
    reason: str | None = None
    exit_code: int | None = None


@dataclass(frozen=True, slots=True)
class Ending:
    """The scheduler's last word on a unit. ``completed`` and ``failed`` leave the cause to the journal."""

    state: State
    reason: str | None = None
    exit_code: int | None = None
    nodes: str | None = None
    job_queue: str | None = None
    start_time: int | None = None
    end_time: int | None = None
    usage: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, row: JobInfo) -> Ending:
        return cls(
            *(row.state, row.reason, row.exit_code, row.nodes, row.job_queue, row.start_time, row.end_time),
            usage=tuple((row.usage or {}).items()),
        )


CLEAN = Ending(State.COMPLETED)


def own_verdict(result: ElementResult) -> Verdict:
    fields, exit_code = result.fields, result.fields.number("exit")
    if "out_of_memory" in fields:
        return Verdict(State.OUT_OF_MEMORY, None, exit_code)
    if signal := fields.get("cut_short"):
        cause = "the scheduler was ending it" if signal == "scheduler" else f"it was sent SIG{signal}"
        return Verdict(State.FAILED, cause, exit_code)
    if stage := fields.get("stage"):
        return Verdict(State.FAILED, f"{stage} {'failed' if exit_code else 'ended the job'}", exit_code)
    if exit_code:
        return Verdict(State.FAILED, None, exit_code)
    if "problem" in fields or exit_code is None:
        return Verdict(State.STAGING_FAILED, fields.get("problem"), exit_code)
    return Verdict(State.COMPLETED, None, 0)


def all_succeeded(journal: Journal) -> bool:
    return (
        journal.end is not None
        and len(journal.results) == journal.start.number("elements")
        and all(own_verdict(result).state is State.COMPLETED for result in journal.results.values())
    )


def is_sure_success(journal: Journal) -> bool:
    """No signal came, and the scheduler still had the job running when it finished."""
    end = journal.end or Fields()
    return bool(end.get("confirmed")) and not end.get("signal") and all_succeeded(journal)


def element_verdicts(journal: Journal, ending: Ending) -> tuple[dict[int, Verdict], Verdict]:
    """The verdict on each element that left a result, and the verdict on any that did not."""
    own = {index: own_verdict(result) for index, result in journal.results.items()}
    is_pack = (journal.start.number("elements") or 1) > 1
    # A memory kill that no element owns up to could have hit any of them.
    unexplained = ending.state is State.OUT_OF_MEMORY and all(
        v.state is not ending.state for v in own.values()
    )
    silent = Verdict(ending.state, ending.reason, ending.exit_code)
    if ending.state is State.COMPLETED:
        silent = Verdict(State.LOST, "it ended without leaving a result")
    elif ending.state is State.FAILED:
        cause = "its wrapper ended before recording a result"
        silent = silent._replace(reason=f"{cause} ({ending.reason})" if ending.reason else cause)

    def decide(index: int, verdict: Verdict) -> Verdict:
        if ending.state is State.COMPLETED:
            return verdict
        if is_pack and not unexplained and "cut_short" not in journal.results[index].fields:
            return verdict
        if ending.state is State.FAILED and verdict.state is not State.COMPLETED:
            return verdict
        if ending.state is State.FAILED:
            return Verdict(
                State.FAILED, ending.reason or "the scheduler reports it as failed", ending.exit_code
            )
        return Verdict(ending.state, ending.reason, verdict.exit_code)

    return {index: decide(index, verdict) for index, verdict in own.items()}, silent


@dataclass(frozen=True)
class Outcome:
    """``outcome.json``. Once it exists, no scheduler job of this folder is doing any work."""

    verdict: Verdict
    message: str | None
    job_id: str | None
    submit_time: int | None
    """Epoch milliseconds."""
    endings: dict[int, Ending]
    """Of the units whose ending is not ``CLEAN``."""
    batches: tuple[tuple[int, int, str], ...] = ()
    """First unit, number of units, job id."""
    job_queue: str | None = None
    rejected: bool = False

    def to_json(self) -> str:
        units_by_ending: dict[Ending, list[int]] = {}
        for unit, ending in self.endings.items():
            units_by_ending.setdefault(ending, []).append(unit)
        endings = [[asdict(ending), units] for ending, units in units_by_ending.items()]
        return json.dumps(asdict(replace(self, endings={})) | {"endings": endings})

    @classmethod
    def from_json(cls, text: str) -> Outcome:
        values = json.loads(text)
        endings = {}
        for fields, units in values["endings"]:
            ending = Ending(
                **fields | {"state": State(fields["state"]), "usage": tuple(map(tuple, fields["usage"]))}
            )
            endings.update(dict.fromkeys(units, ending))
        state, reason, exit_code = values["verdict"]
        return cls(
            **values
            | {
                "verdict": Verdict(State(state), reason, exit_code),
                "endings": endings,
                "batches": tuple(map(tuple, values["batches"])),
            }
        )
