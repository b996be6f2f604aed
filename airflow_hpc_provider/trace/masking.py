"""Keeps secrets out of a record's ``env``."""

from __future__ import annotations

import re
from collections.abc import Mapping

from airflow_hpc_provider.jobs.secrets import MASK, is_secret_name

_ASSIGNMENT = re.compile(r"(\s*(?:export\s+)?([A-Za-z_][\w.-]*)=)(.*)", re.DOTALL)
_CLOSED_QUOTES = re.compile(r"""(?:[^'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*+""", re.DOTALL)


def mask_env(env: str | Mapping[str, object]) -> str:
    """A ``NAME=value`` line per variable, with each secret's whole value replaced."""
    if not isinstance(env, str):
        return "\n".join(f"{name}={MASK if is_secret_name(name) else value}" for name, value in env.items())
    kept = []
    secret: str | None = None  # What has been dropped of a value that may go on.
    for line in env.split("\n"):
        assignment = _ASSIGNMENT.fullmatch(line)
        if secret is not None and _continues(secret, assignment):
            secret += f"\n{line}"
        elif assignment and is_secret_name(assignment[2]):
            kept.append(assignment[1] + MASK)
            secret = None if assignment[3] == MASK else assignment[3]
        else:
            kept.append(line)
            secret = None
    return "\n".join(kept)


def _continues(secret: str, assignment: re.Match[str] | None) -> bool:
    # The last line of a Base64 block ends in "=" or "==", and so looks like an assignment.
    if not assignment or assignment[3].strip() in ("", "="):
        return True
    return secret.startswith(("'", '"')) and not _CLOSED_QUOTES.fullmatch(secret)
