"""DAGs for the full Airflow. A run's ``conf`` gives the connection, the script and the fault."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG

from airflow_hpc_provider.operators.slurm import SlurmOperator

JOB = {
    "task_id": "job",
    "hpc_conn_id": "{{ dag_run.conf.connection }}",
    "script": "{{ dag_run.conf.script }}",
}
RETRY = {"retries": 1, "retry_delay": timedelta(0)}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def await_file(path):
    while not path.exists():
        time.sleep(0.05)


def after(method, action):
    def both(*arguments):
        method(*arguments)
        action()

    return both


class Crashing(SlurmOperator):
    """Breaks its first try's worker at an exact point."""

    def execute(self, context):
        from airflow_hpc_provider.lifecycle.draft import Draft
        from airflow_hpc_provider.lifecycle.launch import Launcher

        conf = context["dag_run"].conf
        here = Path(conf["here"])
        match conf["fault"] if context["ti"].try_number == 1 else None:
            case "before its folder is recorded":
                Draft.write = after(Draft.write, die)
            case "before submission":
                Launcher.submit = die
            case "during submission":
                threading.Thread(target=after(await_file, die), args=[here / "calls"]).start()
            case "after submission":
                Launcher.submit = after(Launcher.submit, die)
            case "no signal":
                self.on_kill = lambda: None
                Launcher.submit = after(Launcher.submit, lambda: await_file(here / "go"))
            case "no trigger":
                idle = TimeDeltaTrigger(timedelta(days=1))
                self.defer = lambda **arguments: SlurmOperator.defer(self, **arguments | {"trigger": idle})
        return super().execute(context)

    def execute_complete(self, context, event):
        from airflow_hpc_provider.operators import execution

        if context["dag_run"].conf["fault"] == "while collecting" and context["ti"].try_number == 1:
            execution.download = die
        return super().execute_complete(context, event)


with DAG("faults_plain", max_active_runs=100):
    SlurmOperator(**JOB, **RETRY)

with DAG("faults_crash", max_active_runs=100):
    Crashing(**JOB, **RETRY)

with DAG("faults_last_try"):
    Crashing(**JOB)

with DAG("faults_unfinished_run"):
    Crashing(**JOB)
    TimeDeltaSensor(task_id="other", delta=timedelta(days=1), deferrable=True)

with DAG("faults_on_worker"):
    SlurmOperator(**JOB, **RETRY, deferrable=False)

with DAG("faults_task_timeout"):
    SlurmOperator(**JOB, execution_timeout=timedelta(seconds=30), priority_weight=100)

with DAG("faults_run_timeout", dagrun_timeout=timedelta(hours=1)):
    SlurmOperator(**JOB)

with DAG("faults_fifty"):
    SlurmOperator.partial(**JOB, partition="parked", priority_weight=0).expand(
        tag=[str(number) for number in range(50)]
    )
