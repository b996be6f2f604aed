"""One test's share of a site: its own work folder, connection, commands and triggerer."""

import json
import os
import secrets
import textwrap
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from airflow_hpc_provider.exceptions import Unreachable
from airflow_hpc_provider.lifecycle.blocking import cancel_job, despite_outages
from airflow_hpc_provider.lifecycle.delivery import download
from airflow_hpc_provider.lifecycle.places import Task
from airflow_hpc_provider.lifecycle.results import read_results
from airflow_hpc_provider.lifecycle.task_log import TaskLog
from tests.faults import driver
from tests.faults.relay import Relay
from tests.labs.base import wait_until

TIMEOUT = 240
COUNT_RUN = ': >"$HPC_SHARED/run.${HPC_INDEX:-0}.$$.$RANDOM"\n'
AWAIT_RELEASE = 'until [ -e "$HPC_SHARED/go" ]; do sleep 0.3; done\n'
BACKEND_CALLS = ("read_texts", "read_spans", "write_texts", "list_folders", "remove", "markers")
SCHEDULER_CALLS = ("submit", "query", "find", "cancel")


class Case(ExitStack):
    def __init__(self, site):
        super().__init__()
        self.site, self.lab = site, getattr(site, "lab", None)
        self.name = f"case{secrets.token_hex(4)}"
        self.connection = json.loads(site.connection)
        self.extras = self.connection["extra"]
        self.extras |= {"work_dir": f"{site.work_dir}/{self.name}", "poll_interval": 1}
        self.is_down = False
        """While set, every call to the backend fails as in an outage."""
        self.jobs = []
        self.backend = self.enter_context(driver.read_access(json.dumps(self.connection)).open())
        """The test's own view, which no fault reaches."""

    def __exit__(self, *error):
        if error[1]:
            for job in self.jobs:
                error[1].add_note(f"--- log of {job.task.task_id}\n{job.log}")
        return super().__exit__(*error)

    def use(self, connection):
        self.connection, self.extras = connection, connection["extra"]

    def job(self, script="", **arguments):
        """A task whose payload first counts its run."""
        self.jobs.append(Job(self, f"task{len(self.jobs)}", {"script": COUNT_RUN + script, **arguments}))
        return self.jobs[-1]

    def access(self):
        access = driver.read_access(json.dumps(self.connection))

        def guarded(call):
            def guard(*arguments):
                if self.is_down:
                    raise Unreachable("The test has cut the line.")
                return call(*arguments)

            return guard

        def open_backend():
            backend = access.open()
            for name in (*BACKEND_CALLS, *SCHEDULER_CALLS):
                setattr(backend, name, guarded(getattr(backend, name)))
            return backend

        return access._replace(open=open_backend)

    @cached_property
    def triggerer(self):
        return self.new_triggerer()

    def new_triggerer(self):
        triggerer = driver.Triggerer()
        self.callback(triggerer.stop)
        return triggerer

    @cached_property
    def folder(self):
        """Scratch space that jobs and shims can write to, on a site with ordinary files."""
        return Path(self.site.write(f"{self.name}/bin/.keep", "")).parents[1]

    def shim(self, name, script):
        """Stand a bash script in for a command, on this test's connection only. It starts with ``$here``."""
        self.extras["setup"] = f"PATH={self.folder}/bin:$PATH"
        text = f"#!/bin/bash\nhere={self.folder}\n{textwrap.dedent(script)}\n"
        # Written by another process: a file that this one has open while a thread forks cannot be run.
        draft = self.site.write(f"{self.name}/{name}.text", text)
        self.lab.run("install", "-m755", draft, self.folder / "bin" / f".{name}")
        os.rename(self.folder / "bin" / f".{name}", self.folder / "bin" / name)

    def count(self, name):
        """The lines that a shim has appended to ``$here/<name>``."""
        path = self.folder / name
        return len(path.read_text().splitlines()) if path.exists() else 0

    def count_queries(self, command='exec /usr/bin/squeue "$@"'):
        self.shim("squeue", f"echo >>$here/queries\n{command}")

    def relay(self):
        relay = Relay(self.connection["port"])
        self.callback(relay.close)
        self.connection["port"] = relay.port
        return relay


class Job:
    """A task instance over its tries. ``manifest`` is that of the latest."""

    def __init__(self, case, task_id, arguments):
        self._case, self.arguments = case, arguments
        self.task = Task("deployment", "dag", task_id, task_id, secrets.token_hex(8))
        self.try_number = 0
        self.manifest = self.job_id = self.watching = self.ended = None
        self.manifests, self.lines = [], []
        case.callback(self._leave_nothing)

    def new_log(self):
        return TaskLog(lambda _, text: self.lines.append(text))

    @property
    def log(self):
        return "\n".join(self.lines)

    def launch(self, *, cleared=False, submit=True):
        """The next try's visit to a worker."""
        self.try_number += 1
        previous = self.manifest.folder if self.manifest and not cleared else None
        log = self.new_log()
        with self._case.access().open() as backend:
            launcher = driver.launcher_for(backend, self.task, self.try_number, self.arguments, log)
            launch = despite_outages(lambda: launcher.prepare(previous), log)
            self.manifest = launch.manifest
            self.manifests.append(launch.manifest)
            if submit:
                launcher.submit(launch)
        self.job_id = launch.status.job_id
        return self

    def watch(self, triggerer=None):
        work = driver.follow(self._case.access, self.manifest, self.new_log(), self.try_number)
        self.watching = (triggerer or self._case.triggerer).start(work)
        return self.watching

    def outcome(self):
        """Wait for the end, starting to watch unless that is under way."""
        self.ended = (self.watching or self.watch()).result(TIMEOUT)
        self.watching = None
        return self.ended

    def state(self):
        return self.outcome().verdict.state

    def download(self):
        with self._case.access().open() as backend:
            results, log = read_results(backend, self.manifest, self.ended), self.new_log()
            despite_outages(lambda: download(backend, driver.WORKER_FILES, results, log), log)

    def cancel(self):
        with self._case.access().open() as backend:
            cancel_job(backend, self.manifest, TIMEOUT)

    def release(self):
        self._case.site.write(f"{self.manifest.shared}/go", "")

    def start_again(self, *changes):
        """SLURM holds a requeued job back for two minutes."""
        run = self._case.lab.run
        self.wait_until(
            lambda: "PENDING" in run("squeue", "-h", "-j", self.job_id, "-o", "%T"), "the requeue"
        )
        self.wait_for_log("is pending")
        # A node refuses to start a job in the same second in which it ended that job's last run.
        time.sleep(1)
        run("scontrol", "update", f"JobId={self.job_id}", *changes, "StartTime=now")

    def notes(self, kind):
        """The names of the files ``<kind>.*`` that payloads have left in the shared folder."""
        [names] = self._case.backend.list_folders([self.manifest.shared])
        return sorted(name for name in names or () if name.startswith(f"{kind}."))

    @property
    def runs(self):
        return len(self.notes("run"))

    def job_ids(self):
        """Every scheduler job of every try."""
        refs = {manifest.ref("", None) for manifest in self.manifests}
        return {job_id for ref in refs for job_id in self._case.backend.find(ref)}

    def live_jobs(self):
        return self.job_ids() & set(self._case.site.live_jobs())

    def wait_until(self, condition, what):
        def reached():
            if self.watching and self.watching.done():
                self.watching.result()
            return condition()

        return wait_until(reached, what, TIMEOUT, interval=0.25)

    def wait_for_runs(self, count=1):
        self.wait_until(lambda: self.runs >= count, f"run {count} of the payload")
        return self

    def wait_for_log(self, text):
        self.wait_until(lambda: text in self.log, f"{text!r} in the log")

    def wait_for_queries(self, count=3):
        """Give the watcher the chance to draw a wrong conclusion. It needs ``Case.count_queries``."""
        enough = self._case.count("queries") + count
        self.wait_until(lambda: self._case.count("queries") >= enough or self.watching.done(), "more queries")

    def wait_until_gone(self):
        ids = self.job_ids()
        self.wait_until(lambda: not ids & set(self._case.site.live_jobs()), "the job to leave the queue")

    def assert_ran_once(self, elements=1):
        assert self.state() == "completed"
        self.wait_until_gone()
        assert [name.split(".")[1] for name in self.notes("run")] == sorted(map(str, range(elements)))

    def _leave_nothing(self):
        """Only a failed test needs this, and should not fail the others."""
        if self.manifest and not self.ended:
            for job_id in self.live_jobs():
                self._case.site.cancel(job_id)
