"""What every command does around its work: show progress, print, and write results."""

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import typer

from moejax.data.files import escape_formulas, write_atomically, write_csv
from moejax.execution.distributed import is_writer
from moejax.report.progress import show_progress
from moejax.report.tables import Table, save_tables


@contextmanager
def run_with_progress() -> Iterator[None]:
    """Do long work under a progress bar. Garbage collection resumes, since the libraries have now loaded."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    with show_progress():
        yield


def iterate_with_progress[T](results: Iterator[T]) -> Iterator[T]:
    """Compute each result under a progress bar, which is removed while the result is printed."""
    while True:
        with run_with_progress():
            result = next(results, None)
        if result is None:
            return
        yield result


def print_message(text: Any = "", stderr: bool = False) -> None:
    """Print a result, or a remark to standard error. Only one process of a job prints."""
    if is_writer():
        typer.echo(text, err=stderr)


def format_count(count: int, noun: str) -> str:
    return f"one {noun}" if count == 1 else f"{count:,} {noun}s"


def format_names(names: Sequence[Any]) -> str:
    """List a few of `names`."""
    return ", ".join(map(str, names[:8])) + (", ..." if len(names) > 8 else "")


def write_table(table: pd.DataFrame, output: Path | None) -> None:
    """Write a CSV file, or to standard output."""
    if not is_writer():
        return
    if output is None:
        escape_formulas(table).to_csv(sys.stdout, index=False)
    else:
        write_csv(table, output)


def save_results(
    output_directory: Path, frames: Mapping[str, pd.DataFrame], tables: Sequence[Table], figures: Mapping[str, Any]
) -> None:
    """Write a CSV file for each of `frames`, the tables and the plots."""
    if is_writer():
        for name, frame in frames.items():
            write_csv(frame, output_directory / f"{name}.csv")
        save_tables(tables, output_directory)
        for name, figure in figures.items():
            with write_atomically(output_directory / f"{name}.png") as temporary_path:
                figure.savefig(temporary_path, dpi=130, bbox_inches="tight")
        print_message(f"Results are in {output_directory}", stderr=True)
