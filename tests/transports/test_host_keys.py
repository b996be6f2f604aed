import json
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.cluster.transports.known_hosts import Entry, parse_host_key
from airflow_hpc_provider.exceptions import AccessDenied, InvalidArgument
from tests.labs.base import run_command
from tests.labs.sshd import SshLab
from tests.transports.support import certify, make_key, public_key, works


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("other", "authority"):
        make_key(folder / name)
    make_key(folder / "ecdsa", "ecdsa")
    make_key(folder / "rsa", "rsa", "-b", "2048")
    certify(folder / "ecdsa", folder / "authority", "127.0.0.1", "-h")
    return folder


@pytest.fixture(scope="module")
def lab(keys):
    config = [f"HostKey {keys}/ecdsa", f"HostKey {keys}/rsa", f"HostCertificate {keys}/ecdsa-cert.pub"]
    with SshLab(config=config) as lab:
        yield lab


@pytest.fixture
def known_hosts(home, lab, keys):
    def write(text):
        values = {name: public_key(keys / name) for name in ("other", "authority", "ecdsa", "rsa")}
        path = home / ".ssh/known_hosts"
        path.write_text(text.format(name=f"[{lab.host}]:{lab.port}", key=lab.host_key, **values) + "\n")
        return path

    return write


def test_an_unknown_host_gives_its_fingerprint_and_a_line_that_works(lab, connect):
    logins = lab.logins()
    with pytest.raises(AccessDenied, match="is not known") as refusal:
        connect(lab, host_key=None).start("true")
    assert run_command("ssh-keygen", "-lf", lab.known_hosts).split()[1] in str(refusal.value)
    assert lab.logins() == logins
    assert works(connect(lab, **json.loads("{" + str(refusal.value).splitlines()[-1] + "}")))


def test_an_unknown_host_is_refused_unless_the_check_is_off(lab, connect, client, home):
    with pytest.raises(AccessDenied, match="host_key"):
        connect(lab, client, host_key="", no_host_key_check="false").start("true")
    assert works(connect(lab, client, host_key="", no_host_key_check="true"))
    assert not (home / ".ssh/known_hosts").exists()


def test_a_changed_key_is_refused(lab, connect, client, keys):
    with pytest.raises(AccessDenied, match=r"(?i)has changed"):
        connect(lab, client, host_key=public_key(keys / "other")).start("true")


def test_host_key_may_be_of_any_kind_that_the_server_has(lab, connect, client, keys):
    assert works(connect(lab, client, host_key=public_key(keys / "rsa").split()[1]))


def test_the_ssh_providers_limits_on_algorithms(lab, connect):
    assert works(connect(lab, ciphers=["aes256-ctr"]))
    with pytest.raises(InvalidArgument, match="shares no algorithm"):
        connect(lab, ciphers=["aes256-ctr"], disabled_algorithms={"ciphers": ["aes256-ctr"]}).start("true")


def test_host_key_may_hold_an_authority(lab, connect, client, keys):
    assert works(connect(lab, client, host_key=f"@cert-authority * {public_key(keys / 'authority')}"))


@pytest.mark.parametrize(
    "text",
    [
        "{name} {ecdsa}",
        "{name} {other}\n{name} {key}",
        "\ufeff# saved on Windows\r\n\r\nnonsense\r\nelsewhere,{name} {key} a comment\r\n",
        "[127.0.0.?]:* {key}",
        "@cert-authority {name} {authority}",
        "@cert-authority 127.0.0.* {authority}",
        "@cert-authority * {other}\n{name} {ecdsa}",
    ],
)
def test_known_hosts_that_vouch_for_the_host(lab, connect, known_hosts, text):
    known_hosts(text)
    assert works(connect(lab, host_key=None))


def test_hashed_known_hosts(lab, connect, client, known_hosts):
    path = known_hosts("{name} {ecdsa}")
    run_command("ssh-keygen", "-H", "-f", path)
    assert lab.host not in path.read_text()
    assert works(connect(lab, client, host_key=None))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("elsewhere {key}", "not known"),
        ("{key}", "not known"),
        ("*,!{name} {key}", "not known"),
        ("#{name} {key}", "not known"),
        ("{name} {authority}", "has changed"),
        ("{name} {key}\n@revoked * {key}", "@revoked"),
        ("@cert-authority * {other}", "unknown authority"),
        ("@cert-authority * {authority}\n@revoked * {authority}", "@revoked"),
        ("@cert-authority * {authority}\n@revoked * {ecdsa}", "@revoked"),
    ],
)
def test_known_hosts_that_do_not(lab, connect, known_hosts, text, cause):
    known_hosts(text)
    with pytest.raises(AccessDenied, match=cause):
        connect(lab, host_key=None).start("true")


@pytest.fixture
def reissue(keys):
    """sshd reads its certificate again for each connection."""
    shutil.copy(keys / "ecdsa-cert.pub", keys / "saved")
    yield lambda *arguments: certify(keys / "ecdsa", keys / "authority", *arguments)
    shutil.copy(keys / "saved", keys / "ecdsa-cert.pub")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["elsewhere", "-h"], "for other hosts"),
        (["127.0.0.1", "-h", "-V", "-2d:-1d"], "expired"),
        (["127.0.0.1"], "not a plain host certificate"),
    ],
)
def test_unfit_host_certificates(lab, connect, known_hosts, reissue, arguments, cause):
    known_hosts("@cert-authority * {authority}")
    reissue(*arguments)
    with pytest.raises(AccessDenied, match=cause):
        connect(lab, host_key=None).start("true")


def test_forms_of_host_key(keys):
    line = public_key(keys / "other")
    (bare,) = parse_host_key(line)
    assert str(bare) == line
    assert parse_host_key(line.split()[1]) == parse_host_key(f"{line} root@login") == (bare,)
    named = Entry("", "[login]:22", bare.blob)
    assert parse_host_key(f"# login:22 SSH-2.0\r\n[login]:22 {line}\r\n\r\n{line}; {line}") == (
        named,
        bare,
        bare,
    )
    assert parse_host_key(f"ssh-gateway {line}") == (Entry("", "ssh-gateway", bare.blob),)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.text(st.characters(codec="ascii"), max_size=20),
    st.binary(min_size=32, max_size=40),
    st.text(st.characters(codec="ascii"), max_size=20),
)
def test_any_host_key_is_read_or_refused_by_name(before, key, after):
    line = str(Entry("", "", b"\0\0\0\x07ssh-rsa" + len(key).to_bytes(4) + key))
    assert str(parse_host_key(line)[0]) == line
    text = f"{before} {line} {after}"
    try:
        entries = parse_host_key(text)
    except InvalidArgument as error:
        assert re.match("host_key", str(error))  # noqa: PT017
    else:
        assert [entry.blob for entry in parse_host_key("\n".join(map(str, entries)))] == [
            entry.blob for entry in entries
        ]
