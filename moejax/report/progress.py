"""A progress bar for terminals and notebooks."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from moejax.execution.progress import report_progress


@contextmanager
def show_progress() -> Iterator[None]:
    """Show a bar for the fits made inside this block. Output that goes to a file gets none."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    is_visible = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not is_visible) as bar:
        task = bar.add_task("starting", total=None)
        with report_progress(
            lambda label, count, total: bar.update(task, description=label, completed=count, total=total)
        ):
            yield
