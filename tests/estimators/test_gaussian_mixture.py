"""`GaussianMixture` against scikit-learn's, and on hard data under default settings."""

import numpy as np
import pandas as pd
import pytest
import sklearn.mixture
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from moejax import GaussianMixture
from moejax.core.blocks import is_cpu_backend
from moejax.execution import packing, workers

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
for_each_type = pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
FITTED_ATTRIBUTES = [
    "weights_",
    "means_",
    "covariances_",
    "precisions_",
    "precisions_cholesky_",
    "lower_bounds_",
    "n_iter_",
]


def create_blobs(n_samples, seed=0, gap=4.0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n_samples, 3)) @ (np.eye(3) + 0.2) + gap * np.eye(3)[np.arange(n_samples) % 3]


def assert_same_fit(one, other, tolerance=1e-7):
    for name in FITTED_ATTRIBUTES:
        np.testing.assert_allclose(getattr(one, name), getattr(other, name), tolerance, tolerance, err_msg=name)


def get_explicit_start(x, covariance_type):
    unit = {
        "full": [np.eye(3)] * 3,
        "tied": np.eye(3) + 0.3,
        "diag": np.ones((3, 3)),
        "spherical": np.ones(3),
    }[covariance_type]
    return {
        "covariance_type": covariance_type,
        "weights_init": [0.2, 0.3, 0.5],
        "means_init": x[:3],
        "precisions_init": unit,
    }


@parametrize_with_checks([GaussianMixture(), GaussianMixture(2, covariance_type="diag")])
def test_estimator_checks(estimator, check):
    check(estimator)


@for_each_type
@pytest.mark.parametrize("rows", [300, 60_000])
def test_the_same_start_gives_scikit_learns_fit(covariance_type, rows):
    x = create_blobs(rows)
    options = get_explicit_start(x, covariance_type) | {"reg_covar": 1e-3, "tol": 1e-5}
    ours, expected = GaussianMixture(3, **options).fit(x), sklearn.mixture.GaussianMixture(3, **options).fit(x)
    assert_same_fit(ours, expected)
    for method in ("predict", "predict_proba", "score_samples", "score", "aic", "bic"):
        np.testing.assert_allclose(getattr(ours, method)(x), getattr(expected, method)(x), 1e-7, 1e-9)


def test_a_warm_start_continues():
    x = create_blobs(300)
    stepwise = GaussianMixture(3, reg_covar=1e-6, max_iter=2, warm_start=True, random_state=0).fit(x).fit(x)
    np.testing.assert_allclose(
        stepwise.means_, GaussianMixture(3, reg_covar=1e-6, max_iter=4, random_state=0).fit(x).means_
    )


@for_each_type
@pytest.mark.parametrize("rows", [300, 30_000])
def test_far_clusters_keep_their_variances_in_float32(covariance_type, rows):
    x = (np.random.default_rng(0).normal(size=(rows, 3)) + 20_000 * (np.arange(rows) % 2)[:, None]).astype(np.float32)
    model = GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(x)
    exact = sklearn.mixture.GaussianMixture(2, covariance_type=covariance_type, means_init=model.means_).fit(
        x.astype(float)
    )
    assert model.covariances_.dtype == np.float32 and model.status_ in ("converged", "stalled")
    np.testing.assert_allclose(model.covariances_, exact.covariances_, atol=0.005)
    np.testing.assert_allclose(model.score_samples(x), exact.score_samples(x.astype(float)), atol=0.03)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_partition_ignores_the_units(dtype):
    x = create_blobs(2000)
    x[:100] = [9, 9, -5]
    labels = [
        GaussianMixture(4, random_state=0).fit_predict((x * s).astype(dtype)) for s in (1, 1e-4, 1e4, [1e-4, 1, 1e4])
    ]
    assert all(adjusted_rand_score(labels[0], other) > 0.998 for other in labels[1:])
    assert np.flatnonzero(labels[0] == labels[0][0]).tolist() == list(range(100))


@pytest.mark.parametrize("rows", [500, 60_000])
def test_ill_conditioned_float64_is_right(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 7)) * np.logspace(0, -4, 7) @ stats.ortho_group.rvs(7, random_state=0)
    exact = stats.multivariate_normal(x.mean(0), np.cov(x.T, bias=True))
    np.testing.assert_allclose(GaussianMixture().fit(x).score_samples(x), exact.logpdf(x), rtol=1e-6)


def test_collinear_float32_columns_fit():
    x = create_blobs(30_000)
    x = np.c_[x, x[:, 0] - x[:, 1]].astype(np.float32)
    assert adjusted_rand_score(GaussianMixture(3, random_state=0).fit_predict(x), np.arange(len(x)) % 3) > 0.9


def test_too_many_components_stay_finite_and_are_flagged():
    with pytest.warns(ConvergenceWarning, match="too few distinct rows"):
        model = GaussianMixture(60, n_init=20, random_state=0).fit(create_blobs(240))
    assert np.isfinite(model.score_samples(create_blobs(240))).all() and model.status_ == "collapsed"


def test_a_collapsed_start_never_wins_and_the_winner_owns_its_counts():
    x = np.r_[create_blobs(60), [[7, 7, 7]] * 2]
    model = GaussianMixture(3, n_init=20, init_params="random_from_data", random_state=0).fit(x)
    assert "collapsed" in model.statuses_ and model.status_ == "converged" and model.converged_
    assert model.n_iter_ == len(model.lower_bounds_) and model.lower_bound_ == model.lower_bounds_[-1]
    assert model.score(x) == pytest.approx(model.lower_bound_, abs=1e-5)


def test_one_bad_data_set_disturbs_no_other():
    sets = [create_blobs(100 + 10 * i, i) for i in range(8)]
    sets[2][:, 1], sets[5] = 4.0, sets[5] * 1e200
    with np.errstate(all="ignore"), pytest.warns(ConvergenceWarning, match="1 of 8"):
        models = GaussianMixture(3, random_state=0).fit_many(sets)
    assert (models[2].status_, models[5].status_) == ("rank-deficient", "non-finite")
    for i in (0, 1, 3, 4, 6, 7):
        assert_same_fit(models[i], GaussianMixture(3, random_state=0).fit(sets[i]))


def test_a_thousand_data_sets_equal_their_solo_fits():
    sets = [create_blobs(96, seed) for seed in range(1000)]
    models = GaussianMixture(3, random_state=0).fit_many(sets)
    for i in (0, 500, 999):
        assert_same_fit(models[i], GaussianMixture(3, random_state=0).fit(sets[i]), 1e-6)


@pytest.mark.parametrize("rows", [200, 2000, 5000])
def test_integer_weights_are_repeated_rows_in_any_order(rows):
    rng = np.random.default_rng(0)
    x, weight = create_blobs(rows), rng.integers(4, size=rows)
    repeated = rng.permutation(x.repeat(weight, 0))
    x[weight == 0] = 1e6
    model = GaussianMixture(4, random_state=0, max_iter=30)
    assert_same_fit(model.fit_many([x], [weight])[0], model.fit(repeated))


@pytest.mark.parametrize(
    ("x", "weight", "cause"),
    [
        (create_blobs(9), np.ones(8), "X has 9 rows"),
        (create_blobs(9), np.arange(9) - 1, "negative at row 0"),
        (create_blobs(9), np.zeros(9), "zero for every row"),
        (pd.DataFrame({"a": [1, 2, 3], "b": [1, np.inf, 3]}), None, "infinity at row 1, column 'b'"),
        (pd.DataFrame({"a": [1, 2, 3], "b": np.nan}), None, "column 'b' of X has no value"),
        (create_blobs(2), None, "n_samples >= n_components"),
    ],
)
def test_bad_input_is_named_before_compiling(x, weight, cause, compilations):
    with pytest.raises(ValueError, match=cause):
        GaussianMixture(3).fit(x, sample_weight=weight)
    assert not compilations


def test_a_full_start_needs_no_initializer_or_seed(monkeypatch):
    monkeypatch.delattr("moejax.training.gmm_fitting.cluster_samples")
    x = create_blobs(300)
    assert_same_fit(*(GaussianMixture(3, random_state=s, **get_explicit_start(x, "full")).fit(x) for s in (0, 1)), 0)


@for_each_type
@given(seed=st.integers(0, 999), rounded=st.booleans(), has_missing=st.booleans())
def test_em_never_lowers_the_objective(covariance_type, seed, rounded, has_missing):
    x = create_blobs(60, seed).round(0 if rounded else 9)
    x[::5, 1] = np.nan if has_missing else x[::5, 1]
    bounds = (
        GaussianMixture(3, covariance_type=covariance_type, tol=0, max_iter=40, random_state=seed).fit(x).lower_bounds_
    )
    assert np.diff(bounds).min() > -1e-7


@for_each_type
def test_missing_values_are_marginalized(covariance_type):
    x = create_blobs(3000, gap=8)
    incomplete = np.where(np.random.default_rng(1).uniform(size=x.shape) < 0.2, np.nan, x)
    whole, model = (
        GaussianMixture(3, covariance_type=covariance_type, n_init=3, random_state=0).fit(rows)
        for rows in (x, incomplete)
    )
    np.testing.assert_allclose(model.matched_to(whole).covariances_, whole.covariances_, atol=0.15)
    first = {"full": np.s_[:, 0, 0], "tied": np.s_[0, 0], "diag": np.s_[:, 0], "spherical": np.s_[:]}[covariance_type]
    marginal = model.weights_ @ stats.norm.pdf(1.5, model.means_[:, 0], np.sqrt(model.covariances_[first]))
    scores = model.score_samples([[np.nan] * 3, [1.5, np.nan, np.nan], x[0]])
    np.testing.assert_allclose(scores, [0, np.log(marginal), *model.score_samples(x[:1])], atol=1e-9)


def test_a_sweep_finds_the_true_model_and_agrees_with_single_fits():
    x = create_blobs(900)
    table = GaussianMixture(random_state=0).sweep(x, range(1, 6))
    assert len(table) == 20 and (table.covariance_type[0], table.n_components[0]) == ("tied", 3)
    single = GaussianMixture(3, covariance_type="tied", random_state=0).fit(x)
    assert_same_fit(table.model[0], single)
    assert table.bic[0] == pytest.approx(single.bic(x))
    assert table.icl[0] == pytest.approx(single.bic(x) - 2 * np.log(single.predict_proba(x).max(1)).sum())


def test_bootstrap_components_are_matched():
    x = np.random.default_rng(0).normal(size=(400, 1)) + np.repeat([[-3], [3]], 200, 0)
    model = GaussianMixture(2, random_state=0).fit(x)
    weights = list(np.random.default_rng(1).multinomial(400, np.full(400, 1 / 400), 100))
    fresh = GaussianMixture(2, init_params="random_from_data", random_state=3).fit_many([x, -x] * 50, weights)
    assert np.std([fit.means_ for fit in fresh]) > 2
    for fits in (model.bootstrap(x, 100), [fit.matched_to(model) for fit in fresh]):
        assert np.std([fit.means_ for fit in fits], 0) == pytest.approx(0.07, abs=0.03)


def test_a_memory_map_is_streamed_to_the_same_fit(tmp_path, monkeypatch):
    x = create_blobs(60_000)
    np.save(tmp_path / "x.npy", x)
    expected, loads, load = GaussianMixture(3, random_state=0).fit(x), [], packing.PackedData.load_blocks
    monkeypatch.setattr("moejax.execution.storage.MAX_RESIDENT_MAP_BYTES", 0)
    monkeypatch.setattr(workers, "CHUNK_BYTES", 200_000)
    monkeypatch.setattr(packing.PackedData, "load_blocks", lambda self, *span: loads.append(span) or load(self, *span))
    assert_same_fit(GaussianMixture(3, random_state=0).fit(np.load(tmp_path / "x.npy", "r")), expected)
    assert len(loads) > 8 * expected.n_iter_ or not is_cpu_backend()


def test_a_second_fit_of_similar_size_compiles_nothing(compilations):
    GaussianMixture(3, random_state=0).fit_predict(create_blobs(100_000))
    compilations.clear()
    rows = 140_000 if is_cpu_backend() else 130_000  # An accelerator's programs change at powers of two.
    GaussianMixture(3, random_state=1, tol=1e-4, reg_covar=1e-3, max_iter=50).fit_predict(create_blobs(rows))
    assert not compilations


def test_digits_score_no_worse_than_scikit_learns_defaults():
    x = load_digits().data
    ours, expected = (
        estimator(5, random_state=0).fit(x[:1200]).score(x[1200:])
        for estimator in (GaussianMixture, sklearn.mixture.GaussianMixture)
    )
    assert ours >= expected


def test_equal_channels_are_not_called_collapsed(rng):
    gray = np.r_[rng.normal(60, 8, 500), rng.normal(180, 8, 500)].round()
    model = GaussianMixture(2, random_state=0).fit(np.c_[gray, gray, gray])
    assert model.status_ != "collapsed"
    np.testing.assert_allclose(np.sort(model.means_[:, 0]), [60, 180], atol=1)


def test_a_bootstrap_after_a_weighted_fit_surrounds_that_fit(rng):
    x = rng.normal(size=(400, 1))
    weight = np.where(x[:, 0] > 0, 5.0, 1.0)
    model = GaussianMixture(random_state=0).fit(x, sample_weight=weight)
    means = [fit.means_ for fit in model.bootstrap(x, 30)]
    assert np.mean(means) == pytest.approx(model.means_[0, 0], abs=0.03)
    with pytest.raises(ValueError, match="sample_weight"):
        model.bootstrap(x[1:], 30)
