"""The names in a model file, and the Python objects that they stand for.

The left-hand names are the format. Renaming code changes only the right-hand ones; changing a left-hand name needs a
new `VERSION` and a migration.
"""

from typing import Any, NamedTuple

from moejax.adaptation.method import SpeakerSummary
from moejax.adaptation.prior import SpeakerPrior
from moejax.adaptation.statistics import SpeakerStatistics
from moejax.core.standardizer import Standardizer
from moejax.estimators.encoding import Encoding
from moejax.estimators.expert_classifier import MixtureOfExpertsClassifier
from moejax.estimators.expert_regressor import MixtureOfExpertsRegressor
from moejax.estimators.formulas import Design
from moejax.estimators.gaussian_mixture import GaussianMixture
from moejax.estimators.gaussian_network import GaussianNetworkClassifier
from moejax.estimators.normalizer import SpeakerNormaliser
from moejax.gaussian_network.hybrid import AcousticModel
from moejax.gaussian_network.transform import FeatureTransform
from moejax.gmm.distribution import GMMParams
from moejax.hmm.model import HMM, Durations
from moejax.training.decoder_state import Decoder, DecoderAdaptation
from moejax.training.network_state import FittedNetwork, Layers, SpeakerModel, UnitClasses
from moejax.training.speaker_population import SpeakerPopulation
from moejax.training.standardization import FeatureMap, Scaling

VERSION = 2


class Schema(NamedTuple):
    """A Python class, and the attribute that each stored name stands for."""

    python_class: Any
    attributes: dict[str, str]


def _define(python_class: Any, stored_names: str, suffix: str = "", **renamed: str) -> Schema:
    """Each of `stored_names` stands for the attribute of that name plus `suffix`, unless `renamed` gives another."""
    return Schema(python_class, {name: renamed.get(name, name + suffix) for name in stored_names.split()})


RECORDS = {
    "encoding": _define(Encoding, "positions levels"),
    "design": _define(Design, "formula transform_state categories columns terms"),
    "standardizer": _define(Standardizer, "mean std"),
    "feature_map": _define(FeatureMap, "standardizer indices whitening"),
    "scaling": _define(Scaling, "x gate_x y"),
    "gmm": _define(GMMParams, "weights means whitening"),
    "feature_transform": _define(FeatureTransform, "log_threshold mean std projection"),
    "layers": _define(Layers, "nodes readout"),
    "unit_classes": _define(UnitClasses, "labels n_classes fractions"),
    "speaker_prior": _define(SpeakerPrior, "basis speaker_variance_ratio effective_sample_ratio"),
    "speaker_population": _define(SpeakerPopulation, "prior vectors word_list_counts"),
    "speaker_statistics": _define(SpeakerStatistics, "count total second_moment"),
    "speaker_model": _define(SpeakerModel, "layers statistics method summary decoder"),
    "speaker_summary": _define(SpeakerSummary, "vector mean_transforms feature_transform"),
    "durations": _define(Durations, "log_exit log_stay"),
    "hmm": _define(HMM, "log_initial log_transitions durations"),
    "acoustic_model": _define(AcousticModel, "gaussians perceptron"),
    "decoder": _define(Decoder, "transform acoustic_model hmm"),
    "decoder_adaptation": _define(DecoderAdaptation, "feature_transform means statistics"),
    "network": _define(
        FittedNetwork, "transform layers average_nodes matched_readout population unit_classes sharpness n_iterations"
    ),
}

#: `origin` is what the commands know of the training data: `target`, `front_end`, `phone_classes`, `ranges` and
#: `sample_rate`.
_COMMON = "n_features_in feature_names_in origin "
_EXPERTS = _COMMON + (
    "encoding gate_encoding scaling params n_outputs kept_experts n_experts expert_usage log_likelihood n_iter "
    "loss_curve status statuses converged evidence adapted_groups designs n_shared_features "
    "intercept coef standard_errors n_aliased_parameters "
)
ESTIMATORS = {
    "GaussianMixture": _define(
        GaussianMixture,
        _COMMON + "weights means covariances precisions precisions_cholesky converged n_iter lower_bound lower_bounds "
        "status statuses is_weighted",
        "_",
    ),
    "GaussianNetworkClassifier": _define(
        GaussianNetworkClassifier,
        _COMMON + "encoding classes units network decoder n_iter speakers",
        "_",
        speakers="voices_",
    ),
    "MixtureOfExpertsClassifier": _define(MixtureOfExpertsClassifier, _EXPERTS + "classes", "_"),
    "MixtureOfExpertsRegressor": _define(
        MixtureOfExpertsRegressor,
        _EXPERTS + "flat_target sigma target_limits",
        "_",
    ),
    "SpeakerNormaliser": _define(SpeakerNormaliser, _COMMON + "encoding speakers centers scales", "_"),
}
