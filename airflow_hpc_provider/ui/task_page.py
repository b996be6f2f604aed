"""The page of one task instance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from airflow_hpc_provider.trace.formats import format_duration, format_memory
from airflow_hpc_provider.trace.record import TraceRecord
from airflow_hpc_provider.trace.report import Served
from airflow_hpc_provider.trace.report.rendering import format_cores, render
from airflow_hpc_provider.trace.sizing import suggest
from airflow_hpc_provider.trace.summary import spread
from airflow_hpc_provider.ui.tries import Try, every_job, mappings_in

MOST_STAGED_FILES = 200
REFRESH_SECONDS = 3

_TEMPLATES = Path(__file__).parent / "templates"


class Meter(NamedTuple):
    name: str
    used: str
    requested: str | None
    share: float | None
    """A percentage."""
    is_exceeded: bool


def render_task(
    tries: Sequence[Try],
    chosen: Try | None,
    *,
    now: int,
    served: Served,
    link: Callable[[Try], str],
    back: str | None,
    notes: Sequence[str],
) -> bytes:
    """Show ``chosen``, or else the last try that had a job, which matters most while a retry waits."""
    with_jobs = [one for one in tries if one.has_job]
    shown = chosen or (with_jobs or tries)[-1]
    is_live = served.is_live and any(one.is_current and not one.is_finished for one in tries)
    values: dict[str, Any] = {"job": None}
    if shown.has_job:
        values = _job_values(shown, [one for one in tries if one.region == shown.region], now)
    return render(
        "task.html",
        _TEMPLATES,
        title=shown.task_id,
        served=served,
        refresh_seconds=REFRESH_SECONDS if is_live else 0,
        shown=shown,
        choices=[(one, link(one)) for one in with_jobs],
        is_loop=len({one.region for one in with_jobs}) > 1 and shown.map_index < 0,
        back=back,
        notes=notes,
        **values,
    )


def _job_values(shown: Try, tries: Sequence[Try], now: int) -> dict[str, Any]:
    job, elements = shown.whole_job(now), shown.jobs(now)
    details, staging = shown.mapping("job_details"), shown.mapping("staging")
    record = TraceRecord(shown.mapping("trace"))
    is_unsplit_array = shown.progress and not shown.records("traces")
    return {
        "job": job,
        "reported": shown.mapping("job"),
        "details": details,
        "progress": shown.progress,
        "failures": shown.failures,
        "is_per_element": len(elements) > 1,
        "meters": [
            _meter("CPU cores", [(one.cores, one.cpus) for one in elements], format_cores),
            _meter(
                "Peak memory",
                [(one.peak_memory, one.memory) for one in elements],
                format_memory,
                job.state == "out_of_memory",
            ),
            _meter(
                "Run time",
                [(None, job.time_limit)]
                if is_unsplit_array
                else [(one.ran, one.time_limit) for one in elements],
                format_duration,
                job.state == "time_limit",
            ),
        ],
        "suggested": None if job.is_live else suggest([one for _, one in every_job(tries, now)]),
        "staged": [(side, mappings_in(staging.get(side))) for side in ("inputs", "outputs")],
        "most_staged": MOST_STAGED_FILES,
        "fields": [(name, record.format(name)) for name, value in record.items() if value is not None],
    }


def _meter(
    name: str,
    pairs: Sequence[tuple[float | None, float | None]],
    text: Callable[[float | None], str],
    is_exceeded: bool = False,
) -> Meter:
    """For an array, the element that used most, since one request has to fit them all."""
    used, requested = (found and found.highest for found in map(spread, zip(*pairs, strict=True)))
    share = 100 * used / requested if used is not None and requested else None
    return Meter(name, text(used), text(requested) if requested else None, share, is_exceeded)
