"""
Files that a job's text mentions, without its being given them as inputs.

The cache takes one for an input if it was the same after the job as before. The others the job wrote itself.
"""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from posixpath import dirname
from string import Template

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.backend import Backend, Pattern
from airflow_hpc_provider.jobs.layout import digest
from airflow_hpc_provider.jobs.spec import JobSpec

_PATH = re.compile(
    r"""(?:(?<![\w/.~*)])|(?<=\s-\w))~?/(?!(?:dev|proc|sys)/|/)(?:\\ |[^\s"'`,:;|&<>(){}\\\x00])+"""
)
_QUOTED_PATH = re.compile(r"""["'](~?/[^"'\n\x00]+)["']""")
_ASSIGNMENT = re.compile(r"""\b([A-Za-z_]\w*)=["']?([~/$][^\s"';]*)""")
_UNKNOWN = re.compile(r"\$\w+|\$\{[^{}]*\}|\{[^{}\s\"]*\}")
_LONGEST_PATH = 4096
_BUSY_FOLDERS = {"/tmp", "/var/tmp", "~", "/*"}


def mentioned_paths(backend: Backend, spec: JobSpec, words: Iterable[str]) -> set[str]:
    shell = "\n".join(filter(None, (spec.script, spec.pre_exec, spec.post_exec)))
    values = [
        *words,
        *(spec.items or ()),
        *spec.env.values(),
        *(spec.function.texts if spec.function else ()),
    ]
    text = "\n".join(["", _as_globs(shell, spec.env), *values]).replace("file://", " ")
    unquoted = re.sub(r"""(?<=\S)["'](?=/)|(?<=/)["'](?=[\w*])""", "", text)
    whole = (value for value in spec.env.values() if value.startswith(("/", "~/")))
    paths = set()
    for found in {*_PATH.findall(f"{text}\n{unquoted}"), *_QUOTED_PATH.findall(text), *whole}:
        path = found.replace("\\ ", " ").rstrip("/")
        # These go into the log, and a secret may look like a path. A glob over folders could take hours.
        is_secret = any(secret in path or path in secret for secret in spec.secrets)
        if path and path not in _BUSY_FOLDERS and not is_secret and not glob.has_magic(dirname(path)):
            with suppress(InvalidArgument):
                paths.add(backend.absolute(backend.backend_path(path) if path[0] == "/" else path))
    return {path for path in paths if path}


def _as_globs(shell: str, env: Mapping[str, str]) -> str:
    """Variables that hold a path are filled in. Any other, and a list in braces, may be anything."""
    known = {"HOME": "~", **env}
    for name, value in _ASSIGNMENT.findall(shell):
        known[name] = Template(value).safe_substitute(known)[:_LONGEST_PATH]
    return _UNKNOWN.sub("*", Template(shell).safe_substitute(known))


def states_of(backend: Backend, mentions: Iterable[str]) -> dict[str, str]:
    """
    A mention may be a file, a glob, the prefix of an index's files, or a folder, but not its subfolders.
    """
    paths = sorted(mentions)
    patterns = [
        pattern
        for path in paths
        for pattern in (
            Pattern(re.sub(r"\*+", "*", path), glob.has_magic(path)),
            Pattern(f"{glob.escape(path)}/*", is_glob=True),
        )
    ]
    matches = backend.match(patterns)
    files_of = {
        path: own + inside for path, own, inside in zip(paths, matches[::2], matches[1::2], strict=True)
    }
    prefixes = [path for path in paths if not files_of[path]]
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
