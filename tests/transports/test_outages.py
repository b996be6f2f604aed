"""Limits of the server, and connections that fail."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import paramiko
import pytest

from airflow_hpc_provider.cluster.transports import open_transport, pool
from airflow_hpc_provider.exceptions import Unreachable
from tests.labs.base import wait_until
from tests.labs.sshd import SshLab
from tests.transports.support import PATIENCE, read_all, run, works


def test_opening_connects_nothing(lab, connect, client):
    logins = lab.logins()
    transport = connect(lab, client)
    assert lab.logins() == logins
    assert works(transport) and lab.logins() == logins + 1


def test_threads_share_one_login_beyond_max_sessions(lab, connect, client, monkeypatch):
    monkeypatch.setattr(pool, "SESSION_PATIENCE", PATIENCE)
    logins, transport = lab.logins(), connect(lab, client)
    with ThreadPoolExecutor(25) as threads:
        outputs = list(threads.map(lambda n: run(transport, f"sleep 0.1; echo {n}")[1], range(25)))
    assert outputs == [b"%d\n" % n for n in range(25)]
    assert lab.logins() == logins + 1


def test_long_commands_beyond_max_sessions_get_more_connections(connect, client, keep, monkeypatch):
    monkeypatch.setattr(pool, "SESSION_PATIENCE", 0)
    monkeypatch.setattr(pool, "MOST_CONNECTIONS", 2)
    with SshLab(config=["MaxSessions 1"]) as lab:
        transport = connect(lab, client)
        first, second = keep(transport.start("cat")), keep(transport.start("cat"))
        with pytest.raises(Unreachable, match="MaxSessions"):
            transport.start("true")
        for process in (first, second):
            process.write(b"alive", PATIENCE)
            assert process.read(5, PATIENCE) == b"alive"
        assert lab.logins() == 2


def test_logins_dropped_by_max_startups_are_retried_quietly(connect, client, caplog):
    caplog.set_level(logging.INFO)
    with SshLab(config=["MaxStartups 2"]) as lab, ThreadPoolExecutor(6) as threads:
        with socket.create_connection((lab.host, lab.port)), socket.create_connection((lab.host, lab.port)):
            results = threads.map(works, [connect(lab, client) for _ in range(6)])
            wait_until(lambda: "MaxStartups" in lab.daemon_log("sshd"), interval=0.01)
        assert all(results)
    assert caplog.text == ""


def test_a_lost_connection_is_never_an_end_or_a_status(lab, connect, client, keep):
    transport = connect(lab, client)
    process = keep(transport.start("echo half; cat"))
    assert process.read(5, PATIENCE) == b"half\n"
    lab.drop_connections()
    for call in (read_all, lambda p: p.wait(PATIENCE), lambda p: p.write(b"x", PATIENCE)):
        with pytest.raises(Unreachable, match="Lost the connection"):
            call(process)
    assert works(transport)


def test_a_script_that_may_have_started_is_not_started_again(lab, connect, client):
    transport, profile, starts = connect(lab, client), lab.home / ".bash_profile", lab.home / f"{client}.log"
    assert works(transport)
    profile.write_text(f"echo >>{starts}; while [ -e {profile} ]; do sleep 0.05; done\n")
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(transport.start, "true", login=True)
        wait_until(starts.exists, interval=0.01)
        lab.drop_connections()
        profile.unlink()
        assert isinstance(starting.exception(PATIENCE), Unreachable)


def test_a_server_that_is_down_and_comes_back(lab, connect, client):
    transport = connect(lab, client)
    lab.stop()
    try:
        with pytest.raises(Unreachable, match="Connection refused") as error:
            transport.start("true")
    finally:
        lab.start()
    assert "MaxStartups" not in str(error.value)
    assert works(transport)


def test_a_connection_that_goes_silent_is_replaced(lab, connect, client, keep):
    def eventually(action):
        """With so short a conn_timeout, a healthy login on a busy machine may time out too."""

        def attempt():
            with suppress(Unreachable):
                return action()

        return wait_until(attempt)

    transport = connect(lab, client, conn_timeout=1)
    process = keep(eventually(lambda: transport.start("cat")))
    logins = lab.logins()
    lab.freeze()
    try:
        with pytest.raises(Unreachable):
            process.write(bytes(50_000_000), 0.2)
        process.close()
        assert eventually(lambda: works(transport)) and lab.logins() > logins
    finally:
        lab.thaw()


def test_a_server_that_never_greets(client, keep):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        extras = {"transport": client, "conn_timeout": "0.3", "look_for_keys": False}
        transport = keep(open_transport("127.0.0.1", "ada", None, listener.getsockname()[1], extras))
        with pytest.raises(Unreachable, match=r"no SSH greeting|stopped answering|timed out"):
            transport.start("true")


def test_commands_that_end_during_a_change_of_keys(lab, connect, monkeypatch):
    """paramiko changes keys every 512 MB."""
    monkeypatch.setattr(paramiko.Packetizer, "REKEY_BYTES", 30_000)
    logins, transport = lab.logins(), connect(lab)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: run(transport, "head -c 30000 /dev/zero"), range(20)))
    assert results == [(0, bytes(30000), "")] * 20
    assert works(transport) and lab.logins() == logins + 1
