"""What the commands share: results on stdout, all else on stderr, and errors without a traceback."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import wraps

from airflow.cli.simple_table import AirflowConsole
from airflow.cli.utils import redirect_stdout_log_handlers_to_stderr
from airflow.utils.providers_configuration_loader import providers_configuration_loaded
from rich.markup import escape
from sqlalchemy.exc import DBAPIError

from airflow_hpc_provider.exceptions import HpcError

Command = Callable[[Namespace], None]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def command(function: Command) -> Command:
    @wraps(function)
    def run(args: Namespace) -> None:
        redirect_stdout_log_handlers_to_stderr()
        try:
            function(args)
        except (HpcError, OSError) as error:
            raise SystemExit(printable(error)) from None
        except DBAPIError as error:
            raise SystemExit(
                f"Could not read Airflow's database: {error.orig}\nSee: airflow db check"
            ) from None

    return providers_configuration_loaded(run)


def printable(value: object) -> str:
    """Text from a cluster must not drive the terminal."""
    return _CONTROL.sub("?", str(value))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def timestamp(epoch_seconds: float | None) -> str | None:
    return datetime.fromtimestamp(int(epoch_seconds), UTC).isoformat() if epoch_seconds else None


def show(rows: Sequence[Mapping[str, object]], output: str) -> None:
    console = AirflowConsole(emoji=False)
    if output in ("json", "yaml"):
        # Airflow's own print_as would turn numbers and flags into text.
        getattr(console, f"print_as_{output}")(rows)
    else:
        markup = escape if output == "table" else str
        console.print_as(
            [{name: markup(_cell(value)) for name, value in row.items()} for row in rows], output
        )


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else printable(value)
