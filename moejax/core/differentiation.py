"""Derivatives of a whole fit with respect to the hyperparameters, the data and the initial parameters.

Both rules are linear in the tangents and transposable, so they serve forward and reverse mode.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.blocks import Blocks, reduce_blocks
from moejax.core.solver import Solution, Solver, SolverState, Status
from moejax.core.stepping import step
from moejax.core.tree import PyTree


def create_zero_tangent(tree: PyTree) -> PyTree:
    def create(leaf: Array) -> Array | np.ndarray:
        return jnp.zeros_like(leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else np.zeros(leaf.shape, jax.float0)

    return jax.tree.map(create, tree)


def attach_implicit_derivatives(solution: Solution, solver: Solver, blocks: Blocks) -> Solution:
    """Return `solution` unchanged in value, with the derivatives of a stationary point of the loss.

    By the implicit function theorem `d params = -H^-1 d gradient`, for the Hessian `H` (Blondel et al. 2022).
    """
    optimum = solution.params

    def evaluate(params: PyTree, solver: Solver, blocks: Blocks) -> tuple[Array, PyTree]:
        with jax.default_matmul_precision("highest"):
            return solver.compute_loss_and_gradient(params, partial(reduce_blocks, blocks=blocks))

    loss, gradient = evaluate(optimum, solver, blocks)
    constant_solver, constant_storage = jax.lax.stop_gradient((solver, blocks.storage))
    constant_blocks = Blocks(constant_storage, blocks.start, blocks.stop, blocks.blocks_per_iteration)
    epsilon = float(jnp.finfo(loss.dtype).eps)

    def multiply_by_hessian(vector: PyTree) -> PyTree:
        product = jax.jvp(lambda p: evaluate(p, constant_solver, constant_blocks)[1], (optimum,), (vector,))[1]
        # The damping removes exact null directions, such as adding one constant to every logit of a softmax.
        return jax.tree.map(lambda a, b: a + epsilon**0.8 * b, product, vector)

    perturbation = jax.tree.map(lambda leaf: leaf - jax.lax.stop_gradient(leaf), gradient)
    shift, _ = jax.scipy.sparse.linalg.cg(multiply_by_hessian, perturbation, tol=epsilon**0.6)
    params = jax.tree.map(jnp.subtract, optimum, shift)
    return solution._replace(params=params, loss=solution.loss + loss - jax.lax.stop_gradient(loss))


def replay_steps(solver: Solver, state: SolverState, blocks: Blocks, step_bound: int) -> tuple[PyTree, Array]:
    """Repeat a run as a loop of fixed length, which reverse mode can differentiate. Return its parameters and loss.

    Both are NaN if the run needs more than `step_bound` steps.
    """

    @jax.checkpoint
    def take_step(state: SolverState) -> SolverState:
        is_running = state.status == Status.RUNNING
        return jax.lax.cond(is_running, partial(step, solver, blocks=blocks), lambda state: state, state)

    state = jax.lax.fori_loop(0, step_bound, lambda _, state: take_step(state), state)
    factor = jnp.where(state.status == Status.RUNNING, jnp.nan, 1).astype(state.loss.dtype)
    return jax.tree.map(lambda leaf: leaf * factor, (solver.get_result(state), state.loss))
