"""Runs scripts through the system's ssh, for sites with a second factor or Kerberos."""

from __future__ import annotations

import dataclasses
import math
import os
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from airflow_hpc_provider.cluster.transports.bootstrap import OUTAGE_STATUS, REMOTE_COMMAND
from airflow_hpc_provider.cluster.transports.known_hosts import known_name
from airflow_hpc_provider.cluster.transports.pipes import ChildStreams, environment_without_airflow, hang_up
from airflow_hpc_provider.cluster.transports.pool import Connection, Full, Gone, PooledTransport
from airflow_hpc_provider.cluster.transports.settings import Settings
from airflow_hpc_provider.cluster.transports.ssh_messages import explain_ssh
from airflow_hpc_provider.exceptions import HpcError, InvalidArgument, Unreachable

_EXIT_SECONDS = 10
_NO_SESSION = "hpc-no-session"
# Leaves room for what ssh appends, within the 104 bytes of a socket's path.
_LONGEST_TEMP = 50
# The master ends when its input closes, so it cannot outlive a worker that is killed.
_TETHER = 'exec 3<&0; { read -r _ <&3; rm -rf "$0"; kill 0; } >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
# ssh takes these from -F to jump hosts too, and keeps the first value that it reads.
_FIXED = """\
BatchMode yes
Compression no
ServerAliveCountMax 3
LogLevel INFO
RequestTTY no
ForwardAgent no
ForwardX11 no
PermitLocalCommand no
"""


class OpenSshTransport(PooledTransport):
    def __init__(self, settings: Settings) -> None:
        unusable = ("password", "private_key", "private_key_passphrase", "ciphers", "disabled_algorithms")
        if given := [name for name in unusable if getattr(settings, name)]:
            raise InvalidArgument(
                f"transport 'openssh' cannot use {' or '.join(given)}. It takes key_file, an agent, a "
                "ControlMaster connection and ~/.ssh/config. Use those, or set transport to 'paramiko'."
            )
        super().__init__(settings)

    def _connect(self, *, others_are_full: bool) -> Connection:
        return _Master(self._settings, may_borrow=not others_are_full)


class _Master(Connection):
    """A logged-in ssh that others share: the one that the user's configuration names, or else a new one."""

    def __init__(self, settings: Settings, *, may_borrow: bool) -> None:
        if not (program := shutil.which("ssh")):
            raise InvalidArgument("transport 'openssh' needs ssh on the PATH. Install the OpenSSH client.")
        self._settings = settings
        self._environment = environment_without_airflow() | {"SSH_ASKPASS_REQUIRE": "never"}
        self._child: subprocess.Popen[bytes] | None = None
        base = tempfile.gettempdir()
        self._folder = Path(
            tempfile.mkdtemp(prefix="hpc-", dir=base if len(base) < _LONGEST_TEMP else "/tmp")
        )
        self._remove_folder = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._ssh = [program, "-F", str(self._folder / "config"), "-o", "ClearAllForwardings=yes"]
        self._target = _target_arguments(settings)
        try:
            self._socket = self._configure().get("controlpath", "none")
            if not may_borrow or self._socket == "none" or self._ask("-O", "check").returncode:
                self._log_in()
        except BaseException:
            self.close()
            raise

    def open(self) -> ChildStreams:
        # Turned away by its master, ssh would log in by itself. This proxy reports that, and prevents it.
        options = ["-S", self._socket.replace("%", "%%"), "-o", f"ProxyCommand=echo {_NO_SESSION} 3>&1 >&2"]
        host = self._settings.host
        arguments = [self._ssh[0], "-F", os.devnull, "-T", *options, "--", host, REMOTE_COMMAND]
        try:
            return _ClientStreams(arguments, self._environment | {"SHELL": "/bin/sh"}, host)
        except OSError as error:
            raise Unreachable(f"Could not run ssh: {error}") from error

    def close(self) -> None:
        if child := self._child:
            assert child.stdin is not None
            child.stdin.close()
            hang_up(child, signal.SIGTERM)
        self._remove_folder()

    def _configure(self) -> dict[str, str]:
        """Writes ssh's configuration, and returns what it means for the host."""
        settings, config, pinned = self._settings, self._folder / "config", self._folder / "known_hosts"
        config.write_text(_config_text(settings))
        answer = self._ask("-G")
        if answer.returncode:
            raise InvalidArgument(f"ssh's configuration does not work: {answer.stderr.strip()}")
        options = dict(line.partition(" ")[::2] for line in answer.stdout.splitlines())
        if settings.host_key:
            name = options.get("hostkeyalias") or known_name(options["hostname"], int(options["port"]))
            entries = (dataclasses.replace(entry, hosts=entry.hosts or name) for entry in settings.host_key)
            pinned.write_text("".join(f"{entry}\n" for entry in entries))
            files = f"GlobalKnownHostsFile {_quote(pinned)} {options['globalknownhostsfile']}\n"
            config.write_text(files + _config_text(settings))
        return options

    def _ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [*self._ssh, *arguments, *self._target],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                env=self._environment,
                start_new_session=True,
                timeout=self._settings.conn_timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Unreachable(f"ssh {' '.join(arguments)} {self._settings.host} did not answer.") from None

    def _log_in(self) -> None:
        host, socket, log = self._settings.host, self._folder / "socket", self._folder / "log"
        if (key_file := self._settings.key_file) and not os.access(os.path.expanduser(key_file), os.R_OK):
            raise InvalidArgument(f"key_file {key_file} cannot be read, on {os.uname().nodename}.")
        self._socket = str(socket)
        options = ["-N", "-S", self._socket, "-o", "ControlMaster=yes", "-o", "ControlPersist=no"]
        with log.open("wb") as errors:
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, self._folder, *self._ssh, *options, *self._target],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=self._environment,
                start_new_session=True,
            )
        # ConnectTimeout covers neither the login itself nor a chain of jump hosts.
        deadline = time.monotonic() + 2 * self._settings.conn_timeout
        while not socket.exists():
            if self._child.poll() is not None:
                raise explain_ssh(log.read_text(errors="replace"), host)
            if time.monotonic() > deadline:
                raise Unreachable(f"{host} stopped answering during the login.")
            time.sleep(0.01)


class _ClientStreams(ChildStreams):
    def __init__(self, arguments: Sequence[str], environment: dict[str, str], host: str) -> None:
        super().__init__(arguments, environment)
        self._host = host

    def failure(self, errors: str) -> HpcError | None:
        if _NO_SESSION in errors:
            return (Full if "Session open refused" in errors else Gone)(errors)
        with suppress(subprocess.TimeoutExpired):
            if 0 <= self.child.wait(_EXIT_SECONDS) < OUTAGE_STATUS:
                return None
        return Unreachable(f"Lost the connection to {self._host} while starting bash. {errors}".strip())


def _target_arguments(settings: Settings) -> list[str]:
    options = {"-l": settings.login, "-p": settings.port, "-J": settings.proxy_jump}
    words = [word for flag, value in options.items() if value for word in (flag, str(value))]
    return [*words, "--", settings.host]


def _config_text(settings: Settings) -> str:
    ssh_folder = Path.home() / ".ssh"
    lines = [
        _FIXED,
        f"ConnectTimeout {math.ceil(settings.conn_timeout)}",
        f"ServerAliveInterval {math.ceil(settings.conn_timeout / 3)}",
    ]
    if settings.no_host_key_check:
        lines += ["StrictHostKeyChecking no", f"UserKnownHostsFile {os.devnull}"]
    else:
        lines.append("StrictHostKeyChecking yes")
    if settings.key_file:
        lines.append("IdentityFile " + _quote(os.path.expanduser(settings.key_file).replace("%", "%%")))
    elif not settings.look_for_keys:
        lines.append("IdentityFile none")
    # ssh finds its own files by the password database; Airflow's HOME may be elsewhere.
    known_hosts = " ".join(_quote(ssh_folder / name) for name in ("known_hosts", "known_hosts2"))
    lines += [f"Include {_quote(ssh_folder / 'config')}", "Include /etc/ssh/ssh_config"]
    return "\n".join([*lines, f"UserKnownHostsFile {known_hosts}", ""])


def _quote(path: Path | str) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"') + '"'
