"""Registers the tabs and listeners. Every task process loads plugins, so the web application loads on use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.plugins_manager import AirflowPlugin

from airflow_hpc_provider import orphans
from airflow_hpc_provider.links import RUN_TAB, TASK_TAB

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send


class LazyApp:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from airflow_hpc_provider.ui.app import app

        await app(scope, receive, send)


class HpcPlugin(AirflowPlugin):
    name = "hpc"
    listeners = [orphans]  # noqa: RUF012
    fastapi_apps = [{"name": "HPC", "url_prefix": "/hpc", "app": LazyApp()}]  # noqa: RUF012
    # The addresses are relative, so they also hold where Airflow is served under a path.
    # Run and task ids are in the query because they may hold a slash.
    external_views = [  # noqa: RUF012
        {
            "name": "HPC",
            "destination": "dag_run",
            "url_route": RUN_TAB,
            "href": "hpc/dags/{DAG_ID}/run?run_id={RUN_ID}",
        },
        {
            "name": "HPC",
            "destination": "task_instance",
            "url_route": TASK_TAB,
            "href": "hpc/dags/{DAG_ID}/task?run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
        },
    ]
