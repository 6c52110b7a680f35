"""Users' Flax modules as experts and gates. Flax is imported only when one is used."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
lazy from flax import linen, nnx

from moejax.core.random import RandomSource, draw_key
from moejax.core.tree import PyTree
from moejax.moe.networks import Network


def as_network(module: Any) -> Network:
    """Wrap an NNX or Linen module; return a `Network` unchanged."""
    if isinstance(module, Network):
        return module
    if isinstance(module, linen.Module):
        return LinenNetwork(module)
    if isinstance(module, nnx.Module):
        return NNXNetwork(module)
    raise TypeError(f"An expert or gate must be a moe.MLP, or an instance of an NNX or Linen module; got {module!r}.")


@dataclass(frozen=True)
class _FlaxNetwork(Network):
    """Copies of a module from `(n_samples, n_features)` to `(n_samples, n_outputs)`."""

    module: Any

    def init_copy(self, key: Array, x: Array) -> PyTree:
        raise NotImplementedError

    def apply_copy(self, params: PyTree, x: Array, dropout_key: Array | None) -> Array:
        raise NotImplementedError

    def get_mode_arguments(self, is_training: bool) -> dict[str, bool]:
        """Return the conventional flags for training mode that the module's `__call__` declares."""
        flags = {"train": is_training, "training": is_training, "deterministic": not is_training}
        declared = inspect.signature(type(self.module).__call__).parameters
        return {name: value for name, value in flags.items() if name in declared}

    def init_copies(self, source: RandomSource, n_copies: int, n_features: int, dtype: Any) -> PyTree:
        keys = jax.random.split(draw_key(source), n_copies)
        params = jax.vmap(self.init_copy, (0, None))(keys, jnp.zeros((1, n_features), jnp.float32))
        return jax.tree.map(lambda leaf: leaf.astype(dtype), params)

    def apply_copies(
        self, params: PyTree, x: Array, dropout_key: Array | None = None, reverse_only: bool = False
    ) -> Array:
        n_copies = len(jax.tree.leaves(params)[0])
        keys = None if dropout_key is None else jax.random.split(dropout_key, n_copies)
        outputs = jax.vmap(self.apply_copy, (0, None, 0))(params, x.T, keys)
        return outputs.reshape(n_copies, x.shape[-1], -1).mT

    def count_outputs(self, params: PyTree, n_features: int) -> int:
        x = jax.ShapeDtypeStruct((n_features, 2), jnp.float32)
        return jax.eval_shape(lambda params, x: self.apply_copies(params, x), params, x).shape[1]


def _skip_dropout(call_next: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    is_dropout = isinstance(context.module, linen.Dropout) and context.method_name == "__call__"
    return args[0] if is_dropout else call_next(*args, **kwargs)


def _default_to_active_dropout(call_next: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    is_dropout = isinstance(context.module, linen.Dropout) and context.method_name == "__call__"
    if is_dropout and context.module.deterministic is None and len(args) == 1:
        kwargs = {"deterministic": False} | kwargs
    return call_next(*args, **kwargs)


class LinenNetwork(_FlaxNetwork):
    """Each copy is initialized by the module's own initializers."""

    def init_copy(self, key: Array, x: Array) -> PyTree:
        with linen.intercept_methods(_skip_dropout):
            variables = self.module.init(key, x, **self.get_mode_arguments(False))
        if set(variables) != {"params"}:
            raise ValueError(f"A Linen module must have exactly the collection 'params'; got {sorted(variables)}.")
        return variables["params"]

    def apply_copy(self, params: PyTree, x: Array, dropout_key: Array | None) -> Array:
        is_training = dropout_key is not None
        rngs = {"dropout": dropout_key} if is_training else None
        with linen.intercept_methods(_default_to_active_dropout if is_training else _skip_dropout):
            return self.module.apply({"params": params}, x, rngs=rngs, **self.get_mode_arguments(is_training))


def _join_path(path: tuple) -> str:
    return "/".join(map(str, path))


class NNXNetwork(_FlaxNetwork):
    """An NNX instance keeps no initializers, so each copy redraws every non-constant array at that array's scale."""

    def _split(self) -> tuple[Any, dict[tuple, Any], Any]:
        parts: Any = nnx.split(self.module, nnx.Param, ...)
        graph, params, other_state = parts
        return graph, dict(nnx.to_flat_state(params)), other_state

    def init_copy(self, key: Array, x: Array) -> PyTree:
        params = {}
        for index, (path, variable) in enumerate(self._split()[1].items()):
            value = variable.get_value()
            noise = jax.random.normal(jax.random.fold_in(key, index), value.shape, jnp.float32)
            is_constant = (value.size > 1) & (value.min() == value.max())
            params[_join_path(path)] = jnp.where(is_constant, value, noise * jnp.sqrt((value**2).mean()))
        return params

    def apply_copy(self, params: PyTree, x: Array, dropout_key: Array | None) -> Array:
        graph, variables, other_state = self._split()
        values = {path: variable.replace(params[_join_path(path)]) for path, variable in variables.items()}
        module = nnx.merge(graph, nnx.from_flat_state(values), other_state, copy=True)
        is_training = dropout_key is not None
        module.set_attributes(deterministic=not is_training, use_running_average=True, raise_if_not_found=False)
        for index, (_, node) in enumerate(nnx.iter_graph(module) if is_training else ()):
            if isinstance(node, nnx.RngKey):
                node.set_value(jax.random.fold_in(dropout_key, index))  # type: ignore[arg-type]
        return module(x, **self.get_mode_arguments(is_training))
