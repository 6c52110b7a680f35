"""Evaluating a fitted mixture of experts on any number of samples, and a regression's predictive distribution."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import scipy.special
lazy import scipy.stats

from moejax.core.batch import Batch
from moejax.core.tree import PyTree, get_float_dtype
from moejax.execution.mapping import map_samples
from moejax.moe.family import Family, FamilyParams
from moejax.moe.inflated_families import ZeroInflated


def _evaluate_block(name: str, model_and_params: tuple[Any, PyTree], block: Batch) -> Array:
    model, params = model_and_params
    match name:
        case "prediction":
            return model.predict(params, block)
        case "label":
            return jnp.argmax(model.predict(params, block), 1)
        case "log_gate":
            return model.compute_log_gate(params, block.gate_x.T).T
        case "expert_means":
            return model.compute_expert_means(params, block).transpose(2, 0, 1)
        case _:
            return model.compute_log_densities(params, block).T


def _map_over_samples(name: str, model: Any, params: PyTree, batch: Batch) -> np.ndarray:
    sample_values = model.count_sample_values(batch)
    return map_samples(_evaluate_block, (name,), (model, params), batch, sample_values, get_float_dtype(params))


def predict_samples(name: str, model: Any, params: PyTree, batch: Batch) -> np.ndarray:
    """Return each sample's `"prediction"`, likeliest `"label"`, `"log_gate"` or `"expert_means"`, given only X."""
    return _map_over_samples(name, model, params, Batch(batch.x, gate_x=batch.gate_x, exposure=batch.exposure))


def compute_log_densities(model: Any, params: PyTree, batch: Batch) -> np.ndarray:
    """Return each expert's log density of each sample's target, `(n_samples, n_experts)`."""
    y = np.asarray(batch.y, float).reshape(batch.n_samples, -1)
    return _map_over_samples("log_densities", model, params, Batch(batch.x, y, exposure=batch.exposure))


class PredictiveDistribution(NamedTuple):
    """A mixture for each sample.

    Attributes:
        experts: A frozen SciPy distribution of shape `(n_samples, n_experts, n_outputs)`.
        mixing: `(n_samples, n_experts)`.
        zero_probability: That of a structural zero in each output, whatever the expert.
    """

    experts: Any
    mixing: np.ndarray
    zero_probability: Any = 0.0


def create_distribution(
    family: Family, means: np.ndarray, exposure: Any, params: FamilyParams, mixing: np.ndarray
) -> PredictiveDistribution:
    """Return the distribution of experts whose `means` are `(n_samples, n_experts, n_outputs)`."""
    name, arguments = family.describe_distribution(means, None if exposure is None else exposure[:, None, None], params)
    zero_probability = scipy.special.expit(params[family.parameter_name]) if isinstance(family, ZeroInflated) else 0.0
    return PredictiveDistribution(getattr(scipy.stats, name)(*arguments), mixing, zero_probability)


def compute_quantile(distribution: PredictiveDistribution, level: float) -> np.ndarray:
    """Return each sample's mixture quantile, by bisection between its experts' quantiles."""
    experts, mixing, zero_probability = distribution
    remaining_level = np.reshape(np.maximum(level - zero_probability, 0) / (1 - zero_probability), (1, -1))
    expert_quantiles, is_discrete = experts.ppf(remaining_level), isinstance(experts.dist, scipy.stats.rv_discrete)
    low, high = expert_quantiles.min(1) - is_discrete, expert_quantiles.max(1)
    for _ in range(45):
        middle = np.ceil((low + high) / 2) if is_discrete else (low + high) / 2
        is_above = (mixing[..., None] * experts.cdf(middle[:, None])).sum(1) >= remaining_level
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return np.maximum(high, experts.support()[0].min()) if is_discrete else high


def draw_targets(
    distribution: PredictiveDistribution, generator: np.random.Generator, group_index: np.ndarray | None = None
) -> np.ndarray:
    """Return one draw for each sample, `(n_samples, n_outputs)`. The samples of a group share one expert."""
    mixing, uniforms = distribution.mixing, generator.uniform(size=(len(distribution.mixing), 1))
    experts = (mixing.cumsum(1)[:, :-1] < (uniforms if group_index is None else uniforms[group_index])).sum(1)
    draws = np.reshape(distribution.experts.rvs(random_state=generator), (*mixing.shape, -1))
    draws = draws[np.arange(len(mixing)), experts]
    if np.any(distribution.zero_probability):
        draws = draws * (generator.uniform(size=draws.shape) >= distribution.zero_probability)
    return draws
