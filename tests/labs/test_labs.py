"""The labs' promises to the machine that they run on."""

import pwd
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.labs.base import IS_ROOT, REPOSITORY, is_alive, require, run_command, wait_until

# It looks at the function and never calls it, so even a broken guard sends nothing.
WHOSE_DISCOVERY = "import google.auth; print(google.auth.default.__code__.co_filename)"
ABANDONED_LAB = """
import sys
from tests.labs.sshd import SshLab

lab = SshLab().open()
lab.spawn("detaching", "sh", "-c", "setsid --fork sleep 1000; exec sleep 1000")
print(lab.folder, lab.user, lab._keeper.pid, flush=True)
sys.stdin.read()
"""


def test_google_credential_discovery_is_replaced_here_and_in_subprocesses(capsys):
    exec(WHOSE_DISCOVERY, {})
    guard = f"{REPOSITORY}/tests/labs/guard/sitecustomize.py\n"
    assert capsys.readouterr().out == guard
    assert run_command(sys.executable, "-c", WHOSE_DISCOVERY) == guard


def test_a_missing_service_is_skipped_but_fails_under_ci(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    with pytest.raises(pytest.skip.Exception, match="needs no-such-daemon"):
        require("no-such-daemon")
    monkeypatch.setenv("CI", "true")
    with pytest.raises(pytest.fail.Exception, match="needs no-such-daemon"):
        require("no-such-daemon")


def test_a_lab_cleans_up_after_its_tests_are_killed():
    require("sshd")
    command = [sys.executable, "-c", ABANDONED_LAB]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=REPOSITORY) as tests:
        folder, user, pid = tests.stdout.readline().decode().split()
        keeper = psutil.Process(int(pid))
        wait_until(lambda: [child.name() for child in keeper.children()].count("sleep") == 2)
        started = keeper.children()
        tests.kill()
    wait_until(lambda: not is_alive(keeper))
    assert not any(map(is_alive, started))
    assert not Path(folder).exists()
    if IS_ROOT:
        assert user not in [account.pw_name for account in pwd.getpwall()]


def test_slurm_listens_only_on_loopback(slurm_lab):
    assert slurm_lab.ssh.run("srun --nodes=2 printenv SLURMD_NODENAME").count(slurm_lab.cluster) == 2
    assert listening_addresses(slurm_lab) == listening_addresses(slurm_lab.ssh) == {"127.0.0.1"}


def test_airflow_listens_only_on_loopback(airflow_lab):
    assert listening_addresses(airflow_lab) == {"127.0.0.1"}


def listening_addresses(lab):
    pids = {process.pid for process in lab.processes()}
    return {one.laddr.ip for one in psutil.net_connections() if one.pid in pids and one.status == "LISTEN"}
