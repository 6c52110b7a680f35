"""Numbers as people type them: decimal marks, thousands separators, and words for a missing value."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

#: Missing in every column.
BLANK = ("", "--undefined--")
#: Missing except in a column of speakers or identifiers.
MISSING = (*BLANK, "NA", "N/A", "n/a", "NaN", "NULL", "#N/A")
#: Missing only among numbers, since each can be a label.
MISSING_NUMBERS = (
    *MISSING,
    "nan",
    "None",
    "null",
    "?",
    ".",
    "-",
    "#DIV/0!",
    "#VALUE!",
    "#NUM!",
    "#REF!",
    "#NAME?",
    "#NULL!",
)

NUMBER = re.compile(r"[-+−]?(\d[\d.,' \xa0\u202f]*|[.,]\d+)([eE][-+]?\d+)?")
_FRACTIONS = {mark: re.compile(rf"[-+−]?[\d.,' \xa0\u202f]*{re.escape(mark)}\d+([eE][-+]?\d+)?") for mark in ".,"}
_MAYBE_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")

type Row = tuple[int, list[str]]


def _has_larger_integers(rows: Sequence[Row], mark: str) -> bool:
    """Return whether some column holds both values such as 2.300 and whole numbers of hundreds such as 900."""
    cells = [(column, cell) for _, row in rows for column, cell in enumerate(row)]
    small = {column for column, cell in cells if _MAYBE_THOUSANDS.fullmatch(cell) and cell[1] == mark}
    return any(column in small and len(cell) == 3 and cell.isdigit() for column, cell in cells)


def detect_decimal_mark(path: Path, rows: Sequence[Row], separator: str) -> str:
    """Return the mark that most fractions use. Raise if all could as well be thousands."""
    fractions = {
        mark: [(line, cell) for line, cells in rows for cell in cells if mark in cell and pattern.fullmatch(cell)]
        for mark, pattern in _FRACTIONS.items()
    }
    certain = {
        mark: sum(not _MAYBE_THOUSANDS.fullmatch(cell) for _, cell in cells) for mark, cells in fractions.items()
    }
    if any(certain.values()):
        return "," if certain[","] > certain["."] else "."
    mark = "," if len(fractions[","]) > len(fractions["."]) else "."
    # Files with semicolons come from regions that write a decimal comma.
    is_usual = (mark == ",") == (separator == ";")
    if fractions[mark] and (not is_usual or _has_larger_integers(rows, mark)):
        line, cell = fractions[mark][0]
        raise ValueError(f"{path}, line {line}: {cell!r} is ambiguous, a fraction or thousands. Pass decimal=.")
    return mark


def parse_numbers(cells: pd.Series, decimal: str, allows_thousands: bool) -> pd.Series:
    """Convert text to numbers, with NaN for a cell that is not one under the `decimal` mark."""
    other_mark = "." if decimal == "," else ","
    separators = re.escape(other_mark) * allows_thousands + "' \xa0\u202f"
    grouped = rf"[-+−]?[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+(?:{re.escape(decimal)}\d*)?"
    cells = cells.mask(cells.str.fullmatch(grouped), cells.str.replace(f"[{separators}]", "", regex=True))
    cells = cells.mask(cells.str.contains(other_mark, regex=False))
    return pd.to_numeric(cells.str.replace(decimal, ".").str.replace("−", "-"), errors="coerce")


def describe_non_number(cell: str) -> str:
    """Return why `cell` was not accepted as a number."""
    if _MAYBE_THOUSANDS.fullmatch(cell):
        return "is ambiguous, a fraction or thousands. Pass decimal=."
    return (
        "has another decimal mark than the table."
        if NUMBER.fullmatch(cell)
        else "is not a number. For a column of text, pass text_columns=."
    )
