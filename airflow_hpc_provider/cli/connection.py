"""For the commands that take a connection."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from pkgutil import resolve_name

from airflow.utils.cli import action_cli

from airflow_hpc_provider.hooks.hpc import HpcHook

WITHOUT_A_TASK = "hooks"
"""The deployment of a job that a hook or ``check`` submitted."""


Command = Callable[[Namespace], None]

connection_command: Callable[[Command], Command] = action_cli
"""Gives a command access to the connections in Airflow's database, and writes the audit log."""


def hook_of(args: Namespace) -> HpcHook:
    name = args.scheduler or "hpc"
    hook: HpcHook = resolve_name(f"airflow_hpc_provider.hooks.{name}:{name.title()}Hook")(args.conn_id)
    return hook
