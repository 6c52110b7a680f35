"""`GaussianNetworkClassifier`: Bijl and Fallside's network, for frames and formant tables alike."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin

from moejax.core.batch import Batch
from moejax.core.tree import tree_take
from moejax.data.limits import check_limit
from moejax.data.names import describe_unknown_name
from moejax.estimators import columns, validation
from moejax.estimators.encoding import Encoding, choose_table_dtype
from moejax.estimators.labels import check_labels, find_label_indices, index_labels
from moejax.estimators.network_sequences import SequenceMethods, find_first_frames
from moejax.estimators.network_tokens import TokenMethods
from moejax.estimators.sklearn_private import NON_NEGATIVE_REAL, POSITIVE_INTEGER, StrOptions
from moejax.training import network_prediction
from moejax.training.decoder_adaptation import adapt_decoder
from moejax.training.decoder_fitting import fit_decoder
from moejax.training.decoder_state import STATES_PER_UNIT, Utterances
from moejax.training.decoding import Constraints
from moejax.training.gmm_batching import PendingFit, run_fits
from moejax.training.network_adaptation import DEFAULT_STRENGTHS, AdaptationConfig, adapt_network
from moejax.training.network_fitting import (
    MAX_OPTIONAL_READOUT_NODES,
    TrainingData,
    fit_network,
)
from moejax.training.network_missing import has_missing

#: With more units than this, such as HTK's triphones, the transitions between states would outgrow the data.
MAX_DECODER_UNITS = 300


class GaussianNetworkClassifier(ClassifierMixin, TokenMethods, SequenceMethods):
    """A classifier with Gaussian hidden nodes, which adapts to a new speaker by moving them.

    A missing value in X is marginalized. Fitted to the frames of recordings, it also decodes and aligns phones.

    Args:
        n_components: Gaussians for each unit; a rare unit gets fewer.
        group_column: The speaker's column. With it the model learns how speakers differ, and keeps an
            adaptation for each; without it, all the rows given to `adapt` are one speaker's.
        gaussian_columns: The columns that the Gaussians model. The outputs see all, context included.
        dimensions: With more columns than this, the Gaussians model their best discriminants.
        covariance_prior: The weight, in rows, with which each covariance is shrunk towards the pooled one;
            by default `4 + dimensions^2 / 8`.
        log_columns: Whether positive columns are modeled in logs where that fits as well.
        readout: `"least_squares"`, `"bayes"`, or `"auto"`: least squares if there are units or context.
        adapt_in_training: `"ml"`, `"map"`, `"mllr"` or `"fmllr"`: that method gets its own output weights, solved after
            adapting to each training speaker.
        calibrate: Whether a second, smaller fit calibrates the probabilities on held-out rows.
        decoder: Whether a fit to the frames of utterances, with up to 300 units, also trains the decoder.
        n_init: The number of initializations for each unit's Gaussians.
        max_iter: The maximum number of EM iterations.
        tol: EM stops when the mean log-likelihood changes by less.
        random_state: Seeds the initializations.
        dtype: float32 or float64; by default the narrowest that holds every column.

    Attributes:
        classes_: The classes.
        units_: The finer labels, or the classes.
        voices_: The adaptation of each speaker that has one.
    """

    _parameter_constraints: ClassVar[dict] = {
        "n_components": [POSITIVE_INTEGER],
        "dimensions": [POSITIVE_INTEGER],
        "covariance_prior": [NON_NEGATIVE_REAL, None],
        "log_columns": ["boolean"],
        "readout": [StrOptions({"auto", "least_squares", "bayes"})],
        "adapt_in_training": [StrOptions({"ml", "map", "mllr", "fmllr"}), None],
        "decoder": ["boolean"],
        "calibrate": ["boolean"],
        "n_init": [POSITIVE_INTEGER],
        "max_iter": [POSITIVE_INTEGER],
        "tol": [NON_NEGATIVE_REAL],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        n_components: int = 3,
        group_column: Any = None,
        *,
        gaussian_columns: Any = None,
        dimensions: int = 40,
        covariance_prior: float | None = None,
        log_columns: bool = True,
        readout: str = "auto",
        adapt_in_training: str | None = None,
        calibrate: bool = True,
        decoder: bool = True,
        n_init: int = 1,
        max_iter: int = 100,
        tol: float = 1e-3,
        random_state: Any = None,
        dtype: Any = None,
    ) -> None:
        self.n_components = n_components
        self.group_column = group_column
        self.gaussian_columns = gaussian_columns
        self.dimensions = dimensions
        self.covariance_prior = covariance_prior
        self.log_columns = log_columns
        self.readout = readout
        self.adapt_in_training = adapt_in_training
        self.calibrate = calibrate
        self.decoder = decoder
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.dtype = dtype

    def fit(self, X: Any, y: Any, sample_weight: Any = None, units: Any = None, utterances: Any = None) -> Self:
        """Train.

        Args:
            X: The rows.
            y: Their classes.
            sample_weight: A row of weight 3 counts as three copies. The decoder ignores any positive weight.
            units: Labels finer than `y`, such as phones, each of which gets its own Gaussians.
            utterances: Each row's utterance, if the rows are frames in order. `speech.load_frames` marks its own.
        """
        self._fit_together([(self, X, y, sample_weight, units, utterances)])
        return self

    @staticmethod
    def _fit_together(jobs: Sequence[tuple]) -> None:
        """Fit each `(estimator, X, y, sample_weight, units)`, with the Gaussians of all in one batch."""
        run_fits([estimator._start_fit(*data) for estimator, *data in jobs])

    def _start_fit(self, X: Any, y: Any, sample_weight: Any, units: Any, utterances: Any = None) -> PendingFit[None]:
        self._validate_params()
        seeds, table = validation.get_init_seeds(self), columns.check_table(self, X, reset=True)
        weight, y = validation.check_sample_weight(sample_weight, len(table)), check_labels(y, len(table))
        units = y if units is None else check_labels(units, len(table), "units")
        if not weight.all():
            table = columns.select_rows(table, weight > 0)
            utterances = None if utterances is None else np.asarray(utterances)
            y, units, utterances, weight = tree_take((y, units, utterances, weight), weight > 0)
        self.classes_, class_index = index_labels(y)
        self.units_, unit_index = index_labels(units)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class; a classifier needs at least two.")

        self.encoding_ = Encoding.fit(table, columns.find_feature_columns(table, None, [self.group_column]))
        modeled_columns = columns.find_feature_columns(table, self.gaussian_columns, [self.group_column])
        modeled_features = np.flatnonzero(
            np.isin(np.repeat(self.encoding_.positions, self.encoding_.get_widths()), modeled_columns)
        )
        if len(modeled_features) == 0:
            raise ValueError("The Gaussians have no column to model.")
        check_limit("columns of a Gaussian with a full covariance", len(modeled_features))
        dtype, groups = (
            choose_table_dtype(self.dtype, table, self.encoding_),
            columns.get_groups(table, self.group_column),
        )
        speaker_index = None if groups is None else pd.factorize(groups)[0]
        x = self.encoding_.encode(table, dtype, allow_nan=True)
        if has_missing(x) and (is_empty := np.isnan(x).all(0)).any():
            raise ValueError(f"Column {self.encoding_.get_feature_names(table.columns)[is_empty.argmax()]!r} is empty.")
        is_first = find_first_frames(table, x, groups, utterances) if self.decoder else None
        data = TrainingData(x, weight, class_index, unit_index, speaker_index)
        network = yield from fit_network(self._get_config(), data, len(self.classes_), modeled_features, seeds, dtype)
        decoder = None
        if is_first is not None and len(self.units_) <= MAX_DECODER_UNITS and not has_missing(x):
            frames = Utterances(x, is_first, 0 * unit_index if speaker_index is None else speaker_index)
            decoder = fit_decoder(frames, unit_index, int(seeds[0]))
        self.network_, self.decoder_, self.n_iter_, self.voices_ = network, decoder, network.n_iterations, {}

    def adapt(
        self,
        X: Any,
        y: Any = None,
        units: Any = None,
        method: str = "auto",
        *,
        strength: float | None = None,
        online: bool = False,
        update: Sequence[str] = ("means",),
        classes: Any = None,
        utterances: Any = None,
    ) -> Self:
        """Return a new estimator, adapted to each speaker in `X`. This one stays unchanged.

        Under `"auto"` and `"eigenvoices"`, a speaker's unlabelled rows are left out, with a warning, if their mix of
        classes is unlike the training data's. A model with a decoder instead decodes unlabelled utterances, and
        adapts to those labels. The decoder itself always adapts by fMLLR and MAP.

        Args:
            X: The speakers' rows.
            y: Their classes, where known. `None` or NaN marks an unlabelled row.
            units: Their finer labels, where known. These say more than `y`.
            method: `"auto"`, `"ml"` (the paper's), `"map"`, `"mllr"`, `"mllr-classes"` (with regression classes),
                `"fmllr"`, `"eigenvoices"`, `"backprop"` or `"backprop-volume"`. The last two use only complete,
                labelled rows.
            strength: The least number of frames for `"ml"` (20), tau for `"map"` (10), the prior in rows for
                the MLLR methods and `"auto"` (30), or the penalty on volume (0.02).
            online: Whether these rows add to those of the speaker's last adaptation, or replace them.
            update: Which of `"means"`, `"covariances"` and `"weights"` `"ml"` and `"map"` re-estimate.
            classes: The classes that occur among the unlabelled rows, if not all do.
            utterances: Each row's utterance, as for `fit`.
        """
        options = {"online": online, "update": update, "classes": classes, "utterances": utterances}
        return self.adapt_each(X, y, units, method, [strength], **options)[0]

    def adapt_each(
        self,
        X: Any,
        y: Any,
        units: Any,
        method: str,
        strengths: Sequence[float | None],
        *,
        online: bool = False,
        update: Sequence[str] = ("means",),
        classes: Any = None,
        utterances: Any = None,
    ) -> list[Self]:
        """Call `adapt` with each of several strengths, as one batch."""
        x, groups = self._encode(X)
        labels, config = self._configure_adaptation(len(x), y, units, method, strengths, update, classes)
        decoders = {name: model.decoder for name, model in self.voices_.items() if online}
        is_first = None if self.decoder_ is None or has_missing(x) else find_first_frames(X, x, groups, utterances)
        if is_first is not None:
            speaker_index, speakers = pd.factorize(groups)
            frames, state_labels = Utterances(x, is_first, speaker_index), config.unit_labels.repeat(STATES_PER_UNIT)
            adapted, states = adapt_decoder(
                self._get_decoder(), frames, Constraints(labels, state_labels), list(map(decoders.get, speakers))
            )
            decoders, decoded_units = dict(zip(speakers, adapted, strict=True)), states // STATES_PER_UNIT
            if (labels < 0).any() and not method.startswith("backprop"):
                labels, config = decoded_units, config._replace(unit_labels=np.arange(len(self.units_)))
        if method.startswith("backprop"):
            x, groups, labels = tree_take((x, groups, labels), (labels >= 0) & ~np.isnan(x).any(1))
        speaker_index, speakers = pd.factorize(groups)
        previous = [self._get_previous_statistics(speaker, config) if online else None for speaker in speakers]
        batch = Batch(x, labels, np.ones(len(x), x.dtype))
        speaker_models = adapt_network(self.network_, config, batch, speaker_index, previous)
        if skipped := [
            name for name, models in zip(speakers, speaker_models, strict=True) if models[0].layers is config.unadapted
        ]:
            warnings.warn(
                f"{len(skipped)} of {len(speakers)} speakers stay unadapted, "
                "because the classes of their unlabelled rows "
                "seem to occur in other proportions than in training. Name the classes that occur, or label some rows.",
                stacklevel=3,
            )
        estimators = [copy.copy(self) for _ in strengths]
        for estimator, models in zip(estimators, zip(*speaker_models, strict=True), strict=True):
            pairs = zip(speakers, models, strict=True)
            estimator.voices_ = self.voices_ | {
                name: model._replace(decoder=decoders.get(name)) for name, model in pairs
            }
        return estimators

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's probability. A speaker that the model is not adapted to gets the unadapted network."""
        return self._apply_by_speaker(X, network_prediction.predict_probabilities)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest class. For frames, `decode` and `decode_proba` also use their neighbors."""
        class_index = self._apply_by_speaker(X, network_prediction.predict_labels)
        return self.classes_[class_index]

    def _encode_labels(self, n_samples: int, y: Any, units: Any, needs_classes: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return a label for each row, -1 where none is known, and the label under which each unit's rows come."""
        unit_classes = self.network_.unit_classes.labels
        if y is not None:
            class_index = find_label_indices(check_labels(y, n_samples, allow_missing=True), self.classes_, "y")
            if units is None or needs_classes:
                return class_index, unit_classes
        if units is None:
            return np.full(n_samples, -1, np.int32), unit_classes
        unit_index = find_label_indices(
            check_labels(units, n_samples, "units", allow_missing=True), self.units_, "units"
        )
        if needs_classes:
            return np.where(unit_index < 0, -1, unit_classes[unit_index]), unit_classes
        return unit_index, np.arange(len(self.units_))

    def _configure_adaptation(
        self,
        n_samples: int,
        y: Any,
        units: Any,
        method: str,
        strengths: Sequence[float | None],
        update: Any,
        classes: Any,
    ) -> tuple[np.ndarray, AdaptationConfig]:
        """Validate the arguments of `adapt`. Return each row's label, and the configuration."""
        network, update = self.network_, (update,) if isinstance(update, str) else tuple(update)
        if method not in DEFAULT_STRENGTHS:
            raise ValueError(describe_unknown_name("method", method, DEFAULT_STRENGTHS))
        if method == "eigenvoices" and not network.population.prior.basis.any():
            raise ValueError("Eigenvoices need a model fitted to three or more speakers.")
        if update != ("means",) and method not in ("ml", "map"):
            raise ValueError(f"update={update} requires method='ml' or 'map'; got method={method!r}.")
        values = np.array([DEFAULT_STRENGTHS[method] if value is None else value for value in strengths], float)
        if not (values >= 0).all():
            raise ValueError(f"A strength cannot be negative or NaN; got {values.tolist()}.")
        is_backpropagation = method.startswith("backprop")
        labels, unit_labels = self._encode_labels(n_samples, y, units, needs_classes=is_backpropagation)
        if is_backpropagation and (labels < 0).all():
            raise ValueError("Back-propagation needs labels.")
        if is_backpropagation and network.layers.readout is None:
            raise ValueError(
                f"Back-propagation needs output weights: beyond {MAX_OPTIONAL_READOUT_NODES} nodes, "
                "fit with readout='least_squares'."
            )
        if classes is not None:
            present = find_label_indices(np.array(list(classes), object), self.classes_, "classes")
            is_present = np.isin(network.unit_classes.labels, present) | np.isin(unit_labels, labels[labels >= 0])
            if not is_present.any():
                raise ValueError("classes must name at least one class.")
            unit_labels = np.where(is_present, unit_labels, -1)
        unadapted = self._get_unadapted_layers()
        is_matched = method == self.adapt_in_training and network.matched_readout is not None
        readout = network.matched_readout if is_matched else unadapted.readout
        return labels, AdaptationConfig(method, values, update, unit_labels, unadapted, readout)

    def _get_previous_statistics(self, speaker: str, config: AdaptationConfig) -> Any:
        if (previous := self.voices_.get(speaker)) is None:
            return None
        if previous.method != config.method:
            raise ValueError(
                f"online=True requires method={previous.method!r}, which was last used for speaker {speaker!r}; "
                f"got method={config.method!r}."
            )
        if previous.statistics is None:
            raise ValueError("online=True adds sufficient statistics, which back-propagation does not have.")
        if (previous.statistics.second_moment is not None) != (
            "covariances" in config.update or config.method == "fmllr"
        ):
            raise ValueError(f"online=True cannot start or stop updating covariances for speaker {speaker!r}.")
        return previous.statistics
