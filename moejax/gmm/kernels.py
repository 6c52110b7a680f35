"""Ways to evaluate a mixture on a feature-major block. All give the same log joint and statistics."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.linalg import cholesky, einsum, solve_lower, sum_weighted_terms
from moejax.core.numerics import HALF_LOG_2PI, expand_quadratic, get_term_pairs, get_term_table, sum_squares
from moejax.core.tree import AnyArray, PyTree
from moejax.gmm.distribution import GMMParams, compute_log_coefficients, whiten, whiten_samples
from moejax.gmm.statistics import Statistics, compute_moments


@dataclass(frozen=True)
class WhitenedKernel:
    """Subtract each mean, then whiten. This is exact, and the faster kernel for many features."""

    def prepare(self, params: GMMParams, log_offsets: Any = 0) -> PyTree:
        """Compute what does not depend on the samples. `log_offsets` is added to each component's log joint."""
        return params, compute_log_coefficients(params) + log_offsets

    def evaluate(self, prepared: PyTree, x: Array) -> tuple[Array, PyTree]:
        """Return the log joint `(n_components, n_samples)`, and the intermediate values that `accumulate` reuses."""
        params, log_coefficients = prepared
        z = whiten_samples(params, x)
        return log_coefficients[:, None] - 0.5 * sum_squares(z), z

    def accumulate(self, prepared: PyTree, intermediates: PyTree, responsibilities: Array) -> PyTree:
        """Return sums over the samples, which add across blocks."""
        return compute_moments(intermediates, responsibilities, prepared[0].is_full)

    def to_statistics(self, params: GMMParams, sums: PyTree) -> Statistics:
        return sums

    def is_precise(self, params: GMMParams, next_params: GMMParams, sums: PyTree) -> Any:
        """Return whether rounding error in the step from `params` to `next_params` was acceptable."""
        return True

    def count_input_features(self, params: GMMParams) -> int:
        """Return the number of columns of `x` that the kernel reads."""
        return params.means.shape[-1]

    def count_sample_values(self, params: GMMParams) -> int:
        """Estimate the intermediate values for each sample: the deviations, `z` and its weighted copy."""
        n_components, n_features = params.means.shape[-2:]
        return n_components * ((3 if params.is_full else 1) * n_features + 2)


def compute_grand_mean(params: GMMParams) -> AnyArray:
    return (params.weights[:, None] * params.means).sum(0) / params.weights.sum()


def compute_affine_maps(params: GMMParams) -> Array:
    """Return `A` such that `z = A (1, x - grand mean)`; for diagonal covariances, only its first column."""
    offset = whiten(params, (compute_grand_mean(params)[None] - params.means)[..., None])
    return jnp.concatenate([offset, params.whitening], 2) if params.is_full else offset[..., 0]


def is_well_conditioned(params: GMMParams, mean_squares: AnyArray) -> AnyArray:
    """Return whether a faster kernel keeps half its digits, given each component's `mean_squares` about the mean."""
    squares = params.whitening**2
    amplification = (squares * mean_squares[:, None]).sum(2) if params.is_full else squares * mean_squares
    return (amplification.max(1) * (params.weights > 0)).max() <= np.finfo(params.means.dtype).eps ** -0.5


@dataclass(frozen=True)
class QuadraticKernel(WhitenedKernel):
    """Expand the samples to `(1, x, x x')`, so that the log joint and the statistics are one matrix product each.

    This is the faster kernel for many samples and few features. It suffers cancellation when a component is narrow
    relative to its distance from the grand mean; EM then stops with `Status.IMPRECISE` before taking that step.
    """

    def prepare(self, params: GMMParams, log_offsets: Any = 0) -> PyTree:
        affine, whitening = compute_affine_maps(params), params.whitening
        if params.is_full:
            left, right = get_term_pairs(whitening.shape[1])
            factors = np.where(left == right, -0.5, -1).astype(whitening.dtype)
            coefficients = einsum("kdi,kdj->kij", affine, affine)[:, left, right] * factors[None]
        else:
            coefficients = -0.5 * jnp.hstack([(affine**2).sum(1, keepdims=True), 2 * affine * whitening, whitening**2])
        is_constant = (np.arange(coefficients.shape[1]) == 0)[None]
        constants = (compute_log_coefficients(params) + log_offsets)[:, None]
        return jnp.where(is_constant, coefficients + constants, coefficients), compute_grand_mean(params)

    def evaluate(self, prepared: PyTree, x: Array) -> tuple[Array, PyTree]:
        coefficients, grand_mean = prepared
        terms = expand_quadratic(x - grand_mean[:, None], with_products=coefficients.shape[1] > 1 + 2 * len(x))
        return einsum("kt,tn->kn", coefficients, terms), terms

    def accumulate(self, prepared: PyTree, intermediates: PyTree, responsibilities: Array) -> PyTree:
        return sum_weighted_terms(intermediates, responsibilities)

    def to_statistics(self, params: GMMParams, sums: PyTree) -> Statistics:
        affine, whitening, count = compute_affine_maps(params), params.whitening, sums[0]
        if params.is_full:
            mixed = einsum("kdi,kij->kdj", affine, sums.T[:, get_term_table(whitening.shape[1])])
            return Statistics(count, mixed[..., 0], einsum("kdj,kej->kde", mixed, affine))
        linear, squares = jnp.split(sums[1:].T, 2, 1)
        first_moment = affine * count[:, None] + whitening * linear
        return Statistics(count, first_moment, affine * (first_moment + whitening * linear) + whitening**2 * squares)

    def is_precise(self, params: GMMParams, next_params: GMMParams, sums: PyTree) -> Any:
        left, right = get_term_pairs(params.means.shape[1], with_products=params.is_full)
        mean_squares = sums[np.flatnonzero(left == right)[1:]].T / jnp.maximum(sums[0], 1e-30)[:, None]
        # A component may have received no samples because of rounding error.
        mean_squares = jnp.maximum(mean_squares, (params.means - compute_grand_mean(params)[None]) ** 2)
        return is_well_conditioned(params, mean_squares) & is_well_conditioned(next_params, mean_squares)

    def count_sample_values(self, params: GMMParams) -> int:
        n_components, n_features = params.means.shape[-2:]
        if params.is_full:
            return 4 * n_components + n_features * (n_features + 3) // 2
        return (n_components + n_features) // 4 + 24


@dataclass(frozen=True)
class MarginalKernel(WhitenedKernel):
    """Integrate out the values that are NaN (Ghahramani and Jordan 1994).

    With full covariances each pattern of missing features costs a factorization, so every `tile_size` consecutive
    samples must share the pattern of the first.
    """

    tile_size: int = 1

    def evaluate(self, prepared: PyTree, x: Array) -> tuple[Array, PyTree]:
        params, log_coefficients = prepared
        if params.is_full:
            tiles = x.reshape(len(x), -1, self.tile_size)
            z, missing_basis, log_integral = jax.vmap(self._condition, (None, 1), (2, 0, 1))(params, tiles)
            z, log_integral = z.reshape(*params.means.shape, -1), jnp.repeat(log_integral, self.tile_size, 1)
        else:
            missing_basis = jnp.isnan(x).astype(x.dtype)
            z = jnp.where(missing_basis[None] > 0, 0, whiten_samples(params, x))
            log_integral = einsum("kd,dn->kn", HALF_LOG_2PI - jnp.log(params.whitening), missing_basis)
        return log_coefficients[:, None] + log_integral - 0.5 * sum_squares(z), (z, missing_basis)

    def _condition(self, params: GMMParams, x: Array) -> tuple[Array, Array, Array]:
        """Return the expected `z`, an orthonormal basis of its unobserved subspace, and the log integral over that."""
        is_missing = jnp.isnan(x[:, 0])
        missing_columns = params.whitening * is_missing[None, None]
        observed_diagonal = jnp.diag(~is_missing).astype(x.dtype)[None]
        factor = cholesky(einsum("kdi,kdj->kij", missing_columns, missing_columns) + observed_diagonal)
        basis = solve_lower(factor, missing_columns.mT)
        z = whiten(params, jnp.where(is_missing[None, :, None], 0, x[None] - params.means[..., None]))
        z -= einsum("kid,kin->kdn", basis, einsum("kid,kdn->kin", basis, z))
        log_determinant = jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(1)
        return z, basis, is_missing.sum(dtype=x.dtype) * HALF_LOG_2PI - log_determinant

    def accumulate(self, prepared: PyTree, intermediates: PyTree, responsibilities: Array) -> PyTree:
        (z, missing_basis), is_full = intermediates, prepared[0].is_full
        if is_full:
            tile_counts = responsibilities.reshape(len(responsibilities), -1, self.tile_size).sum(2).T
            conditional = einsum("tkid,tkie->kde", missing_basis * tile_counts[..., None, None], missing_basis)
        else:
            conditional = einsum("kn,dn->kd", responsibilities, missing_basis)
        statistics = compute_moments(z, responsibilities, is_full)
        return statistics._replace(second_moment=statistics.second_moment + conditional)
