"""One job's measurements."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from datetime import datetime, timedelta, tzinfo
from typing import Any, Self

from airflow_hpc_provider.trace.fields import DEFAULT_FIELDS, FIELDS, Value
from airflow_hpc_provider.trace.formats import MISSING, column_formatter
from airflow_hpc_provider.trace.masking import mask_env
from airflow_hpc_provider.trace.parsing import LAST_DATE, UNKNOWN_EXIT, epoch_milliseconds, field_parser

log = logging.getLogger(__name__)

_PLAIN_TYPES = {
    name: {"str": str, "perc": float}.get(kind, int)
    for name, kind in FIELDS.items()
    if name not in ("env", "exit")
}
"""A value of this type, if it is in range, needs no conversion."""


class TraceRecord(MutableMapping[str, Any]):
    """
    A mapping from trace fields to text, bytes, milliseconds, epoch milliseconds or None.

    Fields can also be read as attributes. One that was never set reads as None. Setting a field converts
    the value to the field's kind and masks secrets in ``env``. An unknown field is dropped and a bad value
    becomes None, each with a warning in the log.
    """

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._values: dict[str, Value] = {}
        for name, value in {**(values or {}), **more}.items():
            self[name] = value

    @classmethod
    def of_fields(cls, values: Mapping[str, Any], names: Iterable[str]) -> Self:
        """A record of only these fields, which is quicker to make where there are thousands."""
        record = cls._of_checked({})
        for name in names:
            value: Any = values.get(name)
            if value is None:
                continue
            is_plain = type(value) is _PLAIN_TYPES.get(name)
            if is_plain and (isinstance(value, str) or 0 <= value <= LAST_DATE):
                record._values[name] = value
            else:
                record[name] = value
        return record

    @classmethod
    def _of_checked(cls, values: dict[str, Value]) -> Self:
        record = cls.__new__(cls)
        record._values = values
        return record

    def __getitem__(self, name: str) -> Any:
        if name not in FIELDS:
            raise KeyError(f"{name!r} is not a trace field")
        return self._values.get(name)

    def __getattr__(self, name: str) -> Any:
        if name not in FIELDS:
            raise AttributeError(f"{name!r} is not a trace field")
        return self._values.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in FIELDS:
            log.warning("Ignoring %r, which is not a trace field", name)
            return
        try:
            self._values[name] = _convert(name, value)
        except (ValueError, OverflowError) as error:
            log.warning("Ignoring the trace value %s=%r: %s", name, value, error)
            self._values[name] = None

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"TraceRecord({self._values!r})"

    # The inherited versions rely on KeyError, which an unset field does not raise.
    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def pop(self, name: str, *default: Any) -> Any:
        return self._values.pop(name, *default)

    def format(self, column: str, *, raw: bool = False, timezone: str | tzinfo = "UTC") -> str:
        """One value as text. ``column`` is ``field``, ``field:kind`` or ``field:date:pattern``."""
        name, formatter = column_formatter(column, raw, timezone)
        return formatter(self._values.get(name))

    def to_text(
        self,
        fields: str | Iterable[str] | None = None,
        *,
        separator: str = "\t",
        raw: bool = False,
        timezone: str | tzinfo = "UTC",
    ) -> str:
        """The formatted values, joined. ``write_trace`` also makes them safe for a table."""
        return separator.join(self.format(name, raw=raw, timezone=timezone) for name in column_list(fields))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as XCom holds them."""
        return dict(self._values)

    def to_json(self) -> str:
        return json.dumps(self._values)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls(json.loads(text))


def column_list(fields: str | Iterable[str] | None) -> list[str]:
    """Columns from a list, from comma-separated text, from ``all``, or by default."""
    if fields == "all":
        return list(FIELDS)
    columns = fields.split(",") if isinstance(fields, str) else fields or ()
    return [column for column in columns if column.strip()] or list(DEFAULT_FIELDS)


def _convert(name: str, value: Any) -> Value:
    if value is None:
        return None
    kind = FIELDS[name]
    if kind == "str":
        if name == "env":
            return mask_env(value if isinstance(value, Mapping) else _text(value, "\n"))
        return value if type(value) is str else _text(value, ",")
    if isinstance(value, str):
        return None if value.strip() in ("", MISSING) else field_parser(name)(value.strip())
    if kind == "time" and isinstance(value, timedelta):
        value = value.total_seconds() * 1000
    elif kind == "date" and isinstance(value, datetime):
        if not value.tzinfo:
            raise ValueError("the date needs a time zone")
        value = epoch_milliseconds(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not math.isfinite(value):
        raise ValueError("expected a number")
    if name == "exit":
        return None if value == UNKNOWN_EXIT else int(value)
    if value < 0 or (kind == "date" and value > LAST_DATE):
        raise ValueError("it is out of range")
    return float(value) if kind == "perc" else round(value)


def _text(value: Any, joiner: str) -> str:
    return joiner.join(map(str, value)) if isinstance(value, list | tuple) else str(value)
