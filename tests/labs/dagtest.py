"""Run a DAG object through ``dag.test()``, on SQLite, in this process.

Triggers run inline, one at a time, and are never killed: test kills, timeouts and sharing on ``AirflowLab``.
"""

import asyncio
import atexit
import io
import os
import sys
from contextlib import redirect_stdout
from functools import cache
from unittest.mock import patch

import pytest


class _Log(io.TextIOBase):
    """Keeps what Airflow logs during a run, and passes it on for pytest to show after a failure."""

    encoding = "utf-8"
    kept = None
    shown = None

    def write(self, text):
        if self.kept is not None:
            self.kept.append(text)
        return (self.shown or sys.stdout).write(text)


_log = _Log()


@cache
def prepare_database():
    from airflow import settings
    from airflow.dag_processing.bundles.manager import DagBundlesManager
    from airflow.sdk.log import configure_logging
    from airflow.utils import db
    from sqlalchemy import event

    os.makedirs(settings.DAGS_FOLDER, exist_ok=True)
    db.initdb()
    event.listen(settings.engine, "connect", lambda sqlite, _: sqlite.execute("PRAGMA synchronous=OFF"))
    settings.engine.dispose()
    # Airflow's own exit handler closes these connections outside an event loop, with a traceback.
    atexit.register(lambda: asyncio.run(settings.dispose_async_engine()))
    DagBundlesManager().sync_bundles_to_db()
    configure_logging(output=_log, colored_console_log=False)


def _register(dag):
    """``dag.test()`` needs the DAG in the database, and by itself finds only those in a bundle's files."""
    from airflow.dag_processing.collection import update_dag_parsing_results_in_db
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from airflow.utils.session import create_session

    dag.relative_fileloc = dag.relative_fileloc or os.path.basename(dag.fileloc)
    problems = {}
    with create_session() as session:
        serialized = [LazyDeserializedDAG.from_dag(dag)]
        update_dag_parsing_results_in_db(
            "dags-folder", None, serialized, problems, None, set(), session=session
        )
    assert not problems, problems


class DagResult:
    """``state`` is the run's, and ``log`` is all that was logged or printed during it."""

    def __init__(self, run, errors, log):
        self.dag_id, self.run_id, self.state = run.dag_id, run.run_id, str(run.state)
        self.log = log
        self._errors = errors

    def __repr__(self):
        return f"<run of {self.dag_id}: {self.state}, errors: {self._errors}>"

    def task(self, task_id, map_index=-1):
        """Airflow's task instance, for ``try_number`` and the like."""
        from airflow.models.dagrun import DagRun
        from airflow.utils.session import create_session

        with create_session() as session:
            (run,) = DagRun.find(dag_id=self.dag_id, run_id=self.run_id, session=session)
            found = run.get_task_instance(task_id, map_index=map_index, session=session)
        assert found, f"{self.dag_id} has no task {task_id} with map index {map_index}"
        return found

    def task_state(self, task_id, map_index=-1):
        state = self.task(task_id, map_index).state
        return state and str(state)

    def xcom(self, task_id, key="return_value", map_index=-1):
        """None if the task pushed no such key."""
        return self.task(task_id, map_index).xcom_pull(task_ids=task_id, key=key, map_indexes=map_index)

    def errors(self, task_id, map_index=None):
        """What the task's tries, or their triggers, raised: oldest first."""
        return [
            error for task, index, error in self._errors if task == task_id and map_index in (None, index)
        ]

    def error(self, task_id, map_index=None):
        """The last exception that the task raised, or None."""
        return next(reversed(self.errors(task_id, map_index)), None)


def run_dag(dag, **options):
    """``options`` go to ``dag.test()``: ``run_conf``, ``logical_date`` and so on."""
    from airflow.sdk.definitions import dag as dag_module
    from airflow.sdk.execution_time import supervisor

    prepare_database()
    _register(dag)
    errors = []
    run_task, run_trigger = supervisor.run_task_in_process, dag_module._run_inline_trigger

    def recording_task(ti, task, **others):
        result = run_task(ti, task, **others)
        # Airflow takes any exception for the task's own, even the test's timeout.
        if isinstance(result.error, pytest.fail.Exception | KeyboardInterrupt):
            raise result.error
        if result.error:
            errors.append((ti.task_id, ti.map_index, result.error))
        return result

    def recording_trigger(trigger, ti):
        try:
            return run_trigger(trigger, ti)
        except Exception as error:
            errors.append((ti.task_id, ti.map_index, error))
            raise

    with (
        patch.object(supervisor, "run_task_in_process", recording_task),
        patch.object(dag_module, "_run_inline_trigger", recording_trigger),
        patch.multiple(_log, kept=[], shown=sys.stdout),
        redirect_stdout(_log),
    ):
        run = dag.test(**options)
        return DagResult(run, errors, "".join(_log.kept))
