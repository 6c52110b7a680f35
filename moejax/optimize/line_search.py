"""A strong Wolfe line search (Nocedal and Wright 2006, algorithms 3.5 and 3.6), one trial at a time.

It has no loop of its own, so under `vmap` no run waits for another run's search.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moejax.core.tree import tree_where

SUFFICIENT_DECREASE = 1e-4
MAX_TRIALS = 12


class LinePoint(NamedTuple):
    """A step size, with the loss and its directional derivative there."""

    step_size: Array
    loss: Array
    slope: Array


class LineSearchState(NamedTuple):
    """`low` is the best point so far. A minimum lies between it and `high`, which is infinite before bracketing."""

    origin: LinePoint
    low: LinePoint
    high: LinePoint
    step_size: Array
    trial_count: Array


def start_search(loss: Array, slope: Array, step_size: Array) -> LineSearchState:
    """Start a search whose first trial is at `step_size`."""
    origin = LinePoint(jnp.zeros_like(loss), loss, slope)
    unbracketed = origin._replace(step_size=origin.step_size + jnp.inf)
    return LineSearchState(origin, origin, unbracketed, step_size, jnp.int32(0))


def _minimize_cubic(a: LinePoint, b: LinePoint) -> Array:
    """Return the minimizer of the cubic through both points, as a fraction of the distance from `a` to `b`."""
    distance = b.step_size - a.step_size
    d1 = a.slope + b.slope - 3 * (b.loss - a.loss) / distance
    d2 = jnp.sign(distance) * jnp.sqrt(d1**2 - a.slope * b.slope)
    return 1 - (b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2)


def _interpolate(a: LinePoint, b: LinePoint, fraction: Array) -> Array:
    return a.step_size + fraction * (b.step_size - a.step_size)


def record_trial(search: LineSearchState, loss: Array, slope: Array, curvature: float) -> tuple[LineSearchState, Array]:
    """Record the trial at `search.step_size`. Return the updated search, and whether to accept the trial."""
    origin, previous_low = search.origin, search.low
    trial = LinePoint(search.step_size, loss, slope)
    # Near a minimum the slope is still informative when the rounded loss is not.
    rounding_error = 2 * jnp.finfo(loss.dtype).eps * jnp.abs(origin.loss)
    armijo_bound = origin.loss + SUFFICIENT_DECREASE * trial.step_size * origin.slope
    is_finite = jnp.isfinite(loss) & jnp.isfinite(slope)
    has_decreased = is_finite & (loss <= jnp.minimum(armijo_bound, previous_low.loss) + rounding_error)
    meets_curvature = jnp.abs(slope) <= -curvature * origin.slope
    is_accepted = has_decreased & (meets_curvature | (search.trial_count + 1 >= MAX_TRIALS))

    has_overshot = jnp.where(search.high.step_size > previous_low.step_size, slope >= 0, slope <= 0)
    high = tree_where(has_decreased, tree_where(has_overshot, previous_low, search.high), trial)
    low = tree_where(has_decreased, trial, previous_low)
    inner_fraction = jnp.clip(jnp.nan_to_num(_minimize_cubic(low, high), nan=0.1), 0.02, 0.9)
    outer_fraction = _minimize_cubic(previous_low, low)
    outer_fraction = jnp.where(outer_fraction > 1, jnp.clip(outer_fraction, 1.2, 10), 4)
    step_size = jnp.where(
        jnp.isfinite(high.step_size),
        _interpolate(low, high, inner_fraction),
        _interpolate(previous_low, low, outer_fraction),
    )
    return LineSearchState(origin, low, high, step_size, search.trial_count + 1), is_accepted
