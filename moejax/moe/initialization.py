"""Initial parameters for mixtures of experts. These functions run both traced and in NumPy."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moejax.core.batch import Batch, as_array, cast_batch, mask_zero_weight_samples, validate_batch
from moejax.core.random import RandomSource, as_generator
from moejax.core.standardizer import Standardizer
from moejax.core.tree import AnyArray, PyTree, get_float_dtype, get_namespace, tree_take
from moejax.moe.tree_gate import count_level_nodes

if TYPE_CHECKING:
    from moejax.moe.model import MixtureOfExperts

#: The pooled regression is fitted to at most about this many samples.
MAX_POOLED_SAMPLES = 100_000


class PooledRegression(NamedTuple):
    """One least-squares fit on the scale of the outputs. `coefficients` apply to standardized features."""

    coefficients: AnyArray
    residual_std: AnyArray
    x_standardizer: Standardizer
    gate_standardizer: Standardizer


def _get_linked_targets(model: MixtureOfExperts, batch: Batch) -> AnyArray:
    exposure = model.family.default_exposure if batch.exposure is None else batch.exposure[:, None]
    return model.family.apply_link(batch.y, exposure)


def take_strided(batch: Batch) -> Batch:
    """Return at most `MAX_POOLED_SAMPLES` evenly spaced samples of a canonical batch, without their groups."""
    stride = 1 + batch.n_samples // MAX_POOLED_SAMPLES
    return tree_take(batch._replace(group_index=None, group_weight=None), slice(None, None, stride))


def fit_pooled_regression(model: MixtureOfExperts, batch: Batch) -> PooledRegression:
    """Regress the linked targets of a canonical, masked batch on its features."""
    xp, batch = get_namespace(batch), take_strided(batch)
    x_standardizer = Standardizer.fit(batch.x, batch.sample_weight)
    gate_standardizer = x_standardizer if batch.gate_x is None else Standardizer.fit(batch.gate_x, batch.sample_weight)
    fraction = (batch.sample_weight / batch.sample_weight.sum(dtype=x_standardizer.mean.dtype))[:, None]
    design = xp.hstack([xp.ones_like(fraction), x_standardizer.transform(batch.x)])
    targets = _get_linked_targets(model, batch)
    ridge = np.finfo(design.dtype).eps ** 0.6 * xp.eye(design.shape[1], dtype=design.dtype)
    coefficients = xp.linalg.solve((design * fraction).T @ design + ridge, (design * fraction).T @ targets)
    residual_std = xp.sqrt((fraction * (targets - design @ coefficients) ** 2).sum(0)) + 1e-6
    return PooledRegression(coefficients.T, residual_std, x_standardizer, gate_standardizer)


def perturb_pooled_regression(
    source: RandomSource, model: MixtureOfExperts, pooled: PooledRegression, splits_inputs: Any = None
) -> PyTree:
    """Draw linear experts around `pooled`.

    If `splits_inputs`, similar experts each own the region of the gate's inputs nearest to a random point. Otherwise
    distinct experts divide the residuals under a uniform gate. By default the choice is random.
    """
    generator = as_generator(source)
    n_outputs, n_coefficients = pooled.coefficients.shape
    n_gate_features = len(pooled.gate_standardizer.mean)
    uniforms = generator.uniform(0.0, 1.0, (2,))
    xp = get_namespace(pooled, uniforms)
    splits_inputs = (uniforms[0] < 0.5 if splits_inputs is None else splits_inputs) & (n_gate_features > 0)

    slope_scale = (0.3 + 1.2 * uniforms[1]) / n_coefficients**0.5
    noise_scale = xp.where(np.arange(n_coefficients) > 0, slope_scale, 1) * xp.where(splits_inputs, 0.1, 1)
    noise = generator.normal(size=(model.n_experts, n_outputs, n_coefficients))
    noise_scale = noise_scale * (np.arange(n_coefficients) < n_coefficients - model.n_shared_features)
    coefficients = pooled.coefficients[None] + noise * noise_scale[None, None] * pooled.residual_std[None, :, None]
    params = model.split_coefficients(pooled.x_standardizer.unscale_coefficients(coefficients))
    params["family"] = model.init_family_params(xp.tile(pooled.residual_std, (model.n_experts, 1)))
    if model.n_experts > 1:
        points = generator.normal(size=(model.gate_network.n_outputs, n_gate_features)) * splits_inputs
        logits = xp.hstack([-0.5 * (points**2).sum(1, keepdims=True), points]) * 6 / max(n_gate_features, 1) ** 0.5
        weights = pooled.gate_standardizer.unscale_coefficients(logits[None])
        params["gate"] = model.gate_network.set_output_weights({}, weights)
    return params


def _fit_discriminant_gate(model: MixtureOfExperts, gate_x: AnyArray, counts: AnyArray) -> PyTree:
    """Return the gate of a linear discriminant analysis, given each sample's weight under each expert."""
    xp, standardizer = get_namespace(gate_x, counts), Standardizer.fit(gate_x, counts.sum(1))
    z, fractions, logits = standardizer.transform(gate_x), counts / counts.sum(), []
    for n_nodes in count_level_nodes(model.branching):
        node_fractions = fractions.reshape(len(z), n_nodes, -1).sum(2)
        priors = node_fractions.sum(0)[:, None]
        means = node_fractions.T @ z / priors
        within = (z.T * fractions.sum(1)[None]) @ z - (priors * means).T @ means + 0.01 * xp.eye(z.shape[1])
        slopes = xp.linalg.solve(within, means.T).T
        logits.append(xp.hstack([xp.log(priors) - 0.5 * (slopes * means).sum(1, keepdims=True), slopes]))
    return model.gate_network.set_output_weights({}, standardizer.unscale_coefficients(xp.concatenate(logits)[None]))


def init_from_responsibilities(model: MixtureOfExperts, batch: Batch, responsibilities: AnyArray) -> PyTree:
    """Initialize a mixture of linear regressions from a partition of the samples.

    Args:
        model: A model with linear experts and gates, and a regression family.
        batch: Features and targets.
        responsibilities: Each sample's weight under each expert, `(n_samples, n_experts)`.

    Returns:
        Parameters for `solve`: each expert's weighted least-squares fit, behind a linear discriminant.
    """
    batch, responsibilities = validate_batch(batch), as_array(responsibilities)
    if not (model.is_linear and model.family.is_regression) or batch.y is None:
        raise ValueError("A start from responsibilities needs targets and a linear regression behind a linear gate.")
    if responsibilities.shape != (batch.n_samples, model.n_experts):
        raise ValueError(
            f"responsibilities must have shape {(batch.n_samples, model.n_experts)}; got {responsibilities.shape}."
        )
    xp, dtype = get_namespace(batch, responsibilities), get_float_dtype(batch.x)
    batch = mask_zero_weight_samples(cast_batch(jax.tree.map(xp.asarray, batch), dtype))
    # The floor keeps an expert without samples at the pooled fit.
    counts = (responsibilities + 1e-6) * batch.sample_weight[:, None]
    with jax.default_matmul_precision("highest"):
        fits = [fit_pooled_regression(model, batch._replace(sample_weight=weight)) for weight in counts.T]
        coefficients = xp.concatenate([fit.x_standardizer.unscale_coefficients(fit.coefficients[None]) for fit in fits])
        params = model.split_coefficients(coefficients)
        params["family"] = model.init_family_params(xp.stack([fit.residual_std for fit in fits]))
        if model.n_experts > 1:
            params["gate"] = _fit_discriminant_gate(model, batch.x if batch.gate_x is None else batch.gate_x, counts)
    return jax.tree.map(lambda leaf: leaf.astype(dtype), params)


def _init_networks(source: RandomSource, model: MixtureOfExperts, batch: Batch, dtype: Any) -> PyTree:
    generator = as_generator(source)
    n_own = batch.n_features - model.n_shared_features
    params = {"experts": model.expert_network.init_copies(generator, model.n_experts, n_own, dtype)}
    if model.n_shared_features:
        n_outputs = model.expert_network.count_outputs(params["experts"], n_own)
        params["shared"] = get_namespace(params).zeros((1, n_outputs, model.n_shared_features), dtype)
    if model.n_experts > 1:
        n_gate_features = (batch.x if batch.gate_x is None else batch.gate_x).shape[1]
        params["gate"] = model.gate_network.init_copies(generator, 1, n_gate_features, dtype)
    if not model.family.is_regression:
        return params | {"family": {}}
    target_std = Standardizer.fit(_get_linked_targets(model, batch), batch.sample_weight).std
    return params | {"family": model.init_family_params(get_namespace(batch).tile(target_std, (model.n_experts, 1)))}


def init_params(source: RandomSource, model: MixtureOfExperts, batch: Batch) -> PyTree:
    """Implement `MixtureOfExperts.init` for a canonical batch."""
    if isinstance(source, np.random.Generator):
        dtype = np.dtype(np.float64 if batch.x.dtype == np.float64 else np.float32)
    else:
        dtype = jnp.promote_types(jnp.result_type(batch.x, float), jnp.float32)
        batch = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, batch))
    if model.family.is_regression:
        if batch.y is None:
            raise ValueError(f"Initializing the family {type(model.family).__name__} needs targets: pass Batch(x, y).")
        batch = mask_zero_weight_samples(cast_batch(batch, dtype))
    if model.family.is_regression and model.is_linear:
        model.family.check_target_shape(batch.y.shape[1], model.expert.n_outputs)
        with jax.default_matmul_precision("highest"):
            params = perturb_pooled_regression(source, model, fit_pooled_regression(model, batch))
    else:
        params = _init_networks(source, model, batch, dtype)
    if model.n_active is not None:
        # Inactive experts start at zero, so that they add nothing to a penalty.
        is_active = model.get_active_mask()
        params["experts"] = jax.tree.map(
            lambda leaf: leaf * is_active.reshape(-1, *[1] * (leaf.ndim - 1)), params["experts"]
        )
    return jax.tree.map(lambda leaf: leaf.astype(dtype), params)
