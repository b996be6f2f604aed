"""Decides whether a server's key belongs to the host that was asked for."""

from __future__ import annotations

import base64
import time
from collections.abc import Sequence

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from paramiko import PKey

from airflow_hpc_provider.cluster.transports.known_hosts import (
    AUTHORITY,
    REVOKED,
    Entry,
    fingerprint,
    key_type,
    read_entries,
)
from airflow_hpc_provider.cluster.transports.settings import Settings
from airflow_hpc_provider.cluster.transports.ssh_config import Hop
from airflow_hpc_provider.exceptions import AccessDenied

CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"


class HostTrust:
    def __init__(self, hop: Hop, settings: Settings, *, is_target: bool) -> None:
        self._hop = hop
        self._is_target = is_target
        self._unchecked = settings.no_host_key_check
        # An authority vouches for a name on any port.
        bare_name = hop.known_as.removeprefix("[").partition("]:")[0]
        self._principal = bare_name
        entries = [
            entry
            for entry in (*settings.host_key, *read_entries(hop.known_hosts))
            if entry.matches(hop.known_as)
            or (entry.marker and entry.matches(bare_name))
            or (not entry.hosts and entry in settings.host_key and (is_target or entry.marker == REVOKED))
        ]
        self._keys, self._authorities, self._revoked = (
            {entry.blob for entry in entries if entry.marker == marker} for marker in ("", AUTHORITY, REVOKED)
        )

    def order(self, algorithms: Sequence[str]) -> tuple[str, ...]:
        """A server shows one of its keys, so ask first for the kinds that can be checked."""
        known = {key_type(blob) for blob in self._keys - self._revoked}

        def rank(algorithm: str) -> int:
            if algorithm.endswith(CERTIFICATE_SUFFIX):
                return 0 if self._authorities else 3
            return 1 if ("ssh-rsa" if algorithm.startswith("rsa-") else algorithm) in known else 2

        return tuple(sorted(algorithms, key=rank))

    def verify(self, key: PKey) -> None:
        if self._unchecked:
            return
        blob, name = key.asbytes(), self._hop.known_as
        shown = f"{key_type(blob)} {fingerprint(blob)}"
        if blob in self._revoked:
            raise AccessDenied(f"The host key of {name} ({shown}) is marked @revoked. Tell the site.")
        if blob in self._keys:
            return
        if key.public_blob and self._authorities:
            if not (flaw := self._certificate_flaw(key.public_blob.key_blob)):
                return
            problem = f"The host certificate of {name} {flaw}."
        elif self._keys:
            problem = f"The host key of {name} has changed, or another machine is answering in its place."
        else:
            problem = f"The host key of {name} is not known."
        line = Entry("", "" if self._is_target else name, blob)
        raise AccessDenied(
            f"{problem} Its fingerprint is {shown}. If the site confirms that, add to the connection's "
            f'extras:\n"host_key": "{line}"'
            + ("" if self._is_target else "\nPut ; between this key and any that host_key already holds.")
        )

    def _certificate_flaw(self, blob: bytes) -> str | None:
        try:
            certificate = serialization.load_ssh_public_identity(str(Entry("", "", blob)).encode())
            assert isinstance(certificate, serialization.SSHCertificate)
            certificate.verify_cert_signature()
        except (ValueError, InvalidSignature, UnsupportedAlgorithm):
            return "has no valid signature"
        line = certificate.signature_key().public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        )
        authority = base64.b64decode(line.split()[1])
        principals = [principal.decode(errors="replace") for principal in certificate.valid_principals]
        if authority in self._revoked:
            return "is signed by an authority that is marked @revoked"
        if authority not in self._authorities:
            return "is signed by an unknown authority"
        if certificate.type is not serialization.SSHCertificateType.HOST or certificate.critical_options:
            return "is not a plain host certificate"
        if not certificate.valid_after <= time.time() < certificate.valid_before:
            return "has expired or is not valid yet"
        if principals and not Entry("", ",".join(principals), blob).matches(self._principal):
            return f"is for other hosts ({', '.join(principals)})"
        return None
