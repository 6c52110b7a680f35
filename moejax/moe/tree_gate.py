"""A tree of softmax gates. A flat gate is a tree of one level."""

import math
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import mul

import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.numerics import logsumexp
from moejax.core.tree import PyTree
from moejax.moe.networks import MLP


def count_level_nodes(branching: tuple[int, ...]) -> list[int]:
    return list(accumulate(branching, mul))


def get_first_siblings(branching: tuple[int, ...]) -> np.ndarray:
    """Return the index of each node's first sibling. The nodes below the root are numbered level by level."""
    sizes = count_level_nodes(branching)
    positions = np.concatenate([np.arange(size) % width for size, width in zip(sizes, branching, strict=True)])
    return np.arange(sum(sizes)) - positions


def normalize_siblings(branching: tuple[int, ...], logits: Array) -> list[Array]:
    """Return each level's log probabilities given the parent, `(n_parents, n_children, n)`, from `(n_nodes, n)`."""
    levels = jnp.split(logits, np.cumsum(count_level_nodes(branching))[:-1])
    levels = [level.reshape(-1, width, level.shape[-1]) for level, width in zip(levels, branching, strict=True)]
    return [level - logsumexp(level, 1)[:, None] for level in levels]


@dataclass(frozen=True)
class TreeGate(MLP):
    """An `MLP` with a logit for each node, whose outputs are the log probabilities of the paths to the leaves.

    References:
        Jordan and Jacobs (1994).
    """

    branching: tuple[int, ...] = field(kw_only=True)

    def apply_copies(
        self, params: PyTree, x: Array, dropout_key: Array | None = None, reverse_only: bool = False
    ) -> Array:
        log_paths = jnp.zeros((1, x.shape[-1]), x.dtype)
        for level in normalize_siblings(self.branching, self.compute_logits(params, x, dropout_key, reverse_only)):
            log_paths = (log_paths[:, None] + level).reshape(-1, x.shape[-1])
        return log_paths[None]

    def compute_logits(
        self, params: PyTree, x: Array, dropout_key: Array | None = None, reverse_only: bool = False
    ) -> Array:
        return super().apply_copies(params, x, dropout_key, reverse_only)[0]

    def count_outputs(self, params: PyTree, n_features: int) -> int:
        super().count_outputs(params, n_features)
        return math.prod(self.branching)


def create_tree_gate(branching: tuple[int, ...], template: MLP) -> TreeGate:
    """Return a tree whose logits come from a network like `template`."""
    if not branching or not all(isinstance(width, int) and width > 1 for width in branching):
        raise ValueError(f"Each level of n_experts must be an integer of at least 2; got {branching}.")
    settings = vars(replace(template, n_outputs=sum(count_level_nodes(branching))))
    settings |= {"branching": branching}
    return TreeGate(**settings)
