"""What all labs share: a folder, ports, daemons, waiting, and clean-up that outlives the tests."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
IS_ROOT = os.geteuid() == 0
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_port_claims = []


def unavailable(reason):
    """Skip the test. Under CI, where everything must run, fail it."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require(*programs, root=False):
    path = f"{os.environ['PATH']}:{SYSTEM_PATH}"
    if missing := [name for name in programs if not shutil.which(name, path=path)]:
        unavailable(f"needs {', '.join(missing)}: see scripts/debian-packages.txt")
    if root and not IS_ROOT:
        unavailable(f"needs root to run {', '.join(programs)}")


def wait_until(condition, what="the condition", timeout=120, interval=0.1):
    """Return the first true value of ``condition()``. ``what`` is text, or a function that gives it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(interval)
    return value


def free_port():
    """A loopback port that no other lab takes while this process lives, even while its server is down."""
    while True:
        # Below the range from which Linux gives ports to clients.
        port = random.SystemRandom().randrange(20000, 32000)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0airflow-hpc-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _port_claims.append(claim)
            return port


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def send_signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def end(processes, number=signal.SIGKILL):
    send_signal(processes, number)
    wait_until(lambda: not any(map(is_alive, processes)), f"the end of {processes}", interval=0.02)


def as_user(user, group):
    """
    The words that make a command run as someone else, where the tests are root.

    Not subprocess's ``user=``: that takes a full fork, which can stall gRPC in other threads for a minute.
    """
    return ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"] if IS_ROOT else []


def run_command(*argv, check=True, **options):
    """Return the command's output. A failure quotes what it printed."""
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    if check and done.returncode:
        raise RuntimeError(f"{argv} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


class Lab:
    """Use it in a ``with`` block, or call ``open()`` and ``close()``. Subclasses write ``_set_up``."""

    hostname = None
    """If set, what the lab's processes take the machine's name to be. It needs root."""

    def __enter__(self):
        return self.open()

    def __exit__(self, *_):
        self.close()

    def open(self):
        self._check_requirements()
        # Not pytest's folder: other users must enter this one, and a socket's path must be short.
        self.folder = Path(tempfile.mkdtemp(prefix=f"hpc-{type(self).__name__.lower()}-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.env = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}
        self._keeper = subprocess.Popen(
            [sys.executable, "-IB", Path(__file__).with_name("keeper.py"), *filter(None, [self.hostname])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.env,
            start_new_session=True,
        )
        try:
            self.at_exit("rm", "-rf", "--one-file-system", self.folder)
            self._set_up()
        except BaseException:
            self.close()
            raise
        return self

    def close(self):
        if self._keeper.returncode is None:
            self._keeper.communicate("\n")

    def at_exit(self, *argv):
        """Run a command once the lab's processes are dead. The latest runs first."""
        self._tell_keeper(at_exit=argv)

    def spawn(self, name, *argv, env=None, **options):
        """Start a daemon that stays in the foreground, logging to ``<name>.log``."""
        env = {**self.env, **(env or {})}
        self._tell_keeper(log=self.log_file(name), argv=argv, env=env, cwd=self.folder, **options)
        try:
            return psutil.Process(int(self._keeper.stdout.readline()))
        except psutil.NoSuchProcess:
            raise RuntimeError(f"{name} ended at once:\n{self.daemon_log(name)[-3000:]}") from None

    def processes(self):
        """Everything that the lab started and that still lives, however it detached."""
        return psutil.Process(self._keeper.pid).children(recursive=True)

    def log_file(self, name):
        return self.folder / f"{name}.log"

    def daemon_log(self, name):
        return self.log_file(name).read_text(errors="replace")

    def wait_for_daemon(self, name, process, ready):
        def describe():
            return f"{name}, whose log ends:\n{self.daemon_log(name)[-3000:]}"

        wait_until(lambda: not is_alive(process) or ready(), describe)
        if not is_alive(process):
            raise RuntimeError(f"lost {describe()}")

    def _tell_keeper(self, **request):
        print(json.dumps(request, default=str), file=self._keeper.stdin, flush=True)

    def _check_requirements(self):
        pass

    def _set_up(self):
        pass
