"""Account shells, and what people put in their start-up files."""

import subprocess

import psutil
import pytest

from airflow_hpc_provider.cluster.transports import bootstrap
from airflow_hpc_provider.exceptions import RemoteError, Unreachable
from tests.labs.base import require
from tests.labs.sshd import SshLab
from tests.transports.support import run

NOISE = (
    "echo Welcome; printf 'no newline'; echo quota >&2; read -r answer; cd /tmp; set -u; alias cat=false\n"
)
CSH_NOISE = "echo Welcome; echo quota >/dev/stderr; set answer=$<; cd /tmp; alias cat false\n"
BASH_PROFILE = NOISE + 'PATH=$PATH:~/bash-bin; module() { echo "loaded $2"; }; export -f module\n'
FILES = {
    "bash": {".bashrc": NOISE},
    "zsh": {".zshenv": NOISE, ".zprofile": NOISE + "PATH=~/zsh-bin:/usr/bin:/bin\n"},
    "tcsh": {".cshrc": CSH_NOISE, ".login": CSH_NOISE + "set path=(~/tcsh-bin /usr/bin /bin)\n"},
}


@pytest.fixture(scope="module", params=list(FILES))
def account(request):
    with SshLab(shell=f"/bin/{request.param}") as lab:
        for name, text in {".bash_profile": BASH_PROFILE, **FILES[request.param]}.items():
            (lab.home / name).write_text(text)
        for shell in ("bash", request.param):
            lab.run(f"mkdir -p {shell}-bin; ln -sf /bin/echo {shell}-bin/{shell}-tool")
        yield request.param, lab


@pytest.mark.parametrize("login", [False, True])
def test_start_up_files_do_not_reach_the_script(account, connect, client, login):
    _, lab = account
    result = run(connect(lab, client), 'echo "$PWD$unset ${BASH_VERSION:+bash}"; cat', b"\n\0in", login)
    assert result == (0, f"{lab.home} bash\n\n\0in".encode(), "")


def test_a_login_finds_the_commands_of_both_profiles(account, connect):
    shell, lab = account
    transport, script = connect(lab), f"bash-tool a; {shell}-tool b; bash -c 'module load gcc'"
    assert run(transport, script, login=True) == (0, b"a\nb\nloaded gcc\n", "")
    assert run(transport, script)[:2] == (127, b"")


@pytest.mark.parametrize(
    "profile",
    [
        "cat >/dev/null",
        "set -euxC; export SHELLOPTS",
        "printf '\\0a\\0\\0b'",
        "trap 'echo bye' EXIT; IFS=x; readonly TMOUT=1; export TMOUT",
        "cd() { echo moved; }; ls() { echo shadowed; }; export -f cd ls",
        "shopt -s expand_aliases; alias ls=false printf=false",
        "shopt -s extglob\nf() { case $1 in @(a|b)) ;; esac; }; export -f f",
        "echo 'echo noise; read; set -u; ls() { :; }' >~/env; export BASH_ENV=~/env",
        "exec sh",
        "exec zsh -f",
        "exec tcsh -f",
    ],
)
def test_awkward_profiles(local, home, profile):
    require("zsh", "tcsh")
    (home / ".bash_profile").write_text(f"export SITE=$'a\\nb \\'é'\n{profile}\n")
    result = run(local, 'false; echo "$SITE$unset"; ls -d /; cat', b"in", login=True)
    assert result == (0, "a\nb 'é\n/\nin".encode(), "")


def test_a_daemon_started_by_a_profile_holds_no_stream_open(local, home):
    (home / ".bash_profile").write_text("sleep 600 & export DAEMON=$!\n")
    psutil.Process(int(run(local, "echo $DAEMON", login=True)[1])).kill()


def test_a_login_brings_what_sbatch_passes_on_to_jobs(local, home):
    (home / ".bash_profile").write_text("umask 007; ulimit -S -s 4321; export BASH_ENV=/dev/null\n")
    assert run(local, "umask; ulimit -s; printenv BASH_ENV", login=True)[1] == b"0007\n4321\n/dev/null\n"


def test_a_profile_that_exits_is_quoted(local, home):
    (home / ".bash_profile").write_text("echo Your account has expired; exit\n")
    with pytest.raises(RemoteError, match=r"(?s)Your account has expired.*login profile"):
        local.start("true", login=True)


@pytest.fixture
def bashrc(lab):
    yield (lab.home / ".bashrc").write_text
    (lab.home / ".bashrc").unlink()


def test_a_missing_bash_is_named(lab, connect, client, bashrc):
    bashrc("PATH=/nowhere\n")
    with pytest.raises(RemoteError, match=r"needs bash 4\.2 .*bash: not found"):
        connect(lab, client).start("true")


def test_a_host_that_is_closed_for_maintenance_is_an_outage(lab, connect, client, bashrc):
    """The file answers as sshd does while /etc/nologin exists."""
    bashrc("echo Back on Monday >&2; exit 254\n")
    with pytest.raises(Unreachable, match="Back on Monday"):
        connect(lab, client).start("true")


def test_a_shell_that_takes_the_place_of_bash_runs_nothing(lab, connect, bashrc, monkeypatch):
    bashrc("exec sh\n")
    monkeypatch.setattr(bootstrap, "START_TIMEOUT", 0.5)
    with pytest.raises(Unreachable, match=r"~/\.bashrc"):
        connect(lab).start("\ntouch ran\n")
    assert not (lab.home / "ran").exists()


def test_a_script_that_is_cut_short_runs_nothing(home):
    payload = bootstrap.Script("touch ran; : more", login=False).payload
    for cut, ran in [(6, False), (0, True)]:
        subprocess.run(bootstrap.BASH_ARGUMENTS, input=payload[: len(payload) - cut], capture_output=True)
        assert (home / "ran").exists() == ran
