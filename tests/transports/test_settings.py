import subprocess
import sys

import pytest

from airflow_hpc_provider.cluster.transports import open_transport
from airflow_hpc_provider.cluster.transports.settings import read_settings
from airflow_hpc_provider.exceptions import InvalidArgument

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43
EXTRAS = [
    *("transport", "proxy_jump", "key_file", "private_key", "private_key_passphrase"),
    *("host_key", "no_host_key_check", "look_for_keys", "conn_timeout"),
]


@pytest.mark.parametrize("blank", ["", None])
def test_blank_fields_are_the_defaults(blank):
    settings = read_settings(" login ", blank, blank, None, dict.fromkeys(EXTRAS, blank))
    assert settings == read_settings("login", None, None, None, {"cmd_timeout": 10})
    assert (settings.transport, settings.no_host_key_check, settings.look_for_keys) == (
        "paramiko",
        False,
        True,
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("transport", "telnet"),
        ("proxy_jump", "-v"),
        ("proxy_jump", "a,,b"),
        ("proxy_jump", "a:99999"),
        ("proxy_jump", ["a"]),
        ("key_file", "-----BEGIN\nhush"),
        ("key_file", "-----BEGIN OPENSSH PRIVATE KEY----- hush"),
        ("private_key", {"hush": 1}),
        ("host_key", "SHA256:abc"),
        ("host_key", KEY[:-8]),
        ("no_host_key_check", "maybe"),
        ("look_for_keys", 2),
        ("conn_timeout", "soon"),
        ("conn_timeout", 0),
        ("conn_timeout", 30000),
        ("ciphers", "aes256-ctr"),
        ("disabled_algorithms", ["ssh-rsa"]),
        ("disabled_algorithms", {"keys": "ssh-rsa"}),
        ("conn_timeout", float("inf")),
    ],
)
def test_a_bad_extra_is_named(name, value):
    with pytest.raises(InvalidArgument, match=name) as error:
        open_transport("login", None, None, None, {name: value})
    assert "hush" not in str(error.value)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (("ada@login", None, None, None, {}), "host"),
        (("login:22", None, None, None, {}), "host"),
        (("-v", None, None, None, {}), "host"),
        (("login", "a;b", None, None, {}), "login"),
        (("login", None, None, 70000, {}), "port"),
        (("login", None, None, None, {"host_key": KEY, "no_host_key_check": True}), "contradict"),
        (("", "someone-else", None, None, {"key_file": "key"}), "login, key_file but no host"),
        (("login", None, "hush", None, {"transport": "openssh"}), "cannot use password"),
        (("login", None, None, None, {"transport": "OpenSSH", "private_key": "hush"}), "use private_key"),
    ],
)
def test_a_bad_field_is_named(fields, name):
    with pytest.raises(InvalidArgument, match=name):
        open_transport(*fields)


def test_secrets_are_not_in_the_repr():
    extras = {"private_key": "hush", "private_key_passphrase": "hush"}
    assert "hush" not in repr(read_settings("::1", "DOMAIN\\ada", "hush", None, extras))


def test_openssh_without_ssh(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InvalidArgument, match="needs ssh on the PATH"):
        open_transport("127.0.0.1", None, None, None, {"transport": "openssh"}).start("true")


def test_paramiko_is_loaded_only_for_its_transport():
    code = """
import sys
from airflow_hpc_provider.cluster.transports import open_transport
for host, transport in [(None, None), ("login", "openssh"), ("login", None)]:
    open_transport(host, None, None, None, {"transport": transport})
    print("paramiko" in sys.modules, "airflow" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.splitlines() == ["False False", "False False", "True False"]
