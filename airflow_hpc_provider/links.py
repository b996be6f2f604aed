"""Extra links for a task's details page. Operators import this module, so it stays light."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode
from uuid import UUID

from airflow.sdk import BaseOperatorLink
from airflow.sdk.configuration import conf
from airflow.sdk.execution_time.xcom import XCom

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator
    from airflow.sdk.types import TaskInstanceKey

TASK_TAB = "hpc"
RUN_TAB = "hpc-jobs"


def base_url() -> str:
    """With no slash at the end. Empty where none is set, so that links stay on the host in use."""
    return str(conf.get("api", "base_url", fallback="") or "").rstrip("/")


def task_tab_path(
    dag_id: str, run_id: str, task_id: str, map_index: int, region_id: UUID | None, region_index: int
) -> str:
    dag, run, task = (quote(part, safe="") for part in (dag_id, run_id, task_id))
    mapped = f"/mapped/{map_index}" if map_index >= 0 else ""
    path = f"/dags/{dag}/runs/{run}/tasks/{task}{mapped}/plugin/{TASK_TAB}"
    # Only the region tells the iterations of a loop apart.
    if region_id and region_id.int:
        return f"{path}?{urlencode({'region_id': region_id, 'region_index': region_index})}"
    return path


class HpcLink(BaseOperatorLink):
    """Opens the task's HPC tab."""

    name = "HPC job"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        return base_url() + task_tab_path(
            ti_key.dag_id,
            ti_key.run_id,
            ti_key.task_id,
            -1 if ti_key.map_index is None else ti_key.map_index,
            getattr(ti_key, "region_id", None),
            getattr(ti_key, "region_index", -1),
        )


class CloudConsoleLink(BaseOperatorLink):
    """Opens the job in the cloud console. Airflow shows no button for a job that has no such page."""

    name = "Cloud console"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        details = XCom.get_value(ti_key=ti_key, key="job_details")
        return str(details.get("url") or "") if isinstance(details, dict) else ""
