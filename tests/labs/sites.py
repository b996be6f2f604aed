"""A backend under test, as the behavioural suite sees it."""

import json
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.labs.base import REPOSITORY, end, run_command

POLL_INTERVAL = 2
LOCAL_SCHEDULER = REPOSITORY / "airflow_hpc_provider/wrapper/local_scheduler.sh"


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
    """Finds its jobs among this machine's processes, by the paths in its own folder that they carry."""

    def __init__(self, folder):
        work_dir, data_dir = f"{folder}/work", f"{folder}/data"
        os.mkdir(work_dir)
        os.mkdir(data_dir)
        extra = {"scheduler": "local", "work_dir": work_dir, "poll_interval": POLL_INTERVAL}
        connection = json.dumps({"conn_type": "hpc", "extra": extra})
        super().__init__("local", "local_site", connection, work_dir, data_dir)
        self._prefix = f"{folder}/"

    def cancel(self, job_id):
        if folder := self._job_folders().get(job_id):
            run_command("bash", "-c", 'source "$1" && local_cancel "$2"', "bash", LOCAL_SCHEDULER, folder)

    def live_jobs(self):
        return sorted(self._job_folders())

    def close(self):
        while left := [process for process in psutil.process_iter() if self._is_of_a_job(process)]:
            end(left)

    def _job_folders(self):
        folders = filter(None, map(self._locked_folder, psutil.pids()))
        return {folder.name: folder for folder in folders}

    def _locked_folder(self, pid):
        """The local scheduler holds a job's lock on descriptor 9 for as long as the job lives."""
        with suppress(OSError):
            target = os.readlink(f"/proc/{pid}/fd/9")
            if target.startswith(self._prefix) and target.endswith("/lock") and pid != os.getpid():
                return Path(target).parent
        return None

    def _is_of_a_job(self, process):
        with suppress(psutil.Error):
            variables = process.environ()
            paths = (variables.get(name, "") for name in ("HPC_WORKDIR", "HPC_SHARED"))
            return (
                self._locked_folder(process.pid)
                or self._locked_folder(process.ppid())
                or any(path.startswith(self._prefix) for path in paths)
            )
        return False
