import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import paramiko
import pytest

from airflow_hpc_provider.cluster.transports import open_transport
from airflow_hpc_provider.exceptions import AccessDenied, InvalidArgument
from tests.labs.base import end, require, run_command, wait_until
from tests.labs.sshd import SshLab
from tests.transports.support import PATIENCE, certify, make_key, public_key, works

PASSWORD = "correct horse é"


@pytest.fixture
def key(tmp_path):
    return tmp_path / "key"


def authorize(lab, line):
    with lab.authorized_keys.open("a") as file:
        print(line, file=file)


@pytest.fixture
def authority(lab, tmp_path):
    authorize(lab, f"cert-authority {make_key(tmp_path / 'authority')}")
    return tmp_path / "authority"


@pytest.fixture
def agent(lab, monkeypatch):
    require("ssh-agent")
    path = lab.folder / "agent"
    process = lab.spawn("agent", "ssh-agent", "-D", "-a", path)
    wait_until(lambda: "Agent pid" in lab.daemon_log("agent") and path.exists(), interval=0.01)
    monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
    yield lambda *arguments: run_command("ssh-add", *arguments)
    end([process])
    path.unlink()
    lab.log_file("agent").unlink()


@pytest.mark.parametrize(
    ("kind", "passphrase"),
    [
        (["ed25519", "-a", "1"], "open sesame"),
        (["ecdsa", "-m", "PEM"], "open sesame"),
        (["ecdsa", "-m", "PKCS8"], ""),
        (["rsa", "-b", "2048"], ""),
    ],
)
def test_private_keys_as_people_paste_them(lab, connect, key, kind, passphrase):
    authorize(lab, make_key(key, *kind, passphrase=passphrase))
    for line_break in ("\r\n", " ", "\\n"):
        text = key.read_text().replace("\n", line_break)
        assert works(connect(lab, key_file="", private_key=text, private_key_passphrase=passphrase))


def test_unusable_keys_are_named_and_not_quoted(lab, connect, key):
    make_key(key, "ed25519", "-a", "1", passphrase="open sesame")
    for extras, message in [
        ({"key_file": str(key)}, "key_file .* private_key_passphrase"),
        ({"key_file": f"{key}.pub"}, "key_file .* not a private key"),
        ({"private_key": "hush"}, "private_key is not a private key"),
        ({"private_key": key.read_text(), "private_key_passphrase": "hush"}, "private_key .*passphrase"),
    ]:
        with pytest.raises(InvalidArgument, match=message) as error:
            connect(lab, **extras).start("true")
        assert "hush" not in str(error.value)


def test_a_missing_key_file(lab, connect, client, key):
    with pytest.raises(InvalidArgument, match=f"key_file {key} cannot be read"):
        connect(lab, client, key_file=str(key)).start("true")


def test_the_usual_keys_are_used_unless_look_for_keys_is_off(lab, connect, home):
    shutil.copy(lab.key_file, home / ".ssh/id_ed25519")
    assert works(connect(lab, key_file=None, look_for_keys=""))
    with pytest.raises(AccessDenied, match="nothing to try"):
        connect(lab, key_file=None, look_for_keys="False").start("true")


def test_a_renewed_certificate_is_picked_up(lab, connect, client, key, authority):
    make_key(key)
    certify(key, authority, lab.user, "-V", "-2d:-1d")
    transport = connect(lab, client, key_file=str(key))
    with pytest.raises(AccessDenied, match="was refused"):
        transport.start("true")
    certify(key, authority, lab.user)
    assert works(transport)


def test_an_agents_key(lab, connect, client, agent):
    agent(lab.key_file)
    assert works(connect(lab, client, key_file=None))


@pytest.mark.parametrize("kind", [["ed25519"], ["rsa", "-b", "2048"]])
def test_an_agent_that_holds_only_a_certificate(lab, connect, agent, key, authority, kind):
    make_key(key, *kind)
    certify(key, authority, lab.user)
    agent(key)
    agent("-d", "-k", key)
    assert works(connect(lab, key_file=None))


def test_a_crowded_agent(lab, connect, agent, tmp_path):
    keys = [tmp_path / f"key{number}" for number in range(8)]
    for key in keys:
        make_key(key)
    agent(*keys)
    authorize(lab, public_key(keys[-1]))
    with pytest.raises(AccessDenied, match="Too many authentication failures"):
        connect(lab, key_file=None).start("true")
    keys[-1].write_text("locked")
    assert works(connect(lab, key_file=str(keys[-1])))


@pytest.fixture(scope="module")
def password_lab():
    require("chpasswd", root=True)
    with SshLab(config=["PasswordAuthentication yes", "KbdInteractiveAuthentication no"]) as lab:
        run_command("chpasswd", "-c", "SHA256", input=f"{lab.user}:{PASSWORD}\n", env=lab.env)
        yield lab


def test_a_password(password_lab, connect):
    assert works(connect(password_lab, password=PASSWORD, key_file=None))


def test_a_wrong_password_is_sent_once_however_many_tasks_have_it(password_lab, connect):
    def failures():
        return password_lab.daemon_log("sshd").count("Failed password")

    tasks = [connect(password_lab, password="hush", key_file=None) for _ in range(6)]
    with ThreadPoolExecutor(5) as threads:
        errors = [
            start.exception() for start in [threads.submit(task.start, "true") for task in tasks[1:] * 2]
        ]
    assert all(isinstance(error, AccessDenied) and "hush" not in str(error) for error in errors)
    with pytest.raises(AccessDenied, match="lock-out"):
        tasks[0].start("true")
    assert wait_until(failures) == 1
    assert works(connect(password_lab, password=PASSWORD, key_file=None))


def test_a_password_works_without_a_home_folder(password_lab, connect, monkeypatch):
    monkeypatch.setenv("HOME", "/dev/null")
    assert works(connect(password_lab, password=PASSWORD, key_file=None))


def test_a_jump_host_gets_no_password(password_lab, lab, connect, client, key, home):
    make_key(key)
    shutil.copy(password_lab.known_hosts, home / ".ssh")
    logged = len(password_lab.daemon_log("sshd"))
    jump = f"{password_lab.user}@{password_lab.host}:{password_lab.port}"
    password = PASSWORD if client == "paramiko" else None
    with pytest.raises(AccessDenied, match=password_lab.user):
        connect(lab, client, password, key_file=str(key), proxy_jump=jump).start("true")
    wait_until(lambda: "[preauth]" in password_lab.daemon_log("sshd")[logged:])
    assert "password" not in password_lab.daemon_log("sshd")[logged:]


def test_a_key_and_a_password_together(connect):
    require("chpasswd", root=True)
    with SshLab(config=["PasswordAuthentication yes", "AuthenticationMethods publickey,password"]) as lab:
        run_command("chpasswd", "-c", "SHA256", input=f"{lab.user}:{PASSWORD}\n", env=lab.env)
        assert works(connect(lab, password=PASSWORD))
        with pytest.raises(AccessDenied, match="asks for password"):
            connect(lab).start("true")


class Questioner(paramiko.ServerInterface):
    """Stands in for a PAM stack that asks questions, and lets nobody in."""

    def __init__(self, questions):
        self.questions, self.answers = list(questions), []

    def serve(self, listener):
        with paramiko.Transport(listener.accept()[0]) as session:
            session.add_server_key(paramiko.ECDSAKey.generate())
            session.start_server(threading.Event(), self)
            session.join(PATIENCE)

    def get_allowed_auths(self, username):
        return "keyboard-interactive"

    def check_auth_interactive(self, username, submethods):
        return self.check_auth_interactive_response([])

    def check_auth_interactive_response(self, responses):
        self.answers += responses
        if not self.questions:
            return paramiko.AUTH_FAILED
        return paramiko.InteractiveQuery("", "", (self.questions.pop(0), False))


@pytest.mark.parametrize(
    ("questions", "answers"),
    [
        (["Password: ", "Verification code: "], [PASSWORD]),
        (["Password: ", "Password: "], [PASSWORD]),
        (["One-time password (OATH) for ada: "], []),
    ],
)
def test_only_one_password_prompt_is_answered(keep, questions, answers):
    server = Questioner(questions)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        threads.submit(server.serve, listener)
        port = listener.getsockname()[1]
        transport = keep(open_transport("127.0.0.1", "ada", PASSWORD, port, {"no_host_key_check": True}))
        with pytest.raises(AccessDenied, match=r"cannot answer.*openssh"):
            transport.start("true")
    assert server.answers == answers
