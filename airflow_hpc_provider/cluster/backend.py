"""The backend for every scheduler that is driven from a shell."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from airflow_hpc_provider.cluster.files import ClusterFiles
from airflow_hpc_provider.cluster.schedulers.base import COMMAND_SECONDS, Dialogue, Reply, Result, Scheduler
from airflow_hpc_provider.cluster.shell import ShellPool
from airflow_hpc_provider.cluster.transports.base import Transport
from airflow_hpc_provider.exceptions import CannotRun, InvalidArgument, RemoteError
from airflow_hpc_provider.jobs import layout
from airflow_hpc_provider.jobs.attempts import SUBMIT_SECONDS
from airflow_hpc_provider.jobs.backend import Batch
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.request import Plan, Request
from airflow_hpc_provider.jobs.settings import parse_defaults, parse_seconds
from airflow_hpc_provider.jobs.shell import join, quote
from airflow_hpc_provider.jobs.states import Answer, JobInfo, JobRef, Refused

_SITE_FACTS_SECONDS = 86400
_NOT_FOUND = re.compile(
    r"(?:failed to run command .|: )(\w+).?: (?:No such file or directory|command not found)"
)


class ClusterBackend(ClusterFiles):
    def __init__(
        self, scheduler: type[Scheduler], transport: Transport, settings: Mapping[str, Any], key: str
    ) -> None:
        """``key`` changes whenever the connection does."""
        super().__init__(transport, str(settings.get("work_dir", "~/airflow-hpc")))
        self.name = scheduler.name
        self.defaults = parse_defaults(settings)
        self.poll_interval = parse_seconds(settings, "poll_interval", 60)
        self.file_delay = parse_seconds(settings, "file_delay", scheduler.file_delay)
        self._scheduler_type, self._settings, self._key = scheduler, settings, key
        setup = settings.get("setup", "")
        setup = setup if isinstance(setup, str) else "\n".join(setup)
        preamble = f"eval {quote(setup.replace(chr(13), ''))} >&2 </dev/null; set +eu +o pipefail\n"
        self._commands = ShellPool(partial(self._start, login=True), preamble, size=3)

    @cached_property
    def _scheduler(self) -> Scheduler:
        return self._scheduler_type({**self._settings, "work_dir": self.work_dir})

    def _converse(self, dialogue: Dialogue[Result]) -> Result:
        try:
            script = next(dialogue)
            while True:
                # Not in the preamble, from where a job would inherit it.
                script = f"export LANGUAGE=C\n{script}"
                stdout, stderr, status = self._commands.run(script, 2 * COMMAND_SECONDS + 20)
                if status == 127 and (hint := self._missing_command(stderr)):
                    raise CannotRun(hint)
                script = dialogue.send(Reply(stdout.decode(errors="replace"), stderr, status))
        except StopIteration as finished:
            result: Result = finished.value
            return result

    def _missing_command(self, text: str) -> str | None:
        found = _NOT_FOUND.search(text)
        return found and self._not_on_path(found[1])

    def _not_on_path(self, command: str) -> str:
        return (
            f"{command} was not found on the login shell's PATH. Check that this host runs {self.name}, "
            "or add the lines that make it available, such as 'module load ...', to the connection's setup."
        )

    def plan(self, request: Request) -> Plan:
        if request.cloud:
            raise InvalidArgument(
                f"{', '.join(request.cloud)}: only for Google, and this connection is {self.name}."
            )
        plan = self._scheduler.plan(request, self._site if self._scheduler.needs_site(request) else {})
        return replace(
            plan,
            submission=f"cd -- {quote(request.workdir or request.folder.path)} || exit\n{plan.submission}",
        )

    @cached_property
    def _site(self) -> dict[str, Any]:
        """Kept on the cluster, since every task is a new process."""
        path = layout.site_file(self.work_dir, self._key)
        kept = json.loads(self.read_texts([path])[0] or '{"time": 0}')
        if time.time() - kept["time"] > _SITE_FACTS_SECONDS:
            kept = {"time": time.time(), "facts": self._converse(self._scheduler.inspect_site())}
            with suppress(RemoteError):
                self.write_texts({path: json.dumps(kept)})
        return dict(kept["facts"])

    def submit(self, folder: JobFolder, batch: Batch) -> None:
        # A process group of its own, so that the submission outlives this shell.
        script = f"set -m; bash {join([folder.submitter, *map(str, batch)])} >/dev/null & wait $!"
        reply = self._commands.run(script, SUBMIT_SECONDS + 30)
        if reply.status and not self.read_texts([folder.attempt(batch.number)])[0]:
            raise RemoteError(f"Could not record a submission in {folder.attempts}: {reply.stderr.strip()}")

    def read_answer(self, reply: str, status: int) -> Answer:
        if status == 127:
            # The shell speaks the account's language here.
            return Refused(self._missing_command(reply) or f"{reply.strip()}\n{self._not_on_path('It')}")
        return self._scheduler_type(self._settings).read_answer(reply, status)

    def query(self, jobs: Sequence[JobRef]) -> dict[JobRef, list[JobInfo]]:
        return self._converse(self._scheduler.query(jobs))

    def find(self, job: JobRef) -> list[str]:
        return self._converse(self._scheduler.find(job))

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        self._converse(self._scheduler.cancel(jobs))

    def list_jobs(self, since: int, user: str | None, job_queue: str | None) -> list[JobInfo]:
        return self._converse(self._scheduler.list_jobs(since, user, job_queue))

    def describe(self) -> str:
        return self._converse(self._scheduler.describe())
