"""Logs in with keys, certificates, an agent or a password. Nothing here ever prompts."""

from __future__ import annotations

import copy
import io
import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from paramiko.agent import AgentKey, AgentSSH
from paramiko.pkey import PublicBlob

from airflow_hpc_provider.cluster.transports.host_trust import CERTIFICATE_SUFFIX
from airflow_hpc_provider.cluster.transports.known_hosts import read_entries
from airflow_hpc_provider.cluster.transports.password_pause import PasswordPause
from airflow_hpc_provider.cluster.transports.settings import Settings
from airflow_hpc_provider.cluster.transports.ssh_config import Hop
from airflow_hpc_provider.cluster.transports.ssh_session import Session
from airflow_hpc_provider.exceptions import AccessDenied, InvalidArgument, Unreachable

_USUAL_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")
# sshd hangs up at the sixth failure by default, and the password needs its turn.
_KEYS_BEFORE_PASSWORD = 4
_ARMOUR = re.compile(r"(-----BEGIN [A-Z ]+-----)(.*)(-----END [A-Z ]+-----)", re.DOTALL)
_SECOND_FACTOR = 'For a second factor or Kerberos, set "transport": "openssh".'


class Credentials:
    """Keys are read again for every login, since short-lived ones are replaced on disk."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        account = f"{settings.login or ''}@{settings.host}:{settings.port or ''}"
        self.password_pause = PasswordPause(account, settings.password or "")

    def log_in(self, session: Session, hop: Hop, *, is_target: bool) -> None:
        with ExitStack() as resources:
            notes: list[str] = []
            keys = _Keyring(self.settings, hop, notes, resources).keys()
            # A gateway is never sent the cluster's password.
            password = self.settings.password if is_target else None
            _Login(self.password_pause, session, hop, password, notes).run(keys)


class _Login:
    def __init__(
        self, pause: PasswordPause, session: Session, hop: Hop, password: str | None, notes: list[str]
    ) -> None:
        self._pause = pause
        self._session = session
        self._hop = hop
        self._password = password
        self._notes = notes
        self._methods = ["publickey"]
        self._methods_known = False
        self._tried: list[str] = []
        self._password_sent = False
        self._prompted = False

    def run(self, keys: Iterator[tuple[str, paramiko.PKey]]) -> None:
        session, user = self._session, self._hop.user
        for label, key in keys:
            self._tried.append(label)
            with self._attempt():
                self._learn(session.auth_publickey(user, key))
            enough = self._password and len(self._tried) >= _KEYS_BEFORE_PASSWORD
            if session.is_authenticated() or "publickey" not in self._methods or enough:
                break
        if not session.is_authenticated() and not self._methods_known:
            with self._attempt():
                session.auth_none(user)
        if not session.is_authenticated() and self._password:
            with self._pause.turn():
                self._try_password(self._password)
        if not session.is_authenticated():
            raise self._give_up()

    def _try_password(self, password: str) -> None:
        if self._pause.is_on:
            self._notes.append(
                "The password failed in the last 15 minutes, and is held back to avoid a lock-out. To let "
                f"a new task try it now, delete the .refused files in {self._pause.file.parent}."
            )
            return
        with self._attempt():
            if "password" in self._methods:
                self._password_sent = True
                self._tried.append("the password")
                self._learn(self._session.auth_password(self._hop.user, password, fallback=False))
            elif "keyboard-interactive" in self._methods:
                self._learn(self._session.auth_interactive(self._hop.user, self._answer))
        if not self._session.is_authenticated():
            raise self._give_up()

    def _answer(self, _title: str, _instructions: str, prompts: Sequence[tuple[str, bool]]) -> list[str]:
        if not prompts:
            return []
        question = " ".join(text.strip() for text, _echo in prompts)
        wants_password = re.search(r"(?i)(?<!one-time )password", question) and len(prompts) == 1
        if self._password_sent or not self._password or not wants_password:
            self._prompted = True
            self._notes.append(f"The server asked {question!r}, which Airflow cannot answer.")
            raise paramiko.SSHException("unanswerable prompt")
        self._password_sent = True
        self._tried.append("the password")
        return [self._password]

    def _learn(self, methods: Sequence[str]) -> None:
        self._methods, self._methods_known = list(methods), True

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """Passes over a plain refusal. Silence or a lost connection is not one."""
        began = time.monotonic()
        try:
            yield
        except paramiko.BadAuthenticationType as error:
            self._learn(error.allowed_types)
        except (paramiko.SSHException, OSError, EOFError) as error:
            if self._session.farewell:
                self._notes.append(f"The server hung up: {self._session.farewell}.")
            if self._session.farewell or self._prompted:
                raise self._give_up() from None
            if not self._session.is_active() or time.monotonic() - began >= self._session.auth_timeout:
                raise Unreachable(f"{self._hop} stopped answering during the login.") from error

    def _give_up(self) -> AccessDenied:
        if self._password_sent:
            self._pause.begin()
        parts = [f"The login as {self._hop} was refused."]
        if self._tried:
            parts.append(f"Tried {', '.join(self._tried)}. Check the login name and these credentials.")
        else:
            parts.append("There was nothing to try: set key_file or private_key.")
        if self._methods_known and self._methods:
            parts.append(f"The server asks for {' or '.join(self._methods)}.")
        parts += self._notes
        if {"keyboard-interactive", "gssapi-with-mic"} & set(self._methods):
            parts.append(_SECOND_FACTOR)
        return AccessDenied(" ".join(parts))


class _Keyring:
    def __init__(self, settings: Settings, hop: Hop, notes: list[str], resources: ExitStack) -> None:
        self._settings = settings
        self._hop = hop
        self._notes = notes
        self._resources = resources
        # The SSH provider lets the password unlock a key too.
        self._passphrase = settings.private_key_passphrase or settings.password

    def keys(self) -> Iterator[tuple[str, paramiko.PKey]]:
        """Each key once, with a name for messages. They are loaded only as far as they are needed."""
        seen = set()
        for label, key in self._candidates():
            blob = key.public_blob.key_blob if key.public_blob else key.asbytes()
            if blob not in seen:
                seen.add(blob)
                yield label, key

    def _candidates(self) -> Iterator[tuple[str, paramiko.PKey]]:
        settings, hop = self._settings, self._hop
        if settings.private_key:
            try:
                key = _load_key(settings.private_key, self._passphrase)
            except ValueError as error:
                raise InvalidArgument(f"private_key {error}.") from None
            yield from self._with_certificate("private_key", key, hop.certificate_file)
        named = list(hop.identity_files)
        if settings.key_file:
            named.insert(0, Path(os.path.expanduser(settings.key_file.removesuffix("-cert.pub"))))
            yield from self._from_file(named[0], required=True)
        for path in named[bool(settings.key_file) :]:
            yield from self._from_file(path)
        usual = [Path.home() / ".ssh" / name for name in _USUAL_KEYS if settings.look_for_keys]
        usual = [] if hop.identity_files else [path for path in usual if os.path.exists(path)]
        yield from self._from_agent([*named, *usual])
        for path in usual:
            yield from self._from_file(path)

    def _from_file(self, path: Path, *, required: bool = False) -> Iterator[tuple[str, paramiko.PKey]]:
        try:
            key = _load_key(path.read_text(errors="replace"), self._passphrase)
        except (OSError, ValueError) as error:
            problem = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else str(error)
            # An agent may hold the unlocked key.
            if required and (isinstance(error, OSError) or not self._hop.agent):
                raise InvalidArgument(f"key_file {path} {problem}, on {socket.gethostname()}.") from None
            self._notes.append(f"{path} {problem}.")
        else:
            certificate = self._hop.certificate_file or Path(f"{path}-cert.pub")
            yield from self._with_certificate(str(path), key, certificate)

    def _with_certificate(
        self, label: str, key: paramiko.PKey, certificate: Path | None
    ) -> Iterator[tuple[str, paramiko.PKey]]:
        certified = copy.copy(key)
        if certificate:
            with suppress(OSError, ValueError):
                certified.load_certificate(certificate.read_text())
        if certified.public_blob:
            yield f"the certificate {certificate} (has it expired?)", certified
        yield label, key

    def _from_agent(self, files: list[Path]) -> Iterator[tuple[str, paramiko.PKey]]:
        if not self._hop.agent:
            return
        agent = AgentSSH()
        try:
            connection = self._resources.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(self._settings.conn_timeout)
            connection.connect(self._hop.agent)
            agent._connect(connection)  # type: ignore[attr-defined]
        except (OSError, paramiko.SSHException) as error:
            self._notes.append(f"The agent at {self._hop.agent} did not answer ({error}).")
            return
        public_files = (Path(f"{path}{suffix}") for path in files for suffix in ("", ".pub", "-cert.pub"))
        wanted = {entry.blob for entry in read_entries(public_files)}
        for key in sorted(agent.get_keys(), key=lambda key: key.blob not in wanted):
            if key.blob in wanted or not self._hop.identities_only:
                yield f"the agent's key {key.comment!r}", _keep_certificate(key)


def _keep_certificate(key: AgentKey) -> AgentKey:
    """paramiko would offer an agent's certificate as a bare key."""
    if key.name.endswith(CERTIFICATE_SUFFIX):
        key.public_blob = PublicBlob(key.name, key.blob)  # type: ignore[assignment]
        key.inner_key = None  # type: ignore[attr-defined]
    return key


def _load_key(text: str, passphrase: str | None) -> paramiko.PKey:
    """Raises ``ValueError`` with words that follow the key's name and quote none of it."""
    if not (armour := _ARMOUR.search(text)):
        raise ValueError("is not a private key in OpenSSH or PEM format")
    begin, body, end = armour.groups()
    # A form field turns line breaks into spaces, or keeps them as \n.
    lines = re.findall(r"(?:Proc-Type|DEK-Info): \S+|\S+", re.sub(r"\\[rn]", " ", body))
    body = "".join(line + ("\n\n" if line.startswith("DEK-Info") else "\n") for line in lines)
    data = f"{begin}\n{body}{end}\n".encode()
    load = serialization.load_ssh_private_key if "OPENSSH" in begin else serialization.load_pem_private_key
    try:
        try:
            key = load(data, None)
        except (TypeError, ValueError):
            key = load(data, (passphrase or "").encode())
    except (TypeError, ValueError):
        raise ValueError("is damaged, or needs the right private_key_passphrase") from None
    except UnsupportedAlgorithm:
        key = None
    if isinstance(key, rsa.RSAPrivateKey):
        return paramiko.RSAKey(key=key)
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return paramiko.ECDSAKey(vals=(key, key.public_key()))
    if isinstance(key, ed25519.Ed25519PrivateKey):
        unlocked = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
        return paramiko.Ed25519Key(file_obj=io.StringIO(unlocked.decode()))
    raise ValueError("is not an Ed25519, ECDSA or RSA key")
