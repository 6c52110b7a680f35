"""A linear mixture's parameters in the user's units."""

from typing import Any

import jax
import numpy as np
lazy import scipy.special

from moejax.core.tree import count_parameters
from moejax.moe.family import FamilyParams
from moejax.moe.model import MixtureOfExperts, MoEParams
from moejax.moe.networks import MLP
from moejax.moe.tree_gate import get_first_siblings
from moejax.training.standardization import Scaling

#: `"expert"`, `"gate"` and each of the family's parameters, such as `"sigma"`: `(n_experts, n_outputs, n_terms)` with
#: the intercept first. The gate has a row for each node of its tree, and a parameter that is shared has only one.
type Coefficients = dict[str, np.ndarray]


def get_natural_name(name: str) -> str:
    return "sigma" if name == "log_scale" else name.removeprefix("log_").removeprefix("logit_")


def get_link(name: str) -> tuple[Any, Any]:
    """Return the function from a family's parameter to its natural scale, and the inverse."""
    if name.startswith("logit_"):
        return scipy.special.expit, scipy.special.logit
    return (np.exp, np.log) if name.startswith("log_") else (np.positive, np.positive)


def convert_family_params(params: FamilyParams, scaling: Scaling) -> dict[str, np.ndarray]:
    """Return each on its natural scale, under its natural name. Only `log_scale` has the target's units."""
    return {
        get_natural_name(name): get_link(name)[0](values) * (scaling.y.std if name == "log_scale" else 1)
        for name, values in params.items()
    }


def compute_coefficients(model: MixtureOfExperts, params: MoEParams, scaling: Scaling) -> Coefficients:
    """A gate's logits are relative to their first sibling's, and a classifier's to its first class's."""
    params = jax.tree.map(lambda leaf: leaf.astype(float), params)
    experts = scaling.x.unscale_coefficients(model.get_coefficients(params)) * scaling.y.std[:, None]
    experts[..., 0] += scaling.y.mean
    coefficients = {"expert": experts if model.family.is_regression else experts - experts[:, :1]}
    coefficients |= {
        name: values[..., None] for name, values in convert_family_params(params["family"], scaling).items()
    }
    if "gate" in params:
        gate = scaling.gate_x.unscale_coefficients(model.gate_network.get_output_weights(params["gate"]))[0]
        coefficients["gate"] = (gate - gate[get_first_siblings(model.branching)])[:, None]
    return coefficients


def count_free_parameters(model: MixtureOfExperts, params: MoEParams) -> int:
    """Adding one value to all the logits of a softmax changes nothing, so one logit's weights are not free."""
    n_tied = 0
    if isinstance(model.gate_network, MLP) and model.n_experts > 1:
        n_softmaxes = len(np.unique(get_first_siblings(model.branching)))
        n_tied += n_softmaxes * model.gate_network.get_output_weights(params["gate"]).shape[-1]
    if isinstance(model.expert, MLP) and not model.family.is_regression:
        n_tied += model.expert.get_output_weights(params["experts"])[:, 0].size + model.n_shared_features
    return count_parameters(params) - n_tied
