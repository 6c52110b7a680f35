"""What every use of a fitted `GaussianNetworkClassifier` shares: encoding rows, and finding each one's speaker."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from moejax.estimators import columns
from moejax.estimators.encoding import Encoding
from moejax.execution.runtime import map_in_threads
from moejax.training.network_fitting import NetworkConfig, uses_readout
from moejax.training.network_state import FittedNetwork, Layers, SpeakerModel


class NetworkEstimator(BaseEstimator):
    """The fitted state of `GaussianNetworkClassifier`, which documents it."""

    group_column: Any
    classes_: np.ndarray
    units_: np.ndarray
    encoding_: Encoding
    network_: FittedNetwork
    voices_: dict[str, SpeakerModel]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _get_config(self) -> NetworkConfig:
        return NetworkConfig(*(getattr(self, field.name) for field in fields(NetworkConfig)))

    def _get_unadapted_layers(self) -> Layers:
        network = self.network_
        is_least_squares = uses_readout(self._get_config(), network.transform, network.unit_classes)
        return network.layers if is_least_squares else network.layers._replace(readout=None)

    def _encode(self, X: Any, adapted_groups: Any = (), allow_nan: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the features, and each row's speaker."""
        check_is_fitted(self)
        table = columns.check_table(self, X, reset=False, adapted_groups=adapted_groups)
        group_index, names = columns.factorize_groups(table, self.group_column)
        return self.encoding_.encode(table, self.network_.transform.mean.dtype, allow_nan), names[group_index]

    def _apply_by_speaker(self, X: Any, function: Callable[[FittedNetwork, Layers, np.ndarray], np.ndarray]) -> Any:
        """Return `function(network, layers, x)` for every row, under the layers of its speaker."""
        x, groups = self._encode(X, getattr(self, "voices_", ()))
        if not self.voices_:
            return function(self.network_, self._get_unadapted_layers(), x)
        # The last entry serves the speakers that the model is not adapted to.
        layers = [*(model.layers for model in self.voices_.values()), self._get_unadapted_layers()]
        layer_index = pd.Index(list(self.voices_)).get_indexer(groups)
        row_sets = list(pd.Series(layer_index).groupby(layer_index).indices.values())
        parts = map_in_threads(lambda rows: function(self.network_, layers[layer_index[rows[0]]], x[rows]), row_sets)
        return np.concatenate(parts)[np.argsort(np.concatenate(row_sets))]
