"""Measuring what section 3 of the paper says of adaptation by back-propagation."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from moejax.core.batch import Batch
from moejax.estimators.gaussian_network import GaussianNetworkClassifier
from moejax.execution.packing import Segments
from moejax.training.backpropagation import DEFAULT_STEPS, backpropagate
from moejax.training.network_prediction import compute_class_scores
from moejax.training.network_state import Layers

type LabelledFrames = tuple[pd.DataFrame, np.ndarray]
ABSENT_CLASS = "nasal"
#: Each perturbation is scaled to raise the squared error by about this fraction.
ERROR_INCREASE = 0.3


def _encode(model: GaussianNetworkClassifier, X: pd.DataFrame, y: np.ndarray) -> Batch:
    return Batch(model.encoding_.encode(X, model.network_.transform.mean.dtype), np.searchsorted(model.classes_, y))


def _descend(model: GaussianNetworkClassifier, layers: Layers, batch: Batch, max_steps: int = DEFAULT_STEPS) -> Layers:
    return backpropagate(
        model.network_.transform, layers, Segments(batch, [batch.n_samples]), np.zeros(1, int), 0.0, max_steps
    )[0]


def _get_weights(layers: Layers, name: str) -> np.ndarray:
    return layers.nodes.means if name == "hidden" else np.asarray(layers.readout)


def _add_to_weights(layers: Layers, name: str, noise: np.ndarray) -> Layers:
    weights = _get_weights(layers, name) + noise
    return (
        layers._replace(nodes=layers.nodes._replace(means=weights))
        if name == "hidden"
        else layers._replace(readout=weights)
    )


def _measure_absent_class(
    model: GaussianNetworkClassifier, adaptation: LabelledFrames, test: LabelledFrames
) -> Iterator[tuple]:
    claim = f"a class that adaptation lacks is switched off ({ABSENT_CLASS} recall, %)"
    X, y = (values[adaptation[1] != ABSENT_CLASS] for values in adaptation)
    absent_X, absent_y = (values[test[1] == ABSENT_CLASS] for values in test)
    if len(absent_X) == 0:
        return
    for method in ("none", "ml", "backprop", "backprop-volume"):
        adapted = model if method == "none" else model.adapt(X, y, method=method)
        yield claim, method, 100 * np.mean(adapted.predict(absent_X) == ABSENT_CLASS)
    layers = _descend(model, model.network_.layers, _encode(model, X, y), 20 * DEFAULT_STEPS)
    labels = compute_class_scores(model.network_, layers, _encode(model, absent_X, absent_y).x, as_labels=True)
    yield claim, "backprop, 20 times as long", 100 * np.mean(model.classes_[labels] == ABSENT_CLASS)


def _measure_speeds(
    model: GaussianNetworkClassifier, training: LabelledFrames, adaptation: LabelledFrames
) -> Iterator[tuple]:
    initial = model.network_.layers
    adapted = _descend(model, initial, _encode(model, *adaptation))
    for name in ("hidden", "output"):
        change = np.linalg.norm(_get_weights(adapted, name) - _get_weights(initial, name))
        yield (
            "hidden weights move more slowly (change, % of their length)",
            name,
            100 * change / np.linalg.norm(_get_weights(initial, name)),
        )

    batch = _encode(model, *training)
    x, targets = batch.x[::5], np.eye(len(model.classes_))[batch.y[::5]]

    def compute_error(layers: Layers) -> float:
        return np.mean((compute_class_scores(model.network_, layers, x) - targets) ** 2)

    initial_error = compute_error(initial)
    for name in ("hidden", "output"):
        weights = _get_weights(initial, name)
        noise = np.random.default_rng(0).standard_normal(weights.shape, weights.dtype)
        candidates = (_add_to_weights(initial, name, float(scale) * noise) for scale in np.geomspace(1e-3, 10, 60))
        perturbed = next(
            layers for layers in candidates if compute_error(layers) > (1 + ERROR_INCREASE) * initial_error
        )
        recovered = compute_error(perturbed) - compute_error(_descend(model, perturbed, batch))
        yield (
            "hidden weights recover more slowly (% of the damage undone)",
            name,
            100 * recovered / (compute_error(perturbed) - initial_error),
        )


def measure_claims(
    model: GaussianNetworkClassifier, training: LabelledFrames, adaptation: LabelledFrames, test: LabelledFrames
) -> pd.DataFrame:
    """Return a row for each measurement that bears on a claim."""
    rows = [*_measure_absent_class(model, adaptation, test), *_measure_speeds(model, training, adaptation)]
    return pd.DataFrame(rows, columns=["claim", "case", "measured"])
