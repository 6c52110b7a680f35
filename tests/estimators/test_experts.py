"""The expert classifier and regressor."""

import pickle

import flax.linen as nn
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import moejax
from moejax import MixtureOfExpertsClassifier as Classifier
from moejax import MixtureOfExpertsRegressor as Regressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def create_two_lines(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    x, upper = rng.uniform(0, 10, rows), rng.uniform(size=rows) < 0.4
    return pd.DataFrame({"x": x}), np.where(upper, 30 + 2 * x, -x) + rng.normal(size=rows) * np.where(upper, 2, 1)


@pytest.fixture(scope="module")
def lines():
    return Regressor(gate_columns=[], random_state=0).fit(*create_two_lines())


@parametrize_with_checks([Classifier(), Regressor()])
@pytest.mark.slow
def test_estimator_checks(estimator, check):
    check(estimator)


def test_one_expert_is_least_squares_with_its_standard_errors():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)) * [1e3, 1e-2] + [5e3, 1]
    y = x @ [[1e-3, 0], [50, 9]] + rng.normal(size=(200, 2))
    model, exact, design = (
        Regressor(1).fit(x, y),
        LinearRegression(tol=1e-12).fit(x, y),
        np.c_[np.ones(200), x],
    )
    np.testing.assert_allclose(
        (model.coef_[0], model.intercept_[0][:, None].repeat(2, 1)),
        (exact.coef_, exact.intercept_[:, None].repeat(2, 1)),
        1e-6,
    )
    sigma = (y - exact.predict(x)).std(0)
    errors = sigma[:, None] * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    np.testing.assert_allclose(model.summary().query("part == 'expert'").std_error, errors.ravel(), 1e-5)
    assert model.log_likelihood_ == pytest.approx(stats.norm.logpdf(y, exact.predict(x), sigma).sum())


def test_more_steps_of_em_never_lower_the_likelihood():
    X, y = create_two_lines()
    fits = [Regressor(3, n_init=1, max_iter=steps, tol=0, random_state=0).fit(X, y) for steps in range(1, 40)]
    gains = np.diff([fit.log_likelihood_ for fit in fits])
    assert gains.min() > -1e-8
    assert (gains > 1e-4).sum() > 10


def test_three_line_pieces_use_three_experts():
    x = np.linspace(-3, 3, 900)[:, None]
    y = np.interp(x[:, 0], [-3, -1, 1, 3], [0, 4, -2, 0]) + np.random.default_rng(0).normal(size=900) / 10
    model = Regressor(3, random_state=0).fit(x, y)
    np.testing.assert_allclose(np.sort(model.coef_[:, 0]), [-3, 1, 2], atol=0.05)
    np.testing.assert_allclose(model.expert_usage_, 1 / 3, atol=0.03)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_count_mixtures_reach_scipys_maximum(family):
    rng = np.random.default_rng(0)
    x, exposure, side = rng.normal(size=500), rng.integers(5, 20, 500), rng.integers(2, size=500)

    def get_distribution(eta):
        return (
            stats.poisson(exposure * np.exp(eta)) if family == "poisson" else stats.binom(exposure, special.expit(eta))
        )

    y = get_distribution(np.where(side, 1 + 0.5 * x, -1 - 0.3 * x)).rvs(random_state=0)

    def compute_loss(p):
        return -np.log(
            special.expit(p[4]) * get_distribution(p[0] + p[1] * x).pmf(y)
            + special.expit(-p[4]) * get_distribution(p[2] + p[3] * x).pmf(y)
        ).sum()

    best, role = (
        optimize.minimize(compute_loss, [1, 0.5, -1, -0.3, 0]),
        {"poisson": "offset_column", "binomial": "trials_column"}[family],
    )
    X = pd.DataFrame({"x": x, "e": np.log(exposure) if family == "poisson" else exposure})
    model = Regressor(family=family, gate_columns=[], random_state=0, **{role: "e"}).fit(X, y)
    assert model.log_likelihood_ == pytest.approx(-best.fun, abs=1e-3) == model.log_density(X, y).sum()
    np.testing.assert_allclose(np.sort(model.coef_[:, 0]), best.x[[3, 1]], atol=1e-3)
    low, high = model.predict_interval(X, 0.8)
    assert 0.8 <= np.mean((low <= y) & (y <= high)) < 0.95
    assert np.diff(model.loss_curve_).max() <= 0


@pytest.mark.parametrize(
    ("name", "target", "settings", "likelihood", "parameters"),
    [
        ("NPreg", "yn", {"expert_columns": ["x", "x2"]}, -642.545, 9),
        ("NPreg", "yn", {"expert_columns": ["x", "x2"], "group_column": "id2"}, -561.565, 9),
        ("NPreg", "yp", {"expert_columns": ["x"], "family": "poisson"}, -440.640, 5),
        ("NOdata", "Equivalence", {"expert_columns": ["NO"], "gate_columns": ["NO"]}, 123.608, 8),
        (
            "patent",
            "Patents",
            {"n_experts": 3, "expert_columns": ["lgRD"], "gate_columns": ["RDS"], "family": "poisson"},
            -197.675,
            10,
        ),
    ],
)
def test_flexmixs_fits_are_reached(real_data, name, target, settings, likelihood, parameters):
    table = moejax.read_table(real_data / f"regression/{name}.csv")
    for seed in range(5):
        model = Regressor(**{"gate_columns": [], "random_state": seed} | settings).fit(table, table[target])
        assert likelihood - 0.01 < model.log_likelihood_ < likelihood + 0.2
    criteria = model.criteria(table, table[target])
    assert criteria["bic"] == pytest.approx(parameters * np.log(len(table)) - 2 * model.log_likelihood_)


def test_intervals_samples_and_density_agree(lines):
    X, y = create_two_lines(4000, 1)
    low, high = lines.predict_interval(X, 0.9)
    assert np.mean((low < y) & (y < high)) == pytest.approx(0.9, abs=0.03)
    draws, grid = lines.sample(X[:1], 5000)[:, 0], np.linspace(-30, 70, 2001)
    density = np.exp(lines.log_density(X.iloc[[0] * len(grid)], grid)) * 0.05
    np.testing.assert_allclose([density.sum(), density @ grid], [1, lines.predict(X[:1])[0]], 1e-6)
    np.testing.assert_allclose(np.quantile(draws, [0.05, 0.95]), [low[0], high[0]], atol=0.3)
    np.testing.assert_allclose(lines.predict_experts(X), X.to_numpy() @ lines.coef_.T + lines.intercept_)


def test_bootstrap_and_hessian_errors_agree(lines):
    np.testing.assert_allclose(
        lines.summary(*create_two_lines(), bootstrap=200).std_error, lines.summary().std_error, rtol=0.25
    )


def test_a_sweep_finds_two_experts():
    table = Regressor(gate_columns=[], random_state=0).sweep(*create_two_lines(), range(1, 4))
    assert table.n_experts[0] == 2 and (table.icl >= table.bic).all()


def test_an_expert_that_collapses_does_not_win():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(43, 1))
    y = x[:, 0] + np.r_[rng.normal(size=40) + 3 * (np.arange(40) % 2), 6, 6, 6]
    model = Regressor(3, gate_columns=[], n_init=50, random_state=0).fit(x, y)
    assert "collapsed" in model.statuses_ and model.status_ != "collapsed" and model.sigma_.min() > 0.05


def test_weights_are_repeated_rows_and_zero_weights_touch_nothing():
    (X, y), weight = create_two_lines(), np.arange(400) % 4
    repeated = Regressor(random_state=0).fit(X.loc[X.index.repeat(weight)], y.repeat(weight))
    weighted = Regressor(random_state=0).fit(X.mask(pd.Series(weight == 0), 1e6, axis=0), y, weight)
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-3)
    assert weighted.log_likelihood_ == pytest.approx(repeated.log_likelihood_)


def test_groups_share_an_expert_and_a_new_one_can_be_adapted_to(vowels):
    X, y, new = vowels[["f1", "f2", "speaker"]], vowels.vowel, (vowels.speaker % 4 == 0).to_numpy()
    model = Classifier(group_column="speaker", random_state=0).fit(X[~new], y[~new])
    assert np.ptp(model.responsibilities(X[:20], y[:20]), 0).max() == 0
    known, rest = new & (X.index % 4 == 0), new & (X.index % 4 > 0)
    assert model.adapt(X[known], y[known]).score(X[rest], y[rest]) > model.score(X[rest], y[rest]) + 0.04
    with pytest.raises(ValueError, match="'f1' varies within a group"):
        Classifier(group_column="speaker", gate_columns=["f1"]).fit(X, y)


def test_categories_and_growth(vowels):
    X = vowels[["f1", "f2", "category"]]
    model = Classifier(6, ["f1", "f2"], ["category"], grow_from=2, random_state=0).fit(X, vowels.vowel)
    assert model.score(X, vowels.vowel) > 0.8 and model.gate_proba(X).shape == (1520, model.n_experts_)
    np.testing.assert_allclose(model.gate_proba(X).mean(0), model.expert_usage_, atol=1e-3)
    with pytest.raises(ValueError, match=r"'category' has labels that the model never saw: \['cat'\]"):
        model.predict(X[:1].assign(category="cat"))
    with pytest.raises(ValueError, match="did you mean 'f1'"):
        Classifier(expert_columns=["F1"]).fit(X, vowels.vowel)


@pytest.mark.slow
def test_own_modules_and_optimizer_in_a_grid_search(vowels, tmp_path):
    X, y = np.log(vowels[["f1", "f2"]]), vowels.vowel
    modules = {"expert": nn.Sequential((nn.Dense(8), nn.tanh, nn.Dense(10))), "gate": nn.Dense(2)}
    model = Classifier(2, solver=optax.adam(0.02), batch_size=128, max_iter=500, random_state=0, **modules)
    search = GridSearchCV(make_pipeline(model), {"mixtureofexpertsclassifier__penalty": [0.1, 1e4]}, cv=2).fit(X, y)
    best = search.best_estimator_[0]
    assert best.penalty == 0.1 and best.score(X, y) > 0.7
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(best)).predict_proba(X), best.predict_proba(X))
    moejax.save(best, tmp_path / "model")
    np.testing.assert_array_equal(moejax.load(tmp_path / "model", **modules).predict_proba(X), best.predict_proba(X))
    with pytest.raises(ValueError, match="passed to load"):
        moejax.load(tmp_path / "model")
    with pytest.raises(ValueError, match=r"3 outputs.* 10"):
        Classifier(expert=nn.Dense(3)).fit(X, y)


def test_pruning_removes_the_unused_experts_and_keeps_the_predictions(vowels):
    X, settings = vowels[["f1", "f2"]], {"hidden": (), "penalty": 300.0, "gate_hidden": 3, "random_state": 0}
    whole, pruned = (Classifier(8, prune=prune, **settings).fit(X, vowels.vowel) for prune in (False, True))
    assert pruned.n_experts_ == np.sum(whole.expert_usage_ >= 1e-3) < 8
    np.testing.assert_allclose(pruned.predict_proba(X), whole.predict_proba(X), atol=0.01)


def test_a_category_gate_is_level_with_qda_for_each_category(vowels):
    X, y, errors = vowels[["f1", "f2", "category"]], vowels.vowel.to_numpy(), []
    log_formants, splitter = np.log(X[["f1", "f2"]].to_numpy()), GroupKFold(5)
    for train, test in splitter.split(X, y, vowels.speaker):
        for category in X.category.unique():
            train_rows, test_rows = (rows[X.category[rows] == category] for rows in (train, test))
            qda = QuadraticDiscriminantAnalysis(tol=1e-9).fit(log_formants[train_rows], y[train_rows])
            errors.extend(qda.predict(log_formants[test_rows]) != y[test_rows])
    model = Classifier(expert_columns=["f1", "f2"], gate_columns=["category"])
    assert 1 - moejax.cross_validate(model, X, y, vowels.speaker, splitter).test_score.mean() < np.mean(errors) + 0.01


@pytest.mark.parametrize("n_features", [65, 300])
def test_one_expert_is_least_squares_on_many_correlated_columns(n_features, rng):
    x = rng.normal(size=(1000, 1)) + 0.01 * rng.normal(size=(1000, n_features))
    y = 30 * (x[:, 0] - x[:, 1]) + x[:, 2] + 0.01 * rng.normal(size=1000)
    np.testing.assert_allclose(Regressor(1).fit(x, y).predict(x), LinearRegression().fit(x, y).predict(x), atol=1e-3)


@pytest.mark.parametrize("quadratic", [False, True])
def test_criteria_count_only_identifiable_parameters(quadratic, rng):
    X = pd.DataFrame({"x": rng.normal(size=200), "a": np.arange(200) % 2 * 1.0})
    y, redundant = X.x + X.a + rng.normal(size=200), X.assign(constant=3.0, b=1 - X.a)
    model = Regressor(1, quadratic=quadratic).fit(redundant, y)
    n_parameters = 6 if quadratic else 4
    assert model.criteria(redundant, y)["bic"] == pytest.approx(n_parameters * np.log(200) - 2 * model.log_likelihood_)
    assert quadratic or model.summary().query("aliased").term.tolist() == ["constant", "b"]


def test_a_timestamp_beside_a_float32_column_keeps_its_digits(rng):
    X = pd.DataFrame({"t": 1_700_000_000 + np.arange(200), "x": rng.normal(size=200).astype(np.float32)})
    model = Regressor(1).fit(X, 0.05 * np.arange(200) + X.x + 0.1 * rng.normal(size=200))
    assert (model.coef_[0, 0], model.sigma_.item()) == pytest.approx((0.05, 0.1), rel=0.15)


def test_a_bootstrap_refuses_other_data(lines):
    X, y = create_two_lines()
    with pytest.raises(ValueError, match="training data"):
        lines.summary(X, y[::-1], bootstrap=10)


def test_a_separated_gate_is_reported():
    x = np.r_[np.linspace(0, 1, 60), np.linspace(2, 3, 60)][:, None]
    y = np.where(x[:, 0] < 1.5, x[:, 0], 9 - 2 * x[:, 0]) + np.random.default_rng(0).normal(size=120) / 20
    with pytest.warns(match="separates the rows"):
        assert Regressor(random_state=0).fit(x, y).status_ == "separated"


def test_an_ordered_category_keeps_its_reference_and_a_date_is_a_number(rng):
    dose = pd.Categorical.from_codes(np.arange(99) % 3, ["low", "mid", "high"], ordered=True)
    X = pd.DataFrame({"dose": dose, "day": pd.date_range("2020-01-01", periods=99)})
    model = Regressor(1).fit(X, dose.codes + np.arange(99) / 10 + rng.normal(size=99) / 100)
    assert model.coef_.shape == (1, 3)
    np.testing.assert_allclose(model.coef_[0, :2], [1, 2], atol=0.02)
