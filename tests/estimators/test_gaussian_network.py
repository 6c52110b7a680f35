"""`GaussianNetworkClassifier`, its adaptation, and `SpeakerNormaliser`."""

import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

from moejax import GaussianNetworkClassifier, SpeakerNormaliser, gmm
from moejax.data.splits import draw_rows
from moejax.gaussian_network.readout import compute_hidden_features
from moejax.training.network_adaptation import DEFAULT_STRENGTHS

pytestmark = pytest.mark.filterwarnings("ignore:.*stay unadapted")
COLUMNS = ["f1", "f2", "speaker"]


@pytest.fixture(scope="module")
def trained(vowels):
    """A network, and the 25 speakers that it has not met."""
    new = vowels.speaker % 3 == 0
    model = GaussianNetworkClassifier(group_column="speaker", random_state=0).fit(
        vowels.loc[~new, COLUMNS], vowels.vowel[~new]
    )
    return model, vowels.loc[new, COLUMNS], vowels.vowel[new]


@parametrize_with_checks([GaussianNetworkClassifier()])
@pytest.mark.slow
def test_estimator_checks(estimator, check):
    check(estimator)


def test_the_readout_is_least_squares_even_with_collinear_columns(vowels, strict):
    x = np.log(vowels[["f1", "f2"]]).assign(ratio=lambda t: t.f2 - t.f1).to_numpy()
    with jax.numpy_rank_promotion("allow"):
        model = GaussianNetworkClassifier(
            readout="least_squares", log_columns=False, calibrate=False, random_state=0
        ).fit(x, vowels.vowel)
    transform, layers = model.network_.transform, model.network_.layers
    features = np.asarray(compute_hidden_features(gmm.WhitenedKernel(), transform, layers.nodes, x)).T
    targets = pd.get_dummies(vowels.vowel).to_numpy(float)
    best = features @ np.linalg.lstsq(features, targets)[0]
    assert transform.projection.shape == (2, 3) and np.abs(layers.readout).max() < 10
    assert np.mean((features @ layers.readout.T - targets) ** 2) < 1.005 * np.mean((best - targets) ** 2)


def test_adapting_helps_from_one_token_up_and_leaves_the_source_alone(trained):
    model, X, y = trained
    before = pickle.dumps(model)
    for rows, max_ratio in ((1, 0.9), (3, 0.7), (10, 0.5)):
        known = draw_rows(X.speaker.to_numpy(), rows, 0)
        unadapted = 1 - model.score(X[~known], y[~known])
        assert 1 - model.adapt(X[known], y[known]).score(X[~known], y[~known]) < max_ratio * unadapted
        assert 1 - model.adapt(X[known]).score(X[~known], y[~known]) < unadapted
    assert 1 - model.adapt(X).score(X, y) < 0.078
    assert pickle.dumps(model) == before


def test_a_class_that_adaptation_lacks_is_still_predicted(trained):
    model, X, y = trained
    assert np.mean(model.adapt(X[y != "AE"], y[y != "AE"]).predict(X[y == "AE"]) == "AE") > 0.75


def test_mistracked_formants_do_no_harm(trained, vowels):
    model, X, y = trained
    known, corrupted = draw_rows(X.speaker.to_numpy(), 10, 0), X.copy()
    mistracked = X.index[known][::10]
    corrupted.loc[mistracked, ["f1", "f2"]] = vowels.loc[mistracked, ["f2", "f3"]].to_numpy()
    for labels in (y[known], None):
        assert (
            model.adapt(corrupted[known], labels).score(X[~known], y[~known]) > model.score(X[~known], y[~known]) + 0.05
        )


@pytest.mark.parametrize("method", DEFAULT_STRENGTHS)
@pytest.mark.slow
def test_ten_speakers_at_once_are_each_adapted_alone(trained, method):
    model, X, y = trained
    strength = 1 if method == "ml" else None
    together, alone = (
        model.adapt(X[rows], y[rows], method=method, strength=strength) for rows in (np.s_[:200], np.s_[60:80])
    )
    np.testing.assert_allclose(together.predict_proba(X[60:80]), alone.predict_proba(X[60:80]), atol=1e-6)
    assert np.abs(alone.predict_proba(X[60:80]) - model.predict_proba(X[60:80])).max() > 0.01
    np.testing.assert_array_equal(together.predict_proba(X[200:]), model.predict_proba(X[200:]))


def test_online_adaptation_adds_to_what_came_before(vowels):
    X, y = vowels[["f1", "f2"]], vowels.vowel
    model = GaussianNetworkClassifier(1).fit(X[100:], y[100:])
    online = model.adapt(X[:30], y[:30], method="ml", strength=5).adapt(
        X[30:100], y[30:100], method="ml", strength=5, online=True
    )
    np.testing.assert_allclose(
        online.predict_proba(X),
        model.adapt(X[:100], y[:100], method="ml", strength=5).predict_proba(X),
        atol=1e-9,
    )


def test_unknown_labels_list_both_sets(trained):
    model, X, _ = trained
    with pytest.raises(ValueError, match=r"never saw: \['oo'\]; it knows \['AA', 'AE'"):
        model.adapt(X[:2], ["IY", "oo"])


@pytest.mark.parametrize("readout", ["bayes", "least_squares"])
def test_probabilities_are_calibrated_in_many_dimensions(readout, rng):
    centers, y = 0.3 * rng.normal(size=(4, 20)), np.arange(6000) % 4
    x = centers[y] + rng.normal(size=(6000, 20))
    probabilities = (
        GaussianNetworkClassifier(readout=readout, random_state=0).fit(x[:2000], y[:2000]).predict_proba(x[2000:])
    )
    ideal = special.softmax(x[2000:] @ centers.T - 0.5 * (centers**2).sum(1), 1)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert probabilities.max(1).mean() == pytest.approx(np.mean(probabilities.argmax(1) == y[2000:]), abs=0.05)
    assert log_loss(y[2000:], probabilities) < log_loss(y[2000:], ideal) + 0.25


@pytest.mark.parametrize(
    ("method", "formula"),
    [
        ("lobanov", lambda f: stats.zscore(f, ddof=1)),
        ("nearey", lambda f: np.log(f) - np.log(f).mean()),
        ("nearey-intrinsic", lambda f: np.log(f) - np.log(f).mean(0)),
        ("range", lambda f: (f - f.min(0)) / np.ptp(f, 0)),
    ],
)
def test_normalization_is_by_speaker(vowels, method, formula):
    X = vowels[COLUMNS]
    normalizer = SpeakerNormaliser(method, "speaker").fit(X[:40]).set_output(transform="pandas")
    expected = np.vstack([formula(rows[["f1", "f2"]].to_numpy()) for _, rows in X[:80].groupby("speaker")])
    pd.testing.assert_frame_equal(normalizer.transform(X[:80]), pd.DataFrame(expected, columns=["f1", "f2"]))
    np.testing.assert_allclose(normalizer.transform(X[:1]), expected[:1])


@pytest.fixture(scope="module")
def overlapping():
    """A network for six heavily overlapping classes, and 40 new speakers of 240 rows."""
    rng, speaker, y = np.random.default_rng(0), np.arange(80 * 240) // 240, np.arange(80 * 240) % 6
    centers = np.c_[np.cos(np.arange(6)), np.sin(np.arange(6))]
    x = centers[y] + 0.4 * rng.normal(size=(80, 2))[speaker] + 0.6 * rng.normal(size=(len(y), 2))
    X, y = pd.DataFrame(x, columns=["f1", "f2"]).assign(speaker=speaker), pd.Series(y)
    model = GaussianNetworkClassifier(1, "speaker", random_state=0).fit(X[speaker < 40], y[speaker < 40])
    return model, X[speaker >= 40], y[speaker >= 40]


@pytest.mark.parametrize("fixture", ["trained", "overlapping"])
@pytest.mark.parametrize(("n_classes", "n_rows", "n_repeats"), [(1, 4, 9), (2, 10, 1), (2, 240, 1), (4, 60, 3)])
@pytest.mark.slow
def test_adaptation_does_no_harm_for_any_class_mix(request, rng, fixture, n_classes, n_rows, n_repeats):
    (model, X, y), changes = request.getfixturevalue(fixture), []
    for _ in range(3):
        is_present = y.isin(rng.choice(y.unique(), n_classes, replace=False))
        rows = X.index[is_present][draw_rows(X.speaker[is_present].to_numpy(), n_rows, 0)].repeat(n_repeats)
        adapted = [model.adapt(X.loc[rows], labels) for labels in (None, y[rows])]
        changes.append(
            [
                each.score(X[mask], y[mask]) - model.score(X[mask], y[mask])
                for each in adapted
                for mask in (is_present, slice(None))
            ]
        )
    assert np.mean(changes, 0).min() > -0.02


@pytest.mark.slow
def test_naming_the_classes_or_labelling_some_rows_helps(overlapping):
    model, X, y = overlapping
    is_present = y.isin([0, 3])
    assert model.adapt(X[is_present], classes=[0, 3]).score(X, y) > model.score(X, y) + 0.03
    partial_labels = y.where(np.arange(len(y)) % 49 == 0)
    assert model.adapt(X, partial_labels).score(X, y) > model.score(X, y) + 0.03


@pytest.mark.slow
def test_two_vowels_of_onze_do_no_harm(real_data):
    table = pd.read_csv(real_data / "formants/onze.csv")
    X, y, is_new = table[["F1_50", "F2_50", "speaker"]], table.vowel, pd.factorize(table.speaker)[0] % 4 == 0
    model = GaussianNetworkClassifier(group_column="speaker", random_state=0).fit(X[~is_new], y[~is_new])
    for pair in (["LOT", "THOUGHT"], ["START", "STRUT"]):
        rows = is_new & y.isin(pair)
        assert model.adapt(X[rows]).score(X[rows], y[rows]) > model.score(X[rows], y[rows]) - 0.02


def test_probabilities_stay_calibrated_after_adapting_to_one_class(trained):
    model, X, y = trained
    rows = X.index[y == "AA"].repeat(20)
    adapted = model.adapt(X.loc[rows], y[rows])
    assert adapted.predict_proba(X).max(1).mean() == pytest.approx(adapted.score(X, y), abs=0.07)


def test_rows_without_a_speaker_take_the_only_adaptation(trained):
    model, X, y = trained
    adapted, anonymous = model.adapt(X[:20], y[:20]), X[:20].drop(columns="speaker")
    np.testing.assert_array_equal(adapted.predict_proba(anonymous), adapted.predict_proba(X[:20]))
    with pytest.raises(ValueError, match="speaker"):
        model.adapt(X[:40], y[:40]).predict(anonymous)


def test_the_full_rule_also_updates_covariances_and_weights(trained):
    model, X, y = trained
    means_only, full = (
        model.adapt(X[:20], y[:20], method="map", update=update).predict_proba(X[:20])
        for update in (["means"], ["means", "covariances", "weights"])
    )
    assert log_loss(y[:20], full) < log_loss(y[:20], means_only)


def test_memory_is_linear_in_the_number_of_classes(rng):
    y = np.arange(10_000) % 2000
    x = np.c_[y // 50, y % 50] + 0.1 * rng.normal(size=(len(y), 2))
    tracemalloc.start()
    model = GaussianNetworkClassifier(1, random_state=0).fit(x, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 150e6 and model.score(x[:500], y[:500]) > 0.95
