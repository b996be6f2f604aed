"""A failure in words: the cause, the evidence and what to try."""

from __future__ import annotations

import signal

from airflow_hpc_provider.jobs.manifest import Group
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.jobs.verdicts import Verdict
from airflow_hpc_provider.trace.formats import format_duration, format_memory

_WHAT_HAPPENED = {
    State.FAILED: "failed",
    State.OUT_OF_MEMORY: "ran out of memory",
    State.TIME_LIMIT: "reached its time limit",
    State.CANCELLED: "was cancelled",
    State.PREEMPTED: "was preempted",
    State.NODE_FAILURE: "ended in a node failure",
    State.STAGING_FAILED: "failed in staging",
    State.LOST: "was lost",
}
_WHAT_TO_TRY = {
    State.FAILED: "Read the job's output in the task's log, or in its folder.",
    State.OUT_OF_MEMORY: "Raise memory, or give a ladder such as memory=['16G', '32G'] with retries.",
    State.TIME_LIMIT: "Raise time_limit, or give a ladder such as time_limit=['2h', '8h'] with retries.",
    State.CANCELLED: "Clear the task to run it again.",
    State.PREEMPTED: "Set retries, let the job be requeued, or choose a queue that does not preempt.",
    State.NODE_FAILURE: "The job itself may be sound: set retries, or clear the task.",
    State.STAGING_FAILED: "Check the path against what the job does, then permissions and free space.",
    State.LOST: "Check that work_dir is shared with the nodes and has free space: airflow hpc check CONN_ID",
}
_EXIT_CODE_HINTS = {
    126: "A program could not be executed: check its permissions and its first line.",
    127: "A command was not found: check PATH on the nodes, or load it with modules= or pre_exec=.",
    137: "SIGKILL often means a memory limit that the scheduler did not report: try more memory.",
    141: "A pipe's reader, such as head, ended before its writer. If that is meant, begin the script with "
    "'set +o pipefail'.",
}
STDERR_LINES = 20


def headline(subject: str, verdict: Verdict, node: str | None, group: Group) -> str:
    """Like "job 812 ran out of memory on n14 (limit 16 GB)"."""
    text = f"{subject} {_WHAT_HAPPENED[verdict.state]}"
    if verdict.state is State.FAILED and verdict.exit_code:
        text += f" with exit code {verdict.exit_code}"
        if verdict.exit_code - 128 in set(signal.Signals):
            text += f" (128 + {signal.Signals(verdict.exit_code - 128).name})"
    if node:
        text += f" on {node}"
    if verdict.state is State.OUT_OF_MEMORY and group.memory:
        text += f" (limit {format_memory(group.memory)})"
    if verdict.state is State.TIME_LIMIT and group.time_limit:
        text += f" (limit {format_duration(group.time_limit * 1000)})"
    return f"{text}: {verdict.reason}" if verdict.reason else text


def explain(
    first_line: str, verdict: Verdict, evidence: dict[str, str], folder: str, advice: str | None = None
) -> str:
    lines = [first_line]
    if verdict.state is not State.FAILED and verdict.exit_code is not None:
        lines.append(f"Exit code: {verdict.exit_code}")
    for title, text in evidence.items():
        if text.strip():
            lines += [f"{title}:", *(f"  {line}" for line in text.split("\n")[-STDERR_LINES:])]
    hint = (advice or _EXIT_CODE_HINTS.get(verdict.exit_code or 0)) if verdict.state is State.FAILED else None
    return "\n".join([*lines, f"Folder: {folder}", f"What to try: {hint or _WHAT_TO_TRY[verdict.state]}"])
