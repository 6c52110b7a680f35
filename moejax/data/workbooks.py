"""One sheet of a workbook as tab-separated text."""

import csv
import io
import unicodedata
from functools import partial
from pathlib import Path
from typing import Any

import python_calamine

from moejax.data.names import describe_unknown_name
from moejax.data.number_formats import detect_decimal_mark
from moejax.data.text import MAX_TABLE_BYTES, read_bytes

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def _read_cells(path: Path, sheet_name: str | None) -> list[list[Any]]:
    workbook = python_calamine.load_workbook(io.BytesIO(read_bytes(path, MAX_TABLE_BYTES)))
    visible = [
        sheet.name for sheet in workbook.sheets_metadata if sheet.visible == python_calamine.SheetVisibleEnum.Visible
    ]
    if sheet_name is not None and sheet_name not in workbook.sheet_names:
        raise ValueError(f"{path}: {describe_unknown_name('sheet', sheet_name, workbook.sheet_names)}")
    load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=path.suffix.lower() != ".ods")
    sheets = [sheet for sheet in map(load_sheet, [sheet_name] if sheet_name else visible) if sheet.start]
    if len(sheets) != 1:
        names = [sheet.name for sheet in sheets]
        raise ValueError(f"{path} has data on the sheets {names}. Pass sheet=." if sheets else f"{path} is empty.")
    cells = sheets[0].to_python(skip_empty_area=False)
    # A cell that is merged downwards, such as a speaker's name, applies to each of its rows.
    for (top, left), (bottom, _) in sheets[0].merged_cell_ranges or ():
        for row in cells[top + 1 : bottom + 1] if top < len(cells) and left < len(cells[top]) else ():
            row[left] = cells[top][left]
    return cells


def read_workbook(path: Path, sheet_name: str | None, decimal: str | None) -> tuple[str, str]:
    """Return the sheet as text, and the decimal mark in which its numeric cells are written there."""
    try:
        rows = _read_cells(path, sheet_name)
    except python_calamine.CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}.") from error
    text_rows = [(line, [cell for cell in row if isinstance(cell, str)]) for line, row in enumerate(rows[:500], 1)]
    mark = decimal or detect_decimal_mark(path, text_rows, "\t")

    def format_cell(cell: Any) -> Any:
        if not isinstance(cell, float):
            return cell
        return int(cell) if cell.is_integer() else repr(cell).replace(".", mark)

    stream = io.StringIO()
    csv.writer(stream, delimiter="\t", lineterminator="\n").writerows(map(format_cell, row) for row in rows)
    return unicodedata.normalize("NFC", stream.getvalue()), mark
