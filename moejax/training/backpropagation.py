"""Adapting all of a network's weights by stochastic gradient descent."""

from functools import cache
from typing import Any

import numpy as np
lazy import optax

from moejax.core.tree import PyTree, tree_repeat, tree_take
from moejax.execution.packing import Segments
from moejax.execution.solving import solve_many
from moejax.gaussian_network.readout import BackpropagatedNetwork
from moejax.gaussian_network.transform import FeatureTransform
from moejax.optimize.optax_solver import OptaxSolver
from moejax.training.network_state import Layers, choose_node_kernel

DEFAULT_STEPS, BATCH_SIZE = 200, 256


@cache
def _create_optimizer(n_features: int) -> Any:
    # The curvature of the error can be as large as the number of standardized inputs.
    return optax.sgd(min(0.05, 2 / n_features))


def backpropagate(
    transform: FeatureTransform,
    layers: Layers,
    speakers: Segments,
    speaker_index: np.ndarray,
    volume_penalty: Any = 0.0,
    max_steps: int = DEFAULT_STEPS,
) -> list[Layers]:
    """Descend from `layers` once for each entry of `speaker_index`, on that speaker's raw features and classes."""
    nodes, n_runs = layers.nodes, len(speaker_index)
    model = BackpropagatedNetwork(transform, nodes.weights, choose_node_kernel(nodes))
    # With a total weight of 1, the penalty counts once for each sample.
    solver = OptaxSolver(
        _create_optimizer(len(transform.mean)),
        tree_repeat(model, n_runs),
        penalty=volume_penalty,
        max_steps=max_steps,
        batch_size=BATCH_SIZE,
        total_weight=1.0,
    )
    params: PyTree = tree_repeat(
        {"means": nodes.means, "whitening": nodes.whitening, "readout": layers.readout}, n_runs
    )
    params = solve_many(
        solver, params, speakers, batch_index=speaker_index, history_length=0, label="back-propagating"
    ).params
    return [Layers(model.get_nodes(tree_take(params, run)), params["readout"][run]) for run in range(n_runs)]
