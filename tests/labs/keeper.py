"""The parent of everything that a lab starts: ``keeper.py [HOSTNAME]``, with JSON requests on its input.

Orphans are handed to it rather than to init, so detached jobs stay below it too. When its input ends, even
because the tests were killed, it kills what is below it and runs the lab's clean-up commands.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
CLONE_NEWUTS = 0x04000000


def call_libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")


def reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def spawn(log, argv, **options):
    with open(log, "ab") as output:
        return subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
        ).pid


def kill_descendants():
    deadline = time.monotonic() + 5
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)


def main(hostname=None):
    call_libc("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if hostname:
        call_libc("unshare", CLONE_NEWUTS)
        socket.sethostname(hostname)
    os.umask(0o022)
    signal.signal(signal.SIGCHLD, reap)
    # Handled rather than ignored: children would inherit an ignored signal.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)

    clean_up = []
    try:
        while (line := sys.stdin.readline()).strip():
            request = json.loads(line)
            if "at_exit" in request:
                clean_up.append(request["at_exit"])
            else:
                print(spawn(**request), flush=True)
    finally:
        kill_descendants()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for argv in reversed(clean_up):
            subprocess.run(argv, stdin=subprocess.DEVNULL)


if __name__ == "__main__":
    main(*sys.argv[1:])
