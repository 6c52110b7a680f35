"""Nesterov momentum for EM: each E-step is taken beyond the last M-step's result, along the change that it made."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moejax.core.tree import Scalar, tree_where
from moejax.gmm.distribution import GMMParams

#: After `n` accepted steps the momentum is `n / (n + MOMENTUM_DELAY)`.
MOMENTUM_DELAY = 1.5


class MomentumState(NamedTuple):
    """The mixture for the next E-step, the momentum that led to it, and the accepted steps since the last restart."""

    trial: GMMParams
    momentum: Array
    step_count: Array


def restart_momentum(params: GMMParams) -> MomentumState:
    """Return the state whose next step is a plain one from `params`."""
    zero = jnp.zeros((), params.means.dtype)
    return MomentumState(params, zero, zero)


def _extrapolate_positive(previous: Array, current: Array, momentum: Array) -> Array:
    """Extrapolate in logs, by at most a factor of 2. Zero stays zero."""
    is_positive = (previous > 0) & (current > 0)
    ratio = jnp.where(is_positive, current, 1) / jnp.where(is_positive, previous, 1)
    return current * jnp.exp(momentum * jnp.log(jnp.clip(ratio, 0.5, 2)))


def extrapolate_mixture(previous: GMMParams, current: GMMParams, momentum: Array) -> GMMParams:
    """Return a valid mixture near `current + momentum * (current - previous)`, of the same covariance type."""
    weights = _extrapolate_positive(previous.weights, current.weights, momentum)
    if current.is_full:
        # Each row is a precision's root times regression coefficients. Extrapolating its entries separately would
        # upset their balance where features are nearly dependent.
        roots = [jnp.diagonal(params.whitening, axis1=1, axis2=2)[..., None] for params in (previous, current)]
        before, after = previous.whitening / roots[0], current.whitening / roots[1]
        whitening = _extrapolate_positive(roots[0], roots[1], momentum) * (after + momentum * (after - before))
    else:
        whitening = _extrapolate_positive(previous.whitening, current.whitening, momentum)
    return GMMParams(weights / weights.sum(), current.means + momentum * (current.means - previous.means), whitening)


def advance_momentum(
    state: MomentumState, previous: GMMParams, current: GMMParams, max_momentum: Scalar
) -> MomentumState:
    """Return the state after an accepted step, whose M-step changed the mixture from `previous` to `current`."""
    momentum = jnp.minimum(state.step_count / (state.step_count + MOMENTUM_DELAY), max_momentum)
    trial = tree_where(momentum > 0, extrapolate_mixture(previous, current, momentum), current)
    return MomentumState(trial, momentum, state.step_count + 1)
