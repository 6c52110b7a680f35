"""Factorizations and triangular solves for stacks of matrices.

On a CPU, jaxlib divides a large stack among XLA's threads and blocks until they finish. If every thread is inside
such a call, none is left to do the work and the process hangs. So LAPACK receives one matrix at a time, under `vmap`
too, and tiny matrices are unrolled, which is also faster.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap

from moejax.core.tree import AnyArray, get_namespace

_MAX_UNROLLED_SIZE = 3
_MAX_SLICED_SUMS = 100

#: A contraction that keeps its precision on GPUs and TPUs, whatever the caller's default.
einsum = partial(jnp.einsum, precision="highest")
matmul = partial(jnp.matmul, precision="highest")


def sum_weighted_terms(weights: Array, terms: Array) -> Array:
    """Return `weights @ terms.T`, for `(..., n_samples)` and `(n_terms, n_samples)`.

    For a small result, adding up 16 slices elementwise is twice as fast on a CPU as the matrix product.
    """
    n_samples = terms.shape[1]
    if n_samples % 16 or weights.size // n_samples * len(terms) > _MAX_SLICED_SUMS:
        return einsum("...n,tn->...t", weights, terms)
    terms = jnp.expand_dims(terms, range(weights.ndim - 1))
    parts = [slice(start, start + n_samples // 16) for start in range(0, n_samples, n_samples // 16)]
    return jax.lax.optimization_barrier(sum(weights[..., None, part] * terms[..., part] for part in parts)).sum(-1)


def _apply_per_matrix(batched: Callable[..., Array]) -> Callable[..., Array]:
    def loop_over_matrices(*stacks: Array) -> Array:
        function = sequential_vmap(batched)
        for _ in range(stacks[0].ndim - 2):
            function = jax.vmap(function)
        return function(*stacks)

    @jax.custom_jvp
    def apply(*stacks: Array) -> Array:
        return jax.lax.platform_dependent(*stacks, cpu=loop_over_matrices, default=batched)

    apply.defjvp(partial(jax.jvp, batched))
    return apply


_cholesky = _apply_per_matrix(lambda a: jax.lax.linalg.cholesky(a, symmetrize_input=False))
_solve_lower = _apply_per_matrix(lambda a, b: jax.lax.linalg.triangular_solve(a, b, left_side=True, lower=True))
_eigvalsh = _apply_per_matrix(lambda a: jnp.linalg.eigvalsh(a))


def cholesky(matrices: Array) -> Array:
    """Return the lower Cholesky factors of `(..., n, n)`, with NaN where a matrix is not positive definite."""
    size = matrices.shape[-1]
    if size > _MAX_UNROLLED_SIZE:
        return _cholesky(matrices)
    columns: list[Array] = []
    for j in range(size):
        remainder = matrices[..., j] - sum(column * column[..., j, None] for column in columns)
        is_lower = jnp.broadcast_to(jnp.arange(size) >= j, remainder.shape)
        columns.append(jnp.where(is_lower, remainder * jax.lax.rsqrt(remainder[..., j, None]), 0))
    return jnp.stack(columns, -1)


def solve_lower(factors: Array, right: Array) -> Array:
    """Return `factors^-1 right`, for lower triangular `(..., n, n)` and `(..., n, m)`."""
    if factors.shape[-1] > _MAX_UNROLLED_SIZE:
        return _solve_lower(factors, right)
    rows: list[Array] = []
    for i in range(factors.shape[-1]):
        known_part = sum(factors[..., i, j, None] * row for j, row in enumerate(rows))
        rows.append((right[..., i, :] - known_part) / factors[..., i, i, None])
    return jnp.stack(rows, -2)


def invert_lower(factors: Array) -> Array:
    """Return the inverses of lower triangular `(..., n, n)`."""
    return solve_lower(factors, jnp.broadcast_to(jnp.eye(factors.shape[-1], dtype=factors.dtype), factors.shape))


def invert_positive(matrices: Array) -> Array:
    """Return the inverses of positive definite `(..., n, n)`."""
    inverse_factors = invert_lower(cholesky(matrices))
    return matmul(inverse_factors.mT, inverse_factors)


def triangularize(matrices: Array) -> Array:
    """Return lower triangular `P` with `P'P = M'M`, for each of the matrices `M`."""
    return cholesky(matmul(matrices.mT, matrices)[..., ::-1, ::-1])[..., ::-1, ::-1].mT


def solve_cholesky(factors: Array, right: Array) -> Array:
    """Return `(factors factors')^-1 right`, for vectors `(..., n)`."""
    intermediate = solve_lower(factors, right[..., None])
    return solve_lower(factors.mT[..., ::-1, ::-1], intermediate[..., ::-1, :])[..., ::-1, 0]


def compute_eigenvalues(matrices: AnyArray) -> AnyArray:
    """Return the eigenvalues of symmetric `(..., n, n)`, in the namespace of the input."""
    return np.linalg.eigvalsh(matrices) if get_namespace(matrices) is np else _eigvalsh(matrices)
