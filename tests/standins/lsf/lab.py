"""The stand-in behind a real sshd, and the site that the behavioural suite sees."""

import json
import os
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

from tests.labs.base import as_user, require
from tests.labs.sites import Site
from tests.labs.sshd import SshLab

COMMANDS = ["bsub", "bjobs", "bhist", "bkill", "brequeue", "bstop", "bresume", "bparams", "lsid", "lsadmin"]
# In IBM's dialect each success waits for a query.
POLL_INTERVAL = 0.3
# Every host of the stand-in is this machine.
BLAUNCH = """hosts=$3; shift 3
for _ in $hosts; do ((++rank)); LSF_PM_TASKID=$rank "$@" & started+=($!); done
for pid in "${started[@]}"; do wait "$pid" || status=$?; done
exit "${status:-0}"
"""
LAUNCHERS = {"lsf": ("blaunch", BLAUNCH), "volclava": ("lsrun", 'shift 2; exec "$@"')}


class LsfLab(SshLab):
    """``dialect`` is ``lsf``, for IBM's, or ``volclava``."""

    def __init__(self, dialect):
        super().__init__()
        self.dialect = dialect

    def connection(self, **extras):
        return super().connection(**{"scheduler": "lsf", **extras})

    def command(self, *argv, **options):
        return self.run(shlex.join(argv), **options)

    def control(self, *request):
        return json.loads(self.command(str(self.folder / "control"), json.dumps(request)))

    @contextmanager
    def configured(self, **settings):
        """Change the master's ``SETTINGS`` for a while."""
        before = self.control("set", settings)
        try:
            yield
        finally:
            self.control("set", before)

    def live_jobs(self):
        return sorted({job_id for job_id, status in self.control("jobs") if status not in ("DONE", "EXIT")})

    def _check_requirements(self):
        super()._check_requirements()
        require("/usr/bin/python3")

    def _set_up(self):
        state = self.folder / "state"
        self._session_env = {"LSF_ENVDIR": str(state), "LSF_BINDIR": str(self.folder / "bin")}
        super()._set_up()
        # The login user may not be able to read the repository.
        source = shutil.copytree(Path(__file__).parent, self.folder / "lsf")
        (source / "client.py").chmod(0o755)
        for link in (self.folder / "control", *(self.bin / name for name in COMMANDS)):
            link.symlink_to(source / "client.py")
        launcher, script = LAUNCHERS[self.dialect]
        (self.bin / launcher).write_text(f"#!/bin/bash\n{script}\n")
        (self.bin / launcher).chmod(0o755)
        state.mkdir()
        os.chown(state, self.uid, self.gid)
        (state / "lsf.conf").write_text("LSF_SERVERDIR=/lsf\nLSF_UNIT_FOR_LIMITS=MB\nLSB_JOB_MEMLIMIT=y\n")

        env = {**self._session_env, "USER": self.user}
        master = self.spawn(
            "master",
            *as_user(self.uid, self.gid),
            "/usr/bin/python3",
            "-Bm",
            "lsf.master",
            self.dialect,
            env=env,
        )
        self.wait_for_daemon("master", master, lambda: "ready" in self.daemon_log("master"))


class LsfSite(Site):
    def __init__(self, lab):
        self.lab = lab
        lab.run("mkdir -p work data")
        work_dir, data_dir = str(lab.home / "work"), str(lab.home / "data")
        connection = lab.connection(work_dir=work_dir, poll_interval=POLL_INTERVAL)
        super().__init__(lab.dialect, f"{lab.dialect}_site", connection, work_dir, data_dir)

    def cancel(self, job_id):
        self.lab.command("bkill", job_id, check=False)

    def live_jobs(self):
        return self.lab.live_jobs()
