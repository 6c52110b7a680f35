"""The work of `moejax fit`."""

from pathlib import Path

from moejax.cli.console import print_message, run_with_progress
from moejax.cli.outputs import check_model_output
from moejax.cli.sources import Options
from moejax.cli.task import build_task
from moejax.report.tables import Table
from moejax.serialization.files import save


def run_fit(options: Options) -> None:
    output = Path(options["output"])
    check_model_output(output, Path(options["data"]), Path(options["target"]))
    with run_with_progress():
        task = build_task(options)
        model = task.estimator.fit(task.X, task.y, **({} if task.units is None else {"units": task.units}))
    model.origin_ = task.origin
    save(model, output)
    if getattr(model, "standard_errors_", None) is not None:
        print_message(
            Table("Coefficients", model.summary(), f"Log-likelihood {model.log_likelihood_:.3f}; {model.status_}.")
        )
    print_message(f"Fitted a {type(model).__name__} to {len(task.X):,} rows and saved it as {output}.")
