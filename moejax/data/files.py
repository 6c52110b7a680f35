"""Writing files so that they are complete or absent, and so that text stays text."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

_SIGNED_NUMBER = r"[-+][0-9.,]*[0-9][.,]?(?:[eE][-+]?[0-9]+)?"
#: Text that a spreadsheet would run as a formula, after any apostrophes that already protect it.
_FORMULA = re.compile(rf"(?!{_SIGNED_NUMBER}\Z)'*\s*[=+\-@]\s*\S")


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path, whose contents go to `path` only if the block succeeds.

    A symbolic link, pipe or device is written through, and an existing file keeps its permissions.
    """
    path = Path(path)
    is_stream = path.exists() and not path.is_file()
    target = path if is_stream else path.resolve()
    if not is_stream:
        target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=None if is_stream else target.parent) as directory:
        temporary_path = Path(directory) / path.name
        yield temporary_path
        with temporary_path.open("r+b") as source:
            if is_stream:
                with target.open("wb") as stream:
                    shutil.copyfileobj(source, stream)
                return
            os.fsync(source.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula. `unescape_formula` inverts this."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Apply `escape_formula` to the header and to every text cell."""
    escaped = table.rename(columns=escape_formula)
    for position, dtype in enumerate(table.dtypes):
        column = table.iloc[:, position]
        if dtype.kind not in "biufmM" and any(map(_FORMULA.match, map(str, column.unique().tolist()))):
            escaped.isetitem(position, column.astype(object).map(escape_formula))
    return escaped


def write_csv(table: pd.DataFrame, path: str | Path) -> None:
    with write_atomically(path) as temporary_path:
        escape_formulas(table).to_csv(temporary_path, index=False)
