"""The commands and their arguments. Every ``airflow`` command imports this, so the rest loads on use."""

from __future__ import annotations

from functools import partial

from airflow.cli.cli_config import ARG_OUTPUT, ActionCommand, Arg, CLICommand, GroupCommand, lazy_load_command

_CONNECTION = Arg(("conn_id",), help="The id of the connection")
_SCHEDULER = Arg(
    ("--scheduler",), choices=("slurm", "lsf"), help="Needed if the connection does not name one"
)
_TIMEZONE = Arg(("--timezone",), default="UTC", help="The time zone of dates in the table (default: UTC)")


def _command(module: str, name: str, summary: str, *args: Arg) -> ActionCommand:
    run = lazy_load_command("airflow_hpc_provider.cli.console.run")
    function = partial(run, f"airflow_hpc_provider.cli.{module}:{name}")
    return ActionCommand(name=name, help=summary, func=function, args=args)


def get_commands() -> list[CLICommand]:
    commands = (
        _command(
            "checking",
            "check",
            "Test a connection, from the login to a tiny real job",
            _CONNECTION,
            _SCHEDULER,
            Arg(("--timeout",), default="3m", help="How long to wait for the job (default: 3m)"),
            ARG_OUTPUT,
        ),
        _command(
            "listing",
            "jobs",
            "List a connection's live jobs, with the task that each belongs to",
            _CONNECTION,
            _SCHEDULER,
            Arg(("--since",), help="Also list the jobs that ended within this time, such as 12h"),
            ARG_OUTPUT,
        ),
        _command(
            "listing",
            "cancel",
            "Cancel jobs by id, or all whose task no longer waits for them",
            _CONNECTION,
            Arg(("job_ids",), nargs="*", metavar="JOB_ID", help="Ids as `airflow hpc jobs` shows them"),
            Arg(("--orphans",), action="store_true", help="Cancel the jobs whose task no longer waits"),
            _SCHEDULER,
            ARG_OUTPUT,
        ),
        _command(
            "cleaning",
            "clean",
            "List the folders and records of old jobs, and delete them if told to",
            _CONNECTION,
            Arg(("--older-than",), required=True, help="The time since a job ended, such as 30d"),
            Arg(("--dag-id",), help="Only this DAG's folders"),
            Arg(
                ("--any-deployment",), action="store_true", help="Also the folders that another Airflow made"
            ),
            Arg(
                ("-y", "--yes"),
                action="store_true",
                help="Delete the folders. Without it, they are only listed",
            ),
            _SCHEDULER,
            ARG_OUTPUT,
        ),
        _command(
            "runs",
            "trace",
            "Print a run's trace table in Nextflow's format, with every try",
            Arg(("dag_id",), help="The id of the DAG"),
            Arg(("run_id",), help="The id of the run"),
            Arg(("--fields",), help="Columns separated by commas, such as name,peak_rss,submit:num, or all"),
            Arg(("--raw",), action="store_true", help="Print bytes and milliseconds, with no units"),
            _TIMEZONE,
        ),
        _command(
            "runs",
            "report",
            "Write the page of a run, or of a Nextflow trace file, as one HTML file",
            Arg(("source",), metavar="DAG_ID|TRACE_FILE", help="The id of the DAG, or a trace file"),
            Arg(("run_id",), nargs="?", help="The id of the run"),
            Arg(("-o", "--output"), required=True, metavar="FILE", help="The file to write"),
            _TIMEZONE,
        ),
    )
    return [GroupCommand(name="hpc", help="Inspect HPC connections, jobs and traces", subcommands=commands)]
