"""The options of the commands that work on users' data."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

lazy from moejax.cli.adapt import run_adapt
lazy from moejax.cli.align import run_align
lazy from moejax.cli.evaluate import run_evaluate
lazy from moejax.cli.fit import run_fit
lazy from moejax.cli.predict import run_predict
lazy from moejax.cli.speakers import run_export, run_measure, run_normalize

app = typer.Typer()

Data = Annotated[Path, Argument(help="A table (CSV, TSV, xlsx, ...), or a recording or a directory of them.")]
Model = Annotated[Path, Argument(help="A model file from fit or adapt.")]
Speaker = Annotated[str | None, Option(help="The speaker's column; by default one named speaker, talker or subject.")]

Method = Annotated[
    Literal["auto", "ml", "map", "mllr", "mllr-classes", "fmllr", "eigenvoices", "backprop", "backprop-volume"],
    Option(help="How a gaussian model adapts."),
]
Family = Literal[
    "gaussian",
    "student_t",
    "gamma",
    "poisson",
    "negative_binomial",
    "binomial",
    "zero_inflated_poisson",
    "zero_inflated_binomial",
]
Measurements = Annotated[str | None, Option(metavar="A,B", help="By default the columns named like f1 or F2_50.")]
CsvOutput = Annotated[Path | None, Option("-o", "--output", help="The CSV to write; by default standard output.")]


def _reading_options(
    encoding: Annotated[str | None, Option(help="The table's encoding, if not UTF-8, UTF-16 or Windows-1252.")] = None,
    sheet: Annotated[str | None, Option(help="The workbook's sheet.")] = None,
    decimal: Annotated[Literal[".", ","] | None, Option(help="The decimal mark, where it is ambiguous.")] = None,
    text: Annotated[
        str | None, Option(metavar="A,B", help="Columns that are text although most cells are numbers.")
    ] = None,
    tier: Annotated[str | None, Option(help="The TextGrid tier that holds the phones.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="CONDITION", help="Keep only rows such as stress=1 or 'dur>=0.05'.")
    ] = None,
    speaker_name: Annotated[str | None, Option(help="All of DATA is this one speaker's.")] = None,
    speaker_pattern: Annotated[
        str | None, Option(help="The speaker in a recording's name: a count of characters, or a regular expression.")
    ] = None,
) -> None: ...


def _learning_options(
    target: Annotated[
        str,
        Option(help="The column to predict. For recordings: phone, broad, 39 or a table of phone and class."),
    ],
    features: Annotated[
        str | None, Option(metavar="A,B", help="By default the numeric columns that are safe to use.")
    ] = None,
    speaker: Speaker = None,
    model: Annotated[
        Literal["experts", "regression", "gaussian"] | None,
        Option(help="By default gaussian if there are speakers, or else experts."),
    ] = None,
    experts: Annotated[str | None, Option(metavar="N", help="How many experts; 2,3 is a tree of gates.")] = None,
    components: Annotated[int | None, Option(min=1, help="Gaussians for each class or phone.")] = None,
    hidden: Annotated[int | None, Option(min=0, help="Hidden units in each expert; 0 is linear.")] = None,
    gate_features: Annotated[
        str | None, Option(metavar="A,B", help="The gate's columns; '' for constant weights.")
    ] = None,
    formula: Annotated[str | None, Option(help="The experts' terms, such as 'x + I(x**2) + C(site)'.")] = None,
    gate_formula: Annotated[str | None, Option(help="The gate's terms, with --formula.")] = None,
    shared: Annotated[str | None, Option(metavar="A,B", help="Columns whose coefficient all experts share.")] = None,
    shared_scale: Annotated[bool | None, Option("--shared-scale", help="One sigma for all experts.")] = None,
    noise: Annotated[bool | None, Option("--noise", help="Add a uniform component for outliers.")] = None,
    family: Annotated[Family | None, Option(help="A regression's errors.")] = None,
    offset: Annotated[str | None, Option(help="The column of log exposures, under a log link.")] = None,
    trials: Annotated[str | None, Option(help="A binomial regression's column of trials.")] = None,
    penalty: Annotated[float | None, Option(min=0, help="Weight decay.")] = None,
    starts: Annotated[int | None, Option(min=1, help="Random initializations.")] = None,
    max_iter: Annotated[int | None, Option(min=1, help="The maximum steps for one initialization.")] = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="Seeds the initializations.")] = 0,
    front_end: Annotated[Literal["wide", "paper"], Option(help="The features of recordings.")] = "wide",
) -> None: ...


def _matching_options(
    speaker: Speaker = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Give DATA's columns the model's names.")
    ] = None,
) -> None: ...


def _register_command(example: str, *shared: Callable[..., None]) -> Callable[[Callable[..., None]], Any]:
    """Register a command that also takes the options of the `shared` functions, as its `**options`."""

    def register(function: Callable[..., None]) -> Any:
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for owner in (function, *shared)
            for parameter in inspect.signature(owner).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return app.command(epilog=f"\b\nExample:\n  moejax {example}")(function)

    return register


@_register_command(
    "fit vowels.csv --target vowel --features f1,f2 --speaker speaker -o vowels.moejax",
    _learning_options,
    _reading_options,
)
def fit(
    data: Data,
    output: Annotated[Path, Option("-o", "--output", help="The model file to write.")],
    **options: Any,
) -> None:
    """Fit a model and save it."""
    run_fit(options | {"data": data, "output": output})


@_register_command(
    "evaluate vowels.csv --target vowel --speaker speaker --adapt-rows 3 --out results",
    _learning_options,
    _reading_options,
)
def evaluate(
    data: Data,
    test: Annotated[Path | None, Option(help="Test on this instead of cross-validating.")] = None,
    folds: Annotated[int, Option(min=2, help="Folds of speakers, or of rows if there are no speakers.")] = 5,
    adapt_rows: Annotated[int, Option(min=0, help="Adapt to this many labelled rows of each held-out speaker.")] = 0,
    out: Annotated[Path | None, Option(file_okay=False, help="A directory for predictions, tables and plots.")] = None,
    method: Method = "auto",
    **options: Any,
) -> None:
    """Score a model on speakers that it has not seen."""
    run_evaluate(
        options | {"data": data, "test": test, "folds": folds, "adapt_rows": adapt_rows, "out": out, "method": method}
    )


@_register_command(
    "adapt vowels.moejax new.csv --rename F1=f1,F2=f2 --target label --map IY1=IY -o new.moejax",
    _matching_options,
    _reading_options,
)
def adapt(
    model: Model,
    data: Data,
    output: Annotated[Path, Option("-o", "--output", help="The adapted model file to write.")],
    target: Annotated[str | None, Option(help="The column of labels, if any. For recordings: phone.")] = None,
    map: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Give DATA's labels the model's; OLD= leaves rows out."),
    ] = None,
    method: Method = "auto",
    update: Annotated[
        str, Option(metavar="A,B", help="What ml and map re-estimate: means, covariances, weights.")
    ] = "means",
    classes: Annotated[
        str | None, Option(metavar="A,B", help="The classes among the unlabelled rows, if not all.")
    ] = None,
    **options: Any,
) -> None:
    """Adapt a model to new speakers, with labels or without."""
    adaptation = {"target": target, "map": map, "method": method, "update": update, "classes": classes}
    run_adapt(options | {"model": model, "data": data, "output": output} | adaptation)


@_register_command(
    "predict new.moejax new.csv --rename F1=f1,F2=f2 -o predictions.csv", _matching_options, _reading_options
)
def predict(
    model: Model,
    data: Data,
    output: CsvOutput = None,
    map: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename the model's labels in the output.")] = None,
    target: Annotated[str | None, Option(help="The column of labels against which outliers are judged.")] = None,
    intervals: Annotated[
        bool, Option("--intervals", help="For recordings with labels: a row for each labelled interval.")
    ] = False,
    **options: Any,
) -> None:
    """Predict every row, in order, with probabilities. Recordings are decoded into TextGrids."""
    run_predict(
        options | {"model": model, "data": data, "output": output, "map": map, "target": target, "intervals": intervals}
    )


@_register_command('align phones.moejax she.wav --phones "sh iy"', _matching_options, _reading_options)
def align(
    model: Model,
    data: Data,
    phones: Annotated[
        str | None, Option(help="One recording's phones; by default a .phones, .lab or .txt file beside each.")
    ] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="The TextGrid, or the directory for them.")] = None,
    **options: Any,
) -> None:
    """Find when each of a recording's known phones is spoken."""
    run_align(options | {"model": model, "data": data, "phones": phones, "output": output})


@_register_command("normalize vowels.csv --method nearey -o normalized.csv", _matching_options, _reading_options)
def normalize(
    data: Data,
    output: CsvOutput = None,
    method: Annotated[
        Literal["lobanov", "nearey", "nearey-intrinsic", "range", "watt-fabricius", "bark-difference", "delta-f"],
        Option(help="The normalization."),
    ] = "lobanov",
    features: Measurements = None,
    target: Annotated[str | None, Option(help="The column of vowels, for watt-fabricius.")] = None,
    corners: Annotated[str | None, Option(metavar="A,B", help="Its close front vowel and its open vowel.")] = None,
    **options: Any,
) -> None:
    """Add each speaker's normalized formants to a table."""
    settings = {"method": method, "features": features, "target": target, "corners": corners}
    run_normalize(options | {"data": data, "output": output} | settings)


@_register_command(
    "measure vowels.csv --target vowel --pair LOT,THOUGHT --out results", _matching_options, _reading_options
)
def measure(
    data: Data,
    target: Annotated[str, Option(help="The column of classes.")],
    features: Measurements = None,
    pair: Annotated[list[str] | None, Option(metavar="A,B", help="Two classes whose overlap is measured.")] = None,
    resamples: Annotated[int, Option(min=1, help="Bootstrap resamples for each interval.")] = 1000,
    out: Annotated[Path | None, Option(file_okay=False, help="A directory for the tables and a chart.")] = None,
    **options: Any,
) -> None:
    """Tabulate each speaker's classes, and how much pairs of them overlap."""
    settings = {"target": target, "features": features, "pair": pair, "resamples": resamples}
    run_measure(options | {"data": data, "out": out} | settings)


@_register_command("export new.moejax -o speakers.csv")
def export(model: Model, output: CsvOutput = None) -> None:
    """Write each adapted speaker's vector and transforms, one value in each row."""
    run_export(model, output)
