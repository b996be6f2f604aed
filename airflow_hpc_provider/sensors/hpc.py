"""Waiting for a job that was submitted elsewhere."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator
from airflow.sdk.exceptions import AirflowSensorTimeout, AirflowSkipException

from airflow_hpc_provider.exceptions import JobFailed, JobNotFound
from airflow_hpc_provider.jobs.states import State

if TYPE_CHECKING:
    from airflow.sdk import Context


class HpcJobSensor(BaseSensorOperator):
    """
    Wait until a job has ended, and fail unless it completed. The job is never cancelled.

    :param job_id: The scheduler's id. An array has ended once all its elements have.
    :param hpc_conn_id: The connection, whose ``poll_interval`` applies instead of ``poke_interval``.
    :param deferrable: Wait in the triggerer.
    """

    template_fields: Sequence[str] = ("job_id", "hpc_conn_id")
    ui_color = "#d5e8f7"

    def __init__(
        self, *, job_id: str | int, hpc_conn_id: str = "hpc_default", deferrable: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.job_id = job_id
        self.hpc_conn_id = hpc_conn_id
        self.deferrable = deferrable

    def execute(self, context: Context) -> Any:
        trigger_class = resolve_name("airflow_hpc_provider.triggers.hpc:HpcJobTrigger")
        hook = trigger_class.hook_class(self.hpc_conn_id)
        hook.access()
        patience = min(timedelta(seconds=self.timeout), self.execution_timeout or timedelta.max)
        deadline = (context["ti"].start_date + patience).timestamp()
        trigger = trigger_class(hpc_conn_id=hook.hpc_conn_id, job_id=str(self.job_id), deadline=deadline)
        if self.deferrable:
            self.defer(trigger=trigger, method_name="execute_complete")
        return self.execute_complete(context, asyncio.run(trigger.follow()))

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> str:
        try:
            return self._conclude(context, event)
        except (AirflowSensorTimeout, JobFailed, JobNotFound) as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(str(error)) from error
            raise

    def _conclude(self, context: Context, event: Mapping[str, Any]) -> str:
        if event.get("timed_out"):
            raise AirflowSensorTimeout(f"Job {self.job_id} has not ended in time. It was not cancelled.")
        if "error" in event:
            raise JobNotFound(event["error"])
        job = event["job"]
        values = {name: job[name] for name in ("job_id", "name", "state", "reason", "exit_code")}
        context["ti"].xcom_push("job", {"backend": event["backend"], "workdir": None, **values})
        if job["state"] != State.COMPLETED:
            code = "" if job["exit_code"] is None else f" with exit code {job['exit_code']}"
            reason = f": {job['reason']}" if job["reason"] else ""
            raise JobFailed(
                f"job {self.job_id} ended as {job['state']}{code}{reason}", job["state"], job["exit_code"]
            )
        return str(self.job_id)
