"""Many jobs on a real SLURM while things break: ``make soak ARGS="--jobs 200 --seed 1"``."""

import argparse
import itertools
import json
import multiprocessing
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from airflow_hpc_provider.lifecycle.places import Task
from tests.faults import soak_processes
from tests.faults.case import Case
from tests.labs.base import wait_until
from tests.labs.isolation import isolate
from tests.labs.sites import SlurmSite
from tests.labs.slurm import SlurmLab

WORKER_SLOTS, TASKS_AT_ONCE = 4, 24
CHANCE_OF_DEATH = 0.4
PATIENCE = 900
KINDS = {"succeeds": 14, "fails": 2, "is cleared": 2, "is marked failed": 2}
EXPECTED = {"succeeds": "completed 0", "is cleared": "completed 0", "fails": "failed 3"}

PRELOADED = [
    "tests.faults.case",
    "tests.faults.soak_processes",
    "airflow_hpc_provider.hooks.hpc",
    "airflow_hpc_provider.cluster.schedulers.slurm",
    "airflow_hpc_provider.cluster.transports.ssh",
]

PAYLOAD = """exec 8>{here}/{task}.lock; flock -n 8 || echo {task} >>{here}/overlaps
echo "$PWD" >>{here}/{task}.runs
sleep {seconds}; exit {code}"""
# The fault depends on the seed, the job's token and the attempt.
SBATCH = """timeout() { echo 'sbatch: error: Socket timed out on send/recv operation'; exit 1; }
script=$(cat); submit() { /usr/bin/sbatch "$@" <<<"$script"; }
note() { echo "$1" >>$here/faults; }
read -r luck _ < <(echo "${PWD##*/}" .hpc/attempts/* | cksum)
case $((luck % 20)) in
  0 | 1) note 'sbatch accepted and reported a timeout'; submit "$@" >/dev/null; timeout ;;
  2) note 'sbatch timed out and made no job'; timeout ;;
  3) note 'sbatch timed out and the job landed late'; (sleep 8; submit "$@") &>/dev/null & timeout ;;
  4 | 5) note 'the scheduler made a duplicate'; submit "$@" >/dev/null ;;
esac
submit "$@"
"""


class Report(NamedTuple):
    jobs: int
    payload_runs: int
    faults: Counter
    extra_runs: list
    orphans: list
    wrong_outcomes: list

    @property
    def errors(self):
        return {name: getattr(self, name) for name in ("extra_runs", "orphans", "wrong_outcomes")}


class Soak:
    def __init__(self, case, seed, pause):
        """``pause`` is the mean number of seconds between two outages or kills of the triggerer."""
        self._case, self._lab, self._seed, self._pause = case, case.lab, seed, pause
        case.shim("sbatch", SBATCH)
        case.extras["poll_interval"] = 2
        self._connection, self._here = json.dumps(case.connection), case.folder
        self._deferred, self._events = self._here / "deferred", self._here / "events"
        self._deferred.mkdir()
        self._events.mkdir()
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(PRELOADED)
        self._slots, self._finished = threading.Semaphore(WORKER_SLOTS), threading.Event()
        self._one_start = threading.Lock()
        self._faults = []

    def run(self, jobs):
        kinds = [kind for kind, weight in KINDS.items() for _ in range(weight)]
        kinds = sorted(kinds[number * 7 % len(kinds)] for number in range(jobs))
        random.Random(self._seed).shuffle(kinds)
        plan = {f"task{number}": kind for number, kind in enumerate(kinds)}
        before = set(self._lab.live_jobs())
        with ThreadPoolExecutor(TASKS_AT_ONCE + 1) as threads:
            chaos = threads.submit(self._break_things)
            try:
                results = dict(zip(plan, threads.map(self._run_task, plan, kinds), strict=True))
            finally:
                self._finished.set()
            chaos.result()
        # A job that should have been cancelled sleeps far longer than this.
        with suppress(TimeoutError):
            wait_until(lambda: set(self._lab.live_jobs()) <= before, timeout=90, interval=0.5)
        runs = {name: self._lines(f"{name}.runs") for name in plan}
        return Report(
            jobs,
            sum(map(len, runs.values())),
            Counter(self._faults + self._lines("faults")),
            [name for name in plan if _ran_too_often(plan[name], runs[name])] + self._lines("overlaps"),
            sorted(set(self._lab.live_jobs()) - before),
            [
                (name, kind, results[name])
                for name, kind in plan.items()
                if results[name] != EXPECTED.get(kind) or not runs[name]
            ],
        )

    def _lines(self, name):
        path = self._here / name
        return path.read_text().splitlines() if path.exists() else []

    def _start(self, target, *arguments):
        process = self._processes.Process(target=target, args=(self._connection, *arguments), daemon=True)
        with self._one_start:
            process.start()
        return process

    def _on_worker(self, target, *arguments):
        with self._slots:
            process = self._start(target, *arguments)
            wait_until(lambda: self._has_ended(process), "a worker", PATIENCE)
        return process.exitcode

    def _has_ended(self, process):
        # multiprocessing reads every child's status whenever it starts another, and is not thread-safe.
        with self._one_start:
            return process.exitcode is not None

    def _run_task(self, name, kind):
        """Airflow's part: retry a killed worker, defer, clear and mark. Returns the trigger's event."""
        luck, tries = random.Random(f"{self._seed} {name}"), itertools.count(1)
        task, store = Task("soak", "soak", name, name, f"{self._seed} {name}"), self._here / f"{name}.store"

        def defer(seconds, code):
            arguments = {"script": PAYLOAD.format(here=self._here, task=name, seconds=seconds, code=code)}
            for number in tries:
                death = luck.random() < CHANCE_OF_DEATH and (luck.randrange(11), luck.uniform(0, 0.1))
                status = self._on_worker(soak_processes.launch, task, number, arguments, store, death)
                if status != -signal.SIGKILL:
                    break
                self._faults.append("a worker was killed")
            assert status == 0, f"the worker of {name} ended with {status}"
            soak_processes.publish(self._deferred / f"{name}.{number}", store.read_text())
            return f"{name}.{number}"

        def await_event(trigger, or_else=lambda: False):
            event = self._events / trigger
            with suppress(TimeoutError):
                wait_until(lambda: event.exists() or or_else(), timeout=PATIENCE, interval=0.25)
            (self._deferred / trigger).unlink()
            return event.read_text() if event.exists() else None

        if kind in ("is cleared", "is marked failed"):
            if event := await_event(defer(3600, 0), lambda: self._lines(f"{name}.runs")):
                return f"too soon: {event}"
            self._faults.append(f"a task {kind.replace('is', 'was')}")
            if kind == "is marked failed":
                return self._on_worker(soak_processes.cancel, store.read_text()) or None
            store.unlink()
        return await_event(defer(round(luck.uniform(0, 4), 1), 3 if kind == "fails" else 0))

    def _break_things(self):
        lab, luck = self._lab, random.Random(self._seed)
        triggerer = None

        def start_triggerer():
            nonlocal triggerer
            triggerer = self._start(soak_processes.triggerer, self._deferred, self._events)

        def kill_triggerer():
            triggerer.kill()
            wait_until(lambda: self._has_ended(triggerer))

        faults = [
            ("the triggerer was killed", kill_triggerer, start_triggerer),
            ("every connection dropped", lab.ssh.drop_connections, lambda: None),
            ("sshd was down", lab.ssh.stop, lab.ssh.start),
            ("slurmctld was down", lab.stop_controller, lab.start_controller),
            ("slurmdbd was down", lab.stop_accounting, lab.start_accounting),
        ]
        start_triggerer()
        try:
            for name, cause, mend in itertools.chain.from_iterable(
                luck.sample(faults, len(faults)) for _ in itertools.count()
            ):
                if self._finished.wait(luck.uniform(0.5, 1.5) * self._pause):
                    return
                cause()
                self._faults.append(name)
                self._finished.wait(luck.uniform(0, self._pause))
                mend()
        finally:
            kill_triggerer()


def _ran_too_often(kind, folders):
    """A try has one folder. Only a clear, or a retry after a failure, may bring another."""
    most = {"is cleared": 2, "fails": len(folders)}.get(kind, 1)
    return len(folders) > min(most, len(set(folders)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pause", type=float, default=8, help="mean seconds between outages")
    options = parser.parse_args()
    isolate()
    began = time.monotonic()
    with SlurmLab() as lab, Case(SlurmSite(lab)) as case:
        report = Soak(case, options.seed, options.pause).run(options.jobs)
    print(f"{report.jobs} jobs, {report.payload_runs} payload runs, {time.monotonic() - began:.0f} s")
    for fault, count in report.faults.most_common():
        print(f"{count:5} times {fault}")
    for name, found in report.errors.items():
        print(f"{name.replace('_', ' ')}: {len(found)}", *found)
    return any(report.errors.values())


if __name__ == "__main__":
    sys.exit(main())
