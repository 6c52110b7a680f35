"""The mixture of competing experts. With one expert it is a single network."""

import math
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from moejax.core.batch import Batch, cast_batch, check_features, validate_batch
from moejax.core.linalg import einsum
from moejax.core.model import Model
from moejax.core.numerics import LOG_ZERO, logsumexp
from moejax.core.random import RandomSource
from moejax.core.tree import AnyArray, PyTree, Scalar, get_float_dtype, get_namespace, pytree_dataclass, static_field
from moejax.moe.class_families import Categorical
from moejax.moe.family import Family
from moejax.moe.flax_networks import as_network
from moejax.moe.initialization import init_params
from moejax.moe.networks import MLP, Network
from moejax.moe.tree_gate import TreeGate, create_tree_gate

#: `"experts"`, `"family"` and, where the model has them, `"gate"` and `"shared"`. Leaves of all but the gate have the
#: expert axis first; its length is 1 where the experts share a parameter.
type MoEParams = dict[str, PyTree]


def sum_by_group(values: Array, block: Batch) -> Array:
    """Sum `(k, n_samples)` over each group's weighted samples, giving `(k, n_groups)`."""
    weighted = jnp.where(block.sample_weight[:, None] == 0, 0, values.T * block.sample_weight[:, None])
    return jax.ops.segment_sum(weighted, block.group_index, len(block.group_weight)).T


def get_gate_inputs(block: Batch) -> tuple[Array, Array]:
    """Return the gate's feature-major inputs and their weights: one for each sample, or for each group."""
    gate_x = (block.x if block.gate_x is None else block.gate_x).T
    if block.group_index is None:
        return gate_x, block.sample_weight
    group_size = sum_by_group(jnp.ones_like(block.sample_weight)[None], block)
    # An index out of range would otherwise be dropped silently.
    is_in_range = ((block.group_index >= 0) & (block.group_index < len(block.group_weight))).all()
    group_weight = jnp.where(is_in_range, jnp.where(group_size[0] == 0, 0, block.group_weight), jnp.nan)
    return sum_by_group(gate_x, block) / jnp.where(group_size == 0, 1, group_size), group_weight


def combine_log_joint(log_gate: Array, log_densities: Array, block: Batch) -> Array:
    """Return `log p(expert, y)` for each sample or, with groups, for each group."""
    return log_gate + (log_densities if block.group_index is None else sum_by_group(log_densities, block))


def broadcast_to_samples(values: Array, block: Batch) -> Array:
    """Repeat `(k, n_groups)` for each group's samples; without groups, return `values`."""
    return values if block.group_index is None else values[:, block.group_index]


@pytree_dataclass
class MixtureOfExperts(Model):
    """The model `p(y | x) = sum_i gate_i(gate_x) * family(y | expert_i(x))`. It holds no parameters.

    Args:
        n_experts: The number of experts. A tuple such as `(2, 3)` makes a tree of gates with that many branches at
            each level; the attribute is then the number of its leaves.
        expert: A `moe.MLP`, or any NNX or Linen module from `(n_samples, n_features)` to `(n_samples, n_outputs)`.
            Each expert is an independently initialized copy.
        gate: The same, with `n_experts` outputs; by default linear.
        family: The distribution that an expert's outputs parameterize.
        n_shared_features: The last so many features bypass the experts, with coefficients that all of them share.
        shared_scale: Whether all the experts share the family's parameters, such as a Gaussian's scale.
        n_active: How many experts the gate may use; by default all. It may be traced, so `vmap` can sweep the size.
        gate_outputs: The outputs of a Flax gate that still have an expert. `prune` sets it.
        dropout_key_data: Activates dropout. `OptaxSolver` sets it.

    Example:
        >>> import jax
        >>> from moejax import Batch, moe
        >>> x = jax.random.normal(jax.random.key(0), (100, 2))
        >>> model = moe.MixtureOfExperts(3, moe.MLP(4, hidden_sizes=(8,)))
        >>> params = model.init(jax.random.key(1), Batch(x))
        >>> model.predict(params, Batch(x)).shape
        (100, 4)

    References:
        Jacobs, Jordan, Nowlan and Hinton (1991); Nowlan and Hinton (1991).
    """

    n_experts: Any = static_field()
    expert: Any = static_field()
    gate: Any = static_field(default=None)
    family: Family = Categorical()
    _: KW_ONLY
    n_shared_features: int = static_field(default=0)
    shared_scale: bool = static_field(default=False)
    n_active: Scalar = None
    gate_outputs: tuple[int, ...] | None = static_field(default=None)
    dropout_key_data: AnyArray = None

    def __post_init__(self) -> None:
        if isinstance(self.n_experts, tuple | list):
            if not isinstance(self.gate, MLP | None):
                raise ValueError(f"A tree of n_experts={self.n_experts} needs the default gate or a moe.MLP.")
            gate = create_tree_gate(tuple(np.asarray(self.n_experts).tolist()), self.gate or MLP(1))
            object.__setattr__(self, "gate", gate)
            object.__setattr__(self, "n_experts", math.prod(gate.branching))

    @property
    def branching(self) -> tuple[int, ...]:
        """The number of branches at each level of the gate."""
        return self.gate.branching if isinstance(self.gate, TreeGate) else (self.n_experts,)

    @property
    def expert_network(self) -> Network:
        return as_network(self.expert)

    @property
    def gate_network(self) -> Any:
        return MLP(self.n_experts) if self.gate is None else as_network(self.gate)

    @property
    def is_linear(self) -> bool:
        """Whether the experts and the gate are built-in affine maps."""
        return all(isinstance(part, MLP) and part.is_linear for part in (self.expert, self.gate_network))

    def init(self, key: RandomSource, batch: Batch) -> MoEParams:
        """Draw initial parameters. Linear regressions start around the pooled least-squares fit.

        Args:
            key: A PRNG key or, outside JAX transformations, a NumPy generator.
            batch: The data. A regression needs `y`; otherwise only the shapes and the dtype are used.

        Returns:
            The parameters, in the dtype of `batch.x`.
        """
        return init_params(key, self, validate_batch(batch))

    def predict(self, params: MoEParams, batch: Batch) -> Float[Array, "n_samples n_outputs"]:
        """Compute the gate-weighted mean of the experts' predictions. `batch.y` is never read.

        Args:
            params: The parameters.
            batch: `x` and, where the model uses them, `gate_x`, `exposure` and `group_index`.

        Returns:
            Class probabilities, or the expected targets.
        """
        block = self._prepare_unmasked(params, validate_batch(batch)._replace(y=None))
        log_gate = self.compute_log_gate(params, (block.x if block.gate_x is None else block.gate_x).T)
        if block.group_index is not None:
            group_x, group_weight = get_gate_inputs(block)
            group_log_gate = broadcast_to_samples(self.compute_log_gate(params, group_x), block)
            log_gate = jnp.where(broadcast_to_samples(group_weight[None], block) == 0, log_gate, group_log_gate)
        return (jnp.exp(log_gate)[:, None] * self.compute_expert_means(params, block)).sum(0).T

    def apply_experts(
        self, params: MoEParams, x: Float[Array, "n_samples n_features"]
    ) -> Float[Array, "n_samples n_experts n_outputs"]:
        """Compute each expert's raw outputs, before the family's link function.

        Args:
            params: The parameters.
            x: The experts' features.

        Returns:
            Logits, log rates or means, according to the family.
        """
        x = jnp.asarray(check_features(x))
        self._check_experts(params, x.shape[1])
        return self.compute_outputs(params, x.T).transpose(2, 0, 1)

    def apply_gate(
        self, params: MoEParams, gate_x: Float[Array, "n_samples n_gate_features"]
    ) -> Float[Array, "n_samples n_experts"]:
        """Compute the mixing proportions.

        Args:
            params: The parameters.
            gate_x: The gate's features.

        Returns:
            Probabilities that sum to 1 for each sample.
        """
        gate_x = jnp.asarray(check_features(gate_x, name="gate_x"), jnp.result_type(get_float_dtype(params)))
        self._check_gate(params, gate_x.shape[1])
        return jnp.exp(self.compute_log_gate(params, gate_x.T)).T

    def compute_responsibilities(self, params: MoEParams, batch: Batch) -> Float[Array, "n_samples n_experts"]:
        """Compute each expert's posterior probability given the targets.

        Args:
            params: The parameters.
            batch: Features and targets.

        Returns:
            Probabilities that sum to 1 for each sample. The samples of a group share theirs.
        """
        block = self._prepare_unmasked(params, self.validate(params, batch))
        return broadcast_to_samples(jax.nn.softmax(self.compute_log_joint(params, block)[0], 0), block).T

    # The `Model` protocol.

    def validate(self, params: MoEParams, batch: Batch) -> Batch:
        batch = validate_batch(batch)
        if batch.y is None:
            raise ValueError("A mixture of experts needs targets: pass Batch(x, y).")
        self.family.check_target_shape(batch.y.shape[1], self._check_shapes(params, batch))
        return batch

    def sum_log_likelihood(self, params: MoEParams, block: Batch, reverse_only: bool = False) -> Array:
        log_joint, weight = self.compute_log_joint(params, block, reverse_only)
        return (weight * logsumexp(log_joint)).sum()

    def compute_gradient(self, params: MoEParams, block: Batch) -> tuple[Array, MoEParams]:
        return jax.value_and_grad(self.sum_log_likelihood)(params, block, reverse_only=True)

    def get_decay_mask(self, params: MoEParams) -> MoEParams:
        """Return 1 for the parameters that weight decay applies to, and 0 for biases and the family's parameters."""
        mask = {"experts": self.expert_network.get_decay_mask(params["experts"])}
        mask["family"] = jax.tree.map(lambda leaf: np.zeros((1,) * leaf.ndim, leaf.dtype), params["family"])
        mask |= {"shared": np.ones((1, 1, 1), params["shared"].dtype)} if self.n_shared_features else {}
        return mask | ({"gate": self.gate_network.get_decay_mask(params["gate"])} if "gate" in params else {})

    def compute_penalty(self, params: MoEParams) -> Array:
        return super().compute_penalty(jax.tree.map(jnp.multiply, params, self.get_decay_mask(params)))

    def bind_dropout_key(self, key_data: Array) -> Self:
        return replace(self, dropout_key_data=key_data)

    def is_collapsed(self, params: MoEParams) -> Array | bool:
        return self.family.is_collapsed(params["family"], jnp.where(self.get_active_mask(), jnp.inf, 0), 0)

    def count_sample_values(self, batch: Batch) -> int:
        # Longer blocks gain little, and would leave small tables mostly padding.
        return max(128, batch.n_features + self.n_experts * (self.expert_network.count_units() + 4) // 2)

    # Feature-major building blocks for canonical blocks, shared with the solvers.

    def init_family_params(self, residual_std: AnyArray) -> PyTree:
        """Return the family's initial parameters for each expert's spread of each output."""
        return self.family.init_params(residual_std.mean(0, keepdims=True) if self.shared_scale else residual_std)

    def get_active_mask(self) -> AnyArray:
        return np.arange(self.n_experts) < (self.n_experts if self.n_active is None else self.n_active)

    def compute_outputs(self, params: MoEParams, x: Array, reverse_only: bool = False) -> Array:
        """Return `(n_experts, n_outputs, n_samples)` for feature-major `x`."""
        n_own = len(x) - self.n_shared_features
        outputs = self.expert_network.apply_copies(params["experts"], x[:n_own], self._get_dropout_key(0), reverse_only)
        return outputs + einsum("eos,sn->eon", params["shared"], x[n_own:]) if self.n_shared_features else outputs

    def get_coefficients(self, params: MoEParams) -> AnyArray:
        """Return linear experts' `(n_experts, n_outputs, 1 + n_features)` coefficients, intercept first."""
        own, xp = self.expert.get_output_weights(params["experts"]), get_namespace(params)
        return xp.concatenate([own, xp.repeat(params["shared"], len(own), 0)], 2) if self.n_shared_features else own

    def split_coefficients(self, coefficients: AnyArray) -> MoEParams:
        """Invert `get_coefficients`. A shared coefficient becomes the mean of the experts'."""
        n_own = coefficients.shape[2] - self.n_shared_features
        params = {"experts": self.expert.set_output_weights({}, coefficients[..., :n_own])}
        return params | ({"shared": coefficients[..., n_own:].mean(0, keepdims=True)} if self.n_shared_features else {})

    def compute_log_gate(self, params: MoEParams, gate_x: Array, reverse_only: bool = False) -> Array:
        """Return the log mixing proportions `(n_experts, n)` for feature-major `gate_x`."""
        if self.n_experts == 1:
            return jnp.zeros((1, gate_x.shape[-1]), gate_x.dtype)
        inputs = gate_x if len(gate_x) else gate_x[:, :1]  # Without features, one sample stands for all.
        logits = self.gate_network.apply_copies(params["gate"], inputs, self._get_dropout_key(1), reverse_only)[0]
        if self.gate_outputs is not None:
            logits = logits[np.array(self.gate_outputs)]
        if self.n_active is not None:
            logits = jnp.where(self.get_active_mask()[:, None], logits, LOG_ZERO)
        return jnp.broadcast_to(logits - logsumexp(logits)[None], (len(logits), gate_x.shape[-1]))

    def evaluate_family(self, outputs: Array, family_params: PyTree, block: Batch) -> Array:
        """Return the log density `(n_experts, n_samples)` of the targets; NaN for one outside the family's support."""
        y, family_params = block.y.T[None], self._expand_family_params(family_params)
        log_densities = self.family.log_prob(outputs, y, self.get_exposure(block), family_params, axis=1)
        return self.mark_invalid_targets(log_densities, outputs.shape[1], block)

    def mark_invalid_targets(self, log_densities: Array, n_outputs: int, block: Batch) -> Array:
        """Return `log_densities` with NaN for each target outside the family's support."""
        is_valid = self.family.is_valid_target(block.y.T[None], self.get_exposure(block), n_outputs, axis=1).all(1)
        if block.sample_weight is not None:
            is_valid |= block.sample_weight[None] == 0  # Padding holds zeros, which a support may exclude.
        return log_densities + jnp.where(is_valid, 0, jnp.nan).astype(log_densities.dtype)

    def compute_log_densities(self, params: MoEParams, block: Batch, reverse_only: bool = False) -> Array:
        """Return each expert's log density of each target, `(n_experts, n_samples)`."""
        return self.evaluate_family(self.compute_outputs(params, block.x.T, reverse_only), params["family"], block)

    def compute_expert_means(self, params: MoEParams, block: Batch) -> Array:
        """Return each expert's prediction, `(n_experts, n_outputs, n_samples)`."""
        outputs, family_params = self.compute_outputs(params, block.x.T), self._expand_family_params(params["family"])
        return self.family.compute_mean(outputs, self.get_exposure(block), family_params, axis=1)

    def compute_log_joint(self, params: MoEParams, block: Batch, reverse_only: bool = False) -> tuple[Array, Array]:
        """Return `log p(expert, y)` for each sample or group, and the weight of each."""
        gate_x, weight = get_gate_inputs(block)
        log_gate = self.compute_log_gate(params, gate_x, reverse_only)
        return combine_log_joint(log_gate, self.compute_log_densities(params, block, reverse_only), block), weight

    def get_exposure(self, block: Batch) -> Array:
        if block.exposure is None:
            return jnp.full((1, 1, 1), self.family.default_exposure, block.x.dtype)
        return block.exposure[None, None]

    def _expand_family_params(self, family_params: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[..., None], self.family.constrain_params(family_params))

    def _get_dropout_key(self, stream: int) -> Array | None:
        if self.dropout_key_data is None:
            return None
        return jax.random.fold_in(jax.random.wrap_key_data(self.dropout_key_data), stream)

    def _prepare_unmasked(self, params: MoEParams, batch: Batch) -> Batch:
        """Check and cast a canonical batch. Zero-weight samples keep their values, since they get outputs too."""
        self._check_shapes(params, batch)
        return cast_batch(jax.tree.map(jnp.asarray, batch), jnp.result_type(get_float_dtype(params)))

    def _check_shapes(self, params: MoEParams, batch: Batch) -> int:
        """Raise `ValueError` unless `params` suit `batch`. Return the number of outputs."""
        if batch.exposure is not None and self.family.exposure_name is None:
            raise ValueError(f"The family {type(self.family).__name__} takes no exposure.")
        self._check_gate(params, (batch.x if batch.gate_x is None else batch.gate_x).shape[1])
        return self._check_experts(params, batch.n_features)

    def _check_experts(self, params: MoEParams, n_features: int) -> int:
        leading_sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(params["experts"])}
        if leading_sizes != {(self.n_experts,)}:
            raise ValueError(
                f"The experts' parameters must have n_experts={self.n_experts} first; got {leading_sizes}."
            )
        return self.expert_network.count_outputs(params["experts"], n_features - self.n_shared_features)

    def _check_gate(self, params: MoEParams, n_features: int) -> None:
        if self.n_experts > 1 and self.gate_outputs is None:
            n_outputs = self.gate_network.count_outputs(params["gate"], n_features)
            if n_outputs != self.n_experts:
                raise ValueError(f"The gate has {n_outputs} outputs, but n_experts={self.n_experts}.")
