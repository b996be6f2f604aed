"""``check``: each step from the connection to a finished job, with a fix for the one that fails."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import textwrap
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from airflow_hpc_provider.cli.connection import WITHOUT_A_TASK, connection_command, hook_of
from airflow_hpc_provider.cli.console import note, printable, show
from airflow_hpc_provider.cli.folders import Folder, ask_scheduler
from airflow_hpc_provider.exceptions import AccessDenied, HpcError, SubmitRejected
from airflow_hpc_provider.hooks.arguments import read_spec, worker_files
from airflow_hpc_provider.hooks.hpc import GOOGLE, HpcHook
from airflow_hpc_provider.jobs.backend import Backend
from airflow_hpc_provider.jobs.journal import parse_journal
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.jobs.units import parse_flag, parse_time
from airflow_hpc_provider.jobs.verdicts import Outcome
from airflow_hpc_provider.lifecycle.blocking import cancel_job, with_watcher
from airflow_hpc_provider.lifecycle.draft import Surroundings
from airflow_hpc_provider.lifecycle.follower import Follower
from airflow_hpc_provider.lifecycle.launch import Launcher
from airflow_hpc_provider.lifecycle.outsider import whole_job
from airflow_hpc_provider.lifecycle.places import Task
from airflow_hpc_provider.lifecycle.task_log import TaskLog
from airflow_hpc_provider.lifecycle.watcher import Watcher

_POLL_SECONDS = 5
_FILE_DELAY_SECONDS = 60

_FIXES = {
    "connection": "Correct the connection under Admin > Connections.",
    "host key": "Confirm the fingerprint with the site, then put the key in the connection's host_key.",
    "login": "Check the connection's host, port, user name and key. Then try the same login with ssh from "
    "this machine, as the user that Airflow runs as.",
    "credentials": "Check the connection's key, project and work_dir, and the account's roles.",
    "scheduler": "Check the connection's scheduler. If its commands need a module or a profile, add those "
    "lines to the connection's setup. If the scheduler is down, try again later.",
    "work folder": "Set the connection's work_dir to a folder that this user can write to, with free space.",
    "job": "Correct what the message names. The connection's defaults apply to this job too.",
}
_REFUSED = (
    "Put what this site requires in the connection's defaults, such as "
    '{"account": "lab", "job_queue": "short"}.'
)
_QUEUED = (
    "If the cluster is only busy, run this again with a longer --timeout. Otherwise name an open queue in "
    'the connection\'s defaults, such as {"job_queue": "short"}.'
)
_UNSHARED = (
    "Set the connection's work_dir to a file system that the login node and every compute node can write "
    "to under the same path, such as a project or scratch folder."
)


class Finding(NamedTuple):
    step: str
    result: str
    detail: str
    fix: str | None = None


class StepFailed(Exception):
    def __init__(self, step: str, detail: object, fix: str | None = None) -> None:
        self.finding = Finding(step, "failed", str(detail), fix or _FIXES[step])


@connection_command
def check(args: Namespace) -> None:
    findings = []
    for finding in _findings(hook_of(args), parse_time("--timeout", args.timeout)):
        findings.append(finding)
        if args.output == "table":
            print(_text(finding), file=args.stdout, flush=True)
    if args.output != "table":
        show([finding._asdict() for finding in findings], args)
    if findings[-1].result == "failed":
        raise SystemExit(1)


def _text(finding: Finding) -> str:
    """Not wrapped, since a fix may hold a key to copy."""
    text = finding.detail + (f"\nFix: {finding.fix}" if finding.fix else "")
    heading = f"{finding.result:<9}{finding.step:<15}"
    return printable(heading + textwrap.indent(text, " " * len(heading)).lstrip())


@contextmanager
def _step(name: str) -> Iterator[None]:
    try:
        yield
    except HpcError as error:
        is_host_key = isinstance(error, AccessDenied) and "host key" in str(error).lower()
        fix = _REFUSED if isinstance(error, SubmitRejected) else None
        raise StepFailed("host key" if is_host_key else name, error, fix) from None


def _findings(hook: HpcHook, timeout: int) -> Iterator[Finding]:
    try:
        with _step("connection"):
            backend = hook.backend()
        with backend:
            yield Finding("connection", "ok", f"{hook.hpc_conn_id or 'Not defined, so'} uses {backend.name}")
            with _step("credentials" if backend.name == GOOGLE else "login"):
                backend.list_folders([backend.work_dir])
                yield from _login(hook, backend)
            with _step("scheduler"):
                yield Finding("scheduler", "ok", backend.describe())
            with _step("work folder"):
                probe = f"{backend.work_dir}/.check-{secrets.token_hex(4)}"
                backend.write_texts({probe: "Safe to delete.\n"})
                backend.remove([probe])
                yield Finding("work folder", "ok", f"{backend.work_dir} is writable")
            with _step("job"):
                yield from _job(backend, timeout)
    except StepFailed as failure:
        yield failure.finding


def _login(hook: HpcHook, backend: Backend) -> Iterator[Finding]:
    if backend.name == GOOGLE:
        yield Finding("credentials", "ok", "Accepted")
        return
    connection = hook.get_connection(hook.hpc_conn_id) if hook.hpc_conn_id else None
    if not connection or not connection.host:
        yield Finding("login", "ok", "None is needed, since the connection has no host")
        return
    if parse_flag("no_host_key_check", connection.extra_dejson.get("no_host_key_check") or False):
        risk = "Not checked, so anyone on the network path can pose as the cluster"
        yield Finding("host key", "warning", risk, "Remove no_host_key_check, and run this again.")
    else:
        yield Finding("host key", "ok", "Accepted")
    yield Finding("login", "ok", "@".join(filter(None, [connection.login, connection.host])))


def _job(backend: Backend, timeout: int) -> Iterator[Finding]:
    backend.poll_interval = min(backend.poll_interval, _POLL_SECONDS)
    backend.file_delay = min(backend.file_delay, _FILE_DELAY_SECONDS)
    key, here = secrets.token_hex(4), os.getcwd()
    task = Task(WITHOUT_A_TASK, WITHOUT_A_TASK, f"{time.strftime('%Y-%m-%d')}-{key}", "check", key)
    spec = read_spec({"script": "true", "time_limit": "5m"}, backend.defaults, here)
    log = TaskLog(_progress, spec.secrets)
    manifest = (
        Launcher(backend, spec, Surroundings(task, worker_files(here), str), log).prepare(None).manifest
    )

    async def follow(watcher: Watcher) -> Outcome:
        return await asyncio.wait_for(Follower(watcher, manifest, log).run(), timeout)

    folder = Folder(manifest, None)
    try:
        with suppress(TimeoutError):
            folder.outcome = with_watcher(backend, follow)
        if not folder.outcome:
            ask_scheduler(backend, [folder])
    finally:
        if not folder.outcome:
            cancel_job(backend, manifest)

    journal = parse_journal(backend.read_texts([manifest.folder.journal(0)])[0] or "")
    if not folder.outcome or folder.outcome.verdict.state is not State.COMPLETED:
        raise _diagnose(folder, timeout, has_started=journal.runs > 0)
    node = journal.start.get("node")
    yield Finding("job", "ok", f"Job {folder.outcome.job_id} completed on {node}")
    yield Finding("shared folder", "ok", f"{node} read and wrote {backend.work_dir}")
    _remove(backend, manifest)


def _diagnose(folder: Folder, timeout: int, *, has_started: bool) -> StepFailed:
    outcome, job = folder.outcome, whole_job(folder.rows) if folder.rows else None
    if outcome and outcome.rejected:
        return StepFailed("job", outcome.message, _REFUSED)
    state = outcome.verdict.state if outcome else job.state if job else None
    if not has_started and state in (State.FAILED, State.COMPLETED, State.LOST):
        detail = (
            f"The job ended without writing to {folder.path}, so its node most likely cannot see that folder."
        )
        return StepFailed("shared folder", detail + (f"\n{outcome.message}" if outcome else ""), _UNSHARED)
    if outcome:
        return StepFailed("job", outcome.message)
    if job is None:
        detail = f"The job was not accepted in {timeout} s. See {folder.manifest.folder.attempts}."
        return StepFailed(
            "job", detail, "If the user is at a limit on queued jobs, try again once some have ended."
        )
    reason = f" ({job.reason})" if job.reason else ""
    detail = f"Job {job.job_id} was still {job.state}{reason} after {timeout} s, and has been cancelled."
    is_queued = job.state in (State.PENDING, State.HELD)
    return StepFailed("job", detail, _QUEUED if is_queued else "Run this again with a longer --timeout.")


def _remove(backend: Backend, manifest: Manifest) -> None:
    task = manifest.path.rpartition("/")[0]
    backend.remove([manifest.path, manifest.shared])
    backend.remove_empty([task, task.rpartition("/")[0]])


def _progress(level: int, message: str) -> None:
    if level >= logging.INFO:
        note(f"{'...':<9}{'job':<15}{message}")
