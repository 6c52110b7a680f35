"""A user's own start for a mixture of linear regressions: a partition of the rows, or coefficients."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from moejax.moe.initialization import init_from_responsibilities
from moejax.moe.model import MoEParams
from moejax.training.moe_coefficients import get_link, get_natural_name
from moejax.training.moe_fitting import Problem
from moejax.training.standardization import Scaling


def _check_responsibilities(start: Any, n_samples: int, n_experts: int) -> np.ndarray:
    start = np.asarray(start)
    if start.shape == (n_samples,) and np.isin(start, range(n_experts)).all():
        return np.eye(n_experts)[start.astype(int)]
    if start.shape == (n_samples, n_experts) and (start >= 0).all() and np.allclose(start.sum(1), 1, atol=1e-3):
        return start.astype(float)
    raise ValueError(
        f"start must give each of {n_samples} rows an expert from 0 to {n_experts - 1}, or {n_experts} "
        f"responsibilities that sum to 1; got shape {start.shape}."
    )


def _reshape_start(start: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(start.get(name, ()), float)
    if values.size != np.prod(shape) or not np.isfinite(values).all():
        raise ValueError(f"start[{name!r}] must hold {' x '.join(map(str, shape))} finite values; got {values.shape}.")
    return values.reshape(shape)


def _convert_coefficients(start: Mapping[str, Any], problem: Problem, scaling: Scaling) -> MoEParams:
    """Return the given experts behind a uniform gate."""
    model, batch, feature_map = problem.solver.model, problem.batch, scaling.x
    params = init_from_responsibilities(model, batch, np.full((batch.n_samples, model.n_experts), 1 / model.n_experts))
    family_names = {get_natural_name(name): name for name in params["family"]}
    if unknown := sorted(set(start) - {"intercept", "coef", *family_names}):
        raise ValueError(f"start has {unknown[0]!r}, but this model takes {['intercept', 'coef', *family_names]}.")
    (mean, std), shape = feature_map.standardizer, (model.n_experts, batch.y.shape[1])
    slopes = _reshape_start(start, "coef", (*shape, len(mean)))
    intercepts = _reshape_start(start, "intercept", shape) + slopes @ mean - scaling.y.mean
    slopes = (slopes * std)[..., feature_map.indices]
    slopes = slopes if feature_map.whitening is None else slopes @ np.linalg.inv(feature_map.whitening).T
    params |= model.split_coefficients(np.concatenate([intercepts[..., None], slopes], 2) / scaling.y.std[:, None])
    for natural_name in family_names.keys() & start.keys():
        name, values = family_names[natural_name], _reshape_start(start, natural_name, shape)
        with np.errstate(all="ignore"):
            linked = get_link(name)[1](values / (scaling.y.std if name == "log_scale" else 1))
        if not np.isfinite(linked).all():
            raise ValueError(f"start[{natural_name!r}] is out of range: {values.ravel().tolist()}.")
        params["family"][name] = linked[: len(params["family"][name])]
    return params


def create_initial_params(start: Any, problem: Problem, scaling: Scaling, is_used: np.ndarray) -> MoEParams:
    """Convert the argument `start` of `fit`. `is_used` marks the user's rows that are in `problem`."""
    model = problem.solver.model
    if isinstance(start, Mapping):
        params = _convert_coefficients(start, problem, scaling)
    else:
        responsibilities = _check_responsibilities(start, len(is_used), model.n_experts)[is_used]
        params = init_from_responsibilities(model, problem.batch, responsibilities)
    return jax.tree.map(lambda leaf: leaf.astype(problem.dtype), params)
