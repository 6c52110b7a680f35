"""Families, shared parameters, trees, starts and formulas, against statsmodels, SciPy and flexmix's results."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats
from statsmodels.miscmodels.tmodel import TLinearModel

import moejax
from moejax import MixtureOfExpertsRegressor as Regressor
from moejax import moe

FLEXMIX_FITS = [
    ("NPreg", "yn ~ x + x2", {}, -642.545, 9),
    ("NPreg", "yn ~ x + x2", {"group_column": "id2"}, -561.565, 9),
    ("NPreg", "yp ~ x", {"family": "poisson"}, -440.640, 5),
    ("NOdata", "Equivalence ~ NO", {"gate": "~ NO"}, 123.608, 8),
    ("patent", "Patents ~ lgRD", {"n_experts": 3, "family": "poisson", "gate": "~ RDS"}, -197.675, 10),
    (
        "betablocker",
        "Deaths ~ Treatment",
        {
            "n_experts": 3,
            "family": "binomial",
            "trials_column": "Total",
            "group_column": "Center",
            "shared_columns": ["Treatment"],
        },
        -159.361,
        6,
    ),
    ("fabricfault", "Faults ~ log(Length)", {"family": "poisson", "shared_columns": ["log(Length)"]}, -86.331, 4),
    (
        "dmft",
        "End ~ log(Begin + 0.5) + Gender + Ethnic + Treatment",
        {"n_experts": 1, "family": "zero_inflated_poisson"},
        -1232.015,
        11,
    ),
    ("CO2data", "CO2 ~ GNP", {"shared_scale": True}, -69.436, 6),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "formula", "settings", "log_likelihood", "n_parameters"), FLEXMIX_FITS)
def test_flexmixs_fits(real_data, name, formula, settings, log_likelihood, n_parameters):
    data = moejax.read_table(real_data / f"regression/{name}.csv")
    model = Regressor.from_formula(formula, data, random_state=0, **settings)
    criteria = model.criteria(data, data[formula.split()[0]])
    assert criteria["parameters"] == n_parameters and criteria["log_likelihood"] > log_likelihood - 0.01


@pytest.mark.parametrize("family", ["negative_binomial", "zero_inflated_poisson", "gamma", "student_t"])
def test_one_expert_equals_statsmodels(rng, family):
    x = rng.normal(size=(600, 2))
    design, mean = sm.add_constant(x), np.exp(1 + x @ [0.5, -0.3])
    if family == "negative_binomial":
        y = rng.negative_binomial(2, 2 / (2 + mean))
        expected = sm.NegativeBinomial(y, design).fit(method="bfgs", gtol=1e-9, maxiter=500, disp=0)
        coefficients, errors = expected.params[:3], expected.bse[:3]
    elif family == "zero_inflated_poisson":
        y = rng.poisson(mean) * (rng.uniform(size=600) > 0.3)
        expected = sm.ZeroInflatedPoisson(y, design).fit(gtol=1e-9, maxiter=500, disp=0)
        coefficients, errors = expected.params[1:], None
    elif family == "gamma":
        y = rng.gamma(3, mean / 3)
        expected = sm.GLM(y, design, sm.families.Gamma(sm.families.links.Log())).fit()
        coefficients, errors = expected.params, None
    else:
        y = np.log(mean) + rng.standard_t(4, 600)
        expected = TLinearModel(y, design).fit([1, 0.5, -0.3, 4, 1], method="bfgs", gtol=1e-8, disp=0)
        coefficients, errors = expected.params[:3], expected.bse[:3]
    model = Regressor(1, family, random_state=0, n_init=2).fit(x, y)
    np.testing.assert_allclose(np.r_[model.intercept_, model.coef_[0]], coefficients, atol=2e-4)
    if family == "gamma":  # statsmodels estimates the shape by moments.
        shape = stats.gamma.fit(y / expected.mu, floc=0)[0]
        assert model.log_likelihood_ == pytest.approx(
            stats.gamma.logpdf(y, shape, 0, expected.mu / shape).sum(), abs=1e-4
        )
    else:
        assert model.log_likelihood_ == pytest.approx(expected.llf, abs=1e-4)
    if errors is not None:
        np.testing.assert_allclose(model.summary().std_error[:3], errors, 0.01)
    draws, (low, high) = model.sample(x[:1], 4000, random_state=0)[:, 0], model.predict_interval(x[:1], 0.8)
    assert draws.mean() == pytest.approx(model.predict(x[:1])[0], abs=0.1 * draws.std())
    assert (draws < low).mean() < 0.115 and (draws > high).mean() < 0.115 < ((draws <= low) | (draws >= high)).mean()


def test_a_zero_inflated_binomial_equals_a_generic_optimizer(rng):
    X = pd.DataFrame({"x": rng.normal(size=500), "n": rng.integers(3, 12, 500)})
    y = rng.binomial(X.n, special.expit(X.x)) * (rng.uniform(size=500) > 0.25)

    def compute_loss(values):
        zero = special.expit(values[2])
        return -np.log(
            zero * (y == 0) + (1 - zero) * stats.binom.pmf(y, X.n, special.expit(values[0] + values[1] * X.x))
        ).sum()

    model, best = (
        Regressor(1, "zero_inflated_binomial", trials_column="n", n_init=2).fit(X, y),
        optimize.minimize(compute_loss, [0, 1, -1]),
    )
    assert model.log_likelihood_ == pytest.approx(-best.fun, abs=1e-4)
    assert model.family_params_["zero_probability"][0] == pytest.approx(special.expit(best.x[2]), abs=1e-3)


@pytest.fixture
def two_lines(rng):
    X, expert = pd.DataFrame(rng.normal(3, 1, size=(800, 2)), columns=["x", "w"]), rng.integers(2, size=800)
    return X, np.where(expert, 4 + X.x, -X.x) + 2 * X.w + 0.5 * rng.normal(size=800), expert


def test_shared_coefficients_scale_and_noise_reach_a_generic_optimizers_optimum(rng, two_lines):
    X, y, _ = two_lines
    y = np.r_[rng.uniform(-60, 60, 40), y[40:]]
    model = Regressor(2, gate_columns=[], shared_columns="w", shared_scale=True, noise=True, random_state=0).fit(X, y)

    def compute_loss(values):
        a, b, c, d, shared, log_sigma, logit, noise_logit = values
        densities = [stats.norm.pdf(y, i + s * X.x + shared * X.w, np.exp(log_sigma)) for i, s in ((a, b), (c, d))]
        signal = special.expit(logit) * densities[0] + special.expit(-logit) * densities[1]
        return -np.log(special.expit(-noise_logit) * signal + special.expit(noise_logit) / np.ptp(y)).sum()

    best = optimize.minimize(compute_loss, [4, 1, 0, -1, 2, -0.7, 0, -3])
    assert model.log_likelihood_ == pytest.approx(-best.fun, abs=1e-3) and model.criteria(X, y)["parameters"] == 8
    np.testing.assert_allclose([*model.coef_[:, 1], *np.log(model.sigma_)], best.x[[4, 4, 5, 5]], atol=1e-3)
    assert (model.noise_proba(X, y)[:40] > 0.5).mean() > 0.8 and model.noise_proba(X, y)[40:].mean() < 0.02


def test_a_start_from_labels_or_coefficients_decides_the_order_of_the_experts(two_lines):
    X, y, expert = two_lines
    model = Regressor(2, gate_columns=[])
    for labels in expert, 1 - expert:
        assert np.sign(model.fit(X, y, start=labels).coef_[:, 0]).tolist() == ([-1, 1] if labels is expert else [1, -1])
    start = {"intercept": model.intercept_, "coef": model.coef_, "sigma": model.sigma_}
    with pytest.warns(UserWarning, match="did not converge"):
        np.testing.assert_allclose(model.set_params(max_iter=1).fit(X, y, start=start).coef_, start["coef"])
    with pytest.raises(ValueError, match=r"start\['coef'\] must hold 2 x 1 x 2"):
        model.fit(X, y, start=start | {"coef": [1, 2]})


def test_a_tree_of_gates_is_a_product_of_softmaxes_and_em_reaches_a_stationary_point(rng, tmp_path):
    x = rng.normal(size=(3000, 2))
    top = rng.uniform(size=3000) < special.expit(3 * x[:, 0])
    leaf = 2 * top + (rng.uniform(size=3000) < special.expit(np.where(top, 3, -3) * x[:, 1]))
    y = 3.0 * leaf + x[:, 0] * (-1) ** leaf * 0.5 + 0.3 * rng.normal(size=3000)
    moejax.save(Regressor((2, 2), random_state=0).fit(x, y, start=leaf), tmp_path / "model")
    model = moejax.load(tmp_path / "model")
    gate = model.summary().query("part == 'gate'")
    np.testing.assert_allclose(gate.estimate, [0, 3, 0, 0, 0, -3, 0, 0, 3], atol=0.45)
    top, left, right = special.expit(gate.estimate.to_numpy().reshape(3, 3) @ sm.add_constant(x).T)
    expected = [(1 - top) * (1 - left), (1 - top) * left, top * (1 - right), top * right]
    np.testing.assert_allclose(model.gate_proba(x).T, expected, atol=1e-9)
    assert model.criteria(x, y)["parameters"] == 4 * 4 + 9
    residuals = model.responsibilities(x, y)[:, 2:].sum(1) - top
    np.testing.assert_allclose(residuals @ x / len(x), 0, atol=1e-4)
    assert Regressor((2, 2), random_state=0, n_init=20).fit(x, y).log_likelihood_ > model.log_likelihood_ - 0.01


@moejax.pytree_dataclass
class Logistic(moe.Family):
    def init_params(self, residual_std):
        return {"log_scale": 0 * residual_std}

    def log_prob(self, outputs, y, exposure, params, axis=-1):
        z = (y - outputs) * jnp.exp(-params["log_scale"])
        return (z - 2 * jnp.logaddexp(0, z) - params["log_scale"]).sum(axis)


def test_a_users_family_learns_its_scale_and_must_be_passed_to_load(rng, tmp_path):
    y, X = rng.logistic(5, 2, 500), np.zeros((500, 1))
    model = pickle.loads(pickle.dumps(Regressor(1, Logistic(), n_init=1, random_state=0).fit(X, y)))
    np.testing.assert_allclose([model.intercept_[0], model.sigma_[0]], stats.logistic.fit(y), 1e-4)
    moejax.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match="family"):
        moejax.load(tmp_path / "model")
    np.testing.assert_allclose(moejax.load(tmp_path / "model", family=Logistic()).predict(X), model.predict(X))


@pytest.fixture
def sites(rng):
    data = pd.DataFrame({"x": rng.uniform(1, 5, 200), "site": rng.integers(3, size=200), "a b": rng.normal(size=200)})
    return data.assign(y=np.exp(data.x**2 / 9 + data.site + rng.normal(size=200) / 5), note="unused")


def test_a_formula_equals_statsmodels_and_keeps_its_state_in_a_file(sites, tmp_path):
    terms = "x + I(x**2) + C(site) + poly(`a b`, 2)"
    moejax.save(Regressor.from_formula(f"log(y) ~ {terms}", sites, n_experts=1), tmp_path / "model")
    model = moejax.load(tmp_path / "model")
    expected = sm.OLS.from_formula(
        "np.log(y) ~ x + I(x**2) + C(site) + b + I(b**2)", sites.assign(b=sites["a b"])
    ).fit()
    assert model.named_coef_.loc["C(site)[T.2]", 0] == pytest.approx(expected.params["C(site)[T.2]"])
    np.testing.assert_allclose(model.predict(sites[3:5]), expected.fittedvalues[3:5])
    effects = model.marginal_effects(sites).set_index("term").effect
    assert effects["x"] == pytest.approx(expected.params["x"] + 2 * expected.params["I(x ** 2)"] * sites.x.mean())
    assert effects["site=2"] == pytest.approx(expected.params["C(site)[T.2]"])
    for data, cause in (
        (sites.assign(site=7), "7"),
        (sites.drop(columns="x"), "column"),
        (sites.assign(x=np.nan), "row 0"),
    ):
        with pytest.raises(ValueError, match=cause):
            model.predict(data)


@pytest.mark.parametrize(
    "term",
    [
        "open('{path}', 'w')",
        "I(x.to_csv('{path}'))",
        "np.save('{path}', x)",
        "I([open('{path}', 'w') for _ in x])",
        "C(x, exit)",
        "I(x + 9**9**9)",
        "poly(x, 1000000)",
        "{{(lambda: open('{path}', 'w'))()}}",
    ],
)
def test_a_formula_in_a_model_file_runs_no_other_code(sites, tmp_path, term):
    term, model = term.format(path=tmp_path / "created"), Regressor.from_formula("y ~ x", sites, n_experts=1)
    model.designs_[0] = model.designs_[0]._replace(formula=term)
    moejax.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match=r"cannot hold|column 'exit'"):
        moejax.load(tmp_path / "model").predict(sites)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_commands_take_formulas_and_shared_terms(run_command, sites, tmp_path):
    sites.to_csv(tmp_path / "data.csv", index=False)
    options = "--model", "regression", "--family", "gamma", "--formula", "I(x**2) + C(site)", "--shared", "C(site)"
    status, stdout, _ = run_command("fit", tmp_path / "data.csv", "--target", "y", *options, "-o", tmp_path / "m")
    assert status == 0 and "C(site)[T.2]" in stdout
    assert np.ptp(moejax.load(tmp_path / "m").coef_[:, 1:], axis=0).max() == 0
    assert run_command("predict", tmp_path / "m", tmp_path / "data.csv", "-o", tmp_path / "p.csv")[0] == 0
    assert np.abs(np.log(pd.read_csv(tmp_path / "p.csv").predicted / sites.y)).mean() < 0.2
