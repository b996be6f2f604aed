"""
Files that a job's text mentions, without its being given them as inputs.

The cache takes one for an input if it was the same after the job as before. The others the job wrote itself.
"""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable
from contextlib import suppress
from string import Template

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.backend import Backend, Pattern
from airflow_hpc_provider.jobs.layout import digest
from airflow_hpc_provider.jobs.spec import JobSpec

_PATH = re.compile(r"""(?<![\w/.~})$])~?/(?!(?:dev|proc|sys)/|/)[^\s"'`,:;|&<>(){}$\\\x00]+""")
_QUOTED_PATH = re.compile(r"""["'](~?/[^"'\n\x00]+)["']""")


def mentioned_paths(backend: Backend, spec: JobSpec, words: Iterable[str]) -> set[str]:
    shell = "\n".join(filter(None, (spec.script, spec.pre_exec, spec.post_exec)))
    values = [
        *words,
        *(spec.items or ()),
        *spec.env.values(),
        *(spec.function.texts if spec.function else ()),
    ]
    text = "\n".join([Template(shell).safe_substitute(spec.env, HOME="~"), *values])
    whole = (value for value in spec.env.values() if value.startswith(("/", "~/")))
    paths = set()
    for found in {*_PATH.findall(text), *_QUOTED_PATH.findall(text), *whole}:
        # A secret may look like a path, and these go into the log.
        if not any(secret in found or found in secret for secret in spec.secrets):
            with suppress(InvalidArgument):
                paths.add(backend.absolute(backend.backend_path(found) if found[0] == "/" else found))
    return {path for path in paths if path}


def states_of(backend: Backend, mentions: Iterable[str]) -> dict[str, str]:
    """
    A mention may be a file, a glob, or the prefix of an index's files. Folders could be vast, and are left
    out.
    """
    paths = sorted(mentions)
    matches = backend.match([Pattern(path, glob.has_magic(path) and "**" not in path) for path in paths])
    prefixes = [path for path, found in zip(paths, matches, strict=True) if not found]
    files_of = dict(zip(paths, matches, strict=True))
    files_of |= zip(
        prefixes, backend.match([Pattern(f"{glob.escape(path)}.*", True) for path in prefixes]), strict=True
    )
    existing = sorted({file for files in files_of.values() for file in files})
    files = [
        path for path, names in zip(existing, backend.list_folders(existing), strict=True) if names is None
    ]
    facts = dict(zip(files, backend.fingerprint(files), strict=True))
    return {
        path: digest([(file, facts[file]) for file in found if file in facts], length=32)
        for path, found in files_of.items()
    }
