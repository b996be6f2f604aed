"""
Ends the jobs of tasks that finished without collecting them.

Airflow calls ``on_kill`` only where a worker or a trigger is running. These listeners hear of the other
endings, in the API server and the scheduler, and leave the cancelling to a triggerer. Every task process
loads them too, so the rest is imported on use.
"""

from __future__ import annotations

import asyncio
import json
from typing import TYPE_CHECKING, Any

from airflow.listeners import hookimpl

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance

UNCOLLECTED_KEY = "hpc_uncollected"
"""In the task's state from before a job is submitted until a worker sees its end: its serialized trigger."""

_RUN_COLUMNS = ("dag_id", "run_id")
_TASK_COLUMNS = (*_RUN_COLUMNS, "task_id", "region_id", "region_index")
# A connection that has been deleted must not hold a place in the triggerer for ever.
_PATIENCE_SECONDS = 24 * 3600


@hookimpl
def on_task_instance_success(task_instance: TaskInstance) -> None:
    _hand_over(task_instance, _TASK_COLUMNS)


@hookimpl
def on_task_instance_failed(task_instance: TaskInstance) -> None:
    _hand_over(task_instance, _TASK_COLUMNS)


@hookimpl
def on_task_instance_skipped(task_instance: TaskInstance) -> None:
    _hand_over(task_instance, _TASK_COLUMNS)


@hookimpl
def on_dag_run_success(dag_run: DagRun) -> None:
    _hand_over(dag_run, _RUN_COLUMNS)


@hookimpl
def on_dag_run_failed(dag_run: DagRun) -> None:
    _hand_over(dag_run, _RUN_COLUMNS)


def _hand_over(ended: TaskInstance | DagRun, columns: tuple[str, ...]) -> None:
    """Joins the transaction that ends the task or run, so the two are stored together or not at all."""
    from sqlalchemy import inspect, select

    # A worker passes its own kind of task instance, and has no database.
    if not (session := getattr(inspect(ended, raiseerr=False), "session", None)):
        return

    from airflow.configuration import conf
    from airflow.models.callback import TriggererCallback
    from airflow.models.task_state_store import TaskStateStoreModel as Stored
    from airflow.models.taskinstance import TaskInstance
    from airflow.sdk import AsyncCallback
    from airflow.utils.state import State

    query = select(Stored, TaskInstance).where(
        Stored.key == UNCOLLECTED_KEY,
        *(getattr(Stored, name) == getattr(TaskInstance, name) for name in _TASK_COLUMNS),
        *(getattr(Stored, name) == getattr(ended, name) for name in columns),
    )
    for stored, ti in session.execute(query).all():
        # A retry adopts the job, and a teardown task outlives the marking of its run.
        if ti.state in State.finished:
            queue = ti.queue if conf.getboolean("triggerer", "queues_enabled") else None
            definition: Any = AsyncCallback(cancel_uncollected, {"stored": stored.value}, queue=queue)
            callback = TriggererCallback(definition, prefix="hpc", dag_id=ti.dag_id)
            callback.bundle_name = ti.dag_model.bundle_name
            callback.queue(session=session)
            session.add(callback)
            session.delete(stored)
            session.flush()


async def cancel_uncollected(stored: str) -> None:
    from airflow_hpc_provider.triggers.hpc import restore_trigger

    await asyncio.wait_for(restore_trigger(*json.loads(stored)).cancel_patiently(), _PATIENCE_SECONDS)
