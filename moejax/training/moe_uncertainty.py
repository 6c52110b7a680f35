"""The uncertainty of a mixture of experts' parameters, from the Hessian and from the bootstrap."""

from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
lazy import scipy.optimize

from moejax.core.batch import Batch
from moejax.core.blocks import iterate_chunks
from moejax.core.tree import PyTree, count_parameters, get_float_dtype, tree_stack
from moejax.moe import growth
from moejax.moe.model import MixtureOfExperts, MoEParams
from moejax.training.model_selection import draw_bootstrap_weights
from moejax.training.moe_coefficients import Coefficients, compute_coefficients
from moejax.training.moe_fitting import Problem, solve_problems, sum_over_batches
from moejax.training.standardization import Scaling


def _flatten(tree: PyTree) -> np.ndarray:
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def _unflatten(values: np.ndarray, template: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(template)
    parts = np.split(values, np.cumsum([leaf.size for leaf in leaves])[:-1])
    return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)])


def _compute_information(model_and_params: tuple[MixtureOfExperts, MoEParams], block: Batch) -> tuple[jax.Array]:
    model, params = model_and_params
    flat_params, unravel = ravel_pytree(params)
    return (-jax.hessian(lambda values: model.sum_log_likelihood(unravel(values), block))(flat_params),)


def compute_hessian_errors(
    model: MixtureOfExperts, params: MoEParams, scaling: Scaling, batch: Batch, penalty: float
) -> Coefficients:
    """Return standard errors from the observed information; NaN for a coefficient that it does not determine."""
    size = count_parameters(params)
    information = sum_over_batches(_compute_information, ((size, size),), model, tree_stack([params]), [batch])[0][0]
    decay = _flatten(
        jax.tree.map(lambda mask, leaf: np.broadcast_to(mask, leaf.shape), model.get_decay_mask(params), params)
    )
    eigenvalues, eigenvectors = np.linalg.eigh(information.astype(float) + np.diag(penalty * decay))
    is_determined = eigenvalues > 100 * np.finfo(get_float_dtype(params)).eps * np.median(np.abs(eigenvalues)) * size
    optimum = _flatten(params).astype(float)

    def evaluate(shift: np.ndarray) -> np.ndarray:
        return _flatten(compute_coefficients(model, _unflatten(optimum + shift, params), scaling))

    # The coefficients are linear in the parameters, except for the family's, so a central difference is almost exact.
    sensitivities = np.array([(evaluate(1e-4 * axis) - evaluate(-1e-4 * axis)) / 2e-4 for axis in eigenvectors.T]) ** 2
    errors = np.sqrt((sensitivities[is_determined] / eigenvalues[is_determined, None]).sum(0))
    errors[sensitivities[~is_determined].sum(0) > 1e-4 * sensitivities.sum(0)] = np.nan
    return _unflatten(errors, compute_coefficients(model, params, scaling))


def _resample(batch: Batch, generator: np.random.Generator) -> Batch:
    """Return a bootstrap sample as weights: of the groups, if there are any."""
    if batch.group_index is None:
        return batch._replace(sample_weight=draw_bootstrap_weights(batch.sample_weight, generator))
    return batch._replace(group_weight=draw_bootstrap_weights(np.ones(batch.group_index.max() + 1), generator))


def _match_experts(model: MixtureOfExperts, reference: MoEParams, params: MoEParams) -> MoEParams:
    """Order a flat mixture's experts like those of `reference`. In a tree they keep the order of the start."""
    if len(model.branching) > 1 or not model.is_linear:
        return params
    differences = model.get_coefficients(reference)[:, None] - model.get_coefficients(params)[None]
    return growth.prune(model, params, scipy.optimize.linear_sum_assignment((differences**2).sum((2, 3)))[1])[1]


def refit_resamples(problem: Problem, n_resamples: int) -> list[MoEParams]:
    """Return the refits from `problem.initial_params`, with the experts matched to those."""
    start: Any = problem.initial_params
    generator, refits = np.random.default_rng(problem.seeds[0]), []
    for chunk in iterate_chunks(n_resamples, (1 << 20) // problem.batch.n_samples):
        batches = [_resample(problem.batch, generator) for _ in range(chunk.start, chunk.stop)]
        fits = solve_problems([problem._replace(batch=batch) for batch in batches])
        refits += [_match_experts(problem.solver.model, start, fit.best.params) for fit in fits]
    return refits
