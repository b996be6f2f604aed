"""The operators for Google Cloud. Life Sciences was shut down, so both run on its successor, Cloud Batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, XComArg

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.google import google_libraries
from airflow_hpc_provider.links import CloudConsoleLink
from airflow_hpc_provider.operators.hpc import HpcOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_hpc_provider.operators.pipeline_execution import PipelineExecution


class LifeSciencesOperator(HpcOperator):
    """Run a job in a container on Google Cloud. The arguments are those of ``HpcOperator``."""

    trigger_path = "airflow_hpc_provider.triggers.life_sciences:LifeSciencesTrigger"


class LifeSciencesRunPipelineOperator(BaseOperator):
    """
    Run a Life Sciences v2beta pipeline, in place of the operator that Airflow's Google provider removed.

    :param body: The body of a ``pipelines.run`` request, in camelCase or snake_case.
    :param location: The region, unless the pipeline's resources allow only others.
    :param project_id: By default, the connection's.
    :param gcp_conn_id: A ``google_cloud_platform`` connection.
    :param api_version: Only ``v2beta``.
    :param impersonation_chain: Service accounts that Airflow acts as.
    :param deferrable: Wait in the triggerer. With ``False`` the task holds its worker slot.
    """

    template_fields: Sequence[str] = (
        "body",
        "location",
        "project_id",
        "gcp_conn_id",
        "api_version",
        "impersonation_chain",
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {"body": "json"}
    operator_extra_links = (CloudConsoleLink(),)
    ui_color = HpcOperator.ui_color

    def __init__(
        self,
        *,
        body: Mapping[str, Any] | XComArg,
        location: str,
        project_id: str | None = None,
        gcp_conn_id: str = "google_cloud_default",
        api_version: str = "v2beta",
        impersonation_chain: str | Sequence[str] | None = None,
        deferrable: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.body = body
        self.location = location
        self.project_id = project_id
        self.gcp_conn_id = gcp_conn_id
        self.api_version = api_version
        self.impersonation_chain = impersonation_chain
        self.deferrable = deferrable
        self._execution: PipelineExecution | None = None

    def _start_execution(self, context: Context) -> PipelineExecution:
        with google_libraries():
            from airflow_hpc_provider.operators.pipeline_execution import PipelineExecution

        self._execution = PipelineExecution(self, context)
        return self._execution

    def execute(self, context: Context) -> dict[str, Any]:
        if self.api_version != "v2beta":
            raise InvalidArgument(
                f"api_version={self.api_version!r} cannot be translated; only 'v2beta' can."
            )
        return self._start_execution(context).start()

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> dict[str, Any]:
        return self._start_execution(context).finish(event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method == "__fail__":
            self._start_execution(context).give_up()
        return super().resume_execution(next_method, next_kwargs, context)

    def on_kill(self) -> None:
        if self._execution:
            self._execution.kill()
