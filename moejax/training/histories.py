"""Loss histories, which a `Solution` pads with NaN."""

import numpy as np

from moejax.core.solver import Solution


def get_loss_curve(solution: Solution) -> np.ndarray:
    """Return one run's history without its padding."""
    return solution.loss_history[: solution.n_evaluations]


def chain_solutions(first: Solution, second: Solution) -> Solution:
    """Return runs `second`, with the counts and histories of the runs `first` that they continue."""
    n_evaluations = first.n_evaluations + second.n_evaluations
    history = np.full((len(n_evaluations), n_evaluations.max()), np.nan, second.loss.dtype)
    for run, (split, stop) in enumerate(zip(first.n_evaluations, n_evaluations, strict=True)):
        history[run, :stop] = np.r_[first.loss_history[run, :split], second.loss_history[run, : stop - split]]
    n_iterations = first.n_iterations + second.n_iterations
    return second._replace(n_iterations=n_iterations, n_evaluations=n_evaluations, loss_history=history)


def pad_history(solutions: Solution, length: int) -> Solution:
    """Return runs whose histories have at least `length` entries."""
    padding = [(0, 0), (0, max(0, length - solutions.loss_history.shape[1]))]
    return solutions._replace(loss_history=np.pad(solutions.loss_history, padding, constant_values=np.nan))
