"""What a job needs to know about its task, its run and the tasks before it."""

from __future__ import annotations

import os
import time
from functools import cache
from typing import TYPE_CHECKING, Any

from airflow.sdk import Variable, XComArg
from airflow.sdk.execution_time.xcom import XCom

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.hooks.arguments import worker_files
from airflow_hpc_provider.jobs.layout import digest
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.lifecycle.draft import Surroundings
from airflow_hpc_provider.lifecycle.places import Task
from airflow_hpc_provider.links import base_url

if TYPE_CHECKING:
    from airflow.sdk import Context

DEPLOYMENT_VARIABLE = "hpc_deployment_id"
_FIRST_USE_SECONDS = 2


def dag_folder(context: Context) -> str:
    return os.path.dirname(os.path.abspath(context["dag"].fileloc))


def surroundings(context: Context, colocate: str | None) -> Surroundings:
    def task_folder(name: str) -> str:
        return str(_finished(context, _task_named(context, name), "job", f"${name}")["workdir"])

    node = None
    if colocate:
        node = _finished(context, colocate, "trace", f"colocate={colocate!r}").get("hostname")
        if not node:
            raise InvalidArgument(f"colocate={colocate!r}: that task did not run on one known node.")
    return Surroundings(_task(context), worker_files(dag_folder(context)), cache(task_folder), node)


def _task(context: Context) -> Task:
    ti: Any = context["ti"]
    run = context["dag_run"]
    map_index = -1 if ti.map_index is None else ti.map_index
    instance = [str(map_index)] if map_index >= 0 else []
    if ti.region_id and ti.region_id.int and _is_in_loop(context):
        instance.append(f"loop-{digest(ti.region_id, ti.region_index, length=8)}")
    return Task(
        *(_deployment(str(ti.dag_version_id)), ti.dag_id, ti.run_id, ti.task_id, str(ti.id), ti.try_number),
        map_index=map_index,
        instance="-".join(instance),
        run_key=str(run.run_after.timestamp()),
        run_started=round((run.start_date or run.run_after).timestamp() * 1e6),
        run_was_cleared=bool(run.clear_number),
    )


def _is_in_loop(context: Context) -> bool:
    return context.get("loop") is not None


def _deployment(seed: str) -> str:
    """Only the metadata database is both shared by all workers and particular to one Airflow."""
    if not (name := Variable.get(DEPLOYMENT_VARIABLE, default=None)):
        note = "Tells this Airflow's jobs from those of another that shares a work_dir. Do not copy it there."
        Variable.set(DEPLOYMENT_VARIABLE, digest(seed), description=note)
        # Another task may be doing the same, and the last to write wins.
        time.sleep(_FIRST_USE_SECONDS)
        name = Variable.get(DEPLOYMENT_VARIABLE, default=digest(seed))
    return deployment_named(name)


def deployment_named(name: str) -> str:
    """Variables are often exported from one deployment to the next, so the address counts too."""
    return digest(name, base_url())


def _task_named(context: Context, name: str) -> str:
    dag = context["dag"]
    for task in dag.tasks:
        group = (task.task_group.group_id if task.task_group else None) or ""
        stages = (group,) if group else ("", "root")
        ids = (task.task_id, task.task_id.removeprefix(f"{group}."))
        long_names = (
            f"Pipeline_{dag.dag_id}_Stage_{stage}_Task_{task_id}" for stage in stages for task_id in ids
        )
        if name == f"Task_{task.task_id}" or name in long_names:
            return str(task.task_id)
    raise InvalidArgument(
        f"${name} names no task of the DAG {dag.dag_id}. Write $Task_<task_id>/..., or "
        f"$Pipeline_{dag.dag_id}_Stage_<group_id>_Task_<task_id>/..., and ${{...}} if other text follows "
        "at once."
    )


def _finished(context: Context, task_id: str, key: str, mention: str) -> dict[str, Any]:
    """An XCom of the one job that ``task_id`` has run."""
    ti: Any = context["ti"]
    if not context["dag"].has_task(task_id):
        raise InvalidArgument(f"{mention} names no task of the DAG {ti.dag_id}.")
    upstream = context["dag"].get_task(task_id)
    if upstream.is_mapped or upstream.get_closest_mapped_task_group():
        found = XComArg(upstream, key).resolve(context)
    else:
        found = XCom.get_one(key=key, dag_id=ti.dag_id, task_id=task_id, run_id=ti.run_id, map_index=-1)
    values = [found] if isinstance(found, dict) else list(found or ())
    if len(values) > 1:
        raise InvalidArgument(
            f"{mention} names a mapped task, which has {len(values)} folders. Declare outputs on it, and "
            "pass its .output['name'] instead."
        )
    if not values or (key == "job" and not State(values[0]["state"]).ended):
        raise InvalidArgument(
            f"{mention} names the task {task_id}, which has not finished a job in this run. Make it upstream "
            f"of this one: {task_id} >> {ti.task_id}"
        )
    return dict(values[0])
