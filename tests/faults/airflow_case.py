"""A case whose tasks run in the full Airflow."""

import os
from functools import partial
from pathlib import Path

from tests.faults.case import COUNT_RUN, TIMEOUT, Case
from tests.labs.airflow_run import RUN_ENDED
from tests.labs.base import wait_until


def add_dags(airflow):
    if all(dag["dag_id"] != "faults_plain" for dag in airflow.api_list("/dags", "dags")):
        airflow.add_dag(Path(__file__).with_name("dags.py").read_text())


class AirflowCase(Case):
    def __init__(self, site, airflow):
        super().__init__(site)
        self.airflow, self._is_defined = airflow, False
        self.extras["poll_interval"] = 2
        self.callback(lambda: [site.cancel(job_id) for job_id in self.live_jobs()])

    def trigger(self, dag, script="", **conf):
        if not self._is_defined:
            self.airflow.add_connection(self.name, self.connection)
            self._is_defined = True
        conf |= {"connection": self.name, "script": COUNT_RUN + script, "here": str(self.folder)}
        run = self.airflow.trigger(f"faults_{dag}", conf)
        self.callback(lambda: run.state in RUN_ENDED or run.mark(None, "failed"))
        return run

    def shared_folders(self):
        return sorted(Path(self.extras["work_dir"]).glob("*/*/@shared-*"))

    def release(self):
        for folder in self.shared_folders():
            (folder / "go").touch()

    @property
    def runs(self):
        return sum(name.startswith("run.") for folder in self.shared_folders() for name in os.listdir(folder))

    def live_jobs(self):
        rows = map(str.split, self.lab.run("squeue", "-h", "-o", "%i %Z").splitlines())
        return {job_id for job_id, folder, *_ in rows if self.name in folder}

    def wait_until(self, condition, what):
        # A dozen tests that ask the API any more often would take most of its time.
        return wait_until(condition, what, 2 * TIMEOUT, interval=1)

    def end_of(self, run):
        def state():
            return (found := run.state) in RUN_ENDED and found

        return self.wait_until(state, lambda: f"the end of a run whose log is:\n{run.log('job')}")

    def wait_for_log(self, run, text, try_number=1):
        log = partial(run.log, "job", try_number)
        self.wait_until(lambda: text in log(), lambda: f"{text!r} in:\n{log()}")

    def wait_until_cancelled(self):
        self.wait_until(lambda: not self.live_jobs(), "the job to be cancelled")
