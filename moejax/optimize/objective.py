"""The penalized mean loss that every solver of a `Model` minimizes."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.batch import Batch
from moejax.core.solver import Solver, SolverState, Status
from moejax.core.tree import PyTree, Scalar


class GradientTotals(NamedTuple):
    """Sums over samples of the log-likelihood, of its gradient and of the weights."""

    log_likelihood: Array
    gradient: PyTree
    weight: Array


def accumulate_gradient(model: Any, params: PyTree, block: Batch) -> GradientTotals:
    loss, gradient = model.compute_gradient(params, block)
    return GradientTotals(loss, gradient, block.sample_weight.sum())


def compute_mean_loss(model: Any, penalty: Scalar, params: PyTree, totals: GradientTotals) -> tuple[Array, PyTree]:
    """Return `(penalty / 2 * model.compute_penalty(params) - log_likelihood) / weight` and its gradient."""
    value, gradient = jax.value_and_grad(lambda p: 0.5 * penalty * model.compute_penalty(p))(params)
    mean_gradient = jax.tree.map(lambda a, b: (a - b) / totals.weight, gradient, totals.gradient)
    return (value - totals.log_likelihood) / totals.weight, mean_gradient


class ModelSolver(Solver):
    """A solver that has the fields `model` and `penalty`, and minimizes `compute_mean_loss`."""

    model: Any
    penalty: Scalar
    differentiates_implicitly: ClassVar[bool] = True

    def validate(self, params: PyTree, batch: Batch) -> Batch:
        if self.model is None:
            raise ValueError(f"{type(self).__name__} has no model. Pass model=..., or pass the solver to moe.fit.")
        return self.model.validate(params, batch)

    def count_sample_values(self, params: PyTree, batch: Batch) -> int:
        return self.model.count_sample_values(batch)

    def accumulate(self, prepared: PyTree, block: Batch) -> PyTree:
        return accumulate_gradient(self.model, prepared, block)

    def refine_status(self, state: SolverState) -> Array:
        return jnp.where(self.model.is_collapsed(state.params), Status.COLLAPSED, state.status)

    def compute_loss_and_gradient(self, params: PyTree, sum_blocks: Callable[..., PyTree]) -> tuple[Array, PyTree]:
        totals = sum_blocks(partial(accumulate_gradient, self.model, params))
        return compute_mean_loss(self.model, self.penalty, params, totals)
