"""The families whose target is a class."""

from typing import ClassVar

import jax
from jax import Array

from moejax.core.numerics import encode_one_hot, logsumexp, sigmoid
from moejax.core.tree import AnyArray, Scalar, pytree_dataclass
from moejax.moe.family import Family, FamilyParams


class _ClassificationFamily(Family):
    """Targets are integer labels, or vectors with one entry for each output."""

    is_regression: ClassVar[bool] = False
    support: ClassVar[str] = "integer labels from 0, or one-hot vectors"

    def check_target_shape(self, n_targets: int, n_outputs: int) -> None:
        if n_outputs < 2:
            raise ValueError(f"{type(self).__name__} needs one output for each class, so at least 2; got {n_outputs}.")
        if n_targets not in (1, n_outputs):
            raise ValueError(f"y must hold labels, or one-hot vectors of length {n_outputs}; got {n_targets} columns.")

    def is_valid_target(self, y: AnyArray, exposure: AnyArray, n_outputs: int, axis: int = -1) -> AnyArray:
        if y.shape[axis] == 1:
            return (y >= 0) & (y < n_outputs) & (y == y.round())
        return (y >= 0) & (y <= 1)

    def _encode_target(self, outputs: Array, y: Array, axis: int) -> Array:
        return encode_one_hot(y, outputs.shape[axis], axis) if y.shape[axis] == 1 else y


@pytree_dataclass
class SquaredError(_ClassificationFamily):
    """Nowlan and Hinton's log density `-|d - sigmoid(outputs)|^2 / (2 sigma^2)`, for a one-hot target `d`.

    Args:
        sigma: The width of each expert's Gaussian in the space of targets.

    References:
        Nowlan and Hinton (1991), equation 1.
    """

    sigma: Scalar = 0.25

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        error = sigmoid(outputs) - self._encode_target(outputs, y, axis)
        return (error**2).sum(axis) * (-0.5 / self.sigma**2)

    def compute_mean(self, outputs: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        return sigmoid(outputs)


@pytree_dataclass
class Categorical(_ClassificationFamily):
    """A softmax over the outputs."""

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        total = 1 if y.shape[axis] == 1 else y.sum(axis)
        return (outputs * self._encode_target(outputs, y, axis)).sum(axis) - total * logsumexp(outputs, axis)

    def compute_mean(self, outputs: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        return jax.nn.softmax(outputs, axis)
