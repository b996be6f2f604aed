"""
Runs one attempt of a task as a VM would, each runnable in a bubblewrap sandbox of its own.

Every image is this machine's ``/usr`` and Python, read-only, with no network and none of the worker's
files. An image whose name holds ``absent`` cannot be pulled, and one whose name holds ``biocontainers``
has only bash and BusyBox, as those do.
"""

import contextlib
import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

TIMEOUT = 50005
IMAGE_ENTRYPOINTS = {"bash": ["bash"]}
IMAGE_PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin"


def _busybox_tools():
    busybox = shutil.which("busybox")
    words = ["--ro-bind", busybox, "/bin/busybox", "--ro-bind", shutil.which("bash"), "/bin/bash"]
    for tool in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        words += ["--symlink", "busybox", f"/bin/{tool}"]
    return [*words, "--symlink", "/bin", "/usr/bin"]


def _image(name):
    words, folders = ["--dev", "/dev", "--proc", "/proc"], ["/lib", "/lib64"]
    if "biocontainers" in name:
        words += _busybox_tools()
    else:
        folders += ["/usr", "/etc", "/bin", "/sbin", sys.base_prefix, sys.prefix]
    for path in folders:
        words += ["--ro-bind-try", path, path]
    return words


def _docker_variables(options):
    """Of Docker's options, only ``--env`` has an effect here."""
    words = shlex.split(options)
    pairs = [value for flag, value in itertools.pairwise(words) if flag in ("-e", "--env")]
    pairs += [word.removeprefix("--env=") for word in words if word.startswith("--env=")]
    return dict(pair.split("=", 1) for pair in pairs)


class Vm:
    def __init__(self, spec, variables, buckets, disks):
        self.spec = spec
        self.variables = variables
        self.buckets = buckets
        self.disks = disks
        self.output = []
        self._lock = threading.Lock()
        self._processes = []
        self._stopped_with = None

    def stop(self, code):
        """Without warning, which is the worst that Google may do."""
        with self._lock:
            self._stopped_with = self._stopped_with or code
            self._kill(*self._processes)

    @staticmethod
    def _kill(*processes):
        for process in processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self):
        """The task's exit code: that of the first runnable to fail."""
        limit = threading.Timer(self.spec.max_run_duration.seconds or 14 * 86400, self.stop, [TIMEOUT])
        limit.start()
        with tempfile.TemporaryDirectory(dir=self.disks, ignore_cleanup_errors=True) as disk:
            failure = 0
            for runnable in self.spec.runnables:
                if not failure or runnable.always_run:
                    code = self._run_one(runnable, Path(disk))
                    failure = failure or (0 if runnable.ignore_exit_status else code)
            self._kill(*self._processes)
            for process in self._processes:
                if not process.stdout.closed:
                    self.output.append(process.communicate()[0])
        limit.cancel()
        return self._stopped_with or failure

    def _volumes(self, container, disk):
        host = {}
        for volume in self.spec.volumes:
            if volume.gcs.remote_path:
                host[volume.mount_path] = self.buckets / volume.gcs.remote_path
            else:
                host[volume.mount_path] = disk / Path(volume.mount_path).name
                host[volume.mount_path].mkdir(exist_ok=True)
        words = []
        for mapping in container.volumes or [f"{path}:{path}" for path in host]:
            source, target, *mode = mapping.split(":")
            empty = host.get(source) or tempfile.mkdtemp(dir=disk)
            words += ["--ro-bind" if mode == ["ro"] else "--bind", str(empty), target]
        return words

    def _run_one(self, runnable, disk):
        container = runnable.container
        if "absent" in container.image_uri:
            return 1
        default = IMAGE_ENTRYPOINTS.get(container.image_uri, []) if container.commands[:1] == ["-c"] else []
        command = [*([container.entrypoint] if container.entrypoint else default), *container.commands]
        variables = {
            "PATH": IMAGE_PATH,
            "HOME": "/root",
            **_docker_variables(container.options),
            **self.spec.environment.variables,
            **runnable.environment.variables,
            **self.variables,
        }
        sandbox = ["bwrap", "--unshare-all", "--as-pid-1", "--hostname", "container", "--chdir", "/"]
        sandbox += [
            "--dir",
            "/root",
            "--bind",
            tempfile.mkdtemp(dir=disk),
            "/tmp",
            *_image(container.image_uri),
        ]
        with self._lock:
            if self._stopped_with:
                return self._stopped_with
            process = subprocess.Popen(
                [*sandbox, *self._volumes(container, disk), "--", *command],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            self._processes.append(process)
        if runnable.background:
            return 0
        try:
            self.output.append(process.communicate(timeout=runnable.timeout.seconds or None)[0])
        except subprocess.TimeoutExpired:
            self._kill(process)
            return TIMEOUT
        return process.returncode
