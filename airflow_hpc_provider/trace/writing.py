"""Writes trace tables."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from datetime import tzinfo
from pathlib import Path
from typing import IO, Any

from airflow_hpc_provider.trace.cells import protect, quote
from airflow_hpc_provider.trace.fields import FIELDS, TraceError
from airflow_hpc_provider.trace.formats import MISSING, column_formatter
from airflow_hpc_provider.trace.record import TraceRecord, column_list


def write_trace(
    records: Iterable[Mapping[str, Any]],
    path: str | os.PathLike[str] | IO[str],
    fields: str | Iterable[str] | None = None,
    raw: bool = False,
    *,
    separator: str = "\t",
    timezone: str | tzinfo = "UTC",
) -> None:
    """
    Write records, or XCom ``trace`` values, as Nextflow's trace table.

    :param path: A file name, or a text stream.
    :param fields: Columns, each ``field``, ``field:kind`` or ``field:date:pattern``, as a list or separated
        by commas. ``"all"`` gives every field, and the default is Nextflow's.
    :param raw: Write bytes and milliseconds in place of ``1.5 GB`` and ``2m 3s``.
    :param timezone: The zone in which dates are written.
    """
    table = format_table(records, fields, raw, separator=separator, timezone=timezone)
    if isinstance(path, str | os.PathLike):
        Path(path).write_text(table, encoding="utf-8", newline="")
    else:
        path.write(table)


def format_table(
    records: Iterable[Mapping[str, Any]],
    fields: str | Iterable[str] | None = None,
    raw: bool = False,
    *,
    separator: str = "\t",
    timezone: str | tzinfo = "UTC",
) -> str:
    if isinstance(records, Mapping):
        raise TraceError("Expected a list of records, but got one record. Write [record].")
    if not separator or set(separator) & set('"\r\n'):
        raise TraceError(f"{separator!r} cannot separate columns. Use a tab, a comma or a semicolon.")
    formatters = [column_formatter(column, raw, timezone) for column in column_list(fields)]
    names = {name for name, _ in formatters}
    rows = [row if isinstance(row, TraceRecord) else TraceRecord.of_fields(row, names) for row in records]
    columns = []
    for name, formatter in formatters:
        values = [row.get(name) for row in rows]
        if FIELDS[name] == "str":
            cells = {value: protect(value) if value else MISSING for value in set(values)}
        else:
            cells = {value: formatter(value) for value in set(values)}
        cells = {value: quote(cell, separator) for value, cell in cells.items()}
        columns.append([name, *map(cells.__getitem__, values)])
    table = "".join([separator.join(line) + "\n" for line in zip(*columns, strict=True)])
    # File names on a cluster need not be UTF-8, and reach us with surrogates.
    return table.encode(errors="replace").decode()
