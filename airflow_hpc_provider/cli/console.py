"""What the commands share: results on stdout, all else on stderr, and errors without a traceback."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from datetime import UTC, datetime
from pkgutil import resolve_name

from airflow.cli.simple_table import AirflowConsole
from airflow.cli.utils import redirect_stdout_log_handlers_to_stderr
from airflow.utils.providers_configuration_loader import providers_configuration_loaded
from rich.markup import escape
from sqlalchemy.exc import DBAPIError

from airflow_hpc_provider.exceptions import HpcError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def run(function_path: str, args: Namespace) -> None:
    """Airflow logs to stdout, where one warning would spoil a table. Results go to ``args.stdout``."""
    redirect_stdout_log_handlers_to_stderr()
    args.stdout = sys.stdout
    try:
        with redirect_stdout(sys.stderr):
            providers_configuration_loaded(resolve_name(function_path))(args)
    except BrokenPipeError:
        raise SystemExit(1) from None  # The reader, such as head, has had enough.
    except (HpcError, OSError) as error:
        raise SystemExit(printable(error)) from None
    except DBAPIError as error:
        raise SystemExit(f"Could not read Airflow's database: {error.orig}\nSee: airflow db check") from None


def printable(value: object) -> str:
    """Text from a cluster must not drive the terminal."""
    return _CONTROL.sub("?", str(value))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def timestamp(epoch_seconds: float | None) -> str | None:
    return datetime.fromtimestamp(int(epoch_seconds), UTC).isoformat() if epoch_seconds else None


def show(rows: Sequence[Mapping[str, object]], args: Namespace) -> None:
    with redirect_stdout(args.stdout):
        console = AirflowConsole(emoji=False)
        if args.output in ("json", "yaml"):
            # Airflow's own print_as would turn numbers and flags into text.
            getattr(console, f"print_as_{args.output}")(rows)
        else:
            markup = escape if args.output == "table" else str
            cells = [{name: markup(_cell(value)) for name, value in row.items()} for row in rows]
            console.print_as(cells, args.output)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else printable(value)
