"""A connection's SSH fields, checked."""

from __future__ import annotations

import getpass
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_hpc_provider.cluster.transports.known_hosts import Entry, parse_host_key
from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.settings import parse_seconds
from airflow_hpc_provider.jobs.units import parse_flag

# Names reach ssh's command line, and a shell through ProxyCommand's %h and %r.
_HOST = re.compile(r"\w[\w.+-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(%\w+)?")
_USER = re.compile(r"\w[\w.@+\\-]*")
_JUMP = re.compile(
    r"(?:ssh://)?(?:(?P<user>.+)@)?(?:\[(?P<address>.+)\]|(?P<host>[^:]+))(?::(?P<port>\d{1,5}))?"
)
_PORTS = range(1, 65536)
_LONGEST_TIMEOUT = 3600


@dataclass(frozen=True)
class Address:
    """A host as the user names it. What is left out comes from ``~/.ssh/config``."""

    host: str
    user: str | None = None
    port: int | None = None


@dataclass(frozen=True)
class Settings:
    host: str
    login: str | None
    port: int | None
    password: str | None = field(repr=False)
    transport: str
    proxy_jump: str | None
    key_file: str | None
    private_key: str | None = field(repr=False)
    private_key_passphrase: str | None = field(repr=False)
    look_for_keys: bool
    host_key: tuple[Entry, ...]
    no_host_key_check: bool
    conn_timeout: float
    ciphers: list[str]
    disabled_algorithms: dict[str, list[str]]


def read_settings(
    host: str | None, login: str | None, password: str | None, port: int | None, extras: Mapping[str, Any]
) -> Settings:
    proxy_jump = _text(extras, "proxy_jump")
    settings = Settings(
        host=(host or "").strip().removeprefix("[").removesuffix("]"),
        login=(login or "").strip() or None,
        port=_port(port),
        password=password or None,
        transport=(_text(extras, "transport") or "paramiko").lower(),
        proxy_jump=proxy_jump and re.sub(r"\s*,\s*", ",", proxy_jump),
        key_file=_text(extras, "key_file"),
        private_key=_text(extras, "private_key"),
        private_key_passphrase=str(extras.get("private_key_passphrase") or "") or None,
        look_for_keys=_flag(extras, "look_for_keys", default=True),
        host_key=parse_host_key(_text(extras, "host_key") or ""),
        no_host_key_check=_flag(extras, "no_host_key_check", default=False),
        conn_timeout=parse_seconds(extras, "conn_timeout", 30),
        ciphers=_names(extras.get("ciphers") or [], "ciphers"),
        disabled_algorithms=_algorithms(extras.get("disabled_algorithms") or {}),
    )
    _check(settings)
    return settings


def parse_jumps(text: str, setting: str) -> list[Address]:
    """The hosts of a ``ProxyJump`` value, nearest first."""
    if text.lower() == "none":
        return []
    jumps = []
    for item in text.split(","):
        match = _JUMP.fullmatch(item)
        if (
            not match
            or not _HOST.fullmatch(host := match["address"] or match["host"])
            or not _USER.fullmatch(match["user"] or "anyone")
            or int(match["port"] or 22) not in _PORTS
        ):
            raise InvalidArgument(f"{setting} must be [user@]host[:port], or several with commas between.")
        jumps.append(Address(host, match["user"], int(match["port"]) if match["port"] else None))
    return jumps


def _check(settings: Settings) -> None:
    if settings.transport not in ("paramiko", "openssh"):
        raise InvalidArgument(f"transport must be 'paramiko' or 'openssh', not {settings.transport!r}.")
    if not settings.host:
        _refuse_remote_settings(settings)
    elif not _HOST.fullmatch(settings.host):
        raise InvalidArgument(
            "The connection's host must be a bare name, address or ~/.ssh/config alias. "
            "The login and the port have fields of their own."
        )
    if settings.login and not _USER.fullmatch(settings.login):
        raise InvalidArgument(f"The connection's login, {settings.login!r}, is not a user name.")
    if settings.conn_timeout > _LONGEST_TIMEOUT:
        raise InvalidArgument(f"conn_timeout is in seconds, and may be at most {_LONGEST_TIMEOUT}.")
    if settings.proxy_jump:
        parse_jumps(settings.proxy_jump, "proxy_jump")
    if settings.key_file and (not settings.key_file.isprintable() or "PRIVATE KEY" in settings.key_file):
        raise InvalidArgument("key_file must be a path. The text of a key goes in private_key.")
    if settings.host_key and settings.no_host_key_check:
        raise InvalidArgument("host_key and no_host_key_check contradict each other. Remove one of them.")


def _refuse_remote_settings(settings: Settings) -> None:
    """A forgotten host must not send a cluster's jobs to this machine."""
    names = ("password", "proxy_jump", "key_file", "private_key", "host_key")
    given = [name for name in names if getattr(settings, name)]
    if settings.login and settings.login != getpass.getuser():
        given.insert(0, "login")
    if given:
        raise InvalidArgument(
            f"The connection has {', '.join(given)} but no host. "
            "Set the host, or remove them to run on this machine as Airflow's own user."
        )


def _text(extras: Mapping[str, Any], name: str) -> str | None:
    value = extras.get(name)
    if value is None:
        return None
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be text, not {type(value).__name__}.")
    return value.removeprefix("\ufeff").strip() or None


def _flag(extras: Mapping[str, Any], name: str, *, default: bool) -> bool:
    value = extras.get(name)
    return default if value in (None, "") else parse_flag(name, value)


def _names(value: object, name: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise InvalidArgument(f"{name} must list the names of algorithms, not be {value!r}.")
    return value


def _algorithms(value: object) -> dict[str, list[str]]:
    if not isinstance(value, dict):
        raise InvalidArgument(f'disabled_algorithms must be like {{"kex": ["name"]}}, not {value!r}.')
    return {kind: _names(names, "disabled_algorithms") for kind, names in value.items()}


def _port(port: int | None) -> int | None:
    if not port:
        return None
    if not str(port).isdecimal() or int(port) not in _PORTS:
        raise InvalidArgument(f"The connection's port must be from 1 to 65535, not {port!r}.")
    return int(port)
