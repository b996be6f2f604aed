"""For the commands that take a connection."""

from __future__ import annotations

from argparse import Namespace
from pkgutil import resolve_name

from airflow.utils.cli import action_cli

from airflow_hpc_provider.cli.console import Command, command
from airflow_hpc_provider.hooks.hpc import HpcHook

WITHOUT_A_TASK = "hooks"
"""The deployment of a job that a hook or ``check`` submitted."""


def connection_command(function: Command) -> Command:
    """Airflow's decorator gives access to the connections in its database, and writes the audit log."""
    audited: Command = action_cli(function)
    return command(audited)


def hook_of(args: Namespace) -> HpcHook:
    name = args.scheduler or "hpc"
    hook: HpcHook = resolve_name(f"airflow_hpc_provider.hooks.{name}:{name.title()}Hook")(args.conn_id)
    return hook
