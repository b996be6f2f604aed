"""``$SHARED``, ``$Task_...`` and the other names that stand for a folder or an array element."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from airflow_hpc_provider.exceptions import InvalidArgument

_NAME = r"SHARED(?!\w)|HPC_(?:INDEX|ITEM)(?![^\W_])|(?:Task|Pipeline)_[\w.-]+"
_PLACEHOLDER = re.compile(rf"\$(?:({_NAME})|\{{({_NAME})\}})")
_VARIABLE = re.compile(r"\$\{?[A-Za-z_]\w*\}?")


class Verbatim(str):
    """Text from an upstream task, in which nothing is a placeholder, a glob or a separator."""

    __slots__ = ()

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A function's arguments are unpickled where this package is not installed."""
        return str, (str(self),)


def varies_by_element(text: str) -> bool:
    return not isinstance(text, Verbatim) and any(
        (bare or braced).startswith("HPC_") for bare, braced in _PLACEHOLDER.findall(text)
    )


def without_placeholders(text: str) -> str:
    return _PLACEHOLDER.sub("", text)


def refuse_shell_variable(path: str) -> None:
    """A path that starts like ``$HOME/`` is surely a mistake, since no shell ever reads it."""
    if not isinstance(path, Verbatim) and (found := _VARIABLE.match(path)) and not _PLACEHOLDER.match(path):
        raise InvalidArgument(
            f"{found[0]} in {path!r} is not a placeholder, and shell variables are not expanded here. Use "
            "~, $SHARED, $Task_<task_id>, $Pipeline_<dag_id>_Stage_<group_id>_Task_<task_id>, $HPC_INDEX or "
            "$HPC_ITEM, or put ./ before a name that really starts with $."
        )


@dataclass(frozen=True, slots=True)
class Placeholders:
    shared: str
    task_folder: Callable[[str], str]
    """Given ``Task_...`` or ``Pipeline_...``, the folder that the task ran in."""
    index: int | None = None
    item: str | None = None

    def expand(self, text: str, protect: Callable[[str], str] = str) -> str:
        """``protect`` is applied to each value, as to keep it from being read as a glob."""
        if isinstance(text, Verbatim) or "$" not in text:
            return str(text)
        return _PLACEHOLDER.sub(lambda found: protect(self._value(found[1] or found[2])), text)

    def _value(self, name: str) -> str:
        if name == "SHARED":
            return self.shared
        if not name.startswith("HPC_"):
            return self.task_folder(name)
        if self.index is None:
            raise InvalidArgument(f"${name} has a value only in an array; give array=, or remove it.")
        return self.item if name == "HPC_ITEM" and self.item is not None else str(self.index)
