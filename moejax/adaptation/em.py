"""EM for one speaker: assign the samples to the components that their labels allow, then apply a method."""

from dataclasses import KW_ONLY
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.adaptation.method import Method, SpeakerSummary
from moejax.adaptation.statistics import SpeakerStatistics, convert_statistics, create_empty_statistics
from moejax.core.batch import Batch, as_array, validate_batch
from moejax.core.linalg import einsum
from moejax.core.numerics import LOG_ZERO, normalize_log_joint
from moejax.core.solver import Solution, Solver, SolverState, Status, create_state, select_status
from moejax.core.solving import solve
from moejax.core.tree import AnyArray, PyTree, Scalar, pytree_dataclass, static_field, tree_where
from moejax.gmm.distribution import GMMParams, check_params, whiten_samples
from moejax.gmm.kernels import WhitenedKernel
from moejax.gmm.statistics import compute_moments
from moejax.gmm.subspace_kernel import SubspaceKernel


class AdaptationResult(NamedTuple):
    """The adapted mixture, the statistics behind it, to which a later utterance's can be added, and the summary."""

    params: GMMParams
    statistics: SpeakerStatistics
    summary: SpeakerSummary


class AdaptationState(NamedTuple):
    """`log_weight_offsets` is added to the log weights of the aligning mixture, which is `SolverState.params`."""

    result: AdaptationResult
    log_weight_offsets: Array


def create_background(source: GMMParams, feature_variance: Array) -> GMMParams:
    """Return one diagonal Gaussian twice as wide as the whole mixture."""
    mean = einsum("k,kd->d", source.weights, source.means)[None]
    variance = feature_variance + einsum("k,kd->d", source.weights, (source.means - mean) ** 2)
    return GMMParams(jnp.ones(1, mean.dtype), mean, 0.5 * jax.lax.rsqrt(variance)[None])


@pytree_dataclass
class AdaptationEM(Solver):
    """Its initial parameters are the mixture for the first E-step, and its result is an `AdaptationResult`.

    Attributes:
        method: The M-step, the tolerance and the step limit.
        source: The mixture to adapt.
        component_labels: The label, from 0, of each component; -1 excludes it. A sample labelled -1 may belong to any
            component that is not excluded.
        previous_statistics: The speaker's statistics from earlier utterances.
        max_counts: The most samples that each component may claim, if the speaker read a known word list.
        weight_adaptation_rate: 1 re-estimates the aligning weight of each label, for a speaker whose class frequencies
            differ from the training data's. 0 keeps the source's.
        kernel: Evaluates the mixture.
    """

    method: Method
    source: GMMParams
    component_labels: AnyArray
    _: KW_ONLY
    previous_statistics: SpeakerStatistics | None = None
    max_counts: AnyArray = None
    weight_adaptation_rate: Scalar = None
    kernel: WhitenedKernel = static_field(default=WhitenedKernel())

    @property
    def max_steps(self) -> Scalar:
        return self.method.max_steps

    def validate(self, params: GMMParams, batch: Batch) -> Batch:
        check_params(self.source)
        self.method.validate(self.source)
        if np.shape(self.component_labels) != self.source.weights.shape:
            raise ValueError(
                f"component_labels must have shape {self.source.weights.shape}; got {np.shape(self.component_labels)}."
            )
        batch = validate_batch(batch, self.kernel.count_input_features(self.source))
        if batch.y is not None and batch.y.shape[1] != 1:
            raise ValueError(f"y must hold one integer label for each sample; got shape {batch.y.shape}.")
        return Batch(batch.x, batch.y, batch.sample_weight)

    def count_sample_values(self, params: GMMParams, batch: Batch) -> int:
        kernel = WhitenedKernel() if self.method.updates_covariances else self.kernel
        return max(64, kernel.count_sample_values(params))

    def init_state(self, params: GMMParams, key_data: Array) -> SolverState:
        statistics = self.previous_statistics or create_empty_statistics(self.source, self.method.updates_covariances)
        result = AdaptationResult(self.source, statistics, self.method.create_summary(self.source))
        return create_state(params, AdaptationState(result, jnp.zeros_like(params.weights)))

    def get_result(self, state: SolverState) -> AdaptationResult:
        return state.aux.result

    def prepare(self, state: SolverState) -> PyTree:
        background = create_background(self.source, self.method.get_feature_variance(self.source))
        return self.kernel.prepare(state.params, state.aux.log_weight_offsets), background

    def accumulate(self, prepared: PyTree, block: Batch) -> PyTree:
        (kernel_inputs, background), x = prepared, block.x.T
        log_joint, intermediates = self.kernel.evaluate(kernel_inputs, x)
        labels = jnp.full((1, 1), -1, x.dtype) if block.y is None else block.y.T
        component_labels = self.component_labels[:, None]
        is_allowed = (component_labels >= 0) & ((component_labels == labels) | (labels < 0))
        log_joint = jnp.where(is_allowed, log_joint, LOG_ZERO)
        allowed_weight = self.source.weights @ is_allowed.astype(x.dtype)
        allowed_weight = jnp.where(allowed_weight > 0, allowed_weight, jnp.nan)  # No component has this label.
        has_outliers = self.method.outlier_rate > 0
        exact_kernel = self.kernel if isinstance(self.kernel, SubspaceKernel) else WhitenedKernel()
        log_outlier = exact_kernel.evaluate(exact_kernel.prepare(background), x)[0][0]
        log_outlier += jnp.log(jnp.where(has_outliers, self.method.outlier_rate, 1) * allowed_weight)
        log_outlier += jnp.where(has_outliers, 0, LOG_ZERO)
        log_outlier = jnp.where(block.sample_weight == 0, 0, log_outlier)
        log_density, responsibilities = normalize_log_joint(jnp.concatenate([log_joint, log_outlier[None]]))
        responsibilities = responsibilities[:-1] * block.sample_weight[None]

        if isinstance(self.kernel, SubspaceKernel):
            moments = self.kernel.accumulate(kernel_inputs, intermediates, responsibilities)
            statistics = convert_statistics(moments, kernel_inputs[0], self.source)
            statistics = statistics if self.method.updates_covariances else statistics._replace(second_moment=None)
        else:
            statistics = SpeakerStatistics(responsibilities.sum(1), einsum("kn,dn->kd", responsibilities, x))
            if self.method.updates_covariances:
                moments = compute_moments(whiten_samples(self.source, x), responsibilities, self.source.is_full)
                statistics = statistics._replace(second_moment=moments.second_moment)
        return log_density @ block.sample_weight, block.sample_weight.sum(), statistics

    def _update_weight_offsets(self, offsets: Array, count: Array) -> tuple[Array, Scalar]:
        """Return the next `log_weight_offsets`, and the term that turns the log-likelihood into the dual objective."""
        dual_term, next_offsets = jnp.zeros((), offsets.dtype), offsets
        if self.max_counts is not None:
            dual_term = -(offsets * jnp.where((offsets < 0) & (self.max_counts < 1e29), self.max_counts, 0)).sum()
            next_offsets = jnp.minimum(0, offsets + jnp.log(self.max_counts / jnp.maximum(count, 1e-10)))
        if self.weight_adaptation_rate is not None:
            labels = self.component_labels.astype(jnp.int32)
            sums = jax.ops.segment_sum(jnp.stack([count, self.source.weights], 1), labels, len(count))[labels]
            allowed_weight = jnp.where(labels >= 0, self.source.weights, 0).sum()
            frequency = (sums[:, 0] + 1e-6) / (count.sum() + 1e-6)
            log_ratio = jnp.where(labels >= 0, jnp.log(frequency * allowed_weight / jnp.maximum(sums[:, 1], 1e-30)), 0)
            next_offsets = jnp.where(
                self.weight_adaptation_rate > 0, self.weight_adaptation_rate * log_ratio, next_offsets
            )
        return next_offsets, dual_term

    def update(self, state: SolverState, totals: PyTree) -> SolverState:
        log_likelihood, weight, statistics = totals
        offsets, dual_term = self._update_weight_offsets(state.aux.log_weight_offsets, statistics.count)
        if self.previous_statistics is not None:
            statistics = jax.tree.map(jnp.add, statistics, self.previous_statistics)
        aligning, predictive, log_prior, summary = self.method.estimate(self.source, statistics, self.component_labels)
        loss = -(log_likelihood + dual_term + log_prior) / jnp.maximum(weight, 1e-10)
        status = select_status(
            (weight == 0, Status.CONVERGED),
            (~jnp.isfinite(loss + predictive.means.sum() + predictive.whitening.sum()), Status.NON_FINITE),
            (jnp.abs(loss - state.loss) < self.method.tol, Status.CONVERGED),
        )
        params, aux = tree_where(
            (weight > 0) & (status != Status.NON_FINITE),
            (aligning, AdaptationState(AdaptationResult(predictive, statistics, summary), offsets)),
            (state.params, state.aux),
        )
        return state._replace(params=params, aux=aux, loss=loss, status=status, n_iterations=state.n_iterations + 1)


def _solve_adaptation(params: GMMParams, batch: Batch, method: Method, component_labels: AnyArray) -> Solution:
    check_params(params)
    if component_labels is None:
        component_labels = np.arange(len(params.weights)) * (validate_batch(batch).y is not None)
    source = method.prepare_source(params)
    return solve(AdaptationEM(method, source, as_array(component_labels)), source, batch)


def summarize_speaker(
    params: GMMParams, batch: Batch, method: Method, *, component_labels: AnyArray = None
) -> Solution:
    """Do what `adapt_gmm` does, and return the speaker's vector and transforms in place of the mixture.

    Args:
        params: The source mixture.
        batch: The speaker's samples.
        method: Determines which fields of the summary are present.
        component_labels: Each component's label.

    Returns:
        A `Solution` whose `params` are a `SpeakerSummary`.
    """
    solution = _solve_adaptation(params, batch, method, component_labels)
    return solution._replace(params=solution.params.summary)


def adapt_gmm(params: GMMParams, batch: Batch, method: Method, *, component_labels: AnyArray = None) -> Solution:
    """Adapt a mixture to one speaker. `vmap` over `batch` adapts to many, padded by `sample_weight=0`.

    Args:
        params: The source mixture.
        batch: The speaker's samples. With labels `y`, a sample belongs only to the components of its label, and -1
            marks an unlabelled one.
        method: `ML`, `MAP`, `MLLR`, `FMLLR`, `Eigenvoices` or `Cascade`.
        component_labels: Each component's label, an integer below `n_components`. By default, with `y`, its index.

    Returns:
        A `Solution` whose `params` are the adapted `GMMParams`. For a speaker without samples, or a run that fails,
        they are the source's.

    Example:
        >>> import jax
        >>> from moejax import Batch, adaptation, gmm
        >>> source = gmm.create_params([1.0], [[0.0]], [[1.0]])
        >>> speakers = jax.numpy.full((3, 10, 1), 2.0)
        >>> adapt = lambda x: adaptation.adapt_gmm(source, Batch(x), adaptation.MAP(tau=10.0))
        >>> jax.vmap(adapt)(speakers).params.means.ravel().tolist()
        [1.0, 1.0, 1.0]
    """
    solution = _solve_adaptation(params, batch, method, component_labels)
    return solution._replace(params=solution.params.params)
