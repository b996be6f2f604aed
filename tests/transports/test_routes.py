"""~/.ssh/config, jump hosts and ControlMaster."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from airflow_hpc_provider.cluster.transports import open_transport
from airflow_hpc_provider.cluster.transports.settings import read_settings
from airflow_hpc_provider.cluster.transports.ssh_config import find_route
from airflow_hpc_provider.exceptions import AccessDenied, InvalidArgument, Unreachable
from tests.labs.base import end, free_port, is_alive, run_command, wait_until
from tests.labs.sshd import SshLab
from tests.transports.support import run, works


@pytest.fixture(scope="module")
def gateway(lab):
    with SshLab() as gateway:
        shutil.copy(lab.authorized_keys, gateway.authorized_keys)
        yield gateway


def address(lab):
    return f"{lab.user}@{lab.host}:{lab.port}"


@pytest.fixture
def configure(home, lab, gateway, keep):
    """Writes the aliases ``cluster`` and ``gateway``, and gives a transport to the first."""

    def write(client, lines=""):
        text = f"Host cluster\n{lines}\n"
        for alias, server in (("cluster", lab), ("gateway", gateway)):
            text += f"Host {alias}\nHostName {server.host}\nPort {server.port}\nUser {server.user}\n"
        text += f"Host *\nIdentityFile {lab.key_file}\n"
        text += f"UserKnownHostsFile {lab.known_hosts} {gateway.known_hosts}\n"
        (home / ".ssh/config").write_text(text)
        return keep(open_transport("cluster", None, None, None, {"transport": client}))

    return write


@pytest.mark.parametrize("proxy", ["ProxyJump gateway", "ProxyCommand ssh -F {config} -W %h:%p gateway"])
def test_reconnecting_through_a_proxy(configure, client, lab, gateway, home, proxy, many_descriptors):
    transport = configure(client, proxy.format(config=home / ".ssh/config"))
    logins = gateway.logins()
    assert run(transport, "whoami")[1].decode().strip() == lab.user
    process = transport.start("read")
    gateway.drop_connections()
    with pytest.raises(Unreachable, match="Lost"):
        process.read(1, 60)
    assert works(transport)
    assert gateway.logins() == logins + 2


def test_a_chain_of_jump_hosts(lab, gateway, connect, client):
    before = lab.logins(), gateway.logins()
    host_key = lab.known_hosts.read_text() + gateway.known_hosts.read_text()
    assert works(connect(lab, client, proxy_jump=f"{address(lab)}, {address(gateway)}", host_key=host_key))
    assert (lab.logins(), gateway.logins()) == (before[0] + 2, before[1] + 1)


def test_a_jump_hosts_key_is_verified(lab, gateway, connect, client):
    host_key = f"{lab.host_key}\n{gateway.host_key}"
    with pytest.raises(AccessDenied, match=rf"\[127.0.0.1\]:{gateway.port}"):
        connect(lab, client, proxy_jump=address(gateway), host_key=host_key).start("true")


def test_a_host_that_is_down_behind_its_gateway(configure, client):
    with pytest.raises(Unreachable, match=r"(?i)connect failed") as error:
        configure(client, f"ProxyJump gateway\nPort {free_port()}").start("true")
    assert "MaxStartups" not in str(error.value)


def test_a_failing_proxy_command_is_quoted(configure, client):
    with pytest.raises(Unreachable, match=r"no-such-proxy.* not found") as error:
        configure(client, "ProxyCommand no-such-proxy %h").start("true")
    assert "MaxStartups" not in str(error.value)


def test_settings_meant_for_a_person_do_no_harm(configure, client):
    lines = (
        "RequestTTY force\nRemoteCommand tmux attach\nLogLevel QUIET\nControlMaster auto\nControlPersist 1h"
    )
    assert works(configure(client, lines))


CONFIG = """\
# Comments, case, = and Include
Include conf.d/*
Host other
    Include never
Host a b
    hostname=%h.example.org # the login node
    Port 2200
Match host b.example.org exec "test %h = b.example.org"
    User matched
Match exec "read line"
    User stdin
Host *
    User fallback
"""


@pytest.mark.parametrize("alias", ["a", "b", "c", "included"])
def test_the_config_is_read_as_ssh_reads_it(home, alias):
    folder = home / ".ssh"
    (folder / "conf.d").mkdir()
    (folder / "conf.d/site").write_text("Host included\n  Port 7\n")
    (folder / "never").write_text("Host *\n  User never\n")
    (folder / "absolute").write_text(CONFIG.replace("Include ", f"Include {folder}/"))
    (folder / "config").write_text("\ufeff" + CONFIG.replace("\n", "\r\n"))
    expected = run_command("ssh", "-G", "-F", folder / "absolute", alias).splitlines()
    (hop,) = find_route(read_settings(alias, None, None, None, {}))
    assert {f"hostname {hop.host}", f"port {hop.port}", f"user {hop.user}"} <= set(expected)


@pytest.mark.parametrize(
    "text",
    [
        "Match host real\nUser late\nHost a\nHostName real",
        "Match host real\nUser late\nHost a\nHostName real\nMatch final all\nPort 7",
        'HostKeyAlias k\nMatch exec "test %k,%n,%%h = k,a,%%h"\nUser matched',
        "User ada\nUserKnownHostsFile /keys/a~b/%k-%n-%h-%p-%r-%u-%i-%L-%l-%%h ${HOME}/more",
    ],
)
def test_tokens_and_passes_are_as_in_ssh(home, text):
    (home / ".ssh/config").write_text(
        f"{text}\nHost *\nUserKnownHostsFile /user\nGlobalKnownHostsFile /all\n"
    )
    expected = run_command("ssh", "-G", "-F", home / ".ssh/config", "a").splitlines()
    (hop,) = find_route(read_settings("a", None, None, None, {}))
    files = " ".join(map(str, hop.known_hosts[:-1]))
    assert {f"port {hop.port}", f"user {hop.user}", f"userknownhostsfile {files}"} <= set(expected)


def test_a_proxy_command_and_a_key_take_tokens(home):
    lines = "HostName real\nPort 7\nProxyCommand connect %n %h a~b 100%%\nIdentityFile ~/keys/%n-%p"
    (home / ".ssh/config").write_text(lines)
    (hop,) = find_route(read_settings("a", None, None, None, {}))
    assert (hop.proxy_command, hop.identity_files) == ("connect a real a~b 100%", (home / "keys/a-7",))


def test_the_connection_wins_over_the_config(home):
    (home / ".ssh/config").write_text("Host a\nUser b\nPort 1\nProxyCommand false\n")
    route = find_route(read_settings("a", "ada", None, 2, {"proxy_jump": "bob@[::1]:3"}))
    assert [(str(hop), hop.proxy_command) for hop in route] == [("bob@::1:3", None), ("ada@a:2", None)]


@pytest.mark.parametrize("text", ["Include config", "ProxyJump a", "Port many", "Match host"])
def test_a_broken_config_is_named(home, text):
    (home / ".ssh/config").write_text(text)
    with pytest.raises(InvalidArgument, match=r"~/\.ssh/config"):
        find_route(read_settings("a", None, None, None, {}))


def test_openssh_rides_a_master_that_a_person_opened(lab, home, keep):
    """Only the master has a credential, as after a second factor."""
    config, control = home / ".ssh/config", lab.folder / f"master-{lab.port}"
    config.write_text(f"ControlPath {lab.folder}/master-%p\nUserKnownHostsFile {lab.known_hosts}\n")
    extras = {"transport": "openssh", "look_for_keys": False}
    transport = keep(open_transport(lab.host, lab.user, None, lab.port, extras))
    with pytest.raises(AccessDenied, match="ControlMaster"):
        transport.start("true")

    options = ["-F", config, "-MN", "-i", lab.key_file, "-p", lab.port]
    master = lab.spawn("master", "ssh", *map(str, options), f"{lab.user}@{lab.host}")
    wait_until(control.exists, interval=0.01)
    assert works(transport)
    transport.close()
    assert works(transport)

    end([master])
    with pytest.raises(AccessDenied, match="ControlMaster"):
        transport.start("true")


def test_opensshs_own_master_ends_with_a_killed_worker(lab):
    code = (
        "import json, sys; from airflow_hpc_provider.cluster.transports import open_transport;"
        "t = open_transport(*json.loads(sys.argv[1])); p = t.start('read'); print(flush=True); input()"
    )
    extras = {"transport": "openssh", "key_file": str(lab.key_file), "host_key": lab.host_key}
    arguments = [sys.executable, "-c", code, json.dumps([lab.host, lab.user, None, lab.port, extras])]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        children = psutil.Process(worker.pid).children(recursive=True)
        (master,) = (child for child in children if child.name() == "ssh" and "-N" in child.cmdline())
        folder = Path(master.cmdline()[2]).parent
        assert folder.exists()
        worker.kill()
    wait_until(lambda: not any(map(is_alive, children)) and not folder.exists(), interval=0.01)
