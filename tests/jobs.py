"""Running one job through ``dag.test()``."""

import itertools
import threading
from contextlib import contextmanager
from datetime import timedelta

from tests.labs.base import wait_until

_numbers = itertools.count()


def new_dag(**options):
    from airflow.sdk import DAG

    default_args = {"retry_delay": timedelta(0), **options.pop("default_args", {})}
    return DAG(f"dag_{next(_numbers)}", default_args=default_args, **options)


def dag_on(site, **options):
    return new_dag(default_args={"hpc_conn_id": site.conn_id}, **options)


def hog(megabytes, seconds=0):
    """Shell that touches so much memory, and holds it for a while."""
    return f"/usr/bin/python3 -c 'import time; x = b\"x\" * ({megabytes} << 20); time.sleep({seconds})'"


class Job:
    def __init__(self, site, run, task_id="job"):
        self.site, self.run, self.task_id = site, run, task_id
        self.log, self.error = run.log, run.error(task_id)
        self.succeeded = run.task_state(task_id) == "success"
        self.job, self.trace = self.xcom("job"), self.xcom("trace")

    def __repr__(self):
        return f"<job {self.job}, error {self.error!r}>"

    def xcom(self, key="return_value"):
        return self.run.xcom(self.task_id, key)

    def text(self, name):
        return self.site.read(f"{self.job['workdir']}/{name}").decode(errors="surrogateescape")

    def has(self, name):
        return self.site.exists(f"{self.job['workdir']}/{name}")


def run_job(run_dag, site, operator=None, dag=None, **arguments):
    from airflow_hpc_provider.operators.hpc import HpcOperator

    with dag or new_dag() as dag:
        (operator or HpcOperator)(task_id="job", **{"hpc_conn_id": site.conn_id, **arguments})
    return Job(site, run_dag(dag))


@contextmanager
def meanwhile(condition, action):
    """Call ``action`` with the first true value of ``condition``, while the block runs."""
    thread = threading.Thread(target=lambda: action(wait_until(condition, "the moment to act", 120, 0.1)))
    thread.start()
    yield
    thread.join()
