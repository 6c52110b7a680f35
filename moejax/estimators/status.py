"""Telling the user how a fit ended."""

import warnings
from typing import Any

import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from moejax.core.solver import Status


def report_status(estimator: Any, status: int, tol: float) -> None:
    """Raise if every initialization failed, and warn if the best one needs the user's attention."""
    subject = f"The best of n_init={estimator.n_init} initializations"
    size_parameter = "n_experts" if hasattr(estimator, "n_experts") else "n_components"
    messages = {
        Status.STEP_LIMIT: f"{subject} did not converge in max_iter={estimator.max_iter} steps (tol={tol:g}). "
        "Increase max_iter or tol.",
        Status.COLLAPSED: f"{subject} collapsed: a variance shrank onto too few distinct rows, or onto a value that "
        f"many rows repeat. Decrease {size_parameter}, or increase n_init"
        + (" or reg_covar." if hasattr(estimator, "reg_covar") else "."),
        Status.SEPARATED: "The gate separates the rows perfectly, so its coefficients have no finite optimum and no "
        "standard errors. Predictions are valid. A positive penalty gives finite coefficients.",
    }
    if status == Status.NON_FINITE:
        raise ValueError(
            f"The loss overflowed in all n_init={estimator.n_init} initializations. Check the data for extreme values, "
            "or use a positive penalty or a smaller learning rate."
        )
    if status in messages:
        warnings.warn(messages[Status(status)], ConvergenceWarning, stacklevel=3)


def rank_models(rows: list[dict], models: list[Any]) -> pd.DataFrame:
    """Return a sweep's table, sorted by BIC, with the fits whose likelihood is an artifact last."""
    table = pd.DataFrame(rows).assign(status=[model.status_ for model in models], model=models).sort_values("bic")
    unsound = [Status.COLLAPSED.label, Status.NON_FINITE.label]
    return table.sort_values("status", key=lambda status: status.isin(unsound), kind="stable", ignore_index=True)
