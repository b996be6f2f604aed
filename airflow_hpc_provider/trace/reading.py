"""Reads trace tables and ``.command.trace`` files."""

from __future__ import annotations

import csv
import io
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import tzinfo
from pathlib import Path

from airflow_hpc_provider.trace.cells import unprotect
from airflow_hpc_provider.trace.fields import FIELDS, TraceError, Value
from airflow_hpc_provider.trace.formats import MISSING, time_zone
from airflow_hpc_provider.trace.masking import mask_env
from airflow_hpc_provider.trace.parsing import field_parser, parse_count
from airflow_hpc_provider.trace.record import TraceRecord

log = logging.getLogger(__name__)

_V2 = "nextflow.trace/v2"
_LEGACY_FIELDS = (
    *("pid", "state", "%cpu", "%mem", "vmem", "rss", "peak_vmem", "peak_rss"),
    *("rchar", "wchar", "syscr", "syscw", "read_bytes", "write_bytes"),
)
_KIBIBYTES = ("vmem", "rss", "peak_vmem", "peak_rss")
_SEPARATORS = "\t,;|"
_HEADER_SEARCH_LINES = 50
_LONGEST_CELL = 2**24
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)
_ID_AS_DECIMAL = re.compile(r"(\d+)\.0")


def read_trace(
    path: str | os.PathLike[str], *, separator: str | None = None, timezone: str | tzinfo = "UTC"
) -> list[TraceRecord]:
    """
    Read a trace table, formatted or raw, or a ``.command.trace`` file, which gives one record.

    A value that cannot be read becomes None, with a warning in the log.

    :param separator: Needed only if it is not a tab, comma, semicolon or bar.
    :param timezone: The zone in which the table's dates were written.
    :raises TraceError: If the file is no trace, or a row or a whole column cannot be read.
    """
    zone = time_zone(timezone)
    if separator is not None and len(separator) != 1:
        raise TraceError(f"The separator must be one character, not {separator!r}.")
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise TraceError(f"{path} is not UTF-8 text. Save it as tab-separated text in UTF-8.") from None
    lines = io.StringIO(text, newline="").readlines()
    first = next((line.strip() for line in lines if line.strip()), None)
    if first is None:
        log.warning("%s is empty", path)
        return []
    if first == _V2:
        return [_command_record(path, _v2_values(lines))]
    if first.lower().split()[:2] == ["pid", "state"]:
        return [_command_record(path, _legacy_values(lines))]
    return _read_table(path, lines, separator or _SEPARATORS, zone)


def _v2_values(lines: list[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        if line.strip() not in ("", _V2):
            name, _, text = line.partition("=")
            yield name.strip().lower(), text.strip()


def _legacy_values(lines: list[str]) -> Iterator[tuple[str, str]]:
    rows = [cells for line in lines if (cells := line.split())][1:]
    if rows:
        # By position: old headers call the peaks max_vmem and max_rss.
        yield from zip(_LEGACY_FIELDS[2:], rows[0][2:], strict=False)
    if len(rows) > 1:
        yield "realtime", " ".join(rows[1])


def _command_record(path: object, values: Iterator[tuple[str, str]]) -> TraceRecord:
    record = TraceRecord()
    for name, text in values:
        if name not in FIELDS:
            log.warning("%s: ignoring %r, which is not a trace field", path, name)
        elif text:
            try:
                record[name] = _command_value(name, text)
            except ValueError as error:
                log.warning("%s: ignoring %s=%r: %s", path, name, text, error)
                record[name] = None
    return record


def _command_value(name: str, text: str) -> Value:
    if FIELDS[name] == "str":
        return text
    count = parse_count(text)
    if FIELDS[name] == "perc":
        return count / 10
    return count * 1024 if name in _KIBIBYTES else count


def _field_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def _find_header(path: object, lines: list[str], separators: str) -> tuple[int, str]:
    """The line that names the most fields, and its separator. A title may stand above it."""
    best, found = 0, None
    for number, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for separator in separators:
            headings = [_field_name(cell.strip().strip('"')) for cell in line.split(separator)]
            known = len(FIELDS.keys() & headings)
            if known > best:
                best, found = known, (number, separator)
    if not found:
        raise TraceError(
            f"{path} is not a trace file: it has no header that names trace fields, such as task_id, name "
            f"and status, and does not start with {_V2!r}."
        )
    return found


def _read_table(path: object, lines: list[str], separators: str, zone: tzinfo) -> list[TraceRecord]:
    start, separator = _find_header(path, lines, separators)
    numbers, (header, *rows) = _split_rows(path, lines, start, separator)
    names = [_field_name(heading) for heading in header]
    if unknown := [name for name in names if name and name not in FIELDS]:
        log.warning("%s: ignoring columns that are not trace fields: %s", path, ", ".join(unknown))
    columns: dict[str, list[Value]] = {}
    for name, cells in zip(names, zip(*rows, strict=True), strict=False):
        if name in FIELDS and name not in columns:
            columns[name] = _read_column(path, name, cells, numbers[1:], _cell_parser(name, zone))
    return [
        TraceRecord._of_checked(dict(zip(columns, values, strict=True)))
        for values in zip(*columns.values(), strict=True)
    ]


def _split_rows(
    path: object, lines: list[str], start: int, separator: str
) -> tuple[list[int], list[list[str]]]:
    """The header and each job's row, all of one width, with the lines on which they start."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(lines[start:], delimiter=separator, strict=True)
    numbers: list[int] = []
    rows: list[list[str]] = []
    number = start + 1
    try:
        for row in reader:
            if any(map(str.strip, row)) and (not rows or _is_job(path, number, row, rows[0])):
                numbers.append(number)
                rows.append(row if not rows else (row + [""] * len(rows[0]))[: len(rows[0])])
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise TraceError(
            f"{path}, line {number}: a cell starts with a quotation mark but does not end with one ({error})."
        ) from None
    return numbers, rows


def _is_job(path: object, number: int, row: list[str], header: list[str]) -> bool:
    if row == header:  # Tables that were joined with cat.
        return False
    if len(row) != len(header) and any(map(str.strip, row[len(header) :] + header[len(row) :])):
        raise TraceError(
            f"{path}, line {number}: expected {len(header)} cells, as in the header, but found {len(row)}. "
            "The row is cut short, or a value holds a separator or line break and needs double quotes."
        )
    # Trace writers leave no cell empty, so a row like this was added by hand.
    if "" in row:
        if _TOTAL.fullmatch(next(filter(None, map(str.strip, row)))):
            log.warning("%s, line %d: ignoring a row of totals", path, number)
            return False
        if not re.search(r"\d", "".join(row)) and not row[0].strip():
            log.warning("%s, line %d: ignoring a row that describes no job: %s", path, number, row)
            return False
    return True


def _cell_parser(name: str, zone: tzinfo) -> Callable[[str], Value]:
    if name == "env":
        return lambda cell: mask_env(unprotect(cell))
    if name in ("task_id", "native_id"):
        return lambda cell: whole[1] if (whole := _ID_AS_DECIMAL.fullmatch(cell)) else unprotect(cell)
    return unprotect if FIELDS[name] == "str" and name != "status" else field_parser(name, zone)


def _read_column(
    path: object, name: str, cells: Sequence[str], numbers: list[int], parse: Callable[[str], Value]
) -> list[Value]:
    values: dict[str, Value] = dict.fromkeys(cells)
    errors: dict[str, Exception] = {}
    for cell in values:
        # Space around a script is part of it.
        if (text := cell.strip()) not in ("", MISSING):
            try:
                values[cell] = parse(cell if name in ("script", "env") else text)
            except (ValueError, OverflowError) as error:
                errors[cell] = error
    if errors:
        bad = [position for position, cell in enumerate(cells) if cell in errors]
        cell = cells[bad[0]]
        problem = f"{path}, line {numbers[bad[0]]}: cannot read {name} {cell[:80]!r}: {errors[cell]}."
        if len(bad) > 1 and all(value is None for value in values.values()):
            raise TraceError(f"{problem} No value in that column can be read.")
        log.warning("%s Values left empty in that column: %d.", problem, len(bad))
    return list(map(values.__getitem__, cells))
