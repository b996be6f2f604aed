"""Reading bsub's options, from ``#BSUB`` lines or from a list of words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from airflow_hpc_provider.exceptions import InvalidArgument

_SWITCHES = {"-ar", "-B", "-H", "-hl", "-K", "-N", "-Ne", "-r", "-rn", "-tty", "-ul", "-x", "-XF", "-Zs"}
_INTERACTIVE = {"-I", "-Ip", "-Is", "-IS", "-ISp", "-ISs", "-IX"}
_TAKE_ATTACHED_VALUE = {"-e", "-J", "-m", "-M", "-n", "-o", "-P", "-q", "-R", "-W"}
_SHARED_LONG_FLAGS = {"-is", "-Jd", "-pack", "-sp", "-Zs"}
IBM_ONLY_FLAGS = frozenset(
    {
        *("-alloc_flags", "-app", "-ar", "-clusters", "-cn_cu", "-cn_mem", "-core_isolation", "-csm", "-cwd"),
        *("-data", "-datachk", "-datagrp", "-env", "-eo", "-Ep", "-eptl", "-ext", "-extsched", "-freq"),
        *("-gpu", "-hl", "-hostfile", "-jobaff", "-jsdl", "-jsm", "-json", "-ln_mem", "-ln_slots", "-Lp"),
        *("-mig", "-Ne", "-network", "-nnodes", "-notify", "-oo", "-outdir", "-ptl", "-rcacct", "-rn"),
        *("-rnc", "-sla", "-stage", "-step_cgroup", "-ti", "-tty", "-ul", "-wa", "-We", "-wt"),
        *("-XF", "-yaml"),
    }
)
"""volclava takes many of these for a shorter flag, and their value for the command to run."""

_SETTING = {"-oo": "-o", "-eo": "-e", "-rn": "-r", "-is": "-i", "-Ne": "-N", "-nnodes": "-n"}
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*BSUB[ \t]*(-(?:\\\n|.)*)", re.MULTILINE)
_WORD = re.compile(r"""\s*(?:(-[A-Za-z])?(?:"([^"]*)"|'([^']*)')(%\d+)?|(\S+))""")


class Option(NamedTuple):
    flag: str
    """Empty for a word that belongs to no option."""
    value: str | None = None
    line: str | None = None
    """The directive that says just this, in the script's own quoting."""

    @property
    def setting(self) -> str:
        """The same for options that replace each other."""
        return _SETTING.get(self.flag, self.flag)

    @property
    def words(self) -> tuple[str, ...]:
        return (self.flag,) if self.value is None else (self.flag, self.value)


def read_options(words: Sequence[str]) -> list[Option]:
    options = _group([(word, None) for word in words], "options")
    if strays := [option.value for option in options if not option.flag]:
        raise InvalidArgument(
            f"{strays[0]!r} in options belongs to no option, so bsub would take it for the command. "
            "Quote a value that holds spaces."
        )
    return options


def read_directives(script: str) -> list[Option]:
    """As in LSF, a directive counts anywhere in the script, and nothing in it is expanded."""
    options = []
    for directive in _DIRECTIVE.findall(script):
        words: list[tuple[str, str | None]] = []
        for found in _WORD.finditer(directive.replace("\\\n", "").rstrip()):
            flag, double, single, array_limit, bare = found.groups()
            if bare and bare.startswith("#"):
                break
            if bare and bare[0] in "\"'":
                raise InvalidArgument(f"A quote is never closed in the script's line '#BSUB {directive}'.")
            if flag:
                words.append((flag, flag))
            value = bare or f"{double or single or ''}{array_limit or ''}"
            words.append((value, found[0].lstrip().removeprefix(flag or "")))
        options += _group(words, f"the script's line '#BSUB {directive}'")
    return options


def _group(words: Sequence[tuple[str, str | None]], origin: str) -> list[Option]:
    """Each word comes with the way that a directive spelled it."""
    options = []
    pending = list(reversed(words))
    while pending:
        flag, spelling = pending.pop()
        if not _is_flag(flag):
            options.append(Option("", flag))
            continue
        if flag in _INTERACTIVE or flag == "-pack":
            raise InvalidArgument(f"{flag} in {origin} cannot be used: a task runs one batch job. Remove it.")
        value = None
        if flag[:2] in _TAKE_ATTACHED_VALUE and flag[2:] and flag not in IBM_ONLY_FLAGS | _SHARED_LONG_FLAGS:
            flag, value = flag[:2], flag[2:]
        elif flag not in _SWITCHES and pending and not _is_flag(pending[-1][1] or pending[-1][0]):
            value, value_spelling = pending.pop()
            spelling = spelling and f"{spelling} {value_spelling}"
        elif flag in _TAKE_ATTACHED_VALUE | {"-oo", "-eo", "-cwd", "-outdir", "-Jd", "-gpu"}:
            raise InvalidArgument(f"{flag} in {origin} has no value.")
        options.append(Option(flag, value, spelling and f"#BSUB {spelling}"))
    return options


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word[1:2].isalpha()


def settle(*layers: Sequence[Option]) -> dict[str, list[Option]]:
    """For each setting, the options of the first layer that has any."""
    settled: dict[str, list[Option]] = {}
    for layer in layers:
        taken = set(settled)
        for option in layer:
            if option.setting not in taken:
                settled.setdefault(option.setting, []).append(option)
    return settled
