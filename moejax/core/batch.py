"""`Batch`, the one input type, and its shape checks."""

from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.core.tree import AnyArray, get_namespace


class Batch(NamedTuple):
    """Samples on the first axis, features on the last. Only `x` is required.

    Attributes:
        x: Features, `(n_samples, n_features)`.
        y: Targets, `(n_samples,)` or `(n_samples, n_targets)`. Class labels are integers from 0.
        sample_weight: `(n_samples,)`; a weight of 3 counts as three copies. A sample of weight 0 is excluded, whatever
            values it holds, so data sets of unequal length can be padded to one shape.
        gate_x: The gate's features, `(n_samples, n_gate_features)`; `None` means `x`. With `group_index`, the gate sees
            each group's weighted mean, and one row for each group is also accepted.
        exposure: The Poisson log offset or the binomial number of trials, `(n_samples,)`.
        group_index: Each sample's group, `(n_samples,)` integers from 0. The samples of a group share one expert.
        group_weight: How many times each group counts, `(n_groups,)`; by default once.

    Example:
        >>> import numpy as np
        >>> Batch(np.zeros((5, 2)), y=np.arange(5)).n_samples
        5
    """

    x: AnyArray
    y: AnyArray = None
    sample_weight: AnyArray = None
    gate_x: AnyArray = None
    exposure: AnyArray = None
    group_index: AnyArray = None
    group_weight: AnyArray = None

    @property
    def n_samples(self) -> int:
        return self.x.shape[0]

    @property
    def n_features(self) -> int:
        return self.x.shape[1]


def as_array(values: Any) -> AnyArray:
    """Convert lists and data frames to NumPy; leave arrays, memory maps, tracers and `None` unchanged."""
    return values if values is None or isinstance(values, jax.Array | np.ndarray) else np.asarray(values)


def check_features(x: Any, n_features: int | None = None, name: str = "x") -> AnyArray:
    """Return `x` as an array, or raise `ValueError` unless its shape is `(n_samples, n_features)`."""
    x = as_array(x)
    if x is None or x.ndim != 2 or n_features not in (None, x.shape[1]):
        expected = "n_features" if n_features is None else n_features
        raise ValueError(f"{name} must have shape (n_samples, {expected}); got {np.shape(x)}.")
    return x


def validate_batch(batch: Batch, n_features: int | None = None) -> Batch:
    """Check the shapes in `batch` and return its canonical form, without reading or copying its values.

    In the canonical form `y` is two-dimensional, `sample_weight` is present, `gate_x` has one row for each sample and
    `group_weight` is present whenever `group_index` is.
    """
    if not isinstance(batch, Batch):
        raise TypeError(f"batch must be a moejax.Batch, such as Batch(x); got {type(batch).__name__}.")
    batch = Batch(*map(as_array, batch))
    n_samples = len(check_features(batch.x, n_features))
    for name in ("sample_weight", "exposure", "group_index"):
        values = getattr(batch, name)
        if values is not None and values.shape != (n_samples,):
            raise ValueError(f"{name} must have shape ({n_samples},), one value for each sample; got {values.shape}.")
    if batch.y is not None:
        if batch.y.ndim not in (1, 2) or len(batch.y) != n_samples:
            raise ValueError(f"y must have shape ({n_samples},) or ({n_samples}, n_targets); got {batch.y.shape}.")
        batch = batch._replace(y=batch.y[:, None] if batch.y.ndim == 1 else batch.y)
    if batch.sample_weight is None:
        batch = batch._replace(sample_weight=np.broadcast_to(np.float32(1), n_samples))
    if batch.gate_x is not None:
        check_features(batch.gate_x, name="gate_x")
    if batch.group_index is not None:
        return _validate_groups(batch)
    if batch.group_weight is not None:
        raise ValueError("group_weight requires group_index.")
    if batch.gate_x is not None and len(batch.gate_x) != n_samples:
        raise ValueError(f"gate_x must have {n_samples} rows, one for each sample; got shape {batch.gate_x.shape}.")
    return batch


def _validate_groups(batch: Batch) -> Batch:
    if batch.group_index.dtype.kind not in "iu":
        raise ValueError(f"group_index must hold integers; got dtype {batch.group_index.dtype}.")
    n_groups = batch.n_samples if batch.gate_x is None else len(batch.gate_x)
    if batch.group_weight is None:
        batch = batch._replace(group_weight=np.ones(n_groups, np.float32))
    if batch.group_weight.ndim != 1:
        raise ValueError(f"group_weight must have shape (n_groups,); got {batch.group_weight.shape}.")
    if n_groups == batch.n_samples:
        return batch
    if n_groups != len(batch.group_weight):
        raise ValueError(f"gate_x has {n_groups} rows, but group_weight has {len(batch.group_weight)} groups.")
    return batch._replace(gate_x=get_namespace(batch).asarray(batch.gate_x)[batch.group_index])


def cast_batch(batch: Batch, dtype: Any) -> Batch:
    """Cast every field of `batch` except `group_index` to the floating-point type `dtype`."""
    xp = get_namespace(batch)
    floats = jax.tree.map(lambda leaf: xp.asarray(leaf, dtype), batch._replace(group_index=None))
    return floats._replace(group_index=None if batch.group_index is None else xp.asarray(batch.group_index, np.int32))


def mask_zero_weight_samples(batch: Batch) -> Batch:
    """Set every value of a zero-weight sample to 0, because an overflow there would make gradients NaN.

    The derivative with respect to such a weight is 0. A negative weight becomes NaN, so that the fit fails.
    """
    xp, weight = get_namespace(batch), batch.sample_weight

    def mask(values: AnyArray) -> AnyArray:
        return xp.where((weight != 0).reshape(-1, *[1] * (values.ndim - 1)), values, 0)

    per_sample = batch._replace(sample_weight=xp.where(weight < 0, xp.nan, weight), group_weight=None)
    return jax.tree.map(mask, per_sample)._replace(group_weight=batch.group_weight)


def prepare_batch(batch: Batch, dtype: Any, n_features: int | None = None) -> Batch:
    """Validate, cast and mask a user's batch, as every public function of a batch does first."""
    return mask_zero_weight_samples(cast_batch(validate_batch(batch, n_features), dtype))
