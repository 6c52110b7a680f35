"""The protocol of a family: how an expert's outputs define a distribution over the target."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.tree import AnyArray, get_namespace

type FamilyParams = dict[str, AnyArray]


class Family:
    """A distribution whose location is an expert's outputs. A subclass is a `pytree_dataclass`.

    It must define `log_prob`. With `init_params` it gains learned parameters, which are unconstrained: those named
    `log_*` and `logit_*` are reported on their natural scale. In every method `y`, `exposure` and the family's `params`
    broadcast against `outputs`, and `axis` is the axis of the outputs.

    Example:
        >>> import jax.numpy as jnp
        >>> from moejax import moe, pytree_dataclass
        >>> @pytree_dataclass
        ... class Logistic(moe.Family):
        ...     def init_params(self, residual_std):
        ...         return {"log_scale": 0 * residual_std}
        ...
        ...     def log_prob(self, outputs, y, exposure, params, axis=-1):
        ...         z = (y - outputs) * jnp.exp(-params["log_scale"])
        ...         return (z - 2 * jnp.logaddexp(0, z) - params["log_scale"]).sum(axis)
    """

    #: Whether the outputs are independent, with a smooth log density, as `moe.EM` requires.
    is_regression: ClassVar[bool] = True
    #: Whether shifting and scaling the target gives an equivalent model, so that an estimator may standardize it.
    is_location_scale: ClassVar[bool] = False
    #: What `Batch.exposure` means, as the prefix of the estimator's parameter `*_column`; `None` if it is not used.
    exposure_name: ClassVar[str | None] = None
    default_exposure: ClassVar[float] = 0.0
    #: The valid targets, for error messages.
    support: ClassVar[str] = "finite numbers"
    is_discrete: ClassVar[bool] = False

    def check_target_shape(self, n_targets: int, n_outputs: int) -> None:
        if n_targets != n_outputs:
            raise ValueError(f"y has {n_targets} columns, but each expert has {n_outputs} outputs.")

    def is_valid_target(self, y: AnyArray, exposure: AnyArray, n_outputs: int, axis: int = -1) -> AnyArray:
        """Return whether each value of `y` lies in the support. Runs both traced and in NumPy."""
        return get_namespace(y).isfinite(y)

    def log_prob(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        """Return the log density of `y`, summed over `axis`."""
        raise NotImplementedError

    def compute_log_terms(self, outputs: Array, y: Array, exposure: Array, params: FamilyParams) -> Array:
        """Return a regression's log density for each output."""
        expanded = {name: value[None] for name, value in params.items()}
        return self.log_prob(outputs[None], y[None], exposure[None], expanded, axis=0)

    def compute_mean(self, outputs: Array, exposure: Array, params: FamilyParams, axis: int = -1) -> Array:
        """Return the expected target, shaped like `outputs`; by default the outputs themselves."""
        return outputs

    def apply_link(self, y: AnyArray, exposure: AnyArray) -> AnyArray:
        """Map the targets approximately to the scale of the outputs. Runs both traced and in NumPy."""
        return y

    def init_params(self, residual_std: AnyArray) -> FamilyParams:
        """Return the family's own parameters, given `(n_experts, n_outputs)` spreads on the scale of the outputs.

        Each has that shape or, if the experts share it, `(1, n_outputs)`.
        """
        return {}

    def constrain_params(self, params: FamilyParams) -> FamilyParams:
        """Return the nearest parameters at which `log_prob` is finite and accurate."""
        return params

    def update_params(self, params: FamilyParams, scores: dict[str, tuple], count: Array, gain: Array) -> FamilyParams:
        """Take the M-step for the family's parameters; by default one step of scoring (Berndt et al. 1974).

        Args:
            params: The current values.
            scores: For each, the responsibility-weighted sums of the log density's derivative and of its square.
            count: Each expert's total responsibility, `(n_experts, 1)`.
            gain: The increase of the expected complete log-likelihood from the step in the experts' weights.
        """
        steps = {name: gradient / (information + 1e-30) for name, (gradient, information) in scores.items()}
        return {name: value + jnp.clip(steps[name], -1, 1) for name, value in params.items()}

    def is_collapsed(self, params: FamilyParams, count: AnyArray, n_coefficients: int) -> AnyArray:
        """Return whether an expert with total responsibility `count` has overfitted a few samples."""
        if "log_scale" not in params or params["log_scale"].shape[-2] == 1:
            return False
        xp, is_used, log_scale = get_namespace(params, count), count > 0.5, params["log_scale"]
        widest = xp.where(is_used[..., None], log_scale, -xp.inf).max(-2, keepdims=True)
        log_narrowness = (widest - log_scale).max(-1)
        is_overfitted = (count < n_coefficients + 1) | ((count < 2 * (n_coefficients + 1)) & (log_narrowness > 1))
        return (is_used & (is_overfitted | (log_narrowness > 9))).any(-1) & (is_used.sum(-1) > 1)

    def describe_distribution(self, mean: np.ndarray, exposure: Any, params: FamilyParams) -> tuple[str, tuple]:
        """Return the name and the arguments of the equivalent distribution in `scipy.stats`."""
        raise ValueError(f"Intervals and samples need {type(self).__name__} to define describe_distribution.")


def sum_to_shape(values: Array, leaf: Array) -> Array:
    """Sum `(n_experts, n_outputs)` over the experts if they share the parameter `leaf`."""
    return values if len(leaf) == len(values) else values.sum(0, keepdims=True)


def clip_params(params: FamilyParams, **bounds: tuple[Any, Any]) -> FamilyParams:
    """Clip the named parameters. At a bound the derivative is kept, so that a parameter can leave it."""
    return params | {
        name: jnp.where(params[name] < low, low, jnp.where(params[name] > high, high, params[name]))
        for name, (low, high) in bounds.items()
    }
