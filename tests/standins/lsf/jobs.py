"""The queue: dispatching, limits, signals and requeues."""

import asyncio
import os
import re
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

HOSTS = ("host1", "host2")
HOST_SLOTS = 32
TERM_TEXTS = {
    "OWNER": "job killed by owner",
    "MEMLIMIT": "job killed after reaching LSF memory usage limit",
    "RUNLIMIT": "job killed after reaching LSF run time limit",
    "REQUEUE_OWNER": "job killed and requeued by owner",
}


@dataclass
class Submission:
    id: int
    options: dict
    script: str
    directory: str
    env: dict
    name: str
    queue: str
    slots: int
    per_host: int
    at_once: int
    minutes: int | None
    memory_limit: int | None
    wait_reason: str | None
    time: float = field(default_factory=time.time)


@dataclass(eq=False)
class Job:
    """A plain job, whose index is 0, or one element of an array."""

    submission: Submission
    index: int
    status: str
    events: list = field(default_factory=list)
    hosts: tuple = ()
    pid: int | None = None
    start: float | None = None
    end: float | None = None
    exit_code: int | None = None
    term: str | None = None
    max_memory: int = 0
    forgotten: bool = False

    @property
    def label(self):
        return str(self.submission.id) + self._suffix

    @property
    def name(self):
        return self.submission.name + self._suffix

    @property
    def _suffix(self):
        return f"[{self.index}]" if self.index else ""

    @property
    def ended(self):
        return self.status in ("DONE", "EXIT")

    def log(self, event):
        self.events.append((time.time(), event))

    def processes(self):
        """Each process's id and resident bytes."""
        found, waiting = {}, [self.pid] if self.pid else []
        while waiting:
            pid = waiting.pop()
            with suppress(OSError):
                found[pid] = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    waiting += map(int, (thread / "children").read_text().split())
        return found

    def signal(self, number):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, number)


class Queue:
    def __init__(self, folder, settings):
        self.folder, self.settings = folder, settings
        self.jobs, self.last_id = [], 100
        self._live, self._tasks = [], set()

    def add(self, jobs):
        self.jobs += jobs
        self._live += jobs
        self.dispatch()

    def pending(self):
        return sum(job.status in ("PEND", "PSUSP") for job in self._live)

    def dispatch(self):
        self._live = [job for job in self._live if not job.ended]
        running = Counter(job.submission.id for job in self._live if job.hosts)
        for job in self._live:
            asked = job.submission
            if job.status == "PEND" and not asked.wait_reason and running[asked.id] < asked.at_once:
                running[asked.id] += 1
                first = HOSTS.index(asked.options.get("-m", HOSTS[0]))
                job.hosts = tuple(HOSTS[first + slot // asked.per_host] for slot in range(asked.slots))
                job.status, job.start = "RUN", time.time()
                self._start(self._run(job))

    def kill(self, job, term="OWNER"):
        job.term = term
        if job.hosts:
            self._start(self._terminate(job, [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]))
        else:
            job.status, job.end = "EXIT", time.time()
            job.log("Exited")

    def reach_run_limit(self, job):
        """Without the wait: the job's history is moved back instead."""
        skipped = job.submission.minutes * 60 - (time.time() - job.start)
        job.start -= skipped
        job.events = [(moment - skipped, event) for moment, event in job.events]
        job.term = "RUNLIMIT"
        self._start(self._terminate(job, [signal.SIGUSR2, signal.SIGKILL]))

    def _start(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _terminate(self, job, numbers):
        start = job.start
        if job.term == "REQUEUE_OWNER":
            await asyncio.sleep(self.settings["requeue_seconds"])
        while job.pid is None and not job.ended:
            await asyncio.sleep(0.01)
        for number in numbers:
            if job.start == start:
                job.signal(signal.SIGCONT)
                job.signal(number)
                await asyncio.sleep(self.settings["terminate_interval"])

    async def _run(self, job):
        asked = job.submission
        script, spool = self.folder / f"{job.label}.shell", self.folder / f"{job.label}.out"
        script.write_text(asked.script, errors="surrogateescape")
        script.chmod(0o700)
        env = {
            **({} if asked.options.get("-env") == "none" else asked.env),
            **{name: os.environ[name] for name in ("HOME", "USER", "LSF_ENVDIR", "LSF_BINDIR")},
            "LSB_JOBID": str(asked.id),
            "LSB_JOBINDEX": str(job.index),
            "LSB_JOBNAME": job.name,
            "LSB_QUEUE": asked.queue,
            "LSB_HOSTS": " ".join(job.hosts),
            "LSB_MCPU_HOSTS": "".join(f"{host} {slots} " for host, slots in Counter(job.hosts).items()),
            "LS_SUBCWD": asked.directory,
            **({} if self.settings["ibm"] else {"VOLCLAVA_VERSION": "22"}),
        }
        directory = asked.directory if os.path.isdir(asked.directory) else "/tmp"
        with (
            open(spool, "wb") as output,
            open(Path(directory, asked.options.get("-i", os.devnull))) as source,
        ):
            process = await asyncio.create_subprocess_exec(
                *([script] if asked.script.startswith("#!") else ["/bin/sh", script]),
                stdin=source,
                stdout=output,
                stderr=output,
                cwd=directory,
                env=env,
                start_new_session=True,
            )
        job.pid = process.pid
        job.log("Dispatched to " + " ".join(f"<{host}>" for host in job.hosts))
        job.log(f"Starting (Pid {job.pid})")
        job.log(f"Running with execution home <{env['HOME']}>, Execution CWD <{directory}>")
        finished = asyncio.create_task(process.wait())
        while not (await asyncio.wait([finished], timeout=0.2))[0]:
            self._enforce_limits(job)
        code = process.returncode
        self._finish(job, 128 - code if code < 0 else code, spool)
        if job.term == "REQUEUE_OWNER":
            # Until the master's next cycle a requeued job reads as ended, even as DONE.
            await asyncio.sleep(self.settings["requeue_seconds"])
            job.status, job.hosts, job.max_memory = "PEND", (), 0
            job.start = job.end = job.exit_code = job.term = None
            job.log("Pending: Job has been requeued")
            self._live += [] if job in self._live else [job]
        self.dispatch()

    def _enforce_limits(self, job):
        asked = job.submission
        if job.term:
            return
        if asked.memory_limit:
            job.max_memory = max(job.max_memory, sum(job.processes().values()))
            if job.max_memory > asked.memory_limit:
                self.kill(job, "MEMLIMIT")
        if asked.minutes and time.time() - job.start > asked.minutes * self.settings["seconds_per_minute"]:
            self.reach_run_limit(job)

    def _finish(self, job, code, spool):
        job.status, job.exit_code, job.end, job.pid = "EXIT" if code else "DONE", code, time.time(), None
        outcome = f"Exited with exit code {code}." if code else "Done successfully."
        job.log(f"{outcome} The CPU time used is 0.0 seconds")
        # As in LSF, the output file does not exist until now, and quotes the script.
        pattern = job.submission.options.get("-o", os.devnull)
        name = re.sub(
            "%[JI]", lambda found: str(job.index if "I" in found[0] else job.submission.id), pattern
        )
        with suppress(OSError), open(Path(job.submission.directory, name), "ab") as output:
            report = (
                f"Sender: LSF System <lsfadmin@{job.hosts[0]}>\nSubject: Job {job.label}: <{job.name}>\n\n"
                f"Your job looked like:\n\n{'-' * 60}\n# LSBATCH: User input\n{job.submission.script}\n"
                f"{'-' * 60}\n\n{outcome}\n\nThe output (if any) follows:\n\n"
            )
            output.write(os.fsencode(report) + spool.read_bytes())
        spool.unlink()
