"""A whole fit of a mixture of experts as one pure function."""

from dataclasses import replace

import jax
from jax import Array

from moejax.core.batch import Batch
from moejax.core.solver import Solution
from moejax.core.solving import solve
from moejax.moe.em import EM
from moejax.moe.model import MixtureOfExperts, MoEParams
from moejax.optimize.lbfgs import LBFGS
from moejax.optimize.objective import ModelSolver


def fit(
    key: Array,
    model: MixtureOfExperts,
    batch: Batch,
    *,
    solver: ModelSolver | None = None,
    params: MoEParams | None = None,
) -> Solution:
    """Initialize `model` and train it. Networks train best on standardized features.

    Args:
        key: A PRNG key for the initialization, minibatches and dropout.
        model: The architecture and the family.
        batch: Features and targets.
        solver: A solver from `moejax.optimize`, or `moe.EM`; its own `model` is replaced. By default EM for linear
            regressions and L-BFGS for everything else.
        params: The start, as from `init_from_responsibilities`; by default `model.init`.

    Returns:
        A `Solution` whose `params` the model's methods accept.

    Example:
        >>> import jax
        >>> from moejax import Batch, moe
        >>> x = jax.random.normal(jax.random.key(0), (200, 1))
        >>> batch = Batch(x, abs(x[:, 0]) + 0.1 * jax.random.normal(jax.random.key(1), (200,)))
        >>> model = moe.MixtureOfExperts(2, moe.MLP(1), family=moe.Gaussian())
        >>> keys = jax.random.split(jax.random.key(2), 4)
        >>> jax.jit(jax.vmap(lambda key: moe.fit(key, model, batch)))(keys).loss.shape
        (4,)
    """
    if solver is None:
        solver = EM() if model.is_linear and model.family.is_regression else LBFGS()
    solver = replace(solver, model=model)  # type: ignore[type-var]
    return solve(solver, params or model.init(key, batch), batch, key=jax.random.fold_in(key, 0))
