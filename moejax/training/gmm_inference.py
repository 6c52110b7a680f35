"""Using fitted Gaussian mixtures from NumPy: covariances, scores, samples and matching components."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import scipy.optimize

from moejax.core.blocks import is_cpu_backend, round_up_to_power_of_two
from moejax.core.numerics import normalize_log_joint
from moejax.execution import runtime
from moejax.execution.compilation import compile_function
from moejax.execution.mapping import map_samples
from moejax.gmm.distribution import GMMParams, sample_with_components
from moejax.gmm.kernels import MarginalKernel, QuadraticKernel, WhitenedKernel, compute_grand_mean, is_well_conditioned
from moejax.gmm.sparse_kernel import SparseKernel
from moejax.training.missing_values import tile_by_missing_pattern

#: Below this many pairs of a sample and a component, the risk of compiling two kernels outweighs the faster one.
MIN_FAST_KERNEL_WORK = 50_000
MIN_SPARSE_FEATURES = 48


def compute_covariances(params: GMMParams) -> np.ndarray:
    """Return `gmm.get_covariances` in float64 without compiling; NaN for a failed fit."""
    whitening = np.asarray(params.whitening, float)
    if not params.is_full:
        return whitening**-2
    is_valid = np.diagonal(whitening, axis1=-2, axis2=-1).min(-1)[..., None, None] > 0
    with runtime.limit_blas_threads():
        factors = np.linalg.inv(np.where(is_valid, whitening, np.eye(whitening.shape[-1])))
        return np.where(is_valid, factors @ factors.mT, np.nan)


def compute_precisions(params: GMMParams) -> np.ndarray:
    with runtime.limit_blas_threads():
        return params.whitening.mT @ params.whitening if params.is_full else params.whitening**2


def factor_precisions(precisions: np.ndarray) -> np.ndarray:
    """Return lower triangular `P` with `P'P = precisions`. Raise `LinAlgError` if there is none."""
    scale = np.sqrt(np.abs(np.diagonal(precisions, axis1=-2, axis2=-1)))
    if (np.abs(precisions - precisions.mT) > 1e-4 * scale[..., None] * scale[..., None, :]).any():
        raise np.linalg.LinAlgError("The precision matrix is not symmetric.")
    with runtime.limit_blas_threads():
        return np.linalg.cholesky(precisions[..., ::-1, ::-1], upper=True)[..., ::-1, ::-1]


def choose_fastest_kernel(params: GMMParams, n_samples: int) -> WhitenedKernel:
    """Return the kernel that takes the least time, compiling included, for mixtures of this shape."""
    n_components, n_features = params.means.shape[-2:]
    if n_samples * n_components < MIN_FAST_KERNEL_WORK:
        return WhitenedKernel()
    if params.is_full and n_features >= MIN_SPARSE_FEATURES and n_components >= 4 and is_cpu_backend():
        return SparseKernel()
    has_few_terms = not params.is_full or n_features <= min(64, 4 * n_components)
    return QuadraticKernel() if has_few_terms else WhitenedKernel()


def choose_precise_kernel(params: GMMParams, n_samples: int) -> WhitenedKernel:
    """Return the fastest kernel that is precise for a mixture that will not change."""
    kernel = choose_fastest_kernel(params, n_samples)
    if kernel == WhitenedKernel():
        return kernel
    covariances = compute_covariances(params)
    variances = np.diagonal(covariances, axis1=1, axis2=2) if params.is_full else covariances
    mean_squares = (params.means - compute_grand_mean(params)) ** 2 + variances
    return kernel if is_well_conditioned(params, mean_squares) else WhitenedKernel()


def _score_block(kernel: WhitenedKernel, names: tuple[str, ...], params: GMMParams, x: jax.Array) -> list[jax.Array]:
    log_joint = kernel.evaluate(kernel.prepare(params), x.T)[0]
    (log_density, responsibilities), max_log_joint = normalize_log_joint(log_joint), log_joint.max(0)
    # XLA does not vectorize argmax on a CPU, but does vectorize two plain reductions.
    indices = jnp.arange(len(log_joint), dtype=x.dtype)[:, None]
    component = jnp.where(log_joint == max_log_joint[None], indices, len(indices) - 1).min(0).astype(jnp.int32)
    scores = {
        "log_density": log_density,
        "responsibilities": responsibilities.T,
        "component": component,
        "max_log_joint": max_log_joint,
        "entropy": (responsibilities * (log_density[None] - log_joint)).sum(0),
    }
    return [scores[name] for name in names]


def score_samples(params: GMMParams, x: np.ndarray, has_missing: bool, *names: str) -> list[np.ndarray]:
    """Return each sample's `"log_density"`, `"responsibilities"`, `"component"`, `"max_log_joint"` or `"entropy"`."""
    kernel = MarginalKernel() if has_missing else choose_precise_kernel(params, len(x))
    positions: Any = slice(None)
    if has_missing and params.is_full:
        tile_size, order, _ = tile_by_missing_pattern(x, np.ones(len(x), bool), np.array([len(x)]))
        kernel, positions = MarginalKernel(tile_size), np.empty(len(x), int)
        positions[order[order >= 0]] = np.flatnonzero(order >= 0)
        x = x[order]
    scores = map_samples(
        _score_block, (kernel, names), params, x, kernel.count_sample_values(params), params.means.dtype
    )
    return [score[positions] for score in scores]


def _draw(n_samples: int, params: GMMParams, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    return sample_with_components(jax.random.key(seed), params, n_samples)


def draw_samples(params: GMMParams, seed: int, n_samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Return samples and their components, sorted by component."""
    with runtime.use_precision(params.means.dtype):
        draw = compile_function(_draw, round_up_to_power_of_two(n_samples))
        x, components = map(np.asarray, draw(params, np.uint32(seed)))
    order = np.argsort(components[:n_samples], kind="stable")
    return x[order], components[order].astype(int)


def match_components(reference: GMMParams, params: GMMParams) -> np.ndarray:
    """Return the order of `params`' components that minimizes the symmetric divergence from the reference's."""

    def compute_divergences(first: GMMParams, second: GMMParams) -> np.ndarray:
        differences, whitening = second.means[None] - first.means[:, None], first.whitening
        if not first.is_full:
            return (whitening[:, None] ** 2 * (differences**2 + compute_covariances(second)[None])).sum(2)
        traces = np.einsum("aij,bij->ab", whitening.mT @ whitening, compute_covariances(second))
        return traces + ((differences @ whitening.mT) ** 2).sum(2)

    # In logs, one narrow component cannot outweigh all the others.
    costs = np.log(compute_divergences(reference, params) + compute_divergences(params, reference).T)
    return scipy.optimize.linear_sum_assignment(costs)[1]
