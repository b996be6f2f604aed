"""The known_hosts format, also used by ``host_key``. paramiko's reader has no markers or wildcards."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_hpc_provider.exceptions import InvalidArgument

AUTHORITY = "@cert-authority"
REVOKED = "@revoked"

_KEY = r"(?:(?:ssh|ecdsa|sk|rsa)-\S+\s+)?(?P<key>AAAA[A-Za-z0-9+/]{40,}=*)(?:\s.*)?"
# Hosts are optional and lazy, so that a key's type is never taken for a host.
_LINE = re.compile(rf"(?:(?P<marker>{AUTHORITY}|{REVOKED})\s+)?(?:(?P<hosts>[^\s#@]\S*)\s+)??{_KEY}")


@dataclass(frozen=True)
class Entry:
    marker: str
    hosts: str
    """Empty for a bare key, which stands for the connection's own host."""
    blob: bytes

    def matches(self, name: str) -> bool:
        if self.hosts.startswith("|1|"):
            with suppress(ValueError):
                salt, digest = map(base64.b64decode, self.hosts[3:].split("|"))
                return hmac.digest(salt, name.encode(), "sha1") == digest
        matching = [pattern for pattern in self.hosts.split(",") if _matches(pattern.lstrip("!"), name)]
        return bool(matching) and not any(pattern.startswith("!") for pattern in matching)

    def __str__(self) -> str:
        words = (self.marker, self.hosts, key_type(self.blob), base64.b64encode(self.blob).decode())
        return " ".join(filter(None, words))


def known_name(host: str, port: int) -> str:
    return host.lower() if port == 22 else f"[{host.lower()}]:{port}"


def key_type(blob: bytes) -> str:
    return blob[4 : 4 + int.from_bytes(blob[:4])].decode(errors="replace")


def fingerprint(blob: bytes) -> str:
    return "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")


def parse_host_key(text: str) -> tuple[Entry, ...]:
    """Keys as ``AAAA…``, ``type AAAA…`` or known_hosts lines. A one-line form field can use ``;`` between."""
    entries = []
    for line in map(str.strip, text.splitlines()):
        for item in [] if line.startswith("#") else re.split(r"\s*;\s*", line):
            if entry := _parse(item):
                entries.append(entry)
            elif item:
                raise InvalidArgument(
                    "host_key must hold public keys such as 'ssh-ed25519 AAAAC3…', one a line, "
                    "as ssh-keyscan prints them. A fingerprint is not enough."
                )
    return tuple(entries)


def read_entries(paths: Iterable[Path]) -> Iterator[Entry]:
    """Like ssh, passes over files and lines that it cannot read."""
    for path in paths:
        with suppress(OSError):
            lines = path.read_text("utf-8-sig", "replace").splitlines()
            yield from filter(None, map(_parse, lines))


def _parse(line: str) -> Entry | None:
    if match := _LINE.fullmatch(line.strip()):
        with suppress(ValueError):
            blob = base64.b64decode(match["key"])
            if _is_whole(blob) and re.fullmatch(r"[\w@.-]+", key_type(blob)):
                return Entry(match["marker"] or "", match["hosts"] or "", blob)
    return None


def _is_whole(blob: bytes) -> bool:
    """A key is a row of fields, each with its length. One that was cut short when copied does not add up."""
    end = 0
    while end < len(blob):
        end += 4 + int.from_bytes(blob[end : end + 4])
    return end == len(blob)


def _matches(pattern: str, name: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return pattern.lower() == name
    expression = re.escape(pattern.lower()).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(expression, name) is not None
