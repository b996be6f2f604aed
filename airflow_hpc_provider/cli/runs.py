"""``trace`` and ``report``: what a run's jobs used."""

from __future__ import annotations

import time
from argparse import Namespace
from pathlib import Path

from airflow.utils.cli import action_cli

from airflow_hpc_provider.cli.console import note
from airflow_hpc_provider.cli.stored import fetch_stored
from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.trace import read_trace
from airflow_hpc_provider.trace.report import render_run
from airflow_hpc_provider.trace.summary import Job
from airflow_hpc_provider.trace.writing import format_table
from airflow_hpc_provider.ui.store import Run, read_run
from airflow_hpc_provider.ui.tries import every_job


def trace(args: Namespace) -> None:
    jobs, _ = _jobs_of_run(args.dag_id, args)
    table = format_table([job.trace for job in jobs], args.fields, args.raw, timezone=args.timezone)
    args.stdout.buffer.write(table.encode())  # UTF-8 in any locale, as read_trace expects.


def report(args: Namespace) -> None:
    source, output = Path(args.source), Path(args.output)
    if args.run_id:
        jobs, notes = _jobs_of_run(args.source, args)
        page = render_run(jobs, args.source, args.run_id, notes=notes)
    elif not source.exists():
        raise InvalidArgument(f"There is no file {source}. For a DAG, give the run's id after the DAG's.")
    elif output.exists() and output.samefile(source):
        raise InvalidArgument(f"The report would overwrite the trace file {source}. Choose another --output.")
    else:
        jobs = [Job.of_trace(record) for record in read_trace(source, timezone=args.timezone)]
        page = render_run(jobs, source.name)
    output.write_bytes(page)
    note(f"Wrote {output}. Jobs in it: {len(jobs):,}")


@action_cli  # type: ignore[untyped-decorator]
def fetch_xcoms(_: Namespace, run: Run) -> None:
    """A command of its own to Airflow, since the storage may need a connection from its database."""
    fetch_stored(run)


def _jobs_of_run(dag_id: str, args: Namespace) -> tuple[list[Job], list[str]]:
    if not (run := read_run(dag_id, args.run_id)):
        raise InvalidArgument(
            f"The DAG {dag_id} has no run {args.run_id}. See: airflow dags list-runs {dag_id}"
        )
    if run.notes:
        fetch_xcoms(args, run)
    jobs = [job for _, job in every_job(run.tries, int(time.time() * 1000))]
    for text in run.notes or ([] if jobs else ["The run has no HPC jobs."]):
        note(text)
    return jobs, run.notes
