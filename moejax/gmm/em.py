"""Expectation-maximization for a Gaussian mixture."""

from dataclasses import KW_ONLY, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.batch import Batch, prepare_batch, validate_batch
from moejax.core.numerics import normalize_log_joint
from moejax.core.solver import Solution, Solver, SolverState, Status, check_loss_change, create_state, select_status
from moejax.core.solving import solve
from moejax.core.tree import (
    AnyArray,
    PyTree,
    Scalar,
    get_float_dtype,
    get_namespace,
    pytree_dataclass,
    static_field,
    tree_where,
)
from moejax.gmm.distribution import GMMParams, check_params, compute_log_determinants, get_precision_diagonals
from moejax.gmm.initialization import init_params
from moejax.gmm.kernels import WhitenedKernel
from moejax.gmm.momentum import MomentumState, advance_momentum, restart_momentum
from moejax.gmm.scaling import VarianceFloor, compute_variance_floor, estimate_feature_scale, standardize
from moejax.gmm.statistics import Statistics, m_step
from moejax.gmm.subsampling import sample_strided

#: The number of samples from which the default variance floor is estimated.
FLOOR_SAMPLE_SIZE = 1024
#: Added to the initial variances under a covariance prior, which presumes features of unit variance.
PRIOR_INIT_VARIANCE = 0.1


def accumulate_expectations(kernel: WhitenedKernel, prepared: PyTree, block: Batch) -> tuple[Array, PyTree]:
    """Run the E-step on one block. Return its weighted log-likelihood and the kernel's sums."""
    log_joint, intermediates = kernel.evaluate(prepared, block.x.T)
    log_density, responsibilities = normalize_log_joint(log_joint)
    sums = kernel.accumulate(prepared, intermediates, responsibilities * block.sample_weight[None])
    return log_density @ block.sample_weight, sums


def e_step(params: GMMParams, batch: Batch) -> Statistics:
    """Compute the expected sufficient statistics of `batch`.

    Args:
        params: The current mixture.
        batch: The samples `x` and, optionally, `sample_weight`.

    Returns:
        Statistics for `m_step`. Add those of several batches with `jax.tree.map(jnp.add, first, second)`.
    """
    check_params(params)
    params, kernel = jax.tree.map(jnp.asarray, params), WhitenedKernel()
    batch = prepare_batch(batch, get_float_dtype(params), params.means.shape[1])
    return accumulate_expectations(kernel, kernel.prepare(params), batch)[1]


def count_collapsed_directions(params: GMMParams, collapse_variance: AnyArray) -> AnyArray:
    """Count, for each active component, the directions in which its variance is about `collapse_variance`."""
    xp = get_namespace(params)
    counts = xp.floor((get_precision_diagonals(params) * collapse_variance[..., None, :]).sum(-1) + 0.5)
    return xp.where(params.weights > 0, counts, 0)


class EMState(NamedTuple):
    """The momentum, and the number of components that were active at the start."""

    momentum: MomentumState
    n_active: Array


@pytree_dataclass
class EM(Solver):
    """EM for a Gaussian mixture, with momentum. The reported loss is that of the parameters before the last M-step.

    A step that would raise the loss is replaced by a plain one.

    Args:
        covariance_type: `"full"`, `"tied"`, `"diag"` or `"spherical"`.
        reg_covar: Added to every variance, as in scikit-learn. By default a floor that follows each feature's scale,
            under which the loss never rises.
        tol: The run has converged when the mean log-likelihood changes by less than this.
        max_steps: The maximum number of iterations.
        max_momentum: From 0, which is plain EM, to 1. With an explicit `reg_covar` the steps are always plain.
        covariance_prior: The weight, in samples, of a prior that shrinks each covariance towards the identity.
        kernel: `WhitenedKernel()`, or the faster `QuadraticKernel()` or `SparseKernel()`, which may stop with
            `Status.IMPRECISE`.
        initial_loss: The loss before the first step, when a run continues an earlier one.
        variance_floor: Computed from the data and `reg_covar` if it is `None`.

    References:
        Dempster, Laird and Rubin (1977); O'Donoghue and Candès (2015).
    """

    covariance_type: str = static_field(default="full")
    _: KW_ONLY
    reg_covar: Scalar = None
    tol: Scalar = 1e-6
    max_steps: Scalar = 1000
    max_momentum: Scalar = 1.0
    covariance_prior: Scalar = 0.0
    kernel: WhitenedKernel = static_field(default=WhitenedKernel())
    initial_loss: Scalar = float("inf")
    variance_floor: VarianceFloor = None  # type: ignore[assignment]

    def validate(self, params: GMMParams, batch: Batch) -> Batch:
        check_params(params, self.covariance_type)
        batch = validate_batch(batch, self.kernel.count_input_features(params))
        return Batch(batch.x, sample_weight=batch.sample_weight)

    def resolve_defaults(self, batch: Batch) -> Self:
        if self.variance_floor is not None:
            return self
        if get_namespace(batch) is jnp:
            batch = jax.lax.stop_gradient(batch)
        x, weight = sample_strided(batch.x, batch.sample_weight, FLOOR_SAMPLE_SIZE)
        feature_scale = estimate_feature_scale(x.T, weight)
        z = standardize(x.T, weight, feature_scale)
        floor = compute_variance_floor(z, weight, feature_scale, self.covariance_type, self.reg_covar, x.dtype)
        return replace(self, reg_covar=None, variance_floor=floor)

    def count_sample_values(self, params: GMMParams, batch: Batch) -> int:
        return self.kernel.count_sample_values(params)

    def init_state(self, params: GMMParams, key_data: Array) -> SolverState:
        aux = EMState(restart_momentum(params), jnp.count_nonzero(params.weights).astype(jnp.int32))
        return create_state(params, aux)._replace(loss=jnp.asarray(self.initial_loss, params.means.dtype))

    def prepare(self, state: SolverState) -> PyTree:
        trial = state.aux.momentum.trial
        smoothing = (get_precision_diagonals(trial) * self.variance_floor.variance[None]).sum(1)
        return self.kernel.prepare(trial, jnp.where(self.variance_floor.is_smoothed, -0.5 * smoothing, 0))

    def accumulate(self, prepared: PyTree, block: Batch) -> PyTree:
        return accumulate_expectations(self.kernel, prepared, block)

    def update(self, state: SolverState, totals: PyTree) -> SolverState:
        (log_likelihood, sums), params = totals, state.aux.momentum.trial
        statistics = self.kernel.to_statistics(params, sums)
        next_params = m_step(
            params,
            statistics,
            self.covariance_type,
            reg_covar=self.variance_floor.variance,
            covariance_prior=self.covariance_prior,
        )
        log_prior = compute_log_determinants(params) - 0.5 * get_precision_diagonals(params).sum(1)
        log_prior = self.covariance_prior * jnp.where(params.weights > 0, log_prior, 0).sum()
        loss = -(log_likelihood + log_prior) / statistics.count.sum()

        has_converged, has_stalled = check_loss_change(state.loss, loss, self.tol)
        is_finite = jnp.isfinite(loss + next_params.whitening.sum() + next_params.means.sum())
        is_precise = jnp.asarray(self.kernel.is_precise(params, next_params, sums))
        is_accepted, is_extrapolated = is_precise & is_finite, state.aux.momentum.momentum > 0
        # An extrapolation must not end a component that a plain step might keep.
        keeps_components = jnp.count_nonzero(next_params.weights) == jnp.count_nonzero(state.params.weights)
        is_rejected = is_extrapolated & ~(is_accepted & keeps_components & (loss < state.loss))
        status = select_status(
            (is_rejected, Status.RUNNING),
            (~is_precise, Status.IMPRECISE),
            (~is_finite, Status.NON_FINITE),
            (has_converged, Status.CONVERGED),
            (has_stalled, Status.STALLED),
        )
        max_momentum = jnp.where(self.variance_floor.is_smoothed, self.max_momentum, 0)
        momentum = advance_momentum(state.aux.momentum, state.params, next_params, max_momentum)
        params, momentum, loss = tree_where(
            is_accepted & ~is_rejected,
            (next_params, momentum, loss),
            (state.params, restart_momentum(state.params), state.loss),
        )
        aux, n_iterations = state.aux._replace(momentum=momentum), state.n_iterations + (is_accepted | is_rejected)
        return state._replace(params=params, aux=aux, loss=loss, status=status, n_iterations=n_iterations)

    def refine_status(self, state: SolverState) -> Array:
        direction_count = count_collapsed_directions(state.params, self.variance_floor.collapse_variance).max()
        has_lost_component = jnp.count_nonzero(state.params.weights) < state.aux.n_active
        is_collapsed = (direction_count > self.variance_floor.null_direction_count) | has_lost_component
        is_rank_deficient = (direction_count > 0) & (state.status != Status.STEP_LIMIT)
        return jnp.where(
            is_collapsed, Status.COLLAPSED, jnp.where(is_rank_deficient, Status.RANK_DEFICIENT, state.status)
        )


def fit(key: Array, batch: Batch, n_components: int, *, solver: EM = EM(), n_active: Scalar = None) -> Solution:
    """Initialize a Gaussian mixture by k-means and fit it by EM, as one pure function.

    Args:
        key: A PRNG key for the initialization.
        batch: The samples `x` and, optionally, `sample_weight`.
        n_components: The number of components; static under `jit`.
        solver: The covariance type and the hyperparameters.
        n_active: How many components are used; by default all. It may be traced, so `vmap` can sweep the size.

    Returns:
        A `Solution` whose `params` are `GMMParams`.

    Example:
        >>> import jax
        >>> from moejax import Batch, gmm
        >>> x = jax.random.normal(jax.random.key(0), (300, 2))
        >>> keys = jax.random.split(jax.random.key(1), 5)
        >>> jax.jit(jax.vmap(lambda key: gmm.fit(key, Batch(x), 3)))(keys).params.means.shape
        (5, 3, 2)
    """
    added_variance = PRIOR_INIT_VARIANCE * (solver.covariance_prior > 0)
    if solver.reg_covar is not None:
        added_variance += solver.reg_covar
    params = init_params(
        key,
        batch,
        n_components,
        covariance_type=solver.covariance_type,
        n_active=n_active,
        added_variance=added_variance,
    )
    return solve(solver, params, batch)
