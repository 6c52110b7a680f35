"""The layout of a delimited table: its separator, its quoting and its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from moejax.data.number_formats import NUMBER, Row

#: In order of preference. A space stands for any run of blanks.
SEPARATORS = ("\t", ";", ",", "|", " ")
SAMPLE_ROWS = 200


class Dialect(NamedTuple):
    """The separator, and whether a quotation mark encloses a cell. Praat writes SAMPA's stress mark `"` unquoted."""

    separator: str
    is_quoted: bool = True

    @property
    def quoting(self) -> int:
        return csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE


def iterate_rows(text: str, dialect: Dialect) -> Iterator[Row]:
    """Yield the rows that are not empty, each with the number of its first line."""
    lines: Iterable[str] = (match[0] for match in re.finditer(r".*\n|.+", text))
    if dialect.separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=dialect.separator, skipinitialspace=True, quoting=dialect.quoting)  # type: ignore[arg-type]
    line_number = 1
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield line_number, cells
        line_number = reader.line_num + 1


def _find_unclosed_quote(text: str, separator: str) -> int | None:
    """Return the position of a quotation mark that opens a cell and is not closed at the cell's end on its line."""
    boundary = r" \t" if separator == " " else re.escape(separator)
    inner_quote = rf'(?<=[^{boundary}\n ])"' + ("" if separator == " " else r'|(?<=\w )"')
    quoted_cell = rf'"(?:[^"\n]|"")*+"(?= *(?![^{boundary}\n]))'
    end = next(re.finditer(rf'(?:[^"]++|{inner_quote}|{quoted_cell})*+', text)).end()
    return end if end < len(text) else None


def _detect_quoting(path: Path, text: str, separator: str) -> Dialect:
    """Take quotation marks literally if some is unclosed on its line and every line is then a whole row."""
    if '"' not in text or (unclosed := _find_unclosed_quote(text, separator)) is None:
        return Dialect(separator)
    line = text.count("\n", 0, unclosed) + 1
    widths = [len(cells) for number, cells in iterate_rows(text, Dialect(separator, False)) if number >= line - 1]
    if len(set(widths)) == 1:
        return Dialect(separator, False)
    reader = csv.reader(text.splitlines(True), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(part.count(separator) >= len(cells) - 1 > 0 for cell in cells for part in cell.split("\n")[1:-1]):
                raise csv.Error
    except csv.Error:
        raise ValueError(f"{path}, line {line}: a quotation mark opens a cell and is not closed at its end.") from None
    return Dialect(separator)


def _score_separator(sample: list[Row]) -> float:
    """Return the fraction of rows with the usual number of cells, reduced if no header splits in the same way."""
    widths = [len(cells) for _, cells in sample]
    width, count = Counter(widths).most_common(1)[0] if widths else (0, 0)
    if width <= 1:
        return 0
    # Only a header tells a comma between cells from a decimal comma.
    has_header = any(len(cells) >= max(2, width - 1) and not NUMBER.fullmatch(cells[-1]) for _, cells in sample[:40])
    return count / len(widths) * (1 if has_header else 0.4 * (widths[0] != 1))


def _choose_separator(text: str) -> str:
    head = text[: 1 << 18]
    # Quoted cells are blanked line by line, so that an unclosed quotation mark cannot hide the rows after it.
    head = re.sub(r'(?<![^\s,;|])"(?:[^"\n]|"")*+"(?![^\s,;|])', "x", head) if '"' in head else head
    candidates = [separator for separator in SEPARATORS if separator in head or (separator == " " and "\t" in head)]
    samples = {
        separator: list(islice(iterate_rows(head, Dialect(separator, False)), SAMPLE_ROWS)) for separator in candidates
    }
    scores = {separator: _score_separator(sample) for separator, sample in samples.items()}
    exact = [separator for separator, score in scores.items() if score == 1 and separator != " "]
    plausible = [separator for separator, score in scores.items() if score > 0 and score >= 0.7 * max(scores.values())]
    return [*exact, *plausible, "\t"][0]


def detect_dialect(path: Path, text: str, separator: str | None = None) -> Dialect:
    return _detect_quoting(path, text, separator or _choose_separator(text))


def find_header(sample: list[Row]) -> int:
    """Return the index of the first row that is as full as a row of data. Titles have fewer cells."""
    used_columns = {column for _, cells in sample for column, cell in enumerate(cells) if cell}
    usual_count = Counter(sum(map(bool, cells)) for _, cells in sample[::-1]).most_common(1)[0][0]
    # R and pandas leave the column of row names unnamed.
    min_count = max(usual_count, len(used_columns) - 1 - len(used_columns) // 4)
    for index, (_, cells) in enumerate(sample):
        count, is_text = sum(map(bool, cells)), not any(map(NUMBER.fullmatch, cells))
        next_cells = [cell for _, row in sample[index + 1 : index + 2] for cell in row]
        is_wide = 2 * len(cells) > len(next_cells)
        if count >= min_count or (count > 1 and is_text and is_wide and any(map(NUMBER.fullmatch, next_cells))):
            return index
    return 0


def _is_data_row(cells: list[str], rows: list[Row]) -> bool:
    """Return whether the supposed header is more likely the first row of a table without one."""
    numeric = [column for column, cell in enumerate(rows[0][1][: len(cells)]) if NUMBER.fullmatch(cell)]
    if not numeric or not all(NUMBER.fullmatch(cells[column]) for column in numeric):
        return False
    if cells[-2:] == [str(len(cells) - 2), str(len(cells) - 1)]:
        return False  # The default column names of pandas.
    # Names such as 20, 50 and 80 percent follow a word that is longer than the labels below it, and ascend.
    numbers = [int(cells[column]) for column in numeric if cells[column].isdigit()]
    is_ascending = len(numbers) == len(numeric) and numbers == sorted(set(numbers))
    labels = {row[0] for _, row in rows}
    is_named = 0 not in numeric and cells[0] not in labels and cells[0].isalpha() and len(cells[0]) > 3
    return not (is_ascending and is_named and (numbers[-1] <= 100 or len(cells[0]) > max(map(len, labels))))


def get_column_names(path: Path, header: Row, rows: list[Row]) -> list[str]:
    line, names = header
    if not rows or _is_data_row(names, rows):
        raise ValueError(
            f"{path}, line {line}: a table needs a header and then rows. moejax.datasets reads the classic files."
        )
    if all(len(cells) == len(names) + 1 and cells[-1] for _, cells in rows):
        names = ["", *names]  # R omits the name of the column of row names.
    names = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{path}, line {line}: {count} columns are called {name!r}.")
    return names
