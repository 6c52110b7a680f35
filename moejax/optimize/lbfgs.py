"""Limited-memory BFGS."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from moejax.core.tree import PyTree, pytree_dataclass, static_field
from moejax.optimize.descent import DescentSolver, DescentState


@pytree_dataclass
class LBFGS(DescentSolver):
    """L-BFGS with a strong Wolfe line search.

    Args:
        model: The `Model` to train. `moe.fit` supplies it.
        penalty: Weight decay: `penalty / 2 * model.compute_penalty(params)` is subtracted from the log-likelihood.
        tol: The run has converged when the norm of the mean gradient is at most this.
        max_steps: The maximum number of evaluations, line-search trials included.
        memory_size: The number of past steps that approximate the Hessian.

    References:
        Nocedal and Wright (2006), algorithm 7.4.
    """

    memory_size: int = static_field(default=10, kw_only=True)

    curvature: ClassVar[float] = 0.9

    def create_memory(self, flat_params: Array) -> PyTree:
        zeros = jnp.zeros((self.memory_size, len(flat_params)), flat_params.dtype)
        return zeros, zeros

    def choose_direction(self, descent: DescentState, gradient: Array) -> tuple[Array, Array, PyTree]:
        step = descent.search.step_size * descent.direction
        gradient_change = gradient - descent.gradient
        steps = jnp.concatenate([descent.memory[0][1:], step[None]])
        gradient_changes = jnp.concatenate([descent.memory[1][1:], gradient_change[None]])

        # The two-loop recursion as two small triangular solves, which takes far fewer operations.
        products = steps @ gradient_changes.T
        curvatures = jnp.diagonal(products)
        is_valid = curvatures > 0
        identity = jnp.eye(self.memory_size, dtype=step.dtype)
        upper = jnp.where(is_valid[:, None] & is_valid[None], jnp.triu(products), identity)
        alpha = solve_triangular(upper, jnp.where(is_valid, steps @ gradient, 0))
        initial_scale = step @ gradient_change / (gradient_change @ gradient_change)
        scaled = (gradient - alpha @ gradient_changes) * initial_scale
        residual = jnp.where(is_valid, curvatures * alpha - gradient_changes @ scaled, 0)
        correction = solve_triangular(upper, residual, trans=1)
        return -(scaled + correction @ steps), jnp.ones((), step.dtype), (steps, gradient_changes)
