"""`moejax reproduce`: the two papers' experiments."""

from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
lazy import pandas as pd

lazy from moejax.cli.console import iterate_with_progress, print_message, save_results
lazy from moejax.cli.outputs import check_not_input
lazy from moejax.data.tables import open_table
lazy from moejax.experiments import bijl as bijl_experiments
lazy from moejax.experiments import nowlan as nowlan_experiments
lazy from moejax.experiments.bijl.data import select_speakers
lazy from moejax.experiments.bijl.experiments import reproduce_parts
lazy from moejax.experiments.nowlan.tables import reproduce_rows
lazy from moejax.report import bijl as bijl_report
lazy from moejax.report import nowlan as nowlan_report
lazy from moejax.speech.sample import SAMPLE_TERMS, fetch_sample

app = typer.Typer(help="Run a paper's experiments and print them beside the published figures.", rich_markup_mode=None)

OutputDirectory = Annotated[
    Path | None,
    typer.Option(file_okay=False, help="A directory for runs.csv, tables and plots. The same call resumes from it."),
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Determines the splits and the initializations.")]


class Recipe(StrEnum):
    paper = "paper"
    replication = "replication"
    tuned = "tuned"


def _read_vowels(path: Path) -> pd.DataFrame:
    table, column_errors = open_table(path).read_typed()
    for name, message in column_errors.items():
        if name.casefold() in ("f1", "f2"):
            raise ValueError(message)
    return table


def _parse_numbers(items: list[str], option: str) -> list[float]:
    try:
        return [float(number) for item in items for number in item.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes numbers separated by commas; got {' '.join(items)!r}.") from None


@app.command(epilog="Example: moejax reproduce nowlan --table 4 --recipe replication --sigma 0.25,0.5 --out results")
def nowlan(
    table: Annotated[list[int] | None, typer.Option(min=2, max=4, help="2, 3 or 4; by default all.")] = None,
    recipe: Annotated[list[Recipe] | None, typer.Option(help="By default replication and tuned.")] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="Runs per figure; by default 25, or 20 in table 4.")] = None,
    seed: Seed = 0,
    steps: Annotated[int, typer.Option(min=1, help="The maximum evaluations in one stage of training.")] = 1000,
    data: Annotated[
        Path | None, typer.Option(help="A table with speaker, vowel, f1, f2 and optionally category.")
    ] = None,
    sigma: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The width in equation 1; by default 0.25.")
    ] = None,
    float64: Annotated[bool, typer.Option("--float64", help="Work in double precision.")] = False,
    out: OutputDirectory = None,
) -> None:
    """Nowlan and Hinton (1991): competing experts on Peterson and Barney's vowels."""
    defaults = nowlan_experiments.Config()
    if out:
        check_not_input(out / "runs.csv", data)
    config = nowlan_experiments.Config(
        table or defaults.tables,
        list(dict.fromkeys(name.value for name in recipe)) if recipe else defaults.recipe_names,
        runs,
        seed,
        steps,
        "float64" if float64 else "float32",
        data=None if data is None else _read_vowels(data),
        sigma=_parse_numbers(sigma, "--sigma") if sigma else defaults.sigma,
    )
    finished: list[pd.DataFrame] = []
    label_width = 27 + 12 * len(config.get_swept_settings())
    for number, rows in groupby(iterate_with_progress(reproduce_rows(config, out)), lambda row: row.table[0]):
        for position, row in enumerate(rows):
            finished.append(row)
            if number != 3:
                errors = nowlan_report.errors(row, number)
                print_message("\n".join(errors.format_lines(min_widths=(label_width, 12))[2 if position else 0 :]))
        if number != 3:
            print_message(errors.note + "\n")
    results = pd.concat(finished, ignore_index=True)
    print_message("\n\n".join(map(str, nowlan_report.build_summary_tables(results))))
    if out:
        save_results(out, {"runs": results}, nowlan_report.build_tables(results), nowlan_report.draw_figures(results))


@app.command(epilog="Example: moejax reproduce bijl --corpus TIMIT --experiment 2")
def bijl(
    corpus: Annotated[
        Path | None, typer.Option(help="Aligned recordings; by default NLTK's TIMIT sample is fetched.")
    ] = None,
    experiment: Annotated[list[str] | None, typer.Option(help="1, 2, 3, 4 or held-out; by default all.")] = None,
    dialect: Annotated[str | None, typer.Option(help="A TIMIT dialect region; by default DR2.")] = None,
    out: OutputDirectory = None,
) -> None:
    """Bijl and Fallside (1990): adapting a Gaussian network to TIMIT's speakers."""
    config = bijl_experiments.Config(experiment or bijl_experiments.Config.experiments, dialect)
    if corpus is None:
        print_message(SAMPLE_TERMS, stderr=True)
    selection = select_speakers(corpus or fetch_sample(), dialect)
    parts: dict[str, pd.DataFrame] = {}
    tables = []
    for name, rows in iterate_with_progress(reproduce_parts(selection, config, out)):
        if not parts:
            print_message(" ".join(selection.notes) + "\n")
        parts[name] = rows
        tables.append(bijl_report.build_table(name, rows))
        print_message(f"{tables[-1]}\n")
    if out:
        runs = pd.concat([rows for rows in parts.values() if "experiment" in rows])
        leading = ["experiment", "method", "labels", "front_end", "speaker", "accuracy"]
        save_results(
            out, {"runs": runs[[*leading, *runs.columns.drop(leading)]]}, tables, bijl_report.draw_figures(parts)
        )
