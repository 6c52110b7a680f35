"""`cross_validate` against scikit-learn's loop, and `compare` against its formula."""

import warnings

import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GroupKFold, KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import moejax
from moejax.training import gmm_batching

CASES = [
    (moejax.GaussianMixture(), "n_components", [2, 4], None, 1e-8),
    (moejax.MixtureOfExpertsRegressor(n_init=2), "penalty", [0.0, 30.0], "f3", 1e-6),
    (moejax.MixtureOfExpertsClassifier(n_init=1), "penalty", [1.0, 30.0], "vowel", 0.02),
    (moejax.GaussianNetworkClassifier(), "n_components", [1, 2], "vowel", 1e-9),
]


@pytest.mark.parametrize(("estimator", "name", "values", "target", "error"), CASES)
@pytest.mark.slow
def test_scores_equal_a_loop_of_single_fits(vowels, estimator, name, values, target, error):
    X, y, splitter = vowels[["f1", "f2"]], vowels.get(target), GroupKFold(3)
    results = moejax.cross_validate(estimator, X, y, vowels.speaker, splitter, seeds=2, grid={name: values})
    assert len(results) == 12 and np.isfinite(results.test_log_density).all()
    for (value, seed), rows in results.groupby([name, "seed"]):
        single = clone(estimator).set_params(**{name: value, "random_state": seed})
        np.testing.assert_allclose(
            rows.test_score, cross_val_score(single, X, y, groups=vowels.speaker, cv=splitter), atol=error
        )


def test_adapting_scores_only_the_other_rows_and_speakers_cannot_leak(vowels):
    X, model = vowels[["f1", "f2", "speaker"]], moejax.GaussianNetworkClassifier(group_column="speaker")
    plain, adapted = (
        moejax.cross_validate(model, X, vowels.vowel, scoring=["accuracy", "f1_macro"], adapt_rows=k) for k in (0, 3)
    )
    assert (plain.n_test.sum(), adapted.n_test.sum()) == (1520, 76 * 17)
    assert adapted.test_score.mean() > plain.test_score.mean() + 0.08 and "test_f1_macro" in plain
    with pytest.raises(ValueError, match="on both sides"):
        moejax.cross_validate(model, X, vowels.vowel, cv=KFold(3, shuffle=True, random_state=0))
    with pytest.raises(ValueError, match="same rows"):
        moejax.compare(plain, adapted)


def test_compare_corrects_for_overlap_and_ignores_repeated_seeds():
    scores = np.array([0.8, 0.7, 0.9, 0.75, 0.85])
    base = pd.DataFrame(
        {
            "fold": range(5),
            "seed": 0,
            "n_train": 80,
            "n_test": 20,
            "test_rows": list("abcde"),
            "test_score": 0.7,
        }
    )
    better = base.assign(test_score=scores)
    comparison = moejax.compare(better, base)
    assert (comparison.difference, comparison.std_error) == pytest.approx(
        (0.1, scores.std(ddof=1) * np.sqrt(1 / 5 + 1 / 4))
    )
    pd.testing.assert_series_equal(
        moejax.compare(pd.concat([better.assign(seed=s) for s in range(9)]), base), comparison
    )
    pd.testing.assert_series_equal(
        moejax.compare(pd.concat([better.assign(k=2), base.assign(k=1)], ignore_index=True)), comparison
    )


def test_a_pipeline_serves_as_a_baseline(vowels):
    X, y, splitter = vowels[["f1", "f2"]], vowels.vowel, GroupKFold(3)
    pipeline = make_pipeline(StandardScaler(), LinearDiscriminantAnalysis())
    baseline, ours = (
        moejax.cross_validate(estimator, X, y, vowels.speaker, splitter)
        for estimator in (pipeline, moejax.GaussianNetworkClassifier())
    )
    np.testing.assert_allclose(baseline.test_score, cross_val_score(pipeline, X, y, groups=vowels.speaker, cv=splitter))
    assert moejax.compare(ours, baseline).difference == pytest.approx((ours.test_score - baseline.test_score).mean())


def test_a_checkpoint_with_an_optax_solver_resumes(vowels, tmp_path):
    def run():
        model = moejax.MixtureOfExpertsClassifier(solver=optax.adam(0.05), max_iter=20, n_init=1)
        return moejax.cross_validate(model, vowels[["f1", "f2"]], vowels.vowel, cv=2, out=tmp_path).test_score

    with warnings.catch_warnings(action="ignore"):
        pd.testing.assert_series_equal(run(), run())


def test_the_rows_of_a_token_stay_on_one_side(rng):
    token = np.arange(1200) // 10
    X = pd.DataFrame(rng.normal(size=(120, 2))[token] + 0.002 * rng.normal(size=(1200, 2)), columns=["f1", "f2"])
    y, nearest = rng.integers(2, size=120)[token], KNeighborsClassifier(1)
    for tokens in (token, None):
        assert moejax.cross_validate(nearest, X, y, tokens=tokens).test_score.mean() < 0.7


def test_the_networks_folds_are_one_batch_and_equal_separate_fits(vowels, monkeypatch):
    calls, fit_mixtures = [], gmm_batching.fit_mixtures
    monkeypatch.setattr(gmm_batching, "fit_mixtures", lambda *arguments: calls.append(1) or fit_mixtures(*arguments))
    X, y, model = vowels[["f1", "f2"]], vowels.vowel, moejax.GaussianNetworkClassifier(random_state=0)
    splits = [
        (np.flatnonzero(vowels.speaker % 3 != fold), np.flatnonzero(vowels.speaker % 3 == fold)) for fold in (0, 1)
    ]
    scores = moejax.cross_validate(model, X, y, cv=splits).test_score
    assert len(calls) == 1
    expected = [model.fit(X.iloc[train], y[train]).score(X.iloc[test], y[test]) for train, test in splits]
    np.testing.assert_allclose(scores, expected)
