"""Text in a table cell: it stays one cell, and no spreadsheet runs it."""

from __future__ import annotations

import re

# Apostrophes are counted in, so that taking one off again always gives the original.
_FORMULA = re.compile(r"'*\s*[=+@-]")
# Some spreadsheets split at commas and semicolons as well as tabs, which could start a formula mid-cell.
_NEEDS_QUOTES = re.compile(r'^\s*"|[\t\r\n]|[,;]\s*"?[=+@-]')


def protect(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unprotect(cell: str) -> str:
    return cell[1:] if cell[0] == "'" and _FORMULA.match(cell) else cell


def quote(text: str, separator: str) -> str:
    """Unlike ``csv``, leave an inner quotation mark alone: Nextflow does, and readers take it as text."""
    if separator in text or _NEEDS_QUOTES.search(text):
        return '"' + text.replace('"', '""') + '"'
    return text
