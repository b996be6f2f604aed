"""The hook for any backend; the connection picks which."""

from __future__ import annotations

import asyncio
import json
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_hpc_provider.cluster.backend import ClusterBackend
from airflow_hpc_provider.cluster.schedulers import scheduler_named
from airflow_hpc_provider.cluster.transports import open_transport
from airflow_hpc_provider.exceptions import InvalidArgument, JobNotFound, Unreachable
from airflow_hpc_provider.hooks.arguments import read_spec, worker_files
from airflow_hpc_provider.jobs.layout import digest
from airflow_hpc_provider.jobs.states import JobInfo, State
from airflow_hpc_provider.jobs.units import parse_time
from airflow_hpc_provider.lifecycle.blocking import cancel_job, with_watcher
from airflow_hpc_provider.lifecycle.draft import Surroundings
from airflow_hpc_provider.lifecycle.launch import Launcher
from airflow_hpc_provider.lifecycle.outsider import ref_by_id, whole_job
from airflow_hpc_provider.lifecycle.places import Task
from airflow_hpc_provider.lifecycle.session import Access
from airflow_hpc_provider.lifecycle.submitter import Submitter
from airflow_hpc_provider.lifecycle.task_log import TaskLog

if TYPE_CHECKING:
    from airflow_hpc_provider.jobs.backend import Backend
    from airflow_hpc_provider.lifecycle.watcher import Watcher

GOOGLE = "google"
_GOOGLE_CONNECTION = "google_cloud_platform"
_SUBMIT_SECONDS = 300
_NEEDS_A_TASK = (
    "download_output_data",
    "move_input_data",
    "move_output_data",
    "cache",
    "colocate",
    "array_limit",
)


class HpcHook(BaseHook):
    """
    Submit, look up, list and cancel jobs.

    :param hpc_conn_id: An ``hpc``, ``ssh`` or ``google_cloud_platform`` connection. If it is ``hpc_default``
        and that is not defined, jobs run on this machine. None means this machine in any case.
    :param impersonation_chain: For Google, service accounts to act as.
    """

    conn_name_attr = "hpc_conn_id"
    default_conn_name = "hpc_default"
    conn_type = "hpc"
    hook_name = "HPC cluster"

    scheduler: ClassVar[str | None] = None
    """The only backend that a subclass accepts."""

    def __init__(
        self,
        hpc_conn_id: str | None = default_conn_name,
        impersonation_chain: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.hpc_conn_id = hpc_conn_id
        self.impersonation_chain = impersonation_chain
        self.may_imply_local = True

    def access(self) -> Access:
        """Read the connection. Nothing is contacted yet."""
        connection = self._connection()
        extras = {name: value for name, value in connection.extra_dejson.items() if value not in (None, "")}
        scheduler = self._scheduler_of(connection, extras)
        login = (connection.host, connection.login, connection.password, connection.port)
        key = digest(
            scheduler, *login, json.dumps(extras, sort_keys=True), self.impersonation_chain, length=32
        )
        if scheduler == GOOGLE:
            google_backend = resolve_name("airflow_hpc_provider.hooks.life_sciences:google_backend")
            return Access(key, partial(google_backend, connection, self.impersonation_chain))
        if self.impersonation_chain:
            raise InvalidArgument(
                f"impersonation_chain: only for Google, and this connection is {scheduler}."
            )
        # This names a file on the cluster, so no secret goes into it.
        site = digest(scheduler, connection.host, connection.port, extras.get("setup"))
        return Access(
            key,
            lambda: ClusterBackend(scheduler_named(scheduler), open_transport(*login, extras), extras, site),
            has_password=bool(connection.password),
        )

    def backend(self) -> Backend:
        """Close it when done, as with ``with``."""
        return self.access().open()

    def get_conn(self) -> Backend:
        return self.backend()

    def _connection(self) -> Connection:
        if self.hpc_conn_id is not None:
            try:
                return self.get_connection(self.hpc_conn_id)
            except AirflowNotFoundException:
                if self.scheduler or not self.may_imply_local or self.hpc_conn_id != self.default_conn_name:
                    raise InvalidArgument(
                        f"The connection {self.hpc_conn_id!r} is not defined. Add it under Admin > "
                        "Connections, or name another with hpc_conn_id."
                    ) from None
            self.log.info(
                "The connection %s is not defined, so the job runs on this machine.", self.hpc_conn_id
            )
            self.hpc_conn_id = None
        return Connection(conn_id="local", conn_type=self.conn_type)

    def _scheduler_of(self, connection: Connection, extras: Mapping[str, Any]) -> str:
        named = str(extras.get("scheduler", "")).strip().lower()
        if connection.conn_type == _GOOGLE_CONNECTION:
            named = GOOGLE
        elif connection.conn_type not in (self.conn_type, "ssh", "sftp", "generic", None, ""):
            raise InvalidArgument(
                f"The connection {self.hpc_conn_id!r} is of type {connection.conn_type}; it must be hpc, "
                f"ssh or {_GOOGLE_CONNECTION}."
            )
        if self.scheduler and named not in ("", self.scheduler):
            raise InvalidArgument(
                f"The connection {self.hpc_conn_id!r} is for {named}, not {self.scheduler}. HpcOperator and "
                "HpcHook work with either."
            )
        if connection.host and not (named or self.scheduler):
            raise InvalidArgument(
                f"Set scheduler to slurm, lsf or local in the connection {self.hpc_conn_id!r}."
            )
        return named or self.scheduler or "local"

    def test_connection(self) -> tuple[bool, str]:
        try:
            with self.backend() as backend:
                return True, f"Reached {backend.describe()}"
        except Exception as error:
            return False, str(error)

    def submit(self, **arguments: Any) -> JobInfo:
        """
        Submit a job without waiting for it. The arguments are the operators', less those that need a task
        to finish the work: downloads, moves, ``cache``, ``colocate`` and ``array_limit``.
        """
        if refused := [name for name in _NEEDS_A_TASK if arguments.get(name)]:
            raise InvalidArgument(
                f"{', '.join(refused)}: only an operator can honour this, since it waits for the job."
            )
        key = uuid.uuid4().hex
        task = Task("hooks", "hooks", f"{time.strftime('%Y-%m-%d')}-{key[:8]}", "job", key)
        with self.backend() as backend:
            spec = read_spec(arguments, backend.defaults, os.getcwd())
            if spec.array_size == 0:
                raise InvalidArgument("array is empty, so there is nothing to submit.")
            log = TaskLog(self.log.log, spec.secrets)
            around = Surroundings(task, worker_files(os.getcwd()), _no_task_folder)
            manifest = Launcher(backend, spec, around, log).prepare(None).manifest

            async def submit(watcher: Watcher) -> str:
                submitter = Submitter(watcher, manifest, log)
                try:
                    await asyncio.wait_for(
                        submitter.run(lambda: asyncio.sleep(0), lambda: None), _SUBMIT_SECONDS
                    )
                except TimeoutError:
                    raise Unreachable(
                        f"The job was not accepted in time. {submitter.waiting_for or ''}"
                    ) from None
                if len(submitter.batches) > 1:
                    raise InvalidArgument(
                        "The site's limits split this array into several jobs, which no one id stands "
                        "for, so they were cancelled. Raise array_pack, or use an operator."
                    )
                ref = submitter.batches[0].ref
                is_at_home = ref.cluster in (None, backend.home_cluster)
                return ref.job_id if is_at_home else f"{ref.job_id};{ref.cluster}"

            try:
                job_id = with_watcher(backend, submit)
            except BaseException:
                # The caller will never learn the id, so nothing may run.
                cancel_job(backend, manifest)
                raise
        return JobInfo(
            job_id,
            State.PENDING,
            name=manifest.name,
            job_queue=manifest.job_queue,
            submit_time=manifest.created,
        )

    def get_job(self, job_id: str | int) -> JobInfo:
        """From the queue, or else from accounting. Raises ``JobNotFound`` if neither knows it."""
        ref = ref_by_id(job_id)
        with self.backend() as backend:
            rows = backend.query([ref]).get(ref)
        if rows is None:
            raise Unreachable(
                f"Job {job_id} is not in the queue, and the scheduler's history gave no answer."
            )
        if not rows:
            raise JobNotFound(f"{backend.name} knows no job {job_id}.")
        return whole_job(rows)

    def list_jobs(
        self, since: timedelta | datetime | str = "1d", user: str | None = None, job_queue: str | None = None
    ) -> list[JobInfo]:
        """
        Live jobs and those that have ended lately, ordered by id, with a row for each element of an array.

        :param since: How far back to look for ended jobs: a duration, like ``"12h"``, or a ``datetime``.
        :param user: By default, the connection's own.
        """
        if isinstance(since, datetime):
            since = timedelta(seconds=max(time.time() - since.timestamp(), 1))
        with self.backend() as backend:
            return backend.list_jobs(parse_time("since", since), user, job_queue)

    def cancel(self, job_id: str | int) -> None:
        """A job that has ended already is no error."""
        with self.backend() as backend:
            backend.cancel([ref_by_id(job_id)])


def _no_task_folder(name: str) -> str:
    raise InvalidArgument(f"${name} has a value only in an operator.")
