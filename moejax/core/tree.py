"""Pytree dataclasses, and array operations applied to whole pytrees."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

type PyTree = Any
#: A JAX array or tracer in the pure packages, a NumPy array on the host.
type AnyArray = Any
#: A numeric hyperparameter: a Python number, or an array with one value for each run.
type Scalar = Any


def static_field(*, default: Any = dataclasses.MISSING, kw_only: bool | None = None) -> Any:
    """Declare a dataclass field as part of the pytree structure. Each distinct value is compiled separately."""
    options: dict[str, Any] = {} if kw_only is None else {"kw_only": kw_only}
    return dataclasses.field(default=default, metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static_field))
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are pytree children, except those declared with `static_field`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def get_namespace(*trees: PyTree) -> ModuleType:
    """Return `jax.numpy` if any leaf is a JAX array or tracer, and `numpy` otherwise.

    Code that runs once per fit is written against this namespace, so that it can be traced and can also run on the
    host without being compiled.
    """
    return jnp if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(trees)) else np


def get_float_dtype(tree: PyTree) -> np.dtype:
    """Return float64 if any leaf of `tree` is a float64 array, and float32 otherwise."""
    is_double = any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(tree))
    return np.dtype(np.float64 if is_double else np.float32)


def tree_where(condition: AnyArray, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Apply `jnp.where` to each pair of leaves. The axes of `condition` are the leading axes of the leaves."""

    def select(true_leaf: Array, false_leaf: Array) -> Array:
        new_axes = tuple(range(jnp.ndim(condition), jnp.ndim(true_leaf)))
        return jnp.where(jnp.expand_dims(condition, new_axes), true_leaf, false_leaf)

    return jax.tree.map(select, if_true, if_false)


def tree_take(tree: PyTree, index: Any) -> PyTree:
    """Index every leaf along its leading axis."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def tree_put(tree: PyTree, index: Any, values: PyTree) -> None:
    """Assign `values` in place along the leading axis of every NumPy leaf."""
    for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        leaf[index] = value


def tree_stack(trees: Sequence[PyTree]) -> PyTree:
    """Stack pytrees of equal structure along a new leading axis, as NumPy arrays."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def tree_concatenate(trees: Sequence[PyTree]) -> PyTree:
    """Concatenate pytrees of equal structure along their leading axis, as NumPy arrays."""
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def tree_repeat(tree: PyTree, count: int) -> PyTree:
    """Give every leaf a leading axis of length `count`, as read-only NumPy views."""
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *np.shape(leaf))), tree)


def get_leading_size(tree: PyTree) -> int:
    """Return the length of the leading axis of the first leaf."""
    return jax.tree.leaves(tree)[0].shape[0]


def count_parameters(params: PyTree) -> int:
    """Return the number of scalars in `params`."""
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def count_bytes(tree: PyTree) -> int:
    """Return the total size of a pytree of arrays or `jax.ShapeDtypeStruct`s."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
