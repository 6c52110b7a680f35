"""The solver protocol, its state, and the `Solution` that it produces."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.batch import Batch, validate_batch
from moejax.core.tree import AnyArray, PyTree, Scalar, get_float_dtype


class Status(IntEnum):
    """Why a run stopped.

    Attributes:
        RUNNING: The run has not finished.
        CONVERGED: The tolerance was met.
        STALLED: The remaining decrease of the loss is below the rounding error.
        STEP_LIMIT: The run reached `max_steps` first.
        NON_FINITE: The loss or the parameters became infinite or NaN.
        COLLAPSED: A variance shrank to its floor on a subset of the samples, which inflates the likelihood.
        IMPRECISE: One of the faster kernels of `gmm` would lose half its digits; continue with the default kernel.
        RANK_DEFICIENT: The tolerance was met, but features are constant or linearly dependent in the whole data.
        SEPARATED: The likelihood converged, but the gate separates the samples, so its weights have no finite optimum.
    """

    RUNNING = 0
    CONVERGED = 1
    STALLED = 2
    STEP_LIMIT = 3
    NON_FINITE = 4
    COLLAPSED = 5
    IMPRECISE = 6
    RANK_DEFICIENT = 7
    SEPARATED = 8

    @property
    def label(self) -> str:
        """The text that estimators and result tables show."""
        return self.name.lower().replace("_", " " if self is Status.STEP_LIMIT else "-")


def has_converged(status: AnyArray) -> AnyArray:
    """Return whether the loss stopped decreasing at a usable optimum."""
    is_clean = (status == Status.CONVERGED) | (status == Status.STALLED)
    return is_clean | (status == Status.RANK_DEFICIENT) | (status == Status.SEPARATED)


class Solution(NamedTuple):
    """The result of a fit. Under `vmap` and from `solve_many`, every field has a leading run axis.

    Attributes:
        params: The fitted parameters.
        loss: The negative log-likelihood plus any penalty, as a weighted mean over the samples.
        status: A `Status` code.
        n_iterations: The number of accepted parameter updates.
        n_evaluations: The number of steps. Each evaluates the model once.
        loss_history: The loss after each step, padded with NaN to `history_length`.
    """

    params: PyTree
    loss: AnyArray
    status: AnyArray
    n_iterations: AnyArray
    n_evaluations: AnyArray
    loss_history: AnyArray


class SolverState(NamedTuple):
    """One run between two steps. `aux` is the solver's own state; the other fields are those of `Solution`."""

    params: PyTree
    aux: PyTree
    loss: AnyArray
    status: AnyArray
    n_iterations: AnyArray
    n_evaluations: AnyArray


def create_state(params: PyTree, aux: PyTree = None) -> SolverState:
    """Return the state of a run that has taken no step."""
    zero = jnp.zeros((), jnp.int32)
    return SolverState(params, aux, jnp.full((), jnp.inf, get_float_dtype(params)), zero, zero, zero)


def select_status(*cases: tuple[AnyArray, Status]) -> Array:
    """Return the status of the first `(condition, status)` pair whose condition holds, or `Status.RUNNING`."""
    result = jnp.zeros((), jnp.int32)
    for condition, status in reversed(cases):
        result = jnp.where(condition, jnp.int32(status), result)
    return result


def check_loss_change(previous_loss: Array, loss: Array, tol: Scalar) -> tuple[Array, Array]:
    """Return whether the loss changed by less than `tol`, and whether it rose by no more than rounding error."""
    decrease = previous_loss - loss
    rounding_error = 256 * jnp.finfo(loss.dtype).eps * (1 + jnp.abs(loss))
    has_stalled = (tol > 0) & (decrease <= 0) & (decrease > -rounding_error) & jnp.isfinite(loss)
    return jnp.abs(decrease) < tol, has_stalled


class Solver:
    """An iterative algorithm whose step is `update(state, sum(accumulate(prepare(state), block) for block in data))`.

    A subclass is a `pytree_dataclass`: numeric hyperparameters are leaves, so a sweep over them compiles once.
    Splitting a step in this way is what lets `solve_many` sum over threads, devices, hosts and chunks of a file.
    """

    #: The maximum number of evaluations.
    max_steps: Scalar
    #: The number of samples that a step reads, in one randomly chosen block; `None` is all of them.
    batch_size: int | None = None
    #: Whether the solver runs so briefly that compile time matters more than run time.
    fast_compile: bool = False
    #: Whether `step` evaluates the data only once, so that `accumulate` and `update` can be compiled separately.
    is_single_pass: ClassVar[bool] = True
    #: Whether derivatives of a fit come from `compute_loss_and_gradient` at the optimum, not from the iterations.
    differentiates_implicitly: ClassVar[bool] = False

    def validate(self, params: PyTree, batch: Batch) -> Batch:
        """Check the shapes of `params` and `batch`, and return the canonical batch. Values may be traced."""
        return validate_batch(batch)

    def resolve_defaults(self, batch: Batch) -> Self:
        """Return a solver in which every hyperparameter whose default depends on the data has a value."""
        return self

    def count_sample_values(self, params: PyTree, batch: Batch) -> int:
        """Estimate how many intermediate values `accumulate` holds for each sample. This sets the block size."""
        return 128

    def init_state(self, params: PyTree, key_data: Array) -> SolverState:
        """Return the initial state. `key_data` is the raw data of a PRNG key."""
        return create_state(params)

    def prepare(self, state: SolverState) -> PyTree:
        """Compute what `accumulate` needs and what does not depend on the samples."""
        return state.params

    def select_block(self, state: SolverState, start: AnyArray, stop: AnyArray) -> Array:
        """Return the index, in `[start, stop)`, of the block that this step reads. Used if `batch_size` is set."""
        raise NotImplementedError

    def accumulate(self, prepared: PyTree, block: Batch) -> PyTree:
        """Return one block's contribution to the totals: sufficient statistics or gradients that add."""
        raise NotImplementedError

    def update(self, state: SolverState, totals: PyTree) -> SolverState:
        """Return the next state. The caller counts evaluations and applies `max_steps`."""
        raise NotImplementedError

    def step(self, state: SolverState, compute_totals: Callable[[PyTree], PyTree]) -> SolverState:
        """Take one step. `compute_totals(prepared)` sums `accumulate` over the data."""
        return self.update(state, compute_totals(self.prepare(state)))

    def refine_status(self, state: SolverState) -> Array:
        """Return the status of a run that has stopped, replacing it if the parameters are degenerate."""
        return state.status

    def get_result(self, state: SolverState) -> PyTree:
        """Return the value of `Solution.params`."""
        return state.params

    def compute_loss_and_gradient(self, params: PyTree, sum_blocks: Callable[..., PyTree]) -> tuple[Array, PyTree]:
        """Return the loss that the solver minimizes, and its gradient. `sum_blocks(f)` sums `f(block)`."""
        raise NotImplementedError


def cast_hyperparameters[SolverT](solver: SolverT, dtype: Any, xp: Any = jnp) -> SolverT:
    """Make every leaf of `solver` an array: booleans stay boolean, and other numbers become `dtype`.

    With one type for every number, `penalty=1` and `penalty=0.5` share a compiled program.
    """

    def cast(leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, jax.Array) and xp is jnp else np.asarray(leaf)
        return xp.asarray(leaf, None if leaf.dtype == bool else dtype)

    return jax.tree.map(cast, solver)
