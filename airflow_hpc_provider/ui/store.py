"""Reads tries and their XCom values from Airflow's database."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from airflow.models.dagrun import DagRun
from airflow.models.task_coordinates import public_map_index_expression
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import build_xcom_read_query, xcom_entity
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_hpc_provider.ui.tries import Try

RUN_KEYS = ("job", "job_details", "trace", "traces", "earlier_traces")
TASK_KEYS = (*RUN_KEYS, "staging")

_LIVE = ("queued", "running")

STORED_ELSEWHERE = (
    "Some figures are missing, because a custom XCom backend keeps them outside Airflow's database. "
    "Raise that backend's size threshold to see them."
)


class Run(NamedTuple):
    is_live: bool
    tries: list[Try]
    """Earlier tries too, oldest first."""

    @property
    def notes(self) -> list[str]:
        return [STORED_ELSEWHERE] if any(one.is_stored_elsewhere for one in self.tries) else []


def read_run(
    dag_id: str,
    run_id: str,
    task_id: str | None = None,
    map_index: int = -1,
    keys: Collection[str] = RUN_KEYS,
) -> Run | None:
    """A whole run, or one task instance of it. None if there is no such run."""
    mapped = public_map_index_expression(TaskInstance)
    chosen = [TaskInstance.dag_id == dag_id, TaskInstance.run_id == run_id]
    if task_id is not None:
        chosen += [TaskInstance.task_id == task_id, mapped == map_index]
    instances = select(
        *(TaskInstance.id, TaskInstance.task_id, mapped, TaskInstance.region_id, TaskInstance.region_index),
        *(TaskInstance.try_number, TaskInstance.state, TaskInstance.working_set),
    )
    xcom = xcom_entity(build_xcom_read_query(producer_ids=select(TaskInstance.id).where(*chosen)))
    values = select(xcom.task_instance_id, xcom.key, xcom.value).where(xcom.key.in_(keys))

    with create_session(scoped=False) as session:
        state = session.scalar(select(DagRun.state).where(DagRun.dag_id == dag_id, DagRun.run_id == run_id))
        if state is None:
            return None
        every_try = {"include_all_attempts": True}
        rows = session.execute(
            instances.where(*chosen).order_by(TaskInstance.id), execution_options=every_try
        )
        tries = {
            key: Try(key, task, index, (region, position), number, task_state, bool(is_current))
            for key, task, index, region, position, number, task_state, is_current in rows
        }
        for owner, key, value in session.execute(values, execution_options=every_try):
            if owner in tries:  # Unless it began between the two queries.
                tries[owner].xcom[key] = _plain(value)
    return Run(state in _LIVE, list(tries.values()))


def live_runs() -> set[tuple[str, str]]:
    """The DAG id and run id of each run that has not finished."""
    with create_session(scoped=False) as session:
        rows = session.execute(select(DagRun.dag_id, DagRun.run_id).where(DagRun.state.in_(_LIVE)))
        return {(dag_id, run_id) for dag_id, run_id in rows}


def _plain(value: Any) -> Any:
    """Airflow stores some values as JSON text. No object is ever rebuilt from one here."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value
