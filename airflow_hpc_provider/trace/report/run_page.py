"""Turns jobs into the figures, plots and table of the run page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from airflow_hpc_provider.trace.formats import format_duration, format_memory
from airflow_hpc_provider.trace.report.rendering import format_cores, format_state, render
from airflow_hpc_provider.trace.sizing import suggest
from airflow_hpc_provider.trace.summary import (
    CACHED,
    CoreHours,
    Job,
    TaskSummary,
    Usage,
    spread,
    summarise_tasks,
    tone_of,
)
from airflow_hpc_provider.trace.writing import format_table

MOST_PLOTTED_TASKS = 40

_TONES = ("completed", "cached", "running", "waiting", "stopped", "failed")
_PLAIN_COLUMNS = (
    "name",
    "job_id",
    "state",
    "note",
    "exit_code",
    "attempt",
    "node",
    "submit",
    "start",
    "link",
)
_FORMATTED_COLUMNS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("waited", "ran", "time_limit"), format_duration),
    **dict.fromkeys(("cores", "cpus"), format_cores),
    **dict.fromkeys(("peak_memory", "memory", "read", "written"), format_memory),
}
_PLOTS: dict[str, Callable[[Any], str]] = {
    "cpu": format_cores,
    "memory": format_memory,
    "time": format_duration,
    "read": format_memory,
    "written": format_memory,
}


class Served(NamedTuple):
    """Where a page that a server sends finds the rest. Without it, the page holds everything."""

    static_url: str
    trace_url: str = ""
    is_live: bool = False
    filled_url: str = ""
    """Set where the page is sent without its jobs, and fetches itself again from there."""


def render_run(
    jobs: Sequence[Job],
    title: str,
    subtitle: str = "",
    served: Served | None = None,
    notes: Sequence[str] = (),
) -> bytes:
    """The page as UTF-8."""
    tasks = summarise_tasks(jobs)
    measured = sorted((task for task in tasks if task.is_measured), key=lambda task: -task.core_hours.total)
    costliest = {task.name for task in measured[:MOST_PLOTTED_TASKS]}
    tones = sum((task.tones for task in tasks), Counter[str]())
    ordered = [job for task in tasks for job in task.jobs]
    return render(
        "run.html",
        title=title,
        subtitle=subtitle,
        served=served,
        notes=notes,
        # Each refresh costs the server in proportion to the jobs.
        refresh_seconds=5 + len(jobs) // 200 if served and served.is_live else 0,
        jobs=jobs,
        tasks=[(task, suggest(task.jobs)) for task in tasks],
        plotted=len(costliest),
        measured=len(measured),
        tones=[(tone, tones[tone]) for tone in _TONES if tones[tone]],
        hours=CoreHours(*map(sum, zip(*(task.core_hours for task in tasks), strict=True))),
        knows_requests=any(job.cpus for job in jobs),
        waited=spread([job.waited for job in jobs if job.state != CACHED]),
        span=_span(jobs),
        data={
            "jobs": _columns(ordered),
            "states": {state: [format_state(state), tone_of(state)] for state in {job.state for job in jobs}},
            "tasks": [[task.name, len(task.jobs)] for task in tasks],
            "plots": [_plot_row(task) for task in tasks if task.name in costliest],
            "trace": None if served else format_table([job.trace for job in jobs]),
        },
    )


def _span(jobs: Sequence[Job]) -> tuple[int, int] | None:
    """When the first job was submitted, and the time from then until the last one ended."""
    bars = [
        (job.submit, job.submit + (job.waited or 0) + (job.ran or 0))
        for job in jobs
        if job.submit and job.state != CACHED
    ]
    if not bars:
        return None
    first = min(begin for begin, _ in bars)
    return first, max(end for _, end in bars) - first


def _columns(jobs: Sequence[Job]) -> dict[str, Any]:
    """By column, which is half the size of a list of objects. Values are for sorting, text for showing."""
    values = {name: [getattr(job, name) for job in jobs] for name in (*_PLAIN_COLUMNS, *_FORMATTED_COLUMNS)}
    text = {}
    for name, formatter in _FORMATTED_COLUMNS.items():
        distinct = {value: formatter(value) for value in set(values[name])}
        text[name] = [distinct[value] for value in values[name]]
    return {"values": values, "text": text}


def _plot_row(task: TaskSummary) -> dict[str, Any]:
    return {
        "name": task.name,
        **{name: _plot_cell(getattr(task, name), text) for name, text in _PLOTS.items()},
    }


def _plot_cell(usage: Usage, text: Callable[[float], str]) -> dict[str, Any] | None:
    used, requested, share = usage
    if not used:
        return None
    label, hover = text(used.median), [text(used.median)]
    if used.lowest != used.highest:
        hover = [
            f"Median {text(used.median)}, mean {text(used.mean)}",
            f"Quartiles {text(used.lower_quartile)} to {text(used.upper_quartile)}",
            f"Range {text(used.lowest)} to {text(used.highest)}",
        ]
    if requested:
        asked = " to ".join(dict.fromkeys([text(requested.lowest), text(requested.highest)]))
        label += f" of {'≤ ' if requested.lowest < requested.highest else ''}{text(requested.highest)}"
        hover.append(f"Requested {asked}")
    return {
        "used": [used.lowest, used.median, used.highest],
        "share": share and [share.lowest, share.median, share.highest],
        "requested": requested and requested.highest,
        "label": label,
        "hover": hover,
    }
