"""A real sshd on loopback, with its stock limits."""

import getpass
import json
import os
import pwd
import secrets
import shlex
import shutil
import signal
from contextlib import suppress

import psutil

from tests.labs.base import (
    IS_ROOT,
    SYSTEM_PATH,
    Lab,
    as_user,
    end,
    free_port,
    is_alive,
    require,
    run_command,
    send_signal,
)


class SshLab(Lab):
    """Logs in to an account made for this lab, or to the caller's own if the caller is not root.

    ``env`` is set in every session, and ``config`` lines win over the lab's own sshd_config.
    ``bin`` is first on the login's PATH.
    """

    def __init__(self, env=None, config=(), shell="/bin/bash", hostname=None):
        self._session_env = env or {}
        self._config = config
        self._shell = shell
        self.hostname = hostname
        self._frozen = []

    def connection(self, **extras):
        """The JSON of an ``AIRFLOW_CONN_`` variable. An extra given as None is left out."""
        extra = {"key_file": str(self.key_file), "host_key": self.host_key, **extras}
        return json.dumps(
            {
                "conn_type": "hpc",
                "host": self.host,
                "port": self.port,
                "login": self.user,
                "extra": {name: value for name, value in extra.items() if value is not None},
            }
        )

    def run(self, command, **options):
        """Run a shell command as the login user and return its output. It does not count as a login."""
        env = {**self.env, "USER": self.user, "LOGNAME": self.user, **self._session_env}
        return run_command(
            *as_user(self.uid, self.gid), "bash", "-c", command, cwd=self.home, env=env, **options
        )

    def logins(self):
        return self.daemon_log("sshd").count("Accepted ")

    def start(self):
        starts = self._starts()
        sshd = shutil.which("sshd", path=SYSTEM_PATH)
        self._sshd = self.spawn("sshd", sshd, "-D", "-e", "-f", self.folder / "sshd_config")
        self.wait_for_daemon("sshd", self._sshd, lambda: self._starts() > starts)

    def stop(self):
        """Refuse new connections and end the open ones. Detached jobs live on."""
        end([self._sshd])
        self.drop_connections()

    def drop_connections(self):
        # Stopped first, because a connection that has just logged in forks once more.
        self.freeze()
        end(self._frozen)
        self._frozen = []

    def freeze(self):
        """Silence the open connections without closing them, as a dead network does. New ones work."""
        while running := [process for process in self._connections() if process not in self._frozen]:
            send_signal(running, signal.SIGSTOP)
            self._frozen += running

    def thaw(self):
        send_signal(self._frozen, signal.SIGCONT)
        self._frozen = []

    def _connections(self):
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if process != self._sshd and process.name().startswith("sshd") and is_alive(process):
                    found.append(process)
        return found

    def _starts(self):
        return self.daemon_log("sshd").count("Server listening")

    def _check_requirements(self):
        require("sshd", "ssh-keygen")
        require(self._shell, root=self._shell != "/bin/bash")

    def _set_up(self):
        self.host, self.port = "127.0.0.1", free_port()
        self.home, self.bin = self.folder / "home", self.folder / "bin"
        self.bin.mkdir()
        self._session_env = {"HOME": str(self.home), "PATH": f"{self.bin}:{SYSTEM_PATH}", **self._session_env}
        self._make_account()
        self._make_keys()
        variables = " ".join(f'"{name}={value}"' for name, value in self._session_env.items())
        # sshd keeps the first value that it reads.
        lines = [
            *self._config,
            f"ListenAddress {self.host}:{self.port}",
            f"HostKey {self.folder}/host_key",
            f"AuthorizedKeysFile {self.authorized_keys}",
            "PasswordAuthentication no",
            "PidFile none",
            "StrictModes no",
            "Subsystem sftp internal-sftp",
            f"SetEnv {variables}",
        ]
        (self.folder / "sshd_config").write_text("\n".join(lines) + "\n")
        self.log_file("sshd").touch()
        self.start()

    def _make_account(self):
        self.user = f"hpc{secrets.token_hex(4)}" if IS_ROOT else getpass.getuser()
        if IS_ROOT:
            os.makedirs("/run/sshd", mode=0o755, exist_ok=True)
            self.at_exit("userdel", "--force", self.user)
            options = ["--system", "--user-group", "--no-create-home", "--password=*"]
            shell = shutil.which(self._shell)
            run_command("useradd", *options, "-d", self.home, "-s", shell, self.user, env=self.env)
        account = pwd.getpwnam(self.user)
        self.uid, self.gid = account.pw_uid, account.pw_gid
        self.home.mkdir()
        # /etc/profile resets PATH in a login shell.
        (self.home / ".profile").write_text(f"PATH={shlex.quote(self._session_env['PATH'])}\n")
        for path in (self.home, self.home / ".profile"):
            os.chown(path, self.uid, self.gid)

    def _make_keys(self):
        self.key_file, self.known_hosts = self.folder / "id", self.folder / "known_hosts"
        self.authorized_keys = self.folder / "authorized_keys"
        for key in (self.key_file, self.folder / "host_key"):
            run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key)
        shutil.copy(self.folder / "id.pub", self.authorized_keys)
        self.host_key = (self.folder / "host_key.pub").read_text().strip()
        self.known_hosts.write_text(f"[{self.host}]:{self.port} {self.host_key}\n")
