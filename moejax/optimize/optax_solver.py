"""Any Optax optimizer as a solver."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
lazy import optax

from moejax.core.batch import Batch
from moejax.core.solver import SolverState, Status, create_state, select_status
from moejax.core.tree import AnyArray, PyTree, Scalar, pytree_dataclass, static_field, tree_where
from moejax.optimize.objective import GradientTotals, ModelSolver, accumulate_gradient, compute_mean_loss

#: The reported loss of a minibatch run is an exponential moving average with this decay.
LOSS_DECAY = 0.98


class OptaxState(NamedTuple):
    """The optimizer's state, with any PRNG key as raw data so that it converts to NumPy, and the run's key."""

    optimizer_state: PyTree
    key_data: Array


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_keys(tree: PyTree) -> PyTree:
    leaves = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, leaves)


@pytree_dataclass
class OptaxSolver(ModelSolver):
    """Train with an Optax optimizer, including those that need the loss value or a line search.

    This is the only solver under which a module's dropout is active.

    Args:
        optimizer: An `optax.GradientTransformation`, or a function that makes one from `hyperparameters`.
        model: The `Model` to train. `moe.fit` supplies it.
        hyperparameters: Keyword arguments for `optimizer`. They are leaves, so `solve_many` can sweep them.
        penalty: Weight decay: `penalty / 2 * model.compute_penalty(params)` is subtracted from the log-likelihood.
        tol: A full-batch run has converged when the norm of the mean gradient is at most this.
        max_steps: The maximum number of updates. A minibatch run always takes them all.
        batch_size: The samples in a minibatch; by default all.
        total_weight: The total sample weight, which scales a minibatch's penalty; by default that of the data.

    Example:
        >>> import optax
        >>> solver = OptaxSolver(optax.adam, hyperparameters={"learning_rate": 0.01}, batch_size=64)
    """

    optimizer: Any = static_field()
    model: Any = None
    _: KW_ONLY
    hyperparameters: dict[str, Scalar] | None = None
    penalty: Scalar = 0.0
    tol: Scalar = 1e-4
    max_steps: Scalar = 1000
    batch_size: int | None = static_field(default=None)
    total_weight: Scalar = None

    is_single_pass: ClassVar[bool] = False
    differentiates_implicitly: ClassVar[bool] = False

    def _build_optimizer(self) -> Any:
        is_factory = not hasattr(self.optimizer, "update")
        optimizer = self.optimizer(**self.hyperparameters or {}) if is_factory else self.optimizer
        return optax.with_extra_args_support(optimizer)

    def _get_step_key(self, state: SolverState, stream: int) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.aux.key_data), stream)
        return jax.random.fold_in(key, state.n_evaluations)

    def resolve_defaults(self, batch: Batch) -> Self:
        if self.batch_size is None or self.total_weight is not None:
            return self
        return replace(self, total_weight=batch.sample_weight.sum())

    def init_state(self, params: PyTree, key_data: Array) -> SolverState:
        return create_state(params, OptaxState(_unwrap_keys(self._build_optimizer().init(params)), key_data))

    def select_block(self, state: SolverState, start: AnyArray, stop: AnyArray) -> Array:
        return jax.random.randint(self._get_step_key(state, 0), (), start, stop, jnp.int32)

    def prepare(self, state: SolverState) -> PyTree:
        return state.params, jax.random.key_data(self._get_step_key(state, 1))

    def accumulate(self, prepared: PyTree, block: Batch) -> GradientTotals:
        params, key_data = prepared
        return accumulate_gradient(self.model.bind_dropout_key(key_data), params, block)

    def _compute_loss(self, params: PyTree, totals: GradientTotals) -> tuple[Array, PyTree]:
        if self.batch_size is None:
            return compute_mean_loss(self.model, self.penalty, params, totals)
        # A minibatch of padding alone contributes only the penalty.
        totals = totals._replace(weight=jnp.where(totals.weight == 0, 1, totals.weight))
        return compute_mean_loss(self.model, self.penalty * totals.weight / self.total_weight, params, totals)

    def step(self, state: SolverState, compute_totals: Callable[[PyTree], PyTree]) -> SolverState:
        _, key_data = self.prepare(state)

        def evaluate(params: PyTree) -> tuple[Array, PyTree]:
            return self._compute_loss(params, compute_totals((params, key_data)))

        # A line search differentiates `value_fn`; this supplies the gradient that was accumulated block by block.
        value_fn = jax.custom_jvp(lambda params: evaluate(params)[0])

        @value_fn.defjvp
        def differentiate(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
            loss, gradient = evaluate(*primals)
            return loss, optax.tree.vdot(gradient, *tangents)

        return self.update(state, compute_totals((state.params, key_data)), value_fn)

    def update(self, state: SolverState, totals: GradientTotals, value_fn: Any = None) -> SolverState:
        loss, gradient = self._compute_loss(state.params, totals)
        gradient_norm = jax.lax.stop_gradient(optax.tree.norm(gradient))
        status = select_status(
            (~jnp.isfinite(loss + gradient_norm), Status.NON_FINITE),
            ((gradient_norm <= self.tol) & (self.batch_size is None), Status.CONVERGED),
        )
        optimizer = self._build_optimizer()
        optimizer_state = jax.tree.map(
            lambda shape, leaf: jax.random.wrap_key_data(leaf) if _is_key(shape) else leaf,
            jax.eval_shape(optimizer.init, state.params),
            state.aux.optimizer_state,
        )
        updates, optimizer_state = optimizer.update(
            gradient, optimizer_state, state.params, value=loss, grad=gradient, value_fn=value_fn
        )
        is_running = status == Status.RUNNING
        if self.batch_size is not None:
            previous_loss = jnp.where(state.n_evaluations == 0, loss, state.loss)
            loss = LOSS_DECAY * previous_loss + (1 - LOSS_DECAY) * loss
        return state._replace(
            params=tree_where(is_running, optax.apply_updates(state.params, updates), state.params),
            aux=state.aux._replace(optimizer_state=_unwrap_keys(optimizer_state)),
            loss=loss,
            status=status,
            n_iterations=state.n_iterations + is_running,
        )
