"""Tasks in the states that the commands have to tell apart."""

from unittest.mock import patch

from airflow.sdk import DAG

from airflow_hpc_provider.operators.hpc import HpcOperator


def leave_job_behind(run_dag, conn_id, dag_id, **arguments):
    """A task fails as it would defer, and nothing cancels its job. Returns the run and the job's id."""
    with DAG(dag_id) as dag:
        HpcOperator(task_id="left", hpc_conn_id=conn_id, **{"script": "sleep 600", **arguments})
    with patch.object(HpcOperator, "defer", side_effect=RuntimeError("the worker is lost")):
        run = run_dag(dag)
    return run, run.xcom("left", "job")["job_id"]


def set_state(run, task_state=None, run_state=None):
    from airflow.models import DagRun, TaskInstance
    from airflow.utils.session import create_session
    from sqlalchemy import update

    with create_session() as session:
        for model, state in ((TaskInstance, task_state), (DagRun, run_state)):
            if state:
                own = update(model.__table__).filter_by(dag_id=run.dag_id, run_id=run.run_id)
                session.execute(own.values(state=state))


def move_xcoms(run, store):
    """Replace each of a run's XCom values by ``store(key, value)``, as a custom backend would have."""
    from airflow.models import TaskInstance
    from airflow.models.xcom import XComModelV2
    from airflow.utils.session import create_session
    from sqlalchemy import select

    with create_session() as session:
        own = select(TaskInstance.id).filter_by(dag_id=run.dag_id, run_id=run.run_id)
        for row in session.scalars(select(XComModelV2).where(XComModelV2.task_instance_id.in_(own))):
            row.value = store(row.key, row.value)
