"""The Newton steps of EM's M-step, for linear experts with shared coefficients and for a tree of linear gates."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.linalg import cholesky, einsum, invert_positive, matmul, solve_cholesky, sum_weighted_terms
from moejax.core.numerics import expand_quadratic, get_term_table, prepend_ones
from moejax.moe.tree_gate import get_first_siblings, normalize_siblings

#: Up to this many features, weighted outer products are summed through their distinct quadratic terms.
MAX_EXPANDED_FEATURES = 32


def sum_outer_products(weights: Array, x: Array) -> Array:
    """Sum `weights[..., n] * (1, x_n)(1, x_n)'` over the samples, in the form that `unpack_outer_products` reads."""
    if len(x) <= MAX_EXPANDED_FEATURES:
        return sum_weighted_terms(weights, expand_quadratic(x))
    design = prepend_ones(x)
    return einsum("...in,jn->...ij", weights[..., None, :] * jnp.expand_dims(design, range(weights.ndim - 1)), design)


def unpack_outer_products(sums: Array, n_features: int) -> Array:
    return sums[..., get_term_table(n_features)] if n_features <= MAX_EXPANDED_FEATURES else sums


def _add_damping(hessian: Array, decay: Array, feature_curvature: Array) -> Array:
    """Damping relative to each feature's curvature leaves undetermined directions unchanged."""
    damping = float(jnp.finfo(hessian.dtype).eps) ** 0.6 * (feature_curvature + 1e-10)
    identity = jnp.broadcast_to(jnp.eye(hessian.shape[-1], dtype=hessian.dtype), hessian.shape)
    return hessian + jnp.broadcast_to(decay + damping, hessian.shape[:-1])[..., None] * identity


def solve_expert_step(gradient: Array, hessian: Array, decay: Array, n_shared: int) -> Array:
    """Return the step `(n_experts, n_outputs, n_terms)`, whose last `n_shared` terms are equal for all experts."""
    diagonal = jnp.diagonal(hessian, axis1=2, axis2=3)
    # Each feature's mean square over all the experts, times the expert's own total curvature.
    mean_squares = diagonal.sum(0, keepdims=True) / (diagonal[..., :1].sum(0, keepdims=True) + 1e-30)
    hessian = _add_damping(hessian, decay, mean_squares * diagonal[..., :1])
    if n_shared == 0:
        return solve_cholesky(cholesky(hessian), gradient)
    # Eliminate each expert's own terms, which leaves the Schur complement for the shared ones.
    own, shared = slice(-n_shared), slice(-n_shared, None)
    inverse, cross = invert_positive(hessian[..., own, own]), hessian[..., own, shared]
    own_step, coupling = einsum("eoij,eoj->eoi", inverse, gradient[..., own]), matmul(inverse, cross)
    complement = (hessian[..., shared, shared] - matmul(cross.mT, coupling)).sum(0)
    remainder = (gradient[..., shared] - einsum("eois,eoi->eos", cross, own_step)).sum(0)
    shared_step = solve_cholesky(cholesky(complement), remainder)
    own_step -= einsum("eois,os->eoi", coupling, shared_step)
    return jnp.concatenate([own_step, jnp.broadcast_to(shared_step[None], gradient[..., shared].shape)], 2)


def _list_sibling_pairs(branching: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    first_siblings = get_first_siblings(branching)
    later, earlier = np.nonzero(np.tril(first_siblings[:, None] == first_siblings, -1))
    return later, earlier


def accumulate_gate(branching: tuple[int, ...], logits: Array, counts: Array, gate_x: Array) -> tuple[Array, Array]:
    """Return the gate's gradient, and for each pair of siblings `i`, `j` the outer products under `p_i p_j`.

    `counts` is each expert's weighted responsibility. The pairs determine the whole Hessian of a softmax.
    """
    if len(gate_x) == 0:  # A constant gate needs only the total counts.
        logits, counts, gate_x = logits[:, :1], counts.sum(1, keepdims=True), gate_x[:, :1]
    probabilities, expected, observed = [], [], []
    for level in map(jnp.exp, normalize_siblings(branching, logits)):
        level_counts = counts.reshape(*level.shape[:2], -1, counts.shape[-1]).sum(2)
        probabilities.append(level)
        expected.append(level * level_counts.sum(1, keepdims=True))
        observed.append(level_counts)
    probability, expected_count, count = (
        jnp.concatenate([level.reshape(-1, counts.shape[-1]) for level in levels])
        for levels in (probabilities, expected, observed)
    )
    later, earlier = _list_sibling_pairs(branching)
    gradient = sum_weighted_terms(count - expected_count, prepend_ones(gate_x))
    return gradient, sum_outer_products(expected_count[later] * probability[earlier], gate_x)


def spread_pairs(branching: tuple[int, ...], pair_values: Array) -> Array:
    """Return a symmetric `(n_nodes, n_nodes, ...)` array with each pair of siblings' values, and 0 elsewhere."""
    table = np.zeros((len(get_first_siblings(branching)),) * 2, int)
    table[_list_sibling_pairs(branching)] = 1 + np.arange(len(pair_values))
    return jnp.concatenate([0 * pair_values[:1], pair_values])[table + table.T]


def solve_gate_step(branching: tuple[int, ...], gradient: Array, pair_sums: Array, decay: Array) -> Array:
    """Return the step `(n_nodes, n_terms)` from the sums of `accumulate_gate`."""
    n_nodes, n_terms = gradient.shape
    pairs = spread_pairs(branching, unpack_outer_products(pair_sums, n_terms - 1))
    hessian = jnp.eye(n_nodes, dtype=pairs.dtype)[..., None, None] * pairs.sum(1, keepdims=True) - pairs
    feature_curvature = jnp.tile(einsum("eeii->i", hessian), n_nodes)
    hessian = hessian.transpose(0, 2, 1, 3).reshape(gradient.size, gradient.size)
    step = solve_cholesky(cholesky(_add_damping(hessian, decay.ravel(), feature_curvature)), gradient.ravel())
    # Where the gate is saturated its curvature vanishes, and a full step would diverge.
    return step.reshape(gradient.shape) / jnp.maximum(1, jnp.abs(step).max() / 10)
