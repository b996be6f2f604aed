"""A backend under test, as the behavioural suite sees it."""

import json
import os
import signal
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.labs.base import end, is_alive

POLL_INTERVAL = 2


@dataclass
class Site(ABC):
    """Paths given to its methods are absolute, or relative to ``data_dir``.

    A site whose files are not on this machine overrides ``write``, ``read`` and ``exists``.
    """

    name: str
    conn_id: str
    connection: str
    """The JSON of an ``AIRFLOW_CONN_`` variable."""
    work_dir: str
    data_dir: str
    """A folder that jobs may read and write."""

    def connection_with(self, **extras):
        connection = json.loads(self.connection)
        return json.dumps({**connection, "extra": {**connection["extra"], **extras}})

    def write(self, path, data):
        """Write text or bytes, owned like ``data_dir``, and return the absolute path."""
        target = Path(self.data_dir, path)
        created = [part for part in (target, *target.parents) if not part.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data.encode() if isinstance(data, str) else data)
        owner = os.stat(self.data_dir)
        for part in created:
            os.chown(part, owner.st_uid, owner.st_gid)
        return str(target)

    def read(self, path):
        """The file's bytes."""
        return Path(self.data_dir, path).read_bytes()

    def exists(self, path):
        return Path(self.data_dir, path).exists()

    @abstractmethod
    def cancel(self, job_id):
        """Cancel a job behind Airflow's back."""

    @abstractmethod
    def live_jobs(self):
        """The ids, as text, of the jobs that have not ended."""


class SlurmSite(Site):
    def __init__(self, lab):
        self.lab = lab
        lab.ssh.run("mkdir -p work data")
        work_dir, data_dir = str(lab.ssh.home / "work"), str(lab.ssh.home / "data")
        connection = lab.connection(work_dir=work_dir, poll_interval=POLL_INTERVAL)
        super().__init__("slurm", "slurm_site", connection, work_dir, data_dir)

    def cancel(self, job_id):
        self.lab.run("scancel", job_id)

    def live_jobs(self):
        return self.lab.live_jobs()


class LocalSite(Site):
    """A job is a wrapper that leads its own session, and its id is that process's."""

    def __init__(self, folder):
        self._folder = Path(folder)
        work_dir, data_dir = f"{folder}/work", f"{folder}/data"
        os.mkdir(work_dir)
        os.mkdir(data_dir)
        extra = {"scheduler": "local", "work_dir": work_dir, "poll_interval": POLL_INTERVAL}
        connection = json.dumps({"conn_type": "hpc", "extra": extra})
        super().__init__("local", "local_site", connection, work_dir, data_dir)

    def cancel(self, job_id):
        assert job_id in self.live_jobs()
        os.kill(int(job_id), signal.SIGTERM)

    def live_jobs(self):
        return [str(wrapper.pid) for wrapper in self._matching(self._is_wrapper)]

    def close(self):
        """Kill what is left of this site's jobs, which have all inherited its work folder's path."""
        end(self._matching(lambda process: self._is_wrapper(process) or self._is_payload(process)))

    def _is_wrapper(self, process):
        words = process.cmdline()
        return os.getsid(process.pid) == process.pid and any(
            word.startswith(f"{self.work_dir}/") and word.endswith("/.hpc/run.sh") for word in words
        )

    def _is_payload(self, process):
        return process.environ().get("HPC_WORKDIR", "").startswith(f"{self._folder}/")

    @staticmethod
    def _matching(predicate):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                if predicate(process) and is_alive(process):
                    found.append(process)
        return found
