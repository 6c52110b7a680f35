"""EM for linear experts behind a linear gate, with one Newton step for each in every M-step."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from moejax.core.batch import Batch
from moejax.core.linalg import einsum, sum_weighted_terms
from moejax.core.numerics import normalize_log_joint, prepend_ones
from moejax.core.solver import SolverState, Status, check_loss_change, create_state, select_status
from moejax.core.tree import PyTree, Scalar, pytree_dataclass, tree_where
from moejax.moe import newton
from moejax.moe.family import sum_to_shape
from moejax.moe.model import MoEParams, broadcast_to_samples, combine_log_joint, get_gate_inputs
from moejax.optimize import anderson
from moejax.optimize.objective import ModelSolver

MAX_REJECTIONS = 30
#: The gate separates two experts if `sum p_i p_j` over the samples is below this: two samples on the boundary.
MIN_GATE_OVERLAP = 0.55


class EMState(NamedTuple):
    """The flat parameters to evaluate next, and summaries of the accepted ones for `refine_status`."""

    trial: Array
    history: anderson.AndersonHistory
    rejection_count: Array
    expert_counts: Array
    gate_overlap: Array


class EMTotals(NamedTuple):
    """The log-likelihood, and the gradient and negative Hessian of the expected complete log-likelihood."""

    log_likelihood: Array
    weight: Array
    expert_counts: Array
    expert_gradient: Array
    expert_hessian: Array
    family_scores: dict[str, tuple]
    gate_gradient: Any
    gate_hessian: Any


def _differentiate(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Return the derivative of a function each of whose results depends on one entry of its argument."""
    return lambda values: jax.jvp(function, (values,), (jnp.ones_like(values),))[1]


def _is_gate_separated(overlap: Array, expert_counts: Array) -> Array:
    """Return whether the experts in use fall into groups between which the gate never hesitates."""
    is_used = expert_counts >= 2
    is_linked = (overlap > MIN_GATE_OVERLAP) & is_used[None] & is_used[:, None]
    is_linked |= jnp.eye(len(overlap), dtype=bool)
    for _ in range(int(np.ceil(np.log2(len(overlap))))):
        is_linked = (is_linked[:, :, None] & is_linked[None]).any(1)
    return (is_used[None] & is_used[:, None] & ~is_linked).any()


@pytree_dataclass
class EM(ModelSolver):
    """EM for a mixture of linear regressions, with Anderson acceleration. A step is kept only if the loss falls.

    Args:
        model: A `MixtureOfExperts` with linear experts, linear gates and a regression family. `moe.fit` supplies it.
        penalty: Weight decay: `penalty / 2` times the squared slopes is subtracted from the log-likelihood.
        tol: The run has converged when the mean loss changes by less than this.
        max_steps: The maximum number of evaluations.

    References:
        Jordan and Jacobs (1994); Walker and Ni (2011).
    """

    model: Any = None
    _: KW_ONLY
    penalty: Scalar = 0.0
    tol: Scalar = 1e-9
    max_steps: Scalar = 1000

    def validate(self, params: MoEParams, batch: Batch) -> Batch:
        if self.model is not None and not (self.model.is_linear and self.model.family.is_regression):
            raise ValueError("EM needs linear experts, a linear gate and a regression family. Use optimize.LBFGS.")
        return super().validate(params, batch)

    def init_state(self, params: MoEParams, key_data: Array) -> SolverState:
        flat_params = ravel_pytree(params)[0]
        overlap = jnp.zeros((self.model.n_experts,) * 2, flat_params.dtype)
        history = anderson.create_history(flat_params)
        return create_state(params, EMState(flat_params, history, jnp.int32(0), overlap[0], overlap))

    def prepare(self, state: SolverState) -> MoEParams:
        params = ravel_pytree(state.params)[1](state.aux.trial)
        return params | {"family": self.model.family.constrain_params(params["family"])}

    def accumulate(self, prepared: MoEParams, block: Batch) -> EMTotals:
        model, x = self.model, block.x.T
        gate_x, gate_weight = get_gate_inputs(block)
        outputs, log_gate = model.compute_outputs(prepared, x), model.compute_log_gate(prepared, gate_x)

        def compute_log_terms(outputs: Array, **replaced: Array) -> Array:
            family_params = jax.tree.map(lambda leaf: leaf[..., None], prepared["family"] | replaced)
            return model.family.compute_log_terms(outputs, block.y.T[None], model.get_exposure(block), family_params)

        # The values and the derivatives come from one expression, so that XLA shares its special functions.
        log_densities = model.mark_invalid_targets(compute_log_terms(outputs).sum(1), outputs.shape[1], block)
        log_density, responsibilities = normalize_log_joint(combine_log_joint(log_gate, log_densities, block))
        counts = responsibilities * gate_weight[None]
        if block.group_index is not None:
            counts = broadcast_to_samples(counts, block) * block.sample_weight[None]

        def sum_scores(name: str, leaf: Array) -> tuple[Array, ...]:
            scores = _differentiate(lambda value: compute_log_terms(outputs, **{name: value}))(leaf)
            weighted = counts[:, None] * scores
            return tuple(sum_to_shape(terms.sum(2), leaf) for terms in (weighted, weighted * scores))

        slope, curvature = jax.jvp(_differentiate(compute_log_terms), (outputs,), (jnp.ones_like(outputs),))
        gate_gradient = gate_hessian = None
        if model.n_experts > 1:
            logits = (
                model.gate_network.compute_logits(prepared["gate"], gate_x) if len(model.branching) > 1 else log_gate
            )
            gate_counts = responsibilities * gate_weight[None]
            gate_gradient, gate_hessian = newton.accumulate_gate(model.branching, logits, gate_counts, gate_x)
        return EMTotals(
            log_likelihood=log_density @ gate_weight,
            weight=block.sample_weight.sum(),
            expert_counts=counts.sum(1),
            expert_gradient=sum_weighted_terms(counts[:, None] * slope, prepend_ones(x)),
            # Where a log density is convex, as in a heavy tail, its curvature counts as 0. That shortens the step.
            expert_hessian=newton.sum_outer_products(counts[:, None] * jnp.maximum(-curvature, 0), x),
            family_scores={name: sum_scores(name, leaf) for name, leaf in prepared["family"].items()},
            gate_gradient=gate_gradient,
            gate_hessian=gate_hessian,
        )

    def _maximize_experts(self, params: MoEParams, totals: EMTotals) -> MoEParams:
        model = self.model
        weights = model.get_coefficients(params)
        # The experts divide the penalty of a coefficient that they share.
        n_own = weights.shape[2] - model.n_shared_features
        decay_mask = np.r_[0, np.ones(n_own - 1), np.full(model.n_shared_features, 1 / model.n_experts)]
        decay = self.penalty * decay_mask.astype(weights.dtype)[None, None]
        hessian = newton.unpack_outer_products(totals.expert_hessian, weights.shape[2] - 1)
        gradient = totals.expert_gradient - decay * weights
        step = newton.solve_expert_step(gradient, hessian, decay, model.n_shared_features)
        gain = (step * (totals.expert_gradient - 0.5 * einsum("eoij,eoj->eoi", hessian, step))).sum(2)
        family = model.family.update_params(params["family"], totals.family_scores, totals.expert_counts[:, None], gain)
        return model.split_coefficients(weights + step) | {"family": model.family.constrain_params(family)}

    def _maximize_gate(self, params: PyTree, totals: EMTotals) -> PyTree:
        network = self.model.gate_network
        weights, mask = (
            network.get_output_weights(params)[0],
            network.get_output_weights(network.get_decay_mask(params))[0],
        )
        decay = jnp.broadcast_to(self.penalty * mask, weights.shape)
        step = newton.solve_gate_step(
            self.model.branching, totals.gate_gradient - decay * weights, totals.gate_hessian, decay
        )
        return network.set_output_weights(params, (weights + step)[None])

    def update(self, state: SolverState, totals: EMTotals) -> SolverState:
        trial, aux = self.prepare(state), state.aux
        loss = (0.5 * self.penalty * self.model.compute_penalty(trial) - totals.log_likelihood) / totals.weight
        has_converged, has_stalled = check_loss_change(state.loss, loss, self.tol)
        is_accepted = loss <= state.loss
        # A rejected extrapolation says nothing about convergence.
        is_informative = is_accepted | (aux.rejection_count > 0)
        status = select_status(
            (~jnp.isfinite(loss) & (state.n_evaluations == 0), Status.NON_FINITE),
            (has_converged & is_informative, Status.CONVERGED),
            ((has_stalled & is_informative) | (aux.rejection_count >= MAX_REJECTIONS), Status.STALLED),
        )

        maximizer, overlap = self._maximize_experts(trial, totals), aux.gate_overlap
        if "gate" in trial:
            maximizer["gate"] = self._maximize_gate(trial["gate"], totals)
            pair_overlaps = totals.gate_hessian.reshape(len(totals.gate_hessian), -1)[:, 0]
            overlap = newton.spread_pairs(self.model.branching, pair_overlaps)[-len(overlap) :, -len(overlap) :]
        point = ravel_pytree(trial)[0]
        history = anderson.update_history(aux.history, point, ravel_pytree(maximizer)[0] - point)
        accepted_aux = EMState(
            anderson.extrapolate_point(history), history, jnp.int32(0), totals.expert_counts, overlap
        )
        accepted = state._replace(params=trial, aux=accepted_aux, loss=loss, n_iterations=state.n_iterations + 1)
        point, history = anderson.backtrack_step(aux.history, aux.rejection_count)
        rejected = state._replace(
            aux=aux._replace(trial=point, history=history, rejection_count=aux.rejection_count + 1)
        )
        return tree_where(is_accepted, accepted, rejected)._replace(status=status)

    def refine_status(self, state: SolverState) -> Array:
        model, params, status = self.model, state.params, state.status
        has_flat_gate = "gate" in params and len(model.branching) == 1
        if has_flat_gate and model.gate_network.get_output_weights(params["gate"]).shape[-1] > 1:
            is_separated = _is_gate_separated(state.aux.gate_overlap, state.aux.expert_counts) & (self.penalty == 0)
            status = jnp.where(is_separated & (status != Status.STEP_LIMIT), Status.SEPARATED, status)
        n_coefficients = model.expert.get_output_weights(params["experts"]).shape[-1]
        is_collapsed = model.family.is_collapsed(params["family"], state.aux.expert_counts, n_coefficients)
        return jnp.where(is_collapsed, Status.COLLAPSED, status)
