"""A result table that prints, renders in a notebook, and exports to Markdown and LaTeX."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from moejax.data.files import write_atomically

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


def format_estimate(mean: float, error: float, decimals: int = 1) -> str:
    return (
        "" if np.isnan(mean) else " ± ".join(f"{value:.{decimals}f}" for value in (mean, error) if not np.isnan(value))
    )


def format_mean(values: pd.Series) -> str:
    """Format the mean and its standard error."""
    return format_estimate(values.mean(), values.sem())


def _format_cell(cell: Any) -> str:
    return "" if pd.isna(cell) else f"{cell:.5g}" if isinstance(cell, float) else " ".join(str(cell).split())


@dataclass(frozen=True, repr=False)
class Table:
    """A titled DataFrame with a note under it. The index is not shown."""

    title: str
    frame: pd.DataFrame
    note: str = ""

    def _format_cells(self) -> list[list[str]]:
        return [
            [_format_cell(cell) for cell in row] for row in (self.frame.columns, *self.frame.itertuples(index=False))
        ]

    def format_lines(self, min_widths: tuple[int, int] = (0, 0)) -> list[str]:
        """Return the title, header and rows. `min_widths` applies to the first column and to the others."""
        cells = self._format_cells()
        widths = [max(min_widths[i > 0], *map(len, column)) for i, column in enumerate(zip(*cells, strict=True))]
        return [self.title, *("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)]

    def __repr__(self) -> str:
        return "\n".join([*self.format_lines(), self.note]).rstrip()

    def _repr_html_(self) -> str:
        header, *rows = self._format_cells()
        body = pd.DataFrame(rows, columns=header).to_html(index=False, border=0)
        return f"<p><b>{html.escape(self.title)}</b></p>{body}<p>{html.escape(self.note)}</p>"

    def to_markdown(self) -> str:
        """Return the table as Markdown, with its text escaped."""

        def escape(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)

        header, *rows = ["| " + " | ".join(map(escape, row)) + " |" for row in self._format_cells()]
        rule = "|" + "---|" * self.frame.shape[1]
        return "\n".join([f"**{escape(self.title)}**", "", header, rule, *rows, "", escape(self.note)]).rstrip() + "\n"

    def to_latex(self) -> str:
        """Return the table as LaTeX, with its text escaped."""
        header, *rows = [" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in self._format_cells()]
        caption = f"{self.title}. {self.note}".strip().translate(_LATEX)
        opening = [
            r"\begin{table}",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{{'l' * self.frame.shape[1]}}}",
        ]
        return "\n".join([*opening, header, r"\hline", *rows, r"\end{tabular}", r"\end{table}", ""])


def save_tables(tables: Sequence[Table], output_directory: Path) -> None:
    """Write `tables.md` and `tables.tex`."""
    for name, export in (("tables.md", Table.to_markdown), ("tables.tex", Table.to_latex)):
        with write_atomically(output_directory / name) as temporary_path:
            temporary_path.write_text("\n".join(map(export, tables)), "utf-8")
