"""Keeping secrets out of logs and traces."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

MASK = "[secure]"

_SECRET_NAME = re.compile(
    r"^AWS|TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|KEY|(^|_)(PASS|PWD|AUTH)(_|$)", re.IGNORECASE
)
# A shorter value, such as "1" or "true", would blot out unrelated text.
_SHORTEST_SECRET = 5
_IN_URL = re.compile(
    r"://[^\s/:@]*:(?!\d+/)(\S+?)@(?![^\s/]*@)"
    r"|://([\w-]{16,})@"  # A token in place of a user's name.
    r"""|(?:[?&](?:\w*(?:token|secret|key)|sig|signature)|\bpassword)=([^\s&;"'$][^\s&;"']*)""",
    re.IGNORECASE,
)
_QUOTING = r"""['"\\]"""


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_parts(value: str) -> set[str]:
    """Logs are masked a line at a time, so each line of a value is a secret of its own."""
    return {line for line in map(str.strip, value.splitlines()) if len(line) >= _SHORTEST_SECRET}


def url_passwords(text: str) -> set[str]:
    """As written, which may be percent-encoded: Airflow's masker knows only the plain form."""
    return {part for found in _IN_URL.findall(text) for part in secret_parts("".join(found))}


def secrets_of_env(env: Mapping[Any, object]) -> set[str]:
    return {
        part
        for name, value in env.items()
        for part in (secret_parts if is_secret_name(str(name)) else url_passwords)(str(value))
    }


def mask(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
        # As "set -x", printf %q or JSON shows it, with quotes and backslashes put in.
        if re.search(r"\W", secret) and len(bare := re.sub(_QUOTING, "", secret)) >= _SHORTEST_SECRET:
            text = re.sub(f"{_QUOTING}*+".join(map(re.escape, bare)), MASK, text)
    return text
