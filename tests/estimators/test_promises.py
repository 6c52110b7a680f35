"""Promises that hold for every estimator: a fit depends on the data alone, and limits are refused at once."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

import moejax

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
ESTIMATORS = {
    "mixture": moejax.GaussianMixture(3, tol=1e-10, n_init=3, random_state=0),
    "regressor": moejax.MixtureOfExpertsRegressor(penalty=0.1, random_state=0),
    "classifier": moejax.MixtureOfExpertsClassifier(2, hidden=(3,), max_iter=40, random_state=0),
    "network": moejax.GaussianNetworkClassifier(2, random_state=0),
}
for_each_estimator = pytest.mark.parametrize("name", ESTIMATORS)


def create_data(name, seed):
    rng, labels = np.random.default_rng(seed), np.arange(240) % 3
    X = pd.DataFrame(np.round(40 * (rng.normal(size=(240, 3)) + 3 * np.eye(3)[labels])), columns=["a", "b", "c"])
    return X, X.a * (-1) ** labels / 40 + rng.normal(size=240) / 4 if name == "regressor" else labels


def fit_and_predict(name, X, y, X_test=None, **arguments):
    model, X_test = clone(ESTIMATORS[name]).fit(X, y, **arguments), X if X_test is None else X_test
    if name == "mixture":  # Neither the order of the components nor the units affect this.
        return np.sort(model.predict_proba(X_test), 1)
    return model.predict(X_test) if name == "regressor" else model.predict_proba(X_test)


@for_each_estimator
@settings(max_examples=3)
@given(seed=st.integers(0, 999), order=st.permutations("abc"), scale=st.sampled_from([1e-3, 1e4]))
def test_column_order_units_and_dtypes_change_nothing(name, seed, order, scale):
    X, y = create_data(name, seed)
    rewritten = X.assign(a=X.a * scale).astype({"b": np.int64, "c": np.float32})[order]
    np.testing.assert_allclose(fit_and_predict(name, rewritten, y), fit_and_predict(name, X, y), atol=2e-3)


@pytest.mark.parametrize("name", ["mixture", "network"])
def test_redundant_columns_change_nothing(name):
    X, y = create_data(name, 0)
    redundant = X.assign(constant=7.0, copy=X.a)
    np.testing.assert_allclose(fit_and_predict(name, redundant, y), fit_and_predict(name, X, y), atol=2e-3)


@for_each_estimator
@settings(max_examples=2)
@given(seed=st.integers(0, 999))
def test_weights_equal_repeated_rows(name, seed):
    (X, y), weight = create_data(name, seed), np.random.default_rng(seed).integers(3, size=240)
    repeated = fit_and_predict(name, X.loc[X.index.repeat(weight)], np.repeat(y, weight), X)
    np.testing.assert_allclose(fit_and_predict(name, X, y, sample_weight=weight), repeated, atol=2e-3)


@for_each_estimator
@pytest.mark.parametrize(("library", "constructor"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_the_data_frame_library_changes_nothing(name, library, constructor):
    X, y = create_data(name, 0)
    foreign = getattr(pytest.importorskip(library), constructor)(X.to_dict("list"))
    np.testing.assert_allclose(fit_and_predict(name, foreign, y), fit_and_predict(name, X, y), atol=1e-9)


def test_speakers_007_and_7_are_distinct_in_polars():
    X = pytest.importorskip("polars").DataFrame({"f1": [1.0, 2, 11, 12], "speaker": ["007", "007", "7", "7"]})
    normalized = moejax.SpeakerNormaliser("range", "speaker").fit_transform(X)
    np.testing.assert_allclose(normalized[:, 0], [0, 1, 0, 1])


@for_each_estimator
def test_a_clone_keeps_its_metadata_request(name):
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = clone(clone(ESTIMATORS[name]).set_fit_request(sample_weight=True))
        assert estimator.get_metadata_routing().fit.requests["sample_weight"] is True


@for_each_estimator
def test_too_many_starts_are_refused_before_compiling(name, compilations):
    with pytest.raises(ValueError, match="limit is 100,000 starts"):
        clone(ESTIMATORS[name]).set_params(n_init=10**9).fit(*create_data(name, 0))
    assert not compilations


def test_too_many_categories_are_refused_before_compiling(compilations):
    X = pd.DataFrame({"word": [f"w{index % 900}" for index in range(2700)]})
    with pytest.raises(ValueError, match=r"limit is 500 categories.*'word'"):
        moejax.MixtureOfExpertsRegressor().fit(X, np.arange(2700.0))
    assert not compilations
