"""Anderson acceleration of a slow fixed-point iteration `x -> x + residual(x)` (Walker and Ni 2011)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moejax.core.linalg import cholesky, solve_cholesky

MEMORY_SIZE = 5


class AndersonHistory(NamedTuple):
    """The last points and their residuals, oldest first, and the longest extrapolation in units of the residual."""

    points: Array
    residuals: Array
    trust_radius: Array


def create_history(point: Array) -> AndersonHistory:
    zeros = jnp.zeros((MEMORY_SIZE + 1, len(point)), point.dtype)
    return AndersonHistory(zeros, zeros, jnp.zeros((), point.dtype))


def update_history(history: AndersonHistory, point: Array, residual: Array) -> AndersonHistory:
    """Append the accepted `point` and its `residual` to `history`, and multiply `trust_radius` by 1.5."""

    def append(rows: Array, new_row: Array) -> Array:
        return jnp.concatenate([jnp.where(history.trust_radius > 0, rows[1:], new_row[None]), new_row[None]])

    trust_radius = jnp.clip(1.5 * history.trust_radius, 1, 1e4)
    return AndersonHistory(append(history.points, point), append(history.residuals, residual), trust_radius)


def extrapolate_point(history: AndersonHistory) -> Array:
    """Return the point at which the residual is predicted to vanish, limited by the trust radius."""
    residual = history.residuals[-1]
    point_changes, residual_changes = jnp.diff(history.points, axis=0), jnp.diff(history.residuals, axis=0)
    gram = residual_changes @ residual_changes.T
    damped_gram = gram + jnp.diag(1e-4 * jnp.diagonal(gram) + 1e-30)
    coefficients = solve_cholesky(cholesky(damped_gram), residual_changes @ residual)
    correction = -coefficients @ (point_changes + residual_changes)
    # Growing residuals extrapolate backwards, to the saddle point that the iteration is leaving.
    correction = jnp.where((correction + residual) @ residual < 0, history.trust_radius * residual, correction)
    correction *= jnp.minimum(1, history.trust_radius * jnp.linalg.norm(residual) / jnp.linalg.norm(correction))
    return history.points[-1] + residual + jnp.nan_to_num(correction)


def backtrack_step(history: AndersonHistory, rejection_count: Array) -> tuple[Array, AndersonHistory]:
    """Return the plain step halved `rejection_count` times, and `history` with a third of its trust radius."""
    point = history.points[-1] + history.residuals[-1] * 0.5 ** rejection_count.astype(history.trust_radius.dtype)
    return point, history._replace(trust_radius=history.trust_radius / 3)
