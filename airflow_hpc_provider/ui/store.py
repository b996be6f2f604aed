"""Reads tries and their XCom values from Airflow's database."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from airflow.models.dagrun import DagRun
from airflow.models.task_coordinates import public_map_index_expression
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import build_xcom_read_query, xcom_entity
from airflow.utils.session import create_session
from pydantic_core import from_json
from sqlalchemy import Text, cast, func, select

from airflow_hpc_provider.ui.tries import Try

RUN_KEYS = ("job", "job_details", "trace", "traces", "earlier_traces")
TASK_KEYS = (*RUN_KEYS, "staging")

_LIVE = ("queued", "running")

STORED_ELSEWHERE = (
    "Some figures are missing, because a custom XCom backend keeps them outside Airflow's database. "
    "With the object storage backend, the commands 'airflow hpc report' and 'airflow hpc trace' fetch them."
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
    # Ids are matched, and values parsed, as text: the driver's own conversions take twice as long.
    instances: Any = select(
        *(cast(TaskInstance.id, Text), TaskInstance.id, TaskInstance.task_id, mapped),
        *(TaskInstance.region_id, TaskInstance.region_index),
        *(TaskInstance.try_number, TaskInstance.state, TaskInstance.working_set),
    )
    xcom = xcom_entity(build_xcom_read_query(producer_ids=select(TaskInstance.id).where(*chosen)))
    values = select(cast(xcom.task_instance_id, Text), xcom.key, cast(xcom.value, Text))

    with create_session(scoped=False) as session:
        state = session.scalar(select(DagRun.state).where(DagRun.dag_id == dag_id, DagRun.run_id == run_id))
        if state is None:
            return None
        every_try = {"include_all_attempts": True}
        rows = session.execute(
            instances.where(*chosen).order_by(TaskInstance.id), execution_options=every_try
        )
        tries = {
            owner: Try(try_id, task, index, (region, position), number, task_state, bool(is_current))
            for owner, try_id, task, index, region, position, number, task_state, is_current in rows
        }
        for owner, key, text in session.execute(
            values.where(xcom.key.in_(keys)), execution_options=every_try
        ):
            if owner in tries:  # Unless it began between the two queries.
                tries[owner].xcom[key] = plain_value(text)
    return Run(state in _LIVE, list(tries.values()))


def count_instances(dag_id: str, run_id: str) -> int:
    query = select(func.count()).where(TaskInstance.dag_id == dag_id, TaskInstance.run_id == run_id)
    with create_session(scoped=False) as session:
        return session.scalar(query) or 0


def live_runs() -> set[tuple[str, str]]:
    """The DAG id and run id of each run that has not finished."""
    with create_session(scoped=False) as session:
        rows = session.execute(select(DagRun.dag_id, DagRun.run_id).where(DagRun.state.in_(_LIVE)))
        return {(dag_id, run_id) for dag_id, run_id in rows}


def plain_value(stored: str | bytes | None) -> Any:
    """Airflow encodes some values as JSON twice. No object is ever rebuilt from one here."""
    try:
        value = from_json(stored or "null")
    except ValueError:
        return stored
    return plain_value(value) if isinstance(value, str) else value
