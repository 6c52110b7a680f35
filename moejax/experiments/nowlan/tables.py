"""Running the rows of the paper's tables."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from moejax.core.blocks import iterate_chunks
from moejax.core.random import derive_seeds
from moejax.execution.checkpoint import resumable
from moejax.execution.compilation import precompile_programs
from moejax.experiments.nowlan import published
from moejax.experiments.nowlan.config import Config
from moejax.experiments.nowlan.data import VowelData, load_vowels
from moejax.experiments.nowlan.recipes import Cell
from moejax.experiments.nowlan.scoring import score_simulation
from moejax.experiments.nowlan.simulation import simulate

#: The number of tokens, over all runs, whose inputs are in memory together.
CHUNK_TOKENS = 152_000


def list_rows(config: Config, data: VowelData) -> Iterator[list[Cell]]:
    """Yield the cells of each row. Table 3 describes runs of table 2, so it is run only without that table."""
    for table in sorted(set(config.tables)):
        for recipe in config.recipe_names:
            if table == 3 and 2 not in config.tables and recipe != "tuned":
                yield [Cell(3, "speaker", "mixture", recipe)]
            for inputs in published.INPUTS if table != 3 else ():
                # The paper has no way to show a new speaker to its single network.
                is_mixture_only = (table, inputs) == (4, "speaker") and recipe != "tuned"
                if data.has_categories or "category" not in inputs:
                    yield [
                        Cell(table, inputs, system, recipe)
                        for system in published.SYSTEMS[: 1 if is_mixture_only else 2]
                    ]


def list_runs(config: Config, cell: Cell) -> pd.DataFrame:
    """Return a row for each run of `cell`: its settings, its index `run` and its `seed`."""
    indices = range(config.runs or (20 if cell.table == 4 else 25))
    return config.get_settings(cell.recipe).merge(
        pd.DataFrame({"run": indices, "seed": derive_seeds(config.seed, indices)}), "cross"
    )


def _run_cell(config: Config, data: VowelData, cell: Cell) -> Iterator[pd.DataFrame]:
    runs = list_runs(config, cell)
    swept = [name for name in config.get_swept_settings() if name in runs]
    for chunk in iterate_chunks(len(runs), CHUNK_TOKENS // len(data.table)):
        chunk_runs = runs[chunk].reset_index(drop=True)
        scores = score_simulation(data, cell, simulate(data, cell, chunk_runs, config))
        yield pd.concat([pd.DataFrame(vars(cell), chunk_runs.index), chunk_runs[[*swept, "run"]], scores], axis=1)


def _run_rows(config: Config, data: VowelData, rows: list[list[Cell]]) -> Iterator[pd.DataFrame]:
    """Yield the runs of each row, while idle cores compile the programs of later cells."""
    chunk_size = max(1, CHUNK_TOKENS // len(data.table))
    jobs = [
        partial(simulate, data, cell, list_runs(config, cell)[:chunk_size], config, compile_only=True)
        for row in rows
        for cell in row
    ]
    with precompile_programs(jobs[1:]):
        for row in rows:
            runs = pd.concat([part for cell in row for part in _run_cell(config, data, cell)], ignore_index=True)
            runs = runs if data.is_original else runs.assign(data="custom")
            runs.attrs = data.describe()
            yield runs


def reproduce_rows(config: Config, out: str | Path | None = None) -> Iterator[pd.DataFrame]:
    """Yield the runs of each row of the tables as it finishes."""
    data = load_vowels(config.data)
    rows = list(list_rows(config, data))
    settings = replace(
        config, tables=sorted(set(config.tables)), recipe_names=list(config.recipe_names), dtype=np.dtype(config.dtype)
    )
    with resumable(out, "nowlan", repr(settings), data.table.astype(str).to_csv()):
        # The first row does not share its cores with the compilation of the others.
        yield from _run_rows(config, data, rows[:1])
        yield from _run_rows(config, data, rows[1:])


def reproduce(
    *arguments: Any, config: Config | None = None, out: str | Path | None = None, **settings: Any
) -> pd.DataFrame:
    """Run the paper's tables.

    Args:
        *arguments: A `Config`, or its leading fields: `tables`, `recipe_names`, `runs`, `seed`, `steps` and `dtype`.
        config: The configuration.
        out: A directory that keeps finished runs, so that the same call resumes after an interruption.
        **settings: Any fields of `Config`, such as `data=` or `sigma=`. They override those of `config`.

    Returns:
        A row for each fit, with a column for each setting that has several values.
    """
    if arguments and isinstance(arguments[0], Config):
        config, arguments = arguments[0], arguments[1:]
    if len(arguments) == 7:
        out, arguments = arguments[-1], arguments[:-1]
    if config is not None and arguments:
        raise TypeError("With a Config, pass other settings by keyword.")
    return pd.concat(
        reproduce_rows(replace(config, **settings) if config else Config(*arguments, **settings), out),
        ignore_index=True,
    )
