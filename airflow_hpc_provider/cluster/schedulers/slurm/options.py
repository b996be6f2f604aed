"""
The few sbatch options that we must understand. sbatch itself reads all directives; we look at them only
to settle precedence, and to learn where the logs, the folder and the array's indices are.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from airflow_hpc_provider.exceptions import InvalidArgument

_SHORT = {
    "A": "account",
    "a": "array",
    "c": "cpus-per-task",
    "C": "constraint",
    "D": "chdir",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "Q": "quiet",
    "W": "wait",
    "H": "hold",
}
_SHORT_FLAGS = "HkOQsvW"
_LONG = (
    *_SHORT.values(),
    *("comment", "export", "gres", "gpus-per-node", "gpus-per-task", "mem", "mem-per-cpu", "mem-per-gpu"),
    *("open-mode", "reservation", "signal", "test-only", "tmp", "wrap", "exclusive", "requeue", "no-requeue"),
)
_ALIASES = {"cluster": "clusters", "workdir": "chdir"}
# Options of which sbatch takes only one.
_RIVALS = {
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "mem"),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), "gpus"),
}
# A variable in a profile would beat the script's own directive.
_VARIABLES = {
    "time": ("TIMELIMIT",),
    "mem": ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"),
    "gpus": ("GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"),
    "array": ("ARRAY_INX",),
}
# sbatch reads #PBS lines too, after its own.
_PBS_NAMES = {"N": "job-name", "o": "output", "e": "error", "J": "array", "t": "array"}
_PBS = re.compile(r"\s-([NoeJt])\s*(\S+)")
_WORD = re.compile(r"""(?:[^\s"'\\#]|\\.|"(?:[^"\\]|\\.)*"|'[^']*')+|(#.*)|(\S+)""")


class Option(NamedTuple):
    name: str
    """The long name, where it is one that we know."""
    value: str
    words: tuple[str, ...]
    """As written."""

    @property
    def family(self) -> str:
        if self.name == "gres" and re.fullmatch(r"gpu(:[^,]*)?", self.value):
            return "gpus"
        return _RIVALS.get(self.name, self.name)


def option(name: str, value: object) -> Option:
    return Option(name, str(value), (f"--{name}={value}",))


def variables_for(families: Iterable[str]) -> list[str]:
    names = (
        n
        for f in families
        if re.fullmatch(r"[a-z-]+", f)
        for n in _VARIABLES.get(f, [f.upper().replace("-", "_")])
    )
    return sorted({f"SBATCH_{name}" for name in names})


def parse_options(words: Sequence[str]) -> list[Option]:
    """A word that starts with no dash is the value of the option before it, whatever that is."""
    options: list[Option] = []
    for word in words:
        if options and not options[-1].value and not word.startswith("-") and word != ":":
            options[-1] = options[-1]._replace(value=word, words=(*options[-1].words, word))
        elif word.startswith("--"):
            name, _, value = word[2:].partition("=")
            options.append(Option(_long_name(name), value, (word,)))
        elif word.startswith("-") and len(word) > 1:
            letters = word[1:].lstrip(_SHORT_FLAGS) or word[-1]
            options.append(Option(_SHORT.get(letters[0], letters[0]), letters[1:], (word,)))
        else:
            options.append(Option("", word, (word,)))
    return options


def _long_name(given: str) -> str:
    """sbatch takes any abbreviation that is unique, and refuses the others itself."""
    if given in _LONG or given in _ALIASES:
        return _ALIASES.get(given, given)
    candidates = [name for name in _LONG if name.startswith(given)]
    return candidates[0] if len(candidates) == 1 else given


class Directives:
    """The ``#SBATCH`` lines before a script's first command."""

    def __init__(self, script: str) -> None:
        self._lines = list(_header(script))

    @property
    def options(self) -> list[Option]:
        """Those of the first component, where the job is heterogeneous."""
        first: list[Option] = []
        for _, options in self._lines:
            if _starts_component(options):
                break
            first += options
        if any(option.name == "ignore-pbs" for option in first):
            return first
        pbs = (found for line, _ in self._lines if line.startswith("#PBS") for found in _PBS.findall(line))
        return first + [option(_PBS_NAMES[letter], value.strip("\"'")) for letter, value in pbs]

    @property
    def is_heterogeneous(self) -> bool:
        return any(_starts_component(options) for _, options in self._lines)

    def without(self, families: set[str]) -> str:
        """Lines that lose nothing stay as they were written."""
        lines = []
        for line, options in self._lines:
            if _starts_component(options):
                families = families & {"wait", "quiet"}
            kept = [option for option in options if option.family not in families]
            if len(kept) == len(options):
                lines.append(line)
            elif kept:
                lines.append(directive(kept))
        return "".join(f"{line}\n" for line in lines)


def directive(options: Sequence[Option]) -> str:
    """One ``#SBATCH`` line, with each word quoted."""
    for broken in (option for option in options if any("\n" in word for word in option.words)):
        raise InvalidArgument(f"--{broken.name} holds a line break, which a heterogeneous job cannot take.")
    words = (re.sub(r"""(["\\])""", r"\\\1", word) for option in options for word in option.words)
    return "#SBATCH " + " ".join(f'"{word}"' for word in words)


def _starts_component(options: list[Option]) -> bool:
    return any(not option.name and option.value.lower() in {"hetjob", "packjob"} for option in options)


def _header(script: str) -> Iterator[tuple[str, list[Option]]]:
    for line in script.split("\n"):
        if line.startswith("#SBATCH"):
            yield line, parse_options(_split(line))
        elif line.startswith("#PBS"):
            yield line, []
        elif line.strip() and not line.lstrip().startswith("#"):
            return


def _split(line: str) -> list[str]:
    words = []
    for found in _WORD.finditer(line, len("#SBATCH")):
        if found[2]:
            raise InvalidArgument(f"This directive has an unmatched quote: {line}")
        if not found[1]:
            words += shlex.split(found[0])
    return words
