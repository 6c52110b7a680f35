"""Nonlinear conjugate gradient."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from moejax.core.tree import pytree_dataclass
from moejax.optimize.descent import DescentSolver, DescentState


@pytree_dataclass
class ConjugateGradient(DescentSolver):
    """Conjugate gradient with `beta = max(0, g'(g - g0) / g0'g0)` and a strong Wolfe line search.

    Args:
        model: The `Model` to train. `moe.fit` supplies it.
        penalty: Weight decay: `penalty / 2 * model.compute_penalty(params)` is subtracted from the log-likelihood.
        tol: The run has converged when the norm of the mean gradient is at most this.
        max_steps: The maximum number of evaluations, line-search trials included.

    References:
        Polak and Ribière (1969); Nocedal and Wright (2006), section 5.2.
    """

    curvature: ClassVar[float] = 0.2

    def choose_direction(self, descent: DescentState, gradient: Array) -> tuple[Array, Array, None]:
        previous = descent.gradient
        beta = jnp.maximum(0, gradient @ (gradient - previous) / (previous @ previous))
        direction = beta * descent.direction - gradient
        # Expect the previous first-order decrease. The ratio is capped because a long trial can saturate a unit.
        slope_ratio = descent.search.origin.slope / (gradient @ direction)
        return direction, descent.search.step_size * jnp.minimum(slope_ratio, 2), None
