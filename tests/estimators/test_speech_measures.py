"""Outliers, missing formants, normalizations, overlap and decoding, through the estimators."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from statsmodels.multivariate.manova import MANOVA

import moejax
from moejax import GaussianNetworkClassifier, SpeakerMeasures, SpeakerNormaliser, speech


@pytest.mark.parametrize("is_training_clean", [True, False])
def test_mistracked_tokens_are_flagged(vowels, rng, is_training_clean):
    is_mistracked, X = rng.permutation(len(vowels)) < len(vowels) / 10, vowels[["f1", "f2", "speaker"]].copy()
    X.loc[is_mistracked, ["f1", "f2"]] = vowels.loc[is_mistracked, ["f2", "f3"]].to_numpy()
    model = GaussianNetworkClassifier(group_column="speaker", random_state=0)
    model.fit(vowels[X.columns] if is_training_clean else X, vowels.vowel)
    is_flagged = model.flag_outliers(X, vowels.vowel)
    assert is_flagged[is_mistracked].mean() >= 0.9 and is_flagged[~is_mistracked].mean() < 0.03


def test_densities_and_distances_are_those_of_the_gaussians(rng):
    y, covariance = np.arange(4000) % 2, np.array([[4.0, 1.2], [1.2, 1.0]])
    x = rng.multivariate_normal([0, 0], covariance, len(y)) + 3.0 * y[:, None]
    model = GaussianNetworkClassifier(1, covariance_prior=0.0).fit(x, y)
    moments = [(x[y == label].mean(0), np.cov(x[y == label].T, ddof=0)) for label in (0, 1)]
    expected = np.log(sum(0.5 * stats.multivariate_normal(*pair).pdf(x[:5]) for pair in moments))
    np.testing.assert_allclose(model.score_samples(x[:5]), expected, 1e-6)
    distances = [np.einsum("ni,ij,nj->n", x[:5] - mean, np.linalg.inv(cov), x[:5] - mean) for mean, cov in moments]
    np.testing.assert_allclose(model.mahalanobis(x[:5]) ** 2, np.transpose(distances), 1e-6)
    labels = [1, None, 0, None, 1]
    table, nearest = model.score_tokens(x[:5], labels, false_alarm_rate=0.1), np.min(distances, 0)
    squares = np.array([nearest[row] if label is None else distances[label][row] for row, label in enumerate(labels)])
    np.testing.assert_allclose(table[["log_density", "distance"]], np.c_[expected, squares**0.5], 1e-6)
    np.testing.assert_array_equal(table.outlier, squares > stats.chi2(2).isf(0.1))
    marginals = np.array([0.5 * stats.norm(mean[1], cov[1, 1] ** 0.5).pdf(1.0) for mean, cov in moments])
    np.testing.assert_allclose(model.predict_proba([[np.nan, 1.0]])[0], marginals / marginals.sum(), 1e-6)
    np.testing.assert_allclose(
        model.score_samples([[np.nan, 1.0], [np.nan] * 2]), [np.log(marginals.sum()), 0], 0, 1e-6
    )


def test_the_density_of_logged_formants_integrates_to_its_marginal(vowels):
    model = GaussianNetworkClassifier(random_state=0).fit(vowels[["f1", "f2"]], vowels.vowel)
    grid = pd.DataFrame({"f1": 500.0, "f2": np.linspace(300, 6000, 2000)})
    integral = integrate.trapezoid(np.exp(model.score_samples(grid)), grid.f2)
    assert np.exp(model.score_samples(grid[:1].assign(f2=np.nan)))[0] == pytest.approx(integral, 1e-4)


def test_fitting_and_adapting_marginalize_values_that_are_missing_selectively(rng):
    y = np.arange(6000) % 2
    x = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], len(y)) + 4.0 * y[:, None]
    is_missing = x[:, 0] - 4 * y > 0.3  # Leaving these rows out would lower both means by 0.5 or more.
    incomplete = np.c_[x[:, 0], np.where(is_missing, np.nan, x[:, 1])]
    settings = {"n_components": 1, "covariance_prior": 0.0, "tol": 1e-8}
    complete_model, model = (GaussianNetworkClassifier(**settings).fit(values, y) for values in (x, incomplete))
    np.testing.assert_allclose(model.mahalanobis(x[:50]), complete_model.mahalanobis(x[:50]), 0.06, 0.06)
    expected, adapted = (
        complete_model.adapt(values + 0.3, y, method="ml", update=["means", "covariances"])
        for values in (x, incomplete)
    )
    np.testing.assert_allclose(adapted.mahalanobis(x[:50]), expected.mahalanobis(x[:50]), 0.1, 0.1)


@pytest.mark.parametrize("method", ["auto", "fmllr", "mllr-classes"])
def test_each_transform_method_helps_children_and_is_saved_with_its_summary(vowels, method, tmp_path):
    X, y, is_child = vowels[["f1", "f2"]], vowels.vowel, (vowels.category == "child").to_numpy()
    model = GaussianNetworkClassifier(random_state=0).fit(X[vowels.category == "man"], y[vowels.category == "man"])
    moejax.save(model.adapt(X[is_child][:140], y[is_child][:140], method=method, strength=3.0), tmp_path / "model")
    adapted, test = moejax.load(tmp_path / "model"), (X[is_child][140:], y[is_child][140:])
    assert adapted.score(*test) > model.score(*test) + 0.2
    summary = adapted.summarize_speaker()
    assert (summary.feature_transform if method == "fmllr" else summary.mean_transforms).shape[-2:] == (2, 3)


def test_the_normalizer_passes_other_columns_and_missing_values_through(vowels):
    X = vowels[["vowel", "f1", "f2", "speaker"]].assign(duration=0.1).astype({"f2": float})
    X.loc[3, "f2"] = np.nan
    result = SpeakerNormaliser("nearey", "speaker").fit_transform(X)
    logs = np.log(X[["f1", "f2"]])
    pd.testing.assert_frame_equal(result[["vowel", "duration"]], X[["vowel", "duration"]])
    np.testing.assert_allclose(
        result[["f1", "f2"]], logs.sub(logs.groupby(X.speaker).transform("mean").mean(axis=1), axis=0)
    )


def test_the_new_normalizations_follow_their_formulas():
    X = pd.DataFrame({"F2": [2400.0, 1800, 900], "F1": [300.0, 750, 450], "F3": [3000.0, 2500, 2300], "v": list("iao")})
    for corners in None, ["i", "a"]:
        result = SpeakerNormaliser("watt-fabricius", vowel_column="v", corner_vowels=corners).fit_transform(X)
        np.testing.assert_allclose(result[["F1", "F2", "F3"]], X[["F1", "F2", "F3"]] / [450, 1350, 1])
    spacing = np.mean(X[["F1", "F2", "F3"]].to_numpy() / [0.5, 1.5, 2.5])
    np.testing.assert_allclose(SpeakerNormaliser("delta-f").fit_transform(X).F2, X.F2 / spacing)
    bark = 26.81 / (1 + 1960 / X[["F1", "F2", "F3"]]) - 0.53
    result = SpeakerNormaliser("bark-difference").fit_transform(X)
    np.testing.assert_allclose(result[["F1", "F2"]], np.c_[bark.F3 - bark.F1, bark.F3 - bark.F2])
    with pytest.raises(ValueError, match="has no token of 'u'"):
        SpeakerNormaliser("watt-fabricius", vowel_column="v", corner_vowels=["i", "u"]).fit(X)


def test_overlap_equals_a_manova_and_an_integral(rng):
    speaker, y = np.repeat(["a", "b", "c"], [40, 300, 4]), np.arange(344) % 2
    X = pd.DataFrame(rng.normal(size=(344, 2)) * (1 + y[:, None]) + 1.5 * y[:, None], columns=["f1", "f2"])
    measures = SpeakerMeasures("speaker", n_resamples=400).fit(X.assign(speaker=speaker), y)
    overlap, summary = measures.overlap().set_index("speaker"), measures.summary().set_index(["speaker", "class"])
    grid = np.stack(np.meshgrid(*[np.linspace(-14, 14, 281)] * 2), -1)
    for name in "ab":
        rows = X[speaker == name].assign(y=y[speaker == name])
        expected = MANOVA.from_formula("f1 + f2 ~ y", rows).mv_test()["y"]["stat"].loc["Pillai's trace", "Value"]
        assert overlap.pillai[name] == pytest.approx(expected)
        tokens = [rows[rows.y == label][["f1", "f2"]] for label in (0, 1)]
        densities = [stats.multivariate_normal(part.mean(), part.cov()).pdf(grid) for part in tokens]
        assert overlap.affinity[name] == pytest.approx(np.sqrt(np.prod(densities, 0)).sum() / 100, 1e-4)
        assert summary.cov_f1_f2[name, 1] == pytest.approx(tokens[1].cov().f1.f2)
    widths = overlap.pillai_high - overlap.pillai_low
    assert overlap.pillai_low.b < overlap.pillai.b < overlap.pillai_high.b and 0.08 < widths.b < 0.7 * widths.a
    assert overlap.loc["c", "pillai":].isna().all()


@pytest.fixture(scope="module")
def decoder_case(corpus):
    X, index = speech.load_frames(corpus)
    is_new = (X.speaker == "dr2-mbbb0").to_numpy()
    model = GaussianNetworkClassifier(1, "speaker", dimensions=8, calibrate=False, random_state=0)
    model.fit(X[~is_new], speech.map_phones(index.phone[~is_new]), units=index.phone[~is_new])
    return model, X[is_new], index[is_new]


def test_decoding_and_aligning_recover_a_new_speakers_phones(decoder_case, tmp_path):
    model, X, index = decoder_case
    moejax.save(model.adapt(X), tmp_path / "model")
    model, phones = moejax.load(tmp_path / "model"), index.phone.to_numpy(object)
    assert speech.compute_phone_error_rate(phones, model.decode(X, units=True), index.utterance) < 10
    assert (model.classes_[model.decode_proba(X).argmax(1)] == speech.map_phones(phones)).mean() > 0.9
    transcripts = [rows.phone[rows.phone != rows.phone.shift()].tolist() for _, rows in index.groupby("utterance")]
    positions = model.align(X, transcripts)
    aligned = [
        transcripts[utterance][position]
        for utterance, position in zip(pd.factorize(index.utterance)[0], positions, strict=True)
    ]
    assert (aligned == phones).mean() > 0.93
    with pytest.raises(ValueError, match="Transcript 0 has 51 phones in 150 frames"):
        model.align(X[:150], [["s"] * 51])


def test_a_long_utterance_decodes_alike_across_windows_and_shuffled_frames_are_no_utterance(decoder_case):
    model, X, _ = decoder_case
    decoded = model.decode(pd.concat([X[:400]] * 5, ignore_index=True), np.zeros(2000)).reshape(5, 400)
    assert (decoded[1:4] == decoded[1]).all()
    assert model.adapt(X).voices_["dr2-mbbb0"].decoder is not None
    shuffled = X.sample(frac=1, random_state=0).reset_index(drop=True)
    assert model.adapt(shuffled, method="map").voices_["dr2-mbbb0"].decoder is None
