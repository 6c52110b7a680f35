"""The built-in network. This module alone knows the layout of its weights."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.linalg import matmul
from moejax.core.numerics import expand_quadratic, prepend_ones, sigmoid
from moejax.core.random import RandomSource, as_generator
from moejax.core.tree import AnyArray, PyTree, get_namespace

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "sigmoid": sigmoid, "relu": jax.nn.relu}


@jax.custom_vjp
def _matmul_reverse_only(weights: Array, inputs: Array) -> Array:
    """`weights @ inputs`, with the backward products laid out for a CPU's fast kernels. Forward mode rejects it."""
    return matmul(weights, inputs)


def _matmul_backward(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    weights, inputs = residuals
    # The second operand is repacked, so it should be the smaller one. The barriers keep XLA from undoing this.
    if cotangent.shape[-2] >= inputs.shape[-2]:
        weights_cotangent = matmul(cotangent, inputs.mT)
    else:
        weights_cotangent = jax.lax.optimization_barrier(matmul(inputs, cotangent.mT)).mT
    return weights_cotangent, matmul(jax.lax.optimization_barrier(weights.mT), cotangent)


_matmul_reverse_only.defvjp(lambda weights, inputs: (matmul(weights, inputs), (weights, inputs)), _matmul_backward)


class Network:
    """Independent copies of one function of the features. Every parameter has a leading axis of copies."""

    def init_copies(self, source: RandomSource, n_copies: int, n_features: int, dtype: Any) -> PyTree:
        raise NotImplementedError

    def apply_copies(
        self, params: PyTree, x: Array, dropout_key: Array | None = None, reverse_only: bool = False
    ) -> Array:
        """Map `(n_features, n_samples)` to `(n_copies, n_outputs, n_samples)`.

        Dropout is active only with a `dropout_key`. `reverse_only` permits operations without a forward-mode rule.
        """
        raise NotImplementedError

    def count_outputs(self, params: PyTree, n_features: int) -> int:
        """Return the number of outputs. Raise `ValueError` if `params` do not accept `n_features` features."""
        raise NotImplementedError

    def get_decay_mask(self, params: PyTree) -> PyTree:
        """Return 1 for each parameter that weight decay applies to and 0 for the others, broadcastable to `params`."""
        return jax.tree.map(lambda leaf: np.ones((1,) * leaf.ndim, leaf.dtype), params)

    def count_units(self) -> int:
        """Estimate the number of hidden and output units in one copy."""
        return 40


@dataclass(frozen=True)
class MLP(Network):
    """A linear map, or a multilayer perceptron, for use as an expert or a gate.

    Layer `i` is the parameter `layer_i`, of shape `(n_copies, n_units, 1 + n_inputs)` with the bias first.

    Args:
        n_outputs: The number of outputs: classes or targets for an expert, experts for a gate.
        hidden_sizes: The number of units in each hidden layer.
        activation: `"tanh"`, `"sigmoid"` or `"relu"`.
        quadratic: Whether the first layer also receives the squares and products of the features.
        init_range: Weights start uniform in plus or minus this; by default Glorot's range.
        zero_output: Whether the last layer starts at zero, so that a gate favors no expert.
        output_bias: Whether the last layer has a bias.
        dropout_rate: The fraction of the hidden units that each step of an `OptaxSolver` zeroes for each sample.
    """

    n_outputs: int
    hidden_sizes: tuple[int, ...] = ()
    activation: str = "tanh"
    _: KW_ONLY
    quadratic: bool = False
    init_range: float | None = None
    zero_output: bool = False
    output_bias: bool = True
    dropout_rate: float = 0.0

    def __post_init__(self) -> None:
        sizes = tuple(np.atleast_1d(self.hidden_sizes).tolist())
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"The sizes of hidden layers must be positive integers; got {self.hidden_sizes!r}.")
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {tuple(ACTIVATIONS)}; got {self.activation!r}.")
        if not 0 <= self.dropout_rate < 1:
            raise ValueError(f"dropout_rate must lie in [0, 1); got {self.dropout_rate}.")
        object.__setattr__(self, "hidden_sizes", sizes)

    @property
    def is_linear(self) -> bool:
        """Whether the network is an affine map of the features."""
        return not self.hidden_sizes and not self.quadratic and self.output_bias

    @property
    def _output_layer(self) -> str:
        return f"layer_{len(self.hidden_sizes)}"

    def _has_bias(self, name: str) -> bool:
        return self.output_bias or name != self._output_layer

    def _get_layer_shapes(self, n_features: int) -> dict[str, tuple[int, int]]:
        n_terms = n_features * (n_features + 3) // 2 if self.quadratic else n_features
        sizes = (n_terms, *self.hidden_sizes, self.n_outputs)
        names = [f"layer_{i}" for i in range(len(sizes) - 1)]
        return {name: (sizes[i + 1], sizes[i] + self._has_bias(name)) for i, name in enumerate(names)}

    def init_copies(self, source: RandomSource, n_copies: int, n_features: int, dtype: Any) -> PyTree:
        generator, params = as_generator(source), {}
        for name, shape in self._get_layer_shapes(n_features).items():
            limit = self.init_range or (6 / sum(shape)) ** 0.5
            limit = 0.0 if self.zero_output and name == self._output_layer else limit
            params[name] = generator.uniform(-limit, limit, (n_copies, *shape)).astype(dtype)
        return params

    def apply_copies(
        self, params: PyTree, x: Array, dropout_key: Array | None = None, reverse_only: bool = False
    ) -> Array:
        multiply = _matmul_reverse_only if reverse_only else matmul
        terms = expand_quadratic(x) if self.quadratic else prepend_ones(x)
        terms = terms if self._has_bias("layer_0") else terms[1:]
        n_copies, n_units, _ = params["layer_0"].shape
        # The copies share their input, so their first layers are one matrix product.
        values = multiply(params["layer_0"].reshape(n_copies * n_units, len(terms)), terms).reshape(
            n_copies, n_units, -1
        )
        for index in range(1, len(self.hidden_sizes) + 1):
            name, hidden = f"layer_{index}", ACTIVATIONS[self.activation](values)
            if dropout_key is not None and self.dropout_rate:
                uniforms = jax.random.uniform(jax.random.fold_in(dropout_key, index), hidden.shape, jnp.float32)
                hidden = jnp.where(uniforms < self.dropout_rate, 0, hidden / (1 - self.dropout_rate))
            layer = params[name]
            values = (
                multiply(layer[..., 1:], hidden) + layer[..., :1] if self._has_bias(name) else multiply(layer, hidden)
            )
        return values

    def count_outputs(self, params: PyTree, n_features: int) -> int:
        expected = self._get_layer_shapes(n_features)
        actual = {name: np.shape(layer)[1:] for name, layer in params.items()}
        if actual != expected:
            raise ValueError(f"For {n_features} features, the layers of {self} must be {expected}; got {actual}.")
        return self.n_outputs

    def get_decay_mask(self, params: PyTree) -> PyTree:
        """Biases are not decayed."""
        return {
            name: (np.arange(layer.shape[-1]) >= self._has_bias(name)).astype(layer.dtype)[None, None]
            for name, layer in params.items()
        }

    def count_units(self) -> int:
        return sum(self.hidden_sizes) + self.n_outputs

    def get_output_weights(self, params: PyTree) -> AnyArray:
        """Return the last layer, `(n_copies, n_outputs, n_inputs)`. These are the coefficients of a linear network."""
        return params[self._output_layer]

    def set_output_weights(self, params: PyTree, weights: AnyArray) -> PyTree:
        """Return `params` with the last layer replaced."""
        return params | {self._output_layer: weights}

    def select_outputs(self, params: PyTree, indices: Sequence[int] | np.ndarray, bias_shift: Any = 0.0) -> PyTree:
        """Return the parameters of a network with the outputs `indices`, whose biases are raised by `bias_shift`."""
        weights = self.get_output_weights(params)[:, np.asarray(indices)]
        is_bias = (np.arange(weights.shape[-1]) == 0) & self.output_bias
        shift = (np.reshape(bias_shift, (1, -1, 1)) * is_bias).astype(weights.dtype)
        return self.set_output_weights(params, weights + shift)

    def append_features(self, params: PyTree, n_features: int) -> PyTree:
        """Return the parameters of the same function of `n_features` features; the appended ones have zero weight."""
        first = params["layer_0"]
        padding = self._get_layer_shapes(n_features)["layer_0"][1] - first.shape[-1]
        return params | {"layer_0": get_namespace(first).pad(first, [(0, 0), (0, 0), (0, padding)])}
