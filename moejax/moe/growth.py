"""Changing the number of experts: hierarchical growth and pruning. Runs both traced and in NumPy."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from moejax.core.batch import Batch, validate_batch
from moejax.core.random import RandomSource, as_generator
from moejax.core.tree import AnyArray, Scalar, get_float_dtype, tree_take
from moejax.moe.model import MixtureOfExperts, MoEParams
from moejax.moe.networks import MLP

#: An expert whose mean mixing proportion is below this is inactive.
MIN_EXPERT_USAGE = 1e-3


def get_active_experts(usage: np.ndarray) -> list[int]:
    """Return the indices of the experts whose mean mixing proportion is not negligible; at least one."""
    return np.flatnonzero(usage >= min(MIN_EXPERT_USAGE, usage.max())).tolist()


def resize_model(model: MixtureOfExperts, n_experts: int) -> MixtureOfExperts:
    """Return the same architecture with another number of experts."""
    if len(model.branching) > 1:
        raise ValueError(f"A tree of n_experts={model.branching} cannot be grown or pruned.")
    if not isinstance(model.gate_network, MLP):
        raise ValueError("A Flax gate has a fixed number of outputs, so the number of experts cannot grow.")
    gate = None if model.gate is None else replace(model.gate, n_outputs=n_experts)
    return replace(model, n_experts=n_experts, gate=gate)


def prune_model(model: MixtureOfExperts, keep: Sequence[int]) -> MixtureOfExperts:
    """Return the architecture that `prune` returns."""
    if isinstance(model.gate_network, MLP):
        return resize_model(model, len(keep))
    outputs = model.gate_outputs or range(model.n_experts)
    return replace(model, n_experts=len(keep), gate_outputs=tuple(outputs[index] for index in keep))


def _select_experts(model: MixtureOfExperts, params: MoEParams, indices: np.ndarray) -> MoEParams:
    """Index the experts' parameters. Those that several experts share stay as they are."""
    has_own = jax.tree.map(lambda leaf: len(leaf) > 1, model.init_family_params(np.ones((2, 1))))
    family = {name: leaf[indices] if has_own[name] else leaf for name, leaf in params["family"].items()}
    selected = {"experts": tree_take(params["experts"], indices), "family": family}
    return selected | ({"shared": params["shared"]} if "shared" in params else {})


def prune(model: MixtureOfExperts, params: MoEParams, keep: Sequence[int]) -> tuple[MixtureOfExperts, MoEParams]:
    """Keep only some experts, in the order given. The gate renormalizes over them.

    Args:
        model: The architecture.
        params: Its parameters.
        keep: The indices of the experts to keep; static under `jit`.

    Returns:
        The smaller model and its parameters.
    """
    if list(keep) == list(range(model.n_experts)):
        return model, params
    pruned = _select_experts(model, params, np.asarray(keep))
    if len(keep) > 1:
        gate = model.gate_network
        pruned["gate"] = gate.select_outputs(params["gate"], keep) if isinstance(gate, MLP) else params["gate"]
    return prune_model(model, keep), pruned


def grow(
    key: RandomSource, model: MixtureOfExperts, params: MoEParams, batch: Batch, n_experts: int, jitter: Scalar = 0.05
) -> tuple[MixtureOfExperts, MoEParams]:
    """Copy the experts cyclically. Copies divide their parent's mixing proportion, if the gate has output biases.

    Args:
        key: A PRNG key or, outside JAX transformations, a NumPy generator.
        model: The architecture, whose gate is a `moe.MLP`.
        params: Its parameters.
        batch: Gives the gate's features. Features may be appended to the previous ones; their weights start at zero.
        n_experts: The new number of experts; static under `jit`.
        jitter: Uniform noise in plus or minus this is added to the copies. With 0 the function is unchanged.

    Returns:
        The larger model and its parameters.

    References:
        Nowlan and Hinton (1991), section 3.
    """
    generator, grown_model, batch = as_generator(key), resize_model(model, n_experts), validate_batch(batch)
    gate: MLP = grown_model.gate_network
    n_gate_features = (batch.x if batch.gate_x is None else batch.gate_x).shape[1]
    parents = np.arange(n_experts) % model.n_experts
    grown = _select_experts(model, params, parents)
    if model.n_experts == 1:
        grown["gate"] = gate.init_copies(generator, 1, n_gate_features, get_float_dtype(params))
    else:
        copied = gate.select_outputs(params["gate"], parents, -np.log(np.bincount(parents))[parents])
        grown["gate"] = gate.append_features(copied, n_gate_features)

    def add_jitter(leaf: AnyArray) -> AnyArray:
        return leaf + (jitter * generator.uniform(-1.0, 1.0, leaf.shape)).astype(leaf.dtype)

    return grown_model, grown | {"experts": jax.tree.map(add_jitter, grown["experts"])}
