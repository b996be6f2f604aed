"""Reading what sbatch, squeue and sacct print."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from airflow_hpc_provider.cluster.schedulers.slurm.plan import parse_slurm_size
from airflow_hpc_provider.jobs.ranges import expand_ranges
from airflow_hpc_provider.jobs.states import Accepted, Answer, Busy, JobInfo, Refused, State, Unclear

# Names and comments may hold anything, so they come last.
QUEUE_FORMAT = "%i|%T|%V|%S|%e|%u|%P|%N|%r|%k|~|%j"
ACCOUNTING_FIELDS = (
    *("JobID", "State", "ExitCode", "Submit", "Start", "End", "User", "Partition", "NodeList"),
    *("ElapsedRaw", "TotalCPU", "TRESUsageInTot", "TRESUsageOutTot", "JobName"),
)

_STATES = {
    "COMPLETED": State.COMPLETED,
    "FAILED": State.FAILED,
    "CANCELLED": State.CANCELLED,
    "OUT_OF_MEMORY": State.OUT_OF_MEMORY,
    "PREEMPTED": State.PREEMPTED,
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), State.TIME_LIMIT),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), State.NODE_FAILURE),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), State.SUSPENDED),
    **dict.fromkeys(("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"), State.HELD),
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_FED", "EXPEDITING", "REVOKED"), State.PENDING),
}
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|DependencyNeverSatisfied|BadConstraints|Invalid(Account|QOS)"
    r"|AccountNotAllowed|QOSNotAllowed|(QOS|Assoc)(Max\w+PerJob|Min\w+)|ReservationDeleted"
)
_QUOTA = re.compile(r"(Max|Grp)Submit\w*Limit|MaxSubmitJob")
_BUSY = re.compile(
    r"\(connect failure\)|Resource temporarily unavailable|Unable to create job record|Rate limit exceeded"
    r"|standby mode|temporarily unable to accept job|[Mm]unge (encode|decode) failed"
    r"|No clusters can be reached|Problem talking to (the )?database"
)
_UNCLEAR = re.compile(
    r"Socket timed out|Zero Bytes were|\((send|receive|shutdown) failure\)"
    r"|Unexpected message|Connection (reset|timed)"
    r"|Message (send|receive) failure|Communication \w+ failure|Transport endpoint|Unspecified error"
)
_REFUSED = re.compile(r"Batch job submission failed|sbatch: (error|fatal|unrecognized|invalid|option)")
_JOB_ID = re.compile(r"(\d+)(?:\+\d+|_(\d+)|_\[([^\]%]*)[^\]]*\])?(?:\.(\S+))?")
# Accounting samples a step's memory and I/O this often, so it knows little about a shorter one.
_SAMPLING_SECONDS = 30


class Row(NamedTuple):
    info: JobInfo
    comment: str = ""
    indices: tuple[int, ...] = ()
    """Where one line stands for several elements of an array."""

    def expanded(self) -> list[JobInfo]:
        return [replace(self.info, index=index) for index in self.indices] or [self.info]


def read_submission(reply: str, status: int) -> Answer:
    ids = list(
        re.finditer(
            r"^(?:(\d+)(?:;(\S+))?|Submitted batch job (\d+)(?: on cluster (\S+))?)\s*$", reply, re.MULTILINE
        )
    )
    text = reply.strip()[-4000:]
    if ids and status == 0 and len({found[1] or found[3] for found in ids}) == 1:
        found = ids[-1]
        warnings = [line for line in reply.splitlines() if line.startswith("sbatch:")]
        return Accepted(found[1] or found[3], found[2] or found[4], " ".join(warnings))
    if status in {0, 124, 137} or ids or _UNCLEAR.search(reply):
        return Unclear(text or f"sbatch ended with status {status}, and printed no job id.")
    if _QUOTA.search(reply):
        return Busy(text, quota=True)
    if _BUSY.search(reply):
        return Busy(text, quota="temporarily" in reply or "job record" in reply)
    return Refused(text) if _REFUSED.search(reply) else Unclear(text)


def parse_queue(text: str) -> Iterator[Row]:
    for line in text.split("\n"):
        words = line.split("|", 9)
        if len(words) < 10 or not (job := _JOB_ID.fullmatch(words[0])) or not words[1].isupper():
            continue
        _, native, submit, start, end, user, partition, nodes, reason, rest = words
        comment, _, name = rest.partition("|~|")
        state = _state(native)
        if state is State.PENDING and re.search(r"[Hh]eld", reason):
            state = State.HELD
        waits = state in (State.PENDING, State.HELD)
        info = JobInfo(
            *(job[1], state, int(job[2]) if job[2] else None, name, user, partition, native),
            # A reason lingers after the job has started.
            reason=reason if reason != "None" and (waits or native in {"FAILED", "DEADLINE"}) else None,
            hopeless=waits and bool(_HOPELESS.search(reason)),
            nodes=nodes or None,
            submit_time=_number(submit),
            start_time=None if waits or not nodes else _number(start),
            end_time=_number(end) if state.ended else None,
        )
        if info.reason == "NonZeroExitCode":
            info = replace(info, reason=None)
        if signal := re.match(r"RaisedSignal:(\d+)", reason):
            info = replace(info, exit_code=128 + int(signal[1]) if state.ended else None)
        yield Row(info, comment, expand_ranges(job[3] or ""))


def parse_accounting(text: str, fields: Sequence[str] = ACCOUNTING_FIELDS) -> list[Row]:
    """A row per job, with what its steps add."""
    jobs: dict[str, tuple[dict[str, str], list[dict[str, str]]]] = {}
    for line in text.split("\n"):
        record = dict(zip(fields, line.split("|", len(fields) - 1), strict=False))
        if len(record) < len(fields) or not _JOB_ID.fullmatch(record["JobID"]):
            continue
        job_id, _, step = record["JobID"].partition(".")
        if not step:
            jobs[job_id] = record, []
        elif job_id in jobs:
            jobs[job_id][1].append(record)
    return [_accounting_row(record, steps) for record, steps in jobs.values()]


def _accounting_row(record: dict[str, str], steps: list[dict[str, str]]) -> Row:
    job = _JOB_ID.fullmatch(record["JobID"])
    assert job
    native, _, detail = record["State"].partition(" ")
    state = _state(native)
    reason = f"cancelled by uid {detail.removeprefix('by ')}" if detail else None
    numbered = [step for step in steps if step["JobID"].partition(".")[2][:1].isdecimal()]
    if state in (State.COMPLETED, State.FAILED) and any(step["State"] == "OUT_OF_MEMORY" for step in steps):
        state = State.OUT_OF_MEMORY
    code, _, signal = record.get("ExitCode", "").partition(":")
    exit_code = 128 + int(signal) if _number(signal) and signal != "125" else _number(code)
    if signal == "53":
        reason, exit_code = "SLURM could not open its log file, or launch it on the node", 128 + 53
    notes = tuple(
        (
            logging.WARNING,
            f"Step {step['JobID']} ended as {step['State']} (exit code:signal {step.get('ExitCode')})",
        )
        for step in numbered[:200]
        if step["State"] != "COMPLETED" and _state(step["State"].partition(" ")[0]).ended
    )
    is_final = state.ended and all(step["State"] != "RUNNING" for step in steps)
    nodes = record.get("NodeList")
    info = JobInfo(
        *(job[1], state, int(job[2]) if job[2] else None, record.get("JobName"), record.get("User")),
        *(record.get("Partition"), native, reason),
        exit_code=exit_code if state.ended and (exit_code or state is State.COMPLETED) else None,
        nodes=None if nodes == "None assigned" else nodes,
        submit_time=_number(record.get("Submit", "")),
        start_time=None if nodes == "None assigned" else _number(record.get("Start", "")),
        end_time=_number(record.get("End", "")),
        notes=notes[:10],
        usage=_usage(record, numbered) if is_final else None,
    )
    return Row(info, indices=expand_ranges(job[3] or ""))


def _usage(record: dict[str, str], steps: list[dict[str, str]]) -> dict[str, int | float | str | None]:
    """``steps`` says whether any work ran out of the wrapper's sight."""
    usage: dict[str, int | float | str | None] = {"steps": len(steps)}
    if cpu := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):([\d.]+)", record.get("TotalCPU", "")):
        seconds = sum(
            float(part or 0) * unit for part, unit in zip(cpu.groups(), (86400, 3600, 60, 1), strict=True)
        )
        usage["cpu_ms"] = round(seconds * 1000) or None
    sampled = [step for step in steps if (_number(step.get("ElapsedRaw", "")) or 0) > _SAMPLING_SECONDS]
    if sampled:
        # The totals over all tasks; MaxRSS would be that of the largest task alone.
        usage["peak_rss"] = max(_tres(step.get("TRESUsageInTot", ""), "mem") for step in sampled) or None
        usage["peak_vmem"] = max(_tres(step.get("TRESUsageInTot", ""), "vmem") for step in sampled) or None
        usage["rchar"] = sum(_tres(step.get("TRESUsageInTot", ""), "fs/disk") for step in steps) or None
        usage["wchar"] = sum(_tres(step.get("TRESUsageOutTot", ""), "fs/disk") for step in steps) or None
    return usage


def _tres(text: str, name: str) -> int:
    values = dict(item.partition("=")[::2] for item in text.split(","))
    return parse_slurm_size(values.get(name, ""), bare_unit=1) or 0


def _state(native: str) -> State:
    """Flags such as COMPLETING, and any word that is new, mean that the job has not ended."""
    return _STATES.get(native, State.RUNNING)


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None
