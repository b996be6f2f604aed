"""One visit of a ``LifeSciencesRunPipelineOperator`` task to a worker: before it defers, or after."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_hpc_provider.exceptions import HpcError, JobFailed
from airflow_hpc_provider.google import NOTICE
from airflow_hpc_provider.google.arguments import CloudArguments
from airflow_hpc_provider.google.definitions import Json, job_id_for
from airflow_hpc_provider.google.pipeline_runs import PipelineRun, adopt, read_operation, submit
from airflow_hpc_provider.google.pipeline_schema import parse_body
from airflow_hpc_provider.google.pipelines import Translation, translate
from airflow_hpc_provider.hooks.life_sciences import LifeSciencesHook
from airflow_hpc_provider.jobs.layout import digest
from airflow_hpc_provider.jobs.states import JobRef, State
from airflow_hpc_provider.lifecycle.blocking import despite_outages
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from airflow_hpc_provider.operators.execution import deadline_of, was_ended_by_hand
from airflow_hpc_provider.operators.surroundings import surroundings
from airflow_hpc_provider.triggers.life_sciences import LifeSciencesPipelineTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_hpc_provider.google.backend import GoogleBackend
    from airflow_hpc_provider.operators.life_sciences import LifeSciencesRunPipelineOperator

_STATE_KEY = "hpc_pipeline"
# Longer than a Batch job can wait and run.
_KEEP_STATE = timedelta(days=60)


class PipelineExecution:
    def __init__(self, operator: LifeSciencesRunPipelineOperator, context: Context) -> None:
        self._operator, self._context = operator, context
        self._ti: Any = context["ti"]
        self._store = cast("Any", context["task_state_store"])
        self._log = TaskLog(operator.log.log)
        self._access = LifeSciencesHook(operator.gcp_conn_id, operator.impersonation_chain).access()
        self._stored: Any = self._store.get(_STATE_KEY)
        self._run = PipelineRun(*self._stored["run"]) if self._stored else None
        self._killed = False

    def _open(self) -> GoogleBackend:
        return cast("GoogleBackend", despite_outages(self._access.open, self._log))

    def start(self) -> Json:
        operator = self._operator
        translation = translate(parse_body(operator.body), operator.location)
        self._log.info("%s", NOTICE)
        for warning in translation.warnings:
            self._log.warning("%s", warning)
        try:
            with self._open() as backend:
                run = self._launch(backend, translation)
            self._push_job(run, {"state": str(State.PENDING)})
        except Exception:
            self.cancel_unless_retried()
            raise
        trigger = LifeSciencesPipelineTrigger(
            hpc_conn_id=operator.gcp_conn_id,
            impersonation_chain=operator.impersonation_chain,
            job_id=run.job_id,
            cluster=run.cluster,
            owns_job=True,
            deadline=deadline_of(operator.execution_timeout, self._context),
        )
        if operator.deferrable:
            if was_ended_by_hand(self._ti):
                self.kill()
            operator.defer(trigger=trigger, method_name="execute_complete")
        return self.finish(asyncio.run(trigger.follow()))

    def _launch(self, backend: GoogleBackend, translation: Translation) -> PipelineRun:
        task, earlier, run = surroundings(self._context, None).task, self._run, None
        # max_tries stays the same on a retry, and rises on every clear.
        if earlier and self._stored["max_tries"] == self._ti.max_tries:
            run = despite_outages(lambda: adopt(backend.service, earlier), self._log)
        if run and run.accepted:
            self._log.info("Adopting job %s of an earlier try", run.job_id)
            return run
        if run is None:
            place = CloudArguments(self._operator.project_id or "", translation.region).place(backend.project)
            token = digest(task.try_id, task.try_number)
            run = PipelineRun(job_id_for(task.task_id, token), str(place), token)
        self._remember(run)
        task_key = digest(task.deployment, task.dag_id, task.run_id, task.task_id, task.instance, length=32)
        places = {run.place, (earlier or run).place}

        def submit_unless_killed() -> None:
            if not self._killed:
                submit(backend.service, run, translation.job, task_key, places)

        despite_outages(submit_unless_killed, self._log)
        if self._killed:
            # The kill may have come before the job existed.
            self.kill()
            raise HpcError("The task was killed while its job was being submitted.")
        self._remember(run._replace(accepted=True))
        self._log.info("Submitted google job %s: %s", run.job_id, run.place.console_url(run.job_id))
        return run

    def _remember(self, run: PipelineRun) -> None:
        self._run = run
        self._store.set(
            _STATE_KEY, {"run": list(run), "max_tries": self._ti.max_tries}, retention=_KEEP_STATE
        )

    def finish(self, event: Mapping[str, Any]) -> Json:
        run = self._run
        assert run
        if event.get("timed_out"):
            self.kill()
            self._push_job(run, {"state": str(State.CANCELLED), "reason": "execution_timeout"})
            raise AirflowTaskTimeout(
                f"The task ran past its execution_timeout of {self._operator.execution_timeout}."
            )
        if "error" in event:
            self.cancel_unless_retried()
            self._push_job(run, {"state": str(State.LOST), "reason": event["error"]})
            raise JobFailed(event["error"], State.LOST)
        job = event["job"]
        self._push_job(run, job)
        if job["state"] != State.COMPLETED:
            cause = f": {job['reason']}" if job["reason"] else "."
            raise JobFailed(
                f"job {run.job_id} ended as {job['state']}{cause}\n"
                f"The actions' output is under Logs at {run.place.console_url(run.job_id)}",
                job["state"],
                job["exit_code"],
            )
        request = parse_body(self._operator.body)
        with self._open() as backend:
            operation = despite_outages(lambda: read_operation(backend.service, run, request), self._log)
        return cast("Json", redact(operation, max_depth=10))

    def _push_job(self, run: PipelineRun, job: Mapping[str, Any]) -> None:
        ending = {name: job.get(name) for name in ("state", "reason", "exit_code")}
        self._ti.xcom_push(
            "job", {"backend": "google", "job_id": run.job_id, "name": run.job_id, "workdir": None, **ending}
        )
        times = {"submit": "submit_time", "start": "start_time", "complete": "end_time"}
        details = {
            **dict.fromkeys(("queue", "cpus", "ranks", "memory", "time", "progress")),
            **{name: job.get(field) and job[field] * 1000 for name, field in times.items()},
            "conn_id": self._operator.gcp_conn_id,
            "node": job.get("nodes"),
            "message": job.get("reason"),
            "url": run.place.console_url(run.job_id),
        }
        self._ti.xcom_push("job_details", details)

    def cancel_unless_retried(self) -> None:
        """A retry adopts the job. Without one, nobody would ever collect it."""
        if self._ti.try_number > self._ti.max_tries:
            self.kill()

    def kill(self) -> None:
        """May run in a signal handler, so it uses a client of its own and asks Airflow nothing."""
        self._killed = True
        if not (run := self._run):
            return

        def cancel() -> None:
            with self._access.open() as backend:
                backend.cancel([JobRef(run.job_id, cluster=run.cluster)])

        try:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(despite_outages, cancel, TaskLog(SILENT), 30).result()
        except HpcError as error:
            self._log.warning("Could not cancel job %s, which may still be billing: %s", run.job_id, error)
