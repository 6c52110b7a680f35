"""The iteration that L-BFGS and conjugate gradient share: search along a direction, then choose the next one."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from moejax.core.solver import SolverState, Status, create_state, select_status
from moejax.core.tree import PyTree, Scalar, pytree_dataclass, tree_where
from moejax.optimize.line_search import MAX_TRIALS, LineSearchState, record_trial, start_search
from moejax.optimize.objective import GradientTotals, ModelSolver, compute_mean_loss

#: A run has stalled after this many evaluations without a decrease above rounding error: several line searches.
MAX_STALLED_STEPS = 40


class DescentState(NamedTuple):
    """The flat gradient at the accepted parameters, the current line, and the direction rule's `memory`."""

    gradient: Array
    direction: Array
    search: LineSearchState
    memory: PyTree
    best_loss: Array
    stalled_step_count: Array


@pytree_dataclass
class DescentSolver(ModelSolver):
    """A line-search method. A subclass supplies the direction rule."""

    model: Any = None
    _: KW_ONLY
    penalty: Scalar = 0.0
    tol: Scalar = 1e-4
    max_steps: Scalar = 1000

    #: The constant of the strong Wolfe curvature condition.
    curvature: ClassVar[float]

    def create_memory(self, flat_params: Array) -> PyTree:
        """Return the memory of a direction rule that has been restarted."""
        return None

    def choose_direction(self, descent: DescentState, gradient: Array) -> tuple[Array, Array, PyTree]:
        """Return the direction after an accepted trial, the first step size to try, and the updated memory."""
        raise NotImplementedError

    def init_state(self, params: PyTree, key_data: Array) -> SolverState:
        zeros = jnp.zeros_like(ravel_pytree(params)[0])
        zero = jnp.zeros((), zeros.dtype)
        search = start_search(zero, zero, zero)
        descent = DescentState(zeros, zeros, search, self.create_memory(zeros), zero + jnp.inf, jnp.int32(0))
        return create_state(params, descent)

    def prepare(self, state: SolverState) -> PyTree:
        flat_params, unravel = ravel_pytree(state.params)
        return unravel(flat_params + state.aux.search.step_size * state.aux.direction)

    def update(self, state: SolverState, totals: GradientTotals) -> SolverState:
        descent, trial, is_first = state.aux, self.prepare(state), state.n_evaluations == 0
        loss, gradient = compute_mean_loss(self.model, self.penalty, trial, totals)
        gradient = ravel_pytree(gradient)[0]
        search, is_accepted = record_trial(descent.search, loss, gradient @ descent.direction, self.curvature)
        is_accepted |= is_first
        params, loss, gradient = tree_where(
            is_accepted, (trial, loss, gradient), (state.params, state.loss, descent.gradient)
        )
        gradient_norm = jnp.linalg.norm(gradient)

        proposal = self.choose_direction(descent, gradient)
        must_restart = is_first | ~is_accepted | ~(gradient @ proposal[0] < 0)
        steepest_descent = -gradient, 1 / jnp.maximum(gradient_norm, 1), self.create_memory(gradient)
        direction, step_size, memory = tree_where(must_restart, steepest_descent, proposal)
        new_search = start_search(loss, gradient @ direction, step_size)
        new_line = descent._replace(gradient=gradient, direction=direction, search=new_search, memory=memory)
        is_line_finished = is_accepted | (search.trial_count >= MAX_TRIALS)
        descent = tree_where(is_line_finished, new_line, descent._replace(search=search))

        has_improved = loss + 4 * jnp.finfo(loss.dtype).eps * jnp.abs(loss) < descent.best_loss
        descent = descent._replace(
            best_loss=jnp.where(has_improved, loss, descent.best_loss),
            stalled_step_count=jnp.where(has_improved, 0, descent.stalled_step_count + 1),
        )
        status = select_status(
            (~jnp.isfinite(loss + gradient_norm), Status.NON_FINITE),
            (gradient_norm <= self.tol, Status.CONVERGED),
            (descent.stalled_step_count >= MAX_STALLED_STEPS, Status.STALLED),
        )
        n_iterations = state.n_iterations + (is_accepted & ~is_first)
        return state._replace(params=params, aux=descent, loss=loss, status=status, n_iterations=n_iterations)
