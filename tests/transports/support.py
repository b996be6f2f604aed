from contextlib import closing

from airflow_hpc_provider.cluster.transports import open_transport
from tests.labs.base import run_command

PATIENCE = 60
CLIENTS = ["paramiko", "openssh"]


def read_all(process):
    return b"".join(iter(lambda: process.read(1 << 20, PATIENCE), b""))


def run(transport, script, data=b"", login=False):
    """The exit status, output and errors of a script."""
    with closing(transport.start(script, login=login)) as process:
        if data:
            process.write(data, PATIENCE)
        process.close_input()
        output = read_all(process)
        status, errors = process.wait(PATIENCE)
    return status, output, errors


def works(transport):
    return run(transport, "echo hello") == (0, b"hello\n", "")


def transport_to(lab, client="paramiko", password=None, **extras):
    defaults = {"key_file": str(lab.key_file), "host_key": lab.host_key, "look_for_keys": False}
    return open_transport(lab.host, lab.user, password, lab.port, {**defaults, "transport": client, **extras})


def make_key(path, kind="ed25519", *options, passphrase=""):
    """Returns the public key."""
    run_command("ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "", "-f", path, *options)
    return public_key(path)


def public_key(path):
    return path.with_name(f"{path.name}.pub").read_text().strip()


def certify(path, authority, principal, *options):
    run_command("ssh-keygen", "-q", "-s", authority, "-I", "test", "-n", principal, *options, f"{path}.pub")
