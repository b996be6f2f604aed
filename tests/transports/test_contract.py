"""What every transport promises."""

import hashlib
import os
import random
import secrets
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.cluster.transports import open_transport
from airflow_hpc_provider.exceptions import InvalidArgument, RemoteError, Unreachable
from tests.labs.base import is_alive, wait_until
from tests.transports.support import CLIENTS, PATIENCE, read_all, run, transport_to, works


@pytest.fixture(scope="module", params=["local", *CLIENTS])
def transport(request):
    if request.param == "local":
        made = open_transport(None, None, None, None, {})
    else:
        made = transport_to(request.getfixturevalue("lab"), request.param)
    with closing(made):
        yield made


@pytest.mark.parametrize("status", [0, 3, 127, 255])
def test_status_and_streams_are_the_scripts(transport, status):
    script = f"echo out; printf err >/dev/stderr; exit {status}"
    assert run(transport, script) == (status, b"out\n", "err")


def test_a_killed_script_has_a_status(transport):
    assert run(transport, "kill -9 $$") == (137, b"", "")


def test_a_killed_shell_has_none(transport):
    with pytest.raises(Unreachable, match="killed"):
        run(transport, "kill -9 $PPID")


def test_input_and_output_are_untouched(transport):
    data = b"\n\n#hpc 1\n\0\r\n~." + random.Random(1).randbytes(20_000_000)
    assert run(transport, "sha256sum", data)[1].split()[0].decode() == hashlib.sha256(data).hexdigest()
    assert run(transport, 'f=$(mktemp); cat >"$f"; cat "$f"; rm "$f"', data)[1] == data


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(st.text("'\"\\!$`#\n\r\t\x01\x7f%é☃ a0", min_size=8))
def test_any_text_in_a_script_arrives(transport, text):
    assert run(transport, f"printf %s {shlex.quote(text)}; cat", b"!") == (0, text.encode() + b"!", "")


def test_a_script_may_be_longer_than_a_command_line(transport):
    assert run(transport, f"a={'x' * 500_000}; echo ${{#a}}")[1] == b"500000\n"


def test_a_nul_in_a_script_is_refused(transport):
    with pytest.raises(InvalidArgument, match="NUL"):
        transport.start("echo \0")


def test_the_script_is_on_no_command_line_and_in_no_environment(transport, keep):
    secret = secrets.token_hex()
    process = keep(transport.start(f"echo $$; env; exec >&-; read # {secret}", login=True))
    output = process.read(65536, PATIENCE)
    shell = psutil.Process(int(output.split()[0]))
    around = [shell, shell.parent(), *psutil.Process().children(recursive=True)]
    assert not [other for other in around if is_alive(other) and secret in " ".join(other.cmdline())]
    process.close_input()
    assert secret.encode() not in output + read_all(process)


def test_a_flood_of_errors_stalls_nothing_and_its_end_is_kept(transport):
    status, output, errors = run(transport, "head -c 30000000 /dev/zero >&2; echo last >&2; echo done")
    assert (status, output) == (0, b"done\n")
    assert errors.endswith("\0last\n") and len(errors) <= 65536


def test_silence_is_unreachable_and_the_process_goes_on(transport, keep):
    process = keep(transport.start("read -r line; echo $line"))
    with pytest.raises(Unreachable, match="No answer"):
        process.read(1, 0.05)
    with pytest.raises(Unreachable, match="No answer"):
        process.wait(0.05)
    process.write(b"abc\n", PATIENCE)
    assert process.read(2, PATIENCE) == b"ab"
    assert read_all(process) == b"c\n"


def test_writing_to_a_script_that_does_not_read_times_out(transport, keep):
    process = keep(transport.start("while echo; do sleep 0.2; done"))
    with pytest.raises(Unreachable, match="No answer"):
        process.write(bytes(20_000_000), 0.2)


def test_writing_to_a_script_that_has_ended(transport, keep):
    process = keep(transport.start("head -c 1 >/dev/null; echo full >&2; exit 4"))
    with pytest.raises(BrokenPipeError):
        process.write(bytes(50_000_000), PATIENCE)
    assert process.wait(PATIENCE) == (4, "full\n")


@pytest.mark.parametrize("whole_transport", [False, True])
def test_closing_wakes_a_reader_and_ends_the_script(transport, whole_transport):
    process = transport.start("echo $$; read")
    shell = psutil.Process(int(process.read(100, PATIENCE)))
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(process.read, 1, 10 * PATIENCE)
        wait_until(reading.running, interval=0.01)
        (transport if whole_transport else process).close()
        assert isinstance(reading.exception(PATIENCE), Unreachable)
    process.close()
    wait_until(lambda: not is_alive(shell), interval=0.01)
    assert works(transport)


def test_a_background_process_outlives_its_script(transport):
    sleeper = psutil.Process(int(run(transport, "sleep 60 </dev/null >/dev/null 2>&1 & echo $!")[1]))
    transport.close()
    assert works(transport)
    assert is_alive(sleeper)
    sleeper.kill()


def test_no_descriptors_leak(transport, many_descriptors):
    transport.close()
    assert works(transport)
    before = psutil.Process().num_fds()
    assert all(works(transport) for _ in range(5))
    wait_until(lambda: psutil.Process().num_fds() <= before, interval=0.01)


@pytest.mark.parametrize("login", [False, True])
def test_airflows_variables_stay_out_of_local_scripts(local, home, monkeypatch, login):
    for name in ("AIRFLOW__CORE__FERNET_KEY", "AIRFLOW_CONN_DB", "_AIRFLOW_WWW_USER_PASSWORD"):
        monkeypatch.setenv(name, "hush")
    monkeypatch.setenv("ORDINARY", "kept")
    (home / ".profile").write_text("export AIRFLOW__API__SECRET_KEY=hush\n")
    output = run(local, "env; cat /proc/$PPID/environ", login=login)[1]
    assert b"ORDINARY=kept" in output and b"hush" not in output


def test_a_local_login_keeps_the_callers_path(local, tmp_path, monkeypatch):
    (tmp_path / "tool").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert run(local, "command -v tool", login=True)[1].decode() == f"{tmp_path}/tool\n"


def test_a_local_script_has_its_own_session_in_the_home_folder(local, home):
    session, folder = run(local, "cut -d' ' -f6 /proc/$$/stat; pwd")[1].decode().split()
    assert int(session) != os.getsid(0) and folder == str(home)


def test_no_local_bash(local, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RemoteError, match="bash is not on this machine's PATH"):
        local.start("true")
