"""Starts the stand-in, and presents it as a site."""

import json
import os
import shutil
import sys
from ctypes.util import find_library
from multiprocessing.managers import BaseManager
from pathlib import Path

from tests.labs.base import Lab, require, unavailable
from tests.labs.isolation import GUARD, google_guard
from tests.labs.sites import Site

PROJECT = "test-project"
REGION = "europe-west4"
BUCKETS = ("work", "data")
IMAGE = "debian:12-slim"
POLL_INTERVAL = 0.25
REAL_PROJECT = "HPC_TEST_GOOGLE"
TRUSTED_ROOTS = "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
# The mount and every container are gone as soon as the server is, however it ends.
NAMESPACES = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Levers(BaseManager):
    pass


Levers.register("cloud")
Levers.register("objects")


def trust_only_the_stand_in():
    """gRPC reads its trusted certificates once, so name their file before anything is started."""
    if not os.environ.get(REAL_PROJECT):
        os.environ[TRUSTED_ROOTS] = os.path.expanduser("~/batch-stand-in.pem")


class GoogleStandIn(Lab):
    """
    ``cloud`` is a ``batch.Cloud`` and ``objects`` an ``objects.Objects``, both in the server.

    Use it after ``tests.labs.isolation.isolate``, and only once in a process.
    """

    def _check_requirements(self):
        assert os.environ.get("NO_GCE_CHECK") == "true", "credential discovery must be turned off first"
        if os.environ.get(REAL_PROJECT):
            unavailable(f"the stand-in cannot run while {REAL_PROJECT} is set")
        require("bwrap", "unshare")
        if not (find_library("fuse3") and os.access("/dev/fuse", os.R_OK | os.W_OK)):
            unavailable("needs libfuse 3 and access to /dev/fuse")

    def _set_up(self):
        password = os.urandom(16)
        (self.folder / "password").touch(0o600)
        (self.folder / "password").write_bytes(password)
        paths = [str(GUARD), str(Path(__file__).parents[3])]
        environment = {"PYTHONPATH": os.pathsep.join(paths), **google_guard(self.folder)}
        command = [*NAMESPACES, sys.executable, "-m", "tests.standins.google.server", self.folder]
        server = self.spawn("google", *command, env=environment)
        self.wait_for_daemon("google", server, (self.folder / "addresses.json").exists)
        self.addresses = json.loads((self.folder / "addresses.json").read_text())
        shutil.copy(self.folder / "certificate.pem", os.environ[TRUSTED_ROOTS])
        levers = Levers(("127.0.0.1", self.addresses["levers"]), password)
        levers.connect()
        self.cloud, self.objects = levers.cloud(), levers.objects()

    def connection(self, **extras):
        """As the JSON of an ``AIRFLOW_CONN_`` variable holds it."""
        return {
            "conn_type": "google_cloud_platform",
            "extra": {
                "is_anonymous": True,
                "project": PROJECT,
                "api_endpoint": self.addresses["batch"],
                "storage_endpoint": self.addresses["storage"],
                "work_dir": "gs://work/airflow",
                "poll_interval": POLL_INTERVAL,
                "defaults": {"container": IMAGE, "location": REGION},
                **extras,
            },
        }


class GoogleSite(Site):
    """Its data is in a second bucket, which a job sees only if the provider mounts it."""

    def __init__(self, lab):
        self.lab, self.cloud = lab, lab.cloud
        super().__init__(
            "google", "google_site", json.dumps(lab.connection()), "gs://work/airflow", "gs://data/site"
        )

    def _key(self, path):
        path = str(path)
        return (path if path.startswith("gs://") else f"{self.data_dir}/{path}").removeprefix("gs://")

    def write(self, path, data):
        self.lab.objects.put(self._key(path), data.encode() if isinstance(data, str) else data)
        return f"gs://{self._key(path)}"

    def read(self, path):
        if (stored := self.lab.objects.follow(self._key(path))) is None:
            raise FileNotFoundError(path)
        return stored.data

    def exists(self, path):
        key = self._key(path)
        return bool(self.lab.objects.follow(key) or self.lab.objects.list(f"{key}/", limit=1))

    def cancel(self, job_id):
        self.cloud.cancel(job_id)

    def live_jobs(self):
        return self.cloud.job_ids(live=True)
