"""A ``LifeSciencesRunPipelineOperator`` task on a worker: submitting its job, and reporting its end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from airflow.sdk._shared.secrets_masker import redact

from airflow_hpc_provider.exceptions import HpcError, JobFailed
from airflow_hpc_provider.google import NOTICE
from airflow_hpc_provider.google.arguments import CloudArguments
from airflow_hpc_provider.google.definitions import Json, job_id_for
from airflow_hpc_provider.google.pipeline_runs import PipelineRun, adopt, read_operation, submit
from airflow_hpc_provider.google.pipeline_schema import parse_body
from airflow_hpc_provider.google.pipelines import Translation, translate
from airflow_hpc_provider.hooks.life_sciences import LifeSciencesHook
from airflow_hpc_provider.jobs.layout import digest
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.lifecycle.blocking import despite_outages
from airflow_hpc_provider.operators.surroundings import surroundings
from airflow_hpc_provider.operators.visit import Visit
from airflow_hpc_provider.triggers.life_sciences import LifeSciencesPipelineTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_hpc_provider.google.backend import GoogleBackend
    from airflow_hpc_provider.operators.life_sciences import LifeSciencesRunPipelineOperator

_STATE_KEY = "hpc_pipeline"


class PipelineExecution(Visit):
    def __init__(self, operator: LifeSciencesRunPipelineOperator, context: Context) -> None:
        super().__init__(operator, context)
        self._operator = operator
        self._hook = LifeSciencesHook(operator.gcp_conn_id, operator.impersonation_chain)

    def _open(self) -> GoogleBackend:
        self._access = self._access or self._hook.access()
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
            self.give_up()
            raise
        return self.finish(self._wait(self._trigger(run), deferrable=operator.deferrable))

    def _trigger(self, run: PipelineRun) -> LifeSciencesPipelineTrigger:
        return LifeSciencesPipelineTrigger(
            hpc_conn_id=self._hook.hpc_conn_id,
            impersonation_chain=self._hook.impersonation_chain,
            job_id=run.job_id,
            cluster=run.cluster,
            owns_job=True,
            deadline=self._deadline,
        )

    def _launch(self, backend: GoogleBackend, translation: Translation) -> PipelineRun:
        task, stored, run = surroundings(self._context, None).task, self._store.get(_STATE_KEY), None
        earlier = PipelineRun(*stored["run"]) if stored else None
        if earlier and self._may_adopt(stored):
            run = despite_outages(lambda: adopt(backend.service, earlier), self._log)
        if run is None:
            place = CloudArguments(self._operator.project_id or "", translation.region).place(backend.project)
            token = digest(task.try_id, task.try_number)
            run = PipelineRun(job_id_for(task.task_id, token), str(place), token)
        self._answer_for(self._trigger(run))
        if run.accepted:
            self._log.info("Adopting job %s of an earlier try", run.job_id)
            return run
        self._remember(_STATE_KEY, run=list(run))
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
        self._remember(_STATE_KEY, run=list(run._replace(accepted=True)))
        self._log.info("Submitted google job %s: %s", run.job_id, run.place.console_url(run.job_id))
        return run

    def finish(self, event: Mapping[str, Any]) -> Json:
        run = PipelineRun(*self._store.get(_STATE_KEY)["run"])
        if event.get("timed_out"):
            self._cancel_remembered()
            self._push_job(run, {"state": str(State.CANCELLED), "reason": "execution_timeout"})
            raise self._timeout
        if "error" in event:
            self.give_up()
            self._push_job(run, {"state": str(State.LOST), "reason": event["error"]})
            raise JobFailed(event["error"], State.LOST)
        self._note_job_ended()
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
