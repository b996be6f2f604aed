"""Keeping secrets out of logs and traces."""

from __future__ import annotations

import re
from collections.abc import Iterable

MASK = "[secure]"

_SECRET_NAME = re.compile(
    r"^AWS|TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|KEY|(^|_)(PASS|PWD|AUTH)(_|$)", re.IGNORECASE
)
# A shorter value, such as "1" or "true", would blot out unrelated text.
_SHORTEST_SECRET = 5


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_parts(value: str) -> set[str]:
    """Logs are masked a line at a time, so each line of a value is a secret of its own."""
    return {line for line in map(str.strip, value.splitlines()) if len(line) >= _SHORTEST_SECRET}


def mask(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text
