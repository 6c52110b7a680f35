"""Fits through the API that version 0.1.0 released. Its outputs for them are in `outputs_v1.safetensors`."""

import flax.linen as nn
import numpy as np
import optax

import moejax

VOWELS = moejax.datasets.peterson_barney()
FORMANTS = VOWELS[["f1", "f2"]]
WITH_SPEAKER = VOWELS[["f1", "f2", "speaker"]]
IS_TEST = (VOWELS.speaker % 4 == 0).to_numpy()
IS_ENROLLMENT = IS_TEST & (VOWELS.index % 4 == 0)
ADAPTATION_METHODS = ("auto", "ml", "map", "mllr", "eigenvoices", "backprop", "backprop-volume")


class TwoLayerExpert(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10)(nn.tanh(nn.Dense(6)(x)))


def compute_deterministic_outputs():
    """Outputs that depend on no random start, so every release must match them to rounding."""
    x = np.log(VOWELS[["f1", "f2", "f3"]].to_numpy())
    with_missing = np.where(np.arange(x.size).reshape(x.shape) % 11 == 0, np.nan, x)
    precisions = {"full": [np.eye(3)] * 3, "tied": np.eye(3), "diag": np.ones((3, 3)), "spherical": np.ones(3)}
    for covariance_type, precision in precisions.items():
        for name, data in (("complete", x), ("missing", with_missing)):
            start = {"weights_init": [0.2, 0.3, 0.5], "means_init": x[[0, 10, 16]], "precisions_init": precision}
            model = moejax.GaussianMixture(3, covariance_type=covariance_type, reg_covar=1e-5, **start).fit(data)
            yield f"mixture.{covariance_type}.{name}", np.r_[model.score_samples(data[:40]), model.n_iter_]

    regression = moejax.MixtureOfExpertsRegressor(1).fit(FORMANTS, VOWELS.f3)
    yield "regressor.least_squares", regression.summary()[["estimate", "std_error"]].to_numpy()
    for method in ("lobanov", "nearey", "nearey-intrinsic", "range"):
        yield f"normaliser.{method}", moejax.SpeakerNormaliser(method, "speaker").fit_transform(WITH_SPEAKER)[:40]

    for readout in ("bayes", "least_squares"):
        network = moejax.GaussianNetworkClassifier(1, "speaker", readout=readout, calibrate=False, tol=1e-9)
        network.fit(WITH_SPEAKER[~IS_TEST], VOWELS.vowel[~IS_TEST])
        yield f"network.{readout}", network.predict_proba(WITH_SPEAKER[IS_TEST][:40])
        for method in ("ml", "map", "mllr"):
            adapted = network.adapt(WITH_SPEAKER[IS_TEST], VOWELS.vowel[IS_TEST], method=method, strength=1.0)
            yield f"network.{readout}.{method}", adapted.predict_proba(WITH_SPEAKER[IS_TEST][:40])


def compute_seeded_scores(seed):
    """Scores of fits from random starts, which every release must match statistically. Higher is better."""
    train, labels = ~IS_TEST, VOWELS.vowel
    scored = IS_TEST & ~IS_ENROLLMENT
    yield "mixture", moejax.GaussianMixture(6, random_state=seed).fit(np.log(FORMANTS)).lower_bound_
    regressor = moejax.MixtureOfExpertsRegressor(3, random_state=seed).fit(FORMANTS, VOWELS.f3)
    yield "regressor", regressor.log_likelihood_ / len(VOWELS)
    classifier = moejax.MixtureOfExpertsClassifier(random_state=seed).fit(FORMANTS[train], labels[train])
    yield "classifier", classifier.score(FORMANTS[IS_TEST], labels[IS_TEST])
    network = moejax.GaussianNetworkClassifier(group_column="speaker", random_state=seed)
    network.fit(WITH_SPEAKER[train], labels[train])
    yield "network", network.score(WITH_SPEAKER[scored], labels[scored])
    yield "network.unlabelled", network.adapt(WITH_SPEAKER[IS_TEST]).score(WITH_SPEAKER[scored], labels[scored])
    for method in ADAPTATION_METHODS:
        adapted = network.adapt(WITH_SPEAKER[IS_ENROLLMENT], labels[IS_ENROLLMENT], method=method)
        yield f"network.{method}", adapted.score(WITH_SPEAKER[scored], labels[scored])


def fit_stored_models():
    """The estimators in `models_v1` that need more than default settings."""
    X, labels = WITH_SPEAKER, VOWELS.vowel
    modules = get_modules("custom_modules")
    yield (
        "custom_modules",
        moejax.MixtureOfExpertsClassifier(3, solver=optax.adam(0.02), random_state=0, **modules).fit(FORMANTS, labels),
    )
    pruned = moejax.MixtureOfExpertsClassifier(8, hidden=(), penalty=300.0, prune=True, gate_hidden=3, random_state=0)
    yield "hidden_gate", pruned.fit(FORMANTS, labels)
    grouped = moejax.MixtureOfExpertsRegressor(group_column="speaker", quadratic=True, random_state=0)
    yield "grouped_regressor", grouped.fit(X[20:], VOWELS.f3[20:]).adapt(X[:6], VOWELS.f3[:6])
    counts = moejax.MixtureOfExpertsRegressor(family="poisson", random_state=0)
    yield "poisson_regressor", counts.fit(FORMANTS, VOWELS.f0 // 20)
    network = moejax.GaussianNetworkClassifier(2, "speaker", adapt_in_training="map", random_state=0)
    is_front = labels.isin(["IY", "IH", "EH", "AE"])
    network.fit(X[40:], is_front[40:], units=labels[40:])
    adapted = network.adapt(X[:20], units=labels[:20], method="map")
    yield "network_with_units", adapted.adapt(X[20:40], is_front[20:40], method="backprop")


def get_modules(name):
    """The Flax modules that `moejax.load` needs for a stored model."""
    return {"expert": TwoLayerExpert(), "gate": nn.Dense(3)} if name == "custom_modules" else {}


def predict_stored_model(model):
    X = VOWELS[model.feature_names_in_][:60]
    return model.predict_proba(X) if hasattr(model, "predict_proba") else np.c_[model.predict(X), model.gate_proba(X)]
