"""Works out the route to a host from the connection and ``~/.ssh/config``."""

from __future__ import annotations

import getpass
import glob
import hashlib
import os
import re
import shlex
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paramiko import SSHConfig, SSHException

from airflow_hpc_provider.cluster.transports.known_hosts import known_name
from airflow_hpc_provider.cluster.transports.settings import Address, Settings, parse_jumps
from airflow_hpc_provider.exceptions import InvalidArgument

_DEEPEST = 16
_MATCH_TIMEOUT = 30
_LINE = re.compile(r"(\w+)[\s=]+(.*)")
_CRITERIA = ("all", "canonical", "final", "host", "originalhost", "user", "localuser")
_COMMANDS = ("proxycommand", "match")
_PATHS = ("identityfile", "certificatefile", "identityagent", "userknownhostsfile")


@dataclass(frozen=True)
class Hop:
    host: str
    port: int
    user: str
    known_as: str
    known_hosts: tuple[Path, ...]
    identity_files: tuple[Path, ...]
    certificate_file: Path | None
    identities_only: bool
    agent: str | None
    proxy_command: str | None

    def __str__(self) -> str:
        return f"{self.user}@{self.host}" + ("" if self.port == 22 else f":{self.port}")


def find_route(settings: Settings) -> list[Hop]:
    """The jump hosts, nearest first, and then the host itself."""
    try:
        return _route(Address(settings.host, settings.login, settings.port), settings.proxy_jump, 0)
    except InvalidArgument:
        raise
    except (SSHException, OSError, ValueError, KeyError, subprocess.TimeoutExpired) as error:
        raise InvalidArgument(f"Cannot use ~/.ssh/config: {error}") from error


class _Config(SSHConfig):
    _config: list[dict[str, Any]]

    def _tokenize(self, options: dict[str, Any], alias: str, key: str, value: str) -> str:
        """paramiko knows only some of ssh's tokens, and takes every ``~`` for the home folder."""
        if key not in (*_PATHS, "proxycommand", "proxyjump", "match-exec"):
            return value
        here, local_user = socket.gethostname(), getpass.getuser()
        tokens = {
            "l": here,
            "h": options.get("hostname", alias),
            "p": options.get("port", "22"),
            "r": options.get("user", local_user),
        }
        tokens["C"] = hashlib.sha1("".join(tokens.values()).encode(), usedforsecurity=False).hexdigest()
        tokens |= {"%": "%", "d": str(Path.home()), "i": str(os.getuid()), "L": here.partition(".")[0]}
        tokens |= {"k": options.get("hostkeyalias", alias), "n": alias, "u": local_user}
        value = os.path.expandvars(value) if key in _PATHS else value
        return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), value)

    def _does_match(
        self,
        match_list: list[dict[str, Any]],
        host: str,
        canonical: bool,
        final: bool,
        options: dict[str, Any],
    ) -> bool:
        """paramiko's own ``Match exec`` would pass Airflow's standard input to the command."""
        base: Any = super()
        # paramiko always reads the file a second time. ssh does so only if it is asked to.
        asked = (item["type"] == "final" for block in self._config for item in block.get("matches", ()))
        if final and not canonical and not any(asked):
            return False
        context = canonical, final, options
        for criterion in match_list:
            if criterion["type"] == "exec":
                command = self._tokenize(options, host, "match-exec", criterion["param"])
                if _succeeds(command) == criterion["negate"]:
                    return False
            elif criterion["type"] not in _CRITERIA or not base._does_match([criterion], host, *context):
                return False
        return bool(match_list)


def _succeeds(command: str) -> bool:
    quiet = subprocess.DEVNULL
    status = subprocess.call(
        ["sh", "-c", command],
        stdin=quiet,
        stdout=quiet,
        stderr=quiet,
        start_new_session=True,
        timeout=_MATCH_TIMEOUT,
    )
    return status == 0


def _route(address: Address, proxy_jump: str | None, depth: int) -> list[Hop]:
    if depth > _DEEPEST:
        raise InvalidArgument(f"ProxyJump in ~/.ssh/config goes round in a circle at {address.host}.")
    # The first value wins, as on ssh's command line.
    given = {"User": address.user, "Port": address.port, "ProxyJump": proxy_jump}
    lines = [f"{name} {value}" for name, value in given.items() if value]
    _read(Path.home() / ".ssh/config", address.host, lines, 0)
    options = _look_up(lines, address.host)
    proxy = next((name for name in options if name in ("proxyjump", "proxycommand")), None)
    hop = _hop(options, options["proxycommand"] if proxy == "proxycommand" else None)
    jumps = parse_jumps(options["proxyjump"], "ProxyJump in ~/.ssh/config") if proxy == "proxyjump" else []
    # Only the nearest jump host may have a proxy of its own.
    hops = [_route(jump, "none" if index else None, depth + 1) for index, jump in enumerate(jumps)]
    return [*(jump for part in hops for jump in part), hop]


def _look_up(lines: list[str], host: str) -> dict[str, Any]:
    return _Config.from_text("\n".join(lines)).lookup(host)


def _read(path: Path, host: str, lines: list[str], depth: int) -> None:
    """Adds a file to ``lines``, without comments and with ``Include`` followed; paramiko does neither."""
    if depth > _DEEPEST:
        raise ValueError(f"{path} includes itself")
    if not path.is_file():
        return
    for line in map(str.strip, path.read_text("utf-8-sig", "replace").splitlines()):
        if not (match := _LINE.match(line)):
            continue
        keyword = match[1].lower()
        value = match[2] if keyword in _COMMANDS else re.sub(r'\s+#[^"]*$', "", match[2])
        if keyword == "hostname":  # paramiko expands it too late for Match.
            lines.append(f"hostname {value.replace('%h', host)}")
        elif keyword == "match":  # paramiko refuses "final all", which means "final".
            lines.append(re.sub(r"(?i)\bfinal\s+all$", "final", f"match {value}"))
        elif keyword != "include":
            lines.append(f"{keyword} {value}")
        elif "applies" in _look_up([*lines, "applies yes"], host):
            for pattern in shlex.split(value):
                for name in sorted(glob.glob(str(Path.home() / ".ssh" / os.path.expanduser(pattern)))):
                    _read(Path(name), host, lines, depth + 1)
                    lines.append("host *")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _hop(options: dict[str, Any], proxy_command: str | None) -> Hop:
    host, port = options["hostname"], int(options.get("port", 22))
    user = options.get("user") or getpass.getuser()
    known_hosts = [
        *shlex.split(options.get("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2")),
        *shlex.split(
            options.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2")
        ),
    ]
    agent = options.get("identityagent", "SSH_AUTH_SOCK")
    return Hop(
        host=host,
        port=port,
        user=user,
        known_as=options.get("hostkeyalias", "").lower() or known_name(host, port),
        known_hosts=tuple(map(_path, known_hosts)),
        identity_files=tuple(map(_path, options.get("identityfile", ()))),
        certificate_file=_path(options["certificatefile"]) if "certificatefile" in options else None,
        identities_only=options.get("identitiesonly", "no").lower() in ("yes", "true"),
        agent={"none": None, "SSH_AUTH_SOCK": os.environ.get("SSH_AUTH_SOCK")}.get(agent, str(_path(agent))),
        proxy_command=proxy_command,
    )
