"""An ``HpcOperator`` task on a worker: launching its job, and delivering the results."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg
from airflow.sdk.exceptions import AirflowSkipException
from airflow.sdk.observability import stats

from airflow_hpc_provider.exceptions import HpcError, JobFailed, SubmitRejected, Unreachable
from airflow_hpc_provider.hooks.arguments import read_spec, worker_files
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.jobs.units import parse_flag
from airflow_hpc_provider.jobs.verdicts import Outcome
from airflow_hpc_provider.lifecycle import cache
from airflow_hpc_provider.lifecycle.blocking import despite_outages
from airflow_hpc_provider.lifecycle.delivery import download, finish_moves, gather
from airflow_hpc_provider.lifecycle.launch import Launch, Launcher
from airflow_hpc_provider.lifecycle.report import FAILURES_LISTED, Failure, Status
from airflow_hpc_provider.lifecycle.results import Results, inputs_of, read_results, staging_value
from airflow_hpc_provider.operators.hpc import HpcOperator
from airflow_hpc_provider.operators.rendering import verbatim
from airflow_hpc_provider.operators.surroundings import dag_folder, surroundings
from airflow_hpc_provider.operators.visit import Visit
from airflow_hpc_provider.trace.formats import format_duration, format_memory
from airflow_hpc_provider.xcom import job_values

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_hpc_provider.jobs.backend import Backend
    from airflow_hpc_provider.triggers.hpc import HpcTrigger

STATE_KEY = "hpc_job"


class Execution(Visit):
    def __init__(self, operator: HpcOperator, context: Context) -> None:
        super().__init__(operator, context)
        self._operator = operator
        self._trigger_class: type[HpcTrigger] = resolve_name(operator.trigger_path)
        self._hook = self._trigger_class.hook_class(
            str(operator.hpc_conn_id), getattr(operator, "impersonation_chain", None)
        )

    def start(self) -> Any:
        deferrable = parse_flag("deferrable", self._operator.deferrable)
        self._access = self._hook.access()
        with self._access.open() as backend:
            launcher = self._launcher(backend)
            launch = self._prepare(launcher)
            if launch.cached:
                return self._deliver(backend, launch.cached)
            trigger = self._trigger(launch.manifest)
            self._answer_for(trigger)
            self._remember(STATE_KEY, folder=launch.manifest.path)
            self._submit(backend, launcher, launch)
        return self.finish(self._wait(trigger, deferrable=deferrable))

    def _launcher(self, backend: Backend) -> Launcher:
        operator, context = self._operator, self._context
        spec = read_spec(self._arguments(), backend.defaults, dag_folder(context), operator.function(context))
        self._log.secrets = tuple(spec.secrets)
        if spec.array_size == 0:
            raise AirflowSkipException("array is empty, so there is nothing to run.")
        return Launcher(backend, spec, surroundings(context, spec.colocate), self._log)

    def _prepare(self, launcher: Launcher) -> Launch:
        stored = self._store.get(STATE_KEY)
        previous = JobFolder(stored["folder"]) if self._may_adopt(stored) else None
        launch = despite_outages(lambda: launcher.prepare(previous), self._log)
        if launch.earlier_traces:
            self._ti.xcom_push("earlier_traces", launch.earlier_traces)
        return launch

    def _trigger(self, manifest: Manifest) -> HpcTrigger:
        names = ("dag_id", "run_id", "task_id", "map_index", "try_number")
        return self._trigger_class(
            hpc_conn_id=self._hook.hpc_conn_id,
            impersonation_chain=self._hook.impersonation_chain,
            manifest=manifest.to_json(),
            task={name: getattr(self._ti, name) for name in names},
            deadline=self._deadline,
        )

    def _submit(self, backend: Backend, launcher: Launcher, launch: Launch) -> None:
        manifest = launch.manifest
        if self._killed:
            self.kill()
            raise HpcError("The task was killed before its job was submitted.")
        try:
            launcher.submit(launch)
            self._push_job(backend, manifest, launch.status)
            indices = (index for unit in range(manifest.units) for index in manifest.indices_of(unit))
            inputs = [t for index in indices for t in inputs_of(manifest, launch.details, index)]
            self._ti.xcom_push("staging", staging_value([*launch.details.uploads, *inputs], []))
        except SubmitRejected as rejection:
            self._note_job_ended()
            refused = Status(state=State.FAILED, reason="the submission was refused", message=str(rejection))
            self._push_job(backend, manifest, refused)
            raise
        except Exception:
            self.give_up()
            raise

    def _arguments(self) -> dict[str, Any]:
        operator = self._operator
        arguments = {name: getattr(operator, name) for name in operator.job_arguments}
        # Values from .expand() are not rendered, so paths that one of our jobs made are marked here.
        mapped = getattr(
            getattr(self._context["dag"].task_dict.get(operator.task_id), "expand_input", None), "value", None
        )
        for name, source in mapped.items() if isinstance(mapped, Mapping) else ():
            upstream = (task for task, _ in XComArg.iter_xcom_references(source))
            if name in arguments and any(issubclass(task.operator_class, HpcOperator) for task in upstream):
                arguments[name] = verbatim(arguments[name])
        return arguments

    def finish(self, event: Mapping[str, Any]) -> Any:
        if "outcome" not in event:
            if event.get("timed_out"):
                self._cancel_remembered()
                raise self._timeout
            self.give_up()
            raise HpcError(event["error"])
        self._note_job_ended()
        self._hook.hpc_conn_id, self._hook.may_imply_local = event["hpc_conn_id"], False
        self._access = self._access or self._hook.access()
        manifest = Manifest.from_json(event["manifest"])
        outcome = Outcome.from_json(event["outcome"])
        with self._access.open() as backend:
            known = json.loads(event.get("files", "null"))
            results = despite_outages(lambda: read_results(backend, manifest, outcome, known), self._log)
            try:
                return self._deliver(backend, results)
            except JobFailed as failure:
                if event.get("timed_out") and failure.state == State.CANCELLED:
                    raise self._timeout from None
                raise

    def _deliver(self, backend: Backend, results: Results) -> Any:
        outcome = results.outcome
        failure: HpcError | None = None
        if outcome.rejected:
            failure = SubmitRejected(outcome.message)
        elif outcome.verdict.state is not State.COMPLETED:
            state, reason, exit_code = outcome.verdict
            failure = JobFailed(outcome.message or "", state, exit_code, reason)
        outputs, value, delivered = {}, None, False
        try:
            results = despite_outages(partial(gather, backend, results, self._log), self._log)
            despite_outages(
                lambda: download(backend, worker_files(dag_folder(self._context)), results, self._log),
                self._log,
            )
            delivered = True
            if failure is None:
                outputs = results.named_outputs()
                value = despite_outages(lambda: self._operator.result(backend, results, outputs), self._log)
                if not results.cached:
                    despite_outages(lambda: finish_moves(backend, results, self._log), self._log)
                with suppress(Unreachable):
                    cache.keep(backend, results)
        except HpcError as error:
            if failure:
                self._log.warning("%s", error)
            failure = failure or error
        self._report(backend, results, failure, delivered=delivered)
        if failure:
            raise failure
        for name, paths in outputs.items():
            self._ti.xcom_push(name, paths)
        return value

    def _report(
        self, backend: Backend, results: Results, failure: HpcError | None, *, delivered: bool
    ) -> None:
        ti, verdict = self._ti, results.outcome.verdict
        trace, traces = results.traces()
        if failure:
            trace["error_action"] = "RETRY" if self._will_be_retried else "TERMINATE"
        if failure and verdict.state is State.COMPLETED:
            verdict = verdict._replace(
                state=State(getattr(failure, "state", State.STAGING_FAILED)),
                reason=str(failure).partition("\n")[0],
            )
            trace["status"] = "FAILED"
        failed = [
            Failure(e.index, e.verdict) for e in results.elements if e.verdict.state is not State.COMPLETED
        ]
        status = Status(
            results.outcome.job_id,
            *verdict,
            **{name: trace[name] for name in ("submit", "start", "complete", "queue")},
            node=trace["hostname"],
            message=str(failure) if failure else None,
            done=len(results.elements),
            failed=len(failed),
            failures=failed[:FAILURES_LISTED],
        )
        if failure and status.reason is None:
            status.reason = str(failure).partition("\n")[0]
        self._push_job(backend, results.manifest, status)
        ti.xcom_push("trace", trace)
        if traces is not None:
            ti.xcom_push("traces", traces)
        staging = results.staging()
        if not delivered:
            staging["outputs"] = [output for output in staging["outputs"] if output["action"] != "download"]
        if staging["outputs"] or results.cached or results.details.earlier:
            ti.xcom_push("staging", staging)
        if not results.cached:
            _emit_metrics(trace, status, ti.dag_id, ti.task_id)
        if not failure and not results.cached:
            self._log.info("Job %s completed%s", status.job_id, _summary(trace))

    def _push_job(self, backend: Backend, manifest: Manifest, status: Status) -> None:
        for key, value in job_values(backend, self._hook.hpc_conn_id, manifest, status).items():
            self._ti.xcom_push(key, value)


def _emit_metrics(trace: Mapping[str, Any], status: Status, dag_id: str, task_id: str) -> None:
    tags = {"backend": trace["executor"], "dag_id": dag_id, "task_id": task_id}
    if status.submit and status.start:
        stats.timing("hpc.job.queue_time", max(status.start - status.submit, 0), tags=tags)
    if trace["realtime"] is not None:
        stats.timing("hpc.job.run_time", trace["realtime"], tags=tags)
    if status.state is not State.COMPLETED:
        # Plain StatsD has no tags, so the cause is in the name too.
        stats.incr(f"hpc.job.failures.{status.state}", tags=tags | {"cause": str(status.state)})


def _summary(trace: Mapping[str, Any]) -> str:
    text = "" if trace["realtime"] is None else f" in {format_duration(trace['realtime'])}"
    text += f" on {trace['hostname']}" if trace["hostname"] else ""
    text += f", queue {trace['queue']}" if trace["queue"] else ""
    text += "" if trace["%cpu"] is None else f", {trace['%cpu']:.0f}% CPU"
    return text + (f", peak memory {format_memory(trace['peak_rss'])}" if trace["peak_rss"] else "")
