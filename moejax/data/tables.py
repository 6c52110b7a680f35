"""Reading a table as people save it."""

import csv
import io
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from moejax.data import layout, number_formats
from moejax.data.files import unescape_formula
from moejax.data.number_formats import BLANK, MISSING, MISSING_NUMBERS, NUMBER, Row
from moejax.data.selection import is_identifier_name
from moejax.data.text import MAX_TABLE_BYTES, read_text, shorten
from moejax.data.workbooks import WORKBOOK_SUFFIXES, read_workbook

#: Codes such as 007, and integers too long for a float, are names and not numbers.
_CODE = re.compile(r"0\d+|\d{16,}")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


class ParsedTable(NamedTuple):
    """The `table`, in which a numeric column that holds a word stays text, and the error for each such column."""

    table: pd.DataFrame
    column_errors: dict[str, str]


@dataclass(frozen=True)
class TableFile:
    """The text of a table, and its layout. `sample` holds the first rows of data."""

    path: Path
    text: str
    dialect: layout.Dialect
    names: list[str]
    sample: list[Row]
    decimal: str | None

    def _iterate_data_rows(self) -> Iterable[Row]:
        return (row for row in layout.iterate_rows(self.text, self.dialect) if row[0] >= self.sample[0][0])

    def _check_row_lengths(self) -> None:
        for line, cells in self._iterate_data_rows():
            if any(cells[len(self.names) :]) or (self.dialect.separator == " " and len(cells) < len(self.names)):
                raise ValueError(f"{self.path}, line {line}: {len(cells)} cells under a header of {len(self.names)}.")

    def _get_body(self) -> str:
        return self.text.split("\n", self.sample[0][0] - 1)[-1]

    def _parse_text(self, body: str | None, **options: Any) -> pd.DataFrame:
        """Parse `body` or, with `None`, the file after its first line, which pandas reads on several cores."""
        separator = self.dialect.separator
        # A spare column catches a row with a cell too many, which pandas would otherwise drop or take for an index.
        spare = [f"\0{index}" for index in range(max(1, max(len(cells) for _, cells in self.sample) - len(self.names)))]
        try:
            table = pd.read_csv(
                self.path.absolute() if body is None else io.BytesIO(body.encode()),
                skiprows=int(body is None),
                compression=None,
                sep=r"\s+" if separator == " " else separator,
                quoting=self.dialect.quoting,
                header=None,
                names=[*self.names, *spare],
                skipinitialspace=True,
                keep_default_na=False,
                low_memory=body is None,
                na_values=options.pop("na_values") | {name: [""] for name in spare},
                **options,
            )
        except pd.errors.ParserError as error:
            self._check_row_lengths()
            raise ValueError(f"{self.path} cannot be read: {str(error).strip()[:100]}.") from error
        if any([table.pop(name).count() for name in spare]) or (separator == " " and table[self.names[-1]].hasnans):  # noqa: C419
            self._check_row_lengths()
        return table

    def _parse(self, **options: Any) -> pd.DataFrame:
        """Parse the rows of data with pandas, without empty rows and without unnamed empty columns."""
        is_verbatim = self.sample[0][0] == 2 and self.text.isascii() and len(self.text) == self.path.stat().st_size
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            table = self._parse_text(None if is_verbatim else self._get_body(), **options)
        # Only a table with a blank first cell can have empty rows, so most files are spared this pass.
        first_column = table.iloc[:, 0]
        may_have_empty_rows = first_column.hasnans or (first_column.dtype.kind not in "biuf" and "\n\xa0" in self.text)
        # Chunks of one column that pandas read as different types leave it with the dtype object.
        has_mixed_chunks = is_verbatim and any(dtype == np.dtype(object) for dtype in table.dtypes)
        if may_have_empty_rows or has_mixed_chunks:
            empty_row = rf'\n(?:[ \t\xa0{re.escape(self.dialect.separator)}]|"")+(?![^\n])'
            body, n_empty = re.subn(empty_row, "\n", self._get_body())
            table = self._parse_text(body, **options) if n_empty or has_mixed_chunks else table
        empty = [name for name in table if name.startswith("Unnamed: ") and not table[name].count()]
        return (table.drop(columns=empty) if empty else table).rename(columns=unescape_formula)

    def read_as_text(self) -> pd.DataFrame:
        """Return every cell as it was typed, apart from surrounding blanks."""
        table = self._parse(dtype="str", na_values={name: [""] for name in self.names})
        return pd.DataFrame({name: _clean_text(table[name], [""]) for name in table})

    def _find_late_codes(self, table: pd.DataFrame) -> list[tuple[str, pd.Series]]:
        """Return, as typed, each column of integers that has a code such as `007` beyond the sampled rows."""
        if len(table) <= len(self.sample):
            return []
        numbers = {name: table[name].to_numpy() for name, dtype in table.dtypes.items() if dtype.kind in "iuf"}
        names = [name for name, values in numbers.items() if not (values[: len(self.sample)] % 1 > 0).any()]
        starts = {self.dialect.separator, "\n"}
        if not names or not any(re.search(rf'{re.escape(start)}[ "]?0[0-9]', self.text) for start in starts):
            return []
        typed = self._parse(dtype=dict.fromkeys(names, "str"), na_values=dict.fromkeys(self.names, MISSING))
        return [(name, typed[name]) for name in names if any(map(_CODE.fullmatch, typed[name].dropna().unique()))]

    def read_typed(self, text_columns: Iterable[str] = ()) -> ParsedTable:
        """Return the table with numbers as numbers. Identifiers and `text_columns` stay as typed."""
        requested = {name.casefold() for name in text_columns}
        cells = dict(zip(self.names, zip_longest(*(row for _, row in self.sample), fillvalue=""), strict=False))
        text_names = {
            name
            for name in self.names
            if name.casefold() in requested or any(map(_CODE.fullmatch, cells.get(name, ())))
        }
        identifiers = {name for name in self.names if is_identifier_name(name)}
        numeric_rows = [
            (line, [cell for name, cell in zip(self.names, row, strict=False) if name not in text_names | identifiers])
            for line, row in self.sample
        ]
        decimal = self.decimal or number_formats.detect_decimal_mark(self.path, numeric_rows, self.dialect.separator)
        missing = {
            name: BLANK if name in identifiers or name.casefold() in requested else MISSING for name in self.names
        }
        table = self._parse(decimal=decimal, dtype=dict.fromkeys(text_names | identifiers, "str"), na_values=missing)

        for name, codes in self._find_late_codes(table):
            table[name] = codes
            text_names.add(name)

        column_errors = {}
        for name in [name for name, dtype in table.dtypes.items() if dtype.kind not in "biuf"]:
            if name in text_names | identifiers:
                values = _clean_text(table[name], missing[name], as_integers=name not in text_names)
            else:
                values, bad_row = _convert_mixed_column(table[name], decimal, allows_thousands=self.decimal is not None)
                if bad_row is not None:
                    line, cell = next(islice(self._iterate_data_rows(), bad_row, None))[0], values.iloc[bad_row]
                    cause = number_formats.describe_non_number(cell)
                    column_errors[name] = f"{self.path}, line {line}, column {name!r}: {shorten(cell)} {cause}"
            table[name] = values
        return ParsedTable(table, column_errors)


def _factorize_text(column: pd.Series) -> tuple[np.ndarray, list[str], list[str]]:
    """Return each row's code, and the distinct cells before and after cleaning."""
    codes, distinct = pd.factorize(column.astype("str"))
    cells = distinct.tolist()
    return codes, cells, [unescape_formula(cell.strip()) for cell in cells]


def _expand(values: pd.Series, codes: np.ndarray) -> pd.Series:
    return pd.Series(
        pd.api.extensions.take(values.array if values.dtype == "str" else values.to_numpy(), codes, allow_fill=True)
    )


def _clean_text(column: pd.Series, missing: Iterable[str], as_integers: bool = False) -> pd.Series:
    """Trim a column. With `as_integers`, convert it if every cell is an integer that prints as it was typed."""
    codes, _, cells = _factorize_text(column)
    if as_integers and codes.min() >= 0 and all(map(_PLAIN_INTEGER.fullmatch, cells)):
        return _expand(pd.Series(list(map(int, cells))), codes)
    values = pd.Series(cells, dtype="str")
    return _expand(values.mask(values.isin(missing)), codes)


def _convert_mixed_column(column: pd.Series, decimal: str, allows_thousands: bool) -> tuple[pd.Series, int | None]:
    """Convert a column that pandas left as text if most of it is numbers. Also return the first row that is not."""
    codes, raw_cells, cells = _factorize_text(column)
    values = pd.Series(cells, dtype="str")
    counts = np.bincount(codes + 1, minlength=len(cells) + 1)[1:] * ~values.isin(MISSING_NUMBERS).to_numpy()
    is_numeric = 2 * (counts @ np.array([bool(NUMBER.fullmatch(cell)) for cell in cells], int)) > counts.sum()
    bad_row = None
    if is_numeric:
        numbers = number_formats.parse_numbers(values.mask(counts == 0), decimal, allows_thousands)
        if not (is_bad := (counts > 0) & numbers.isna().to_numpy()).any():
            return _expand(numbers, codes), None
        bad_row = int((codes == is_bad.argmax()).argmax())
    return column.astype("str") if cells == raw_cells else _expand(values.mask(values.isin(MISSING)), codes), bad_row


def open_table(
    path: str | Path, encoding: str | None = None, sheet: str | None = None, decimal: str | None = None
) -> TableFile:
    """Read a file's text and find its layout."""
    path, separator = Path(path), None
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ','; got {decimal!r}.")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        (text, decimal), separator = read_workbook(path, sheet, decimal), "\t"
    else:
        text = read_text(path, MAX_TABLE_BYTES, encoding)
    try:
        dialect = layout.detect_dialect(path, text, separator)
        sample = list(islice(layout.iterate_rows(text, dialect), layout.SAMPLE_ROWS))
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read: {error}.") from error
    if not sample:
        raise ValueError(f"{path} is empty.")
    header_index = layout.find_header(sample)
    rows = sample[header_index + 1 :]
    return TableFile(path, text, dialect, layout.get_column_names(path, sample[header_index], rows), rows, decimal)


def read_table(
    path: str | Path,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    text_columns: Iterable[str] = (),
) -> pd.DataFrame:
    """Read a CSV, TSV, whitespace-separated or Excel table that has a header. No row of data is dropped.

    Titles above the header and empty rows are skipped. `NA`, `--undefined--` and the like are missing values.

    Args:
        path: The file, of at most 4 GB.
        encoding: Needed unless it is UTF-8, UTF-16 with a byte-order mark, or Windows-1252.
        sheet: Needed if a workbook has data on several visible sheets.
        decimal: `"."` or `","`. Needed only where a number such as 1,234 could be a fraction or thousands.
        text_columns: Columns to keep as typed. In any other that is mostly numbers, a word is an error.

    Returns:
        The table.
    """
    table, column_errors = open_table(path, encoding, sheet, decimal).read_typed(text_columns)
    if column_errors:
        raise ValueError(next(iter(column_errors.values())))
    return table
