"""The families, shared parameters and tests beside R's flexmix: `python benchmarks/regressions.py [SECTION]`."""

import tempfile

from common import measure_time, np, run_in_new_process, run_sections  # isort: skip
import pandas as pd
from estimators import run_r

import moejax

N_ROWS, N_EXPERTS, N_STARTS = 20_000, 3, 10
#: flexmix's starts take equal time, so this many are timed and scaled to `N_STARTS`.
PEER_STARTS = 2
TERMS = "x0 + x1 + x2 + x3"
#: For each model: our parameters, and flexmix's formula, driver and extra components, where it has the model.
MODELS = {
    "gamma": ({"family": "gamma"}, (f"y ~ {TERMS}", 'FLXMRglm(family = "Gamma")', 0)),
    "zero_inflated_poisson": (
        {"family": "zero_inflated_poisson"},
        (f"y ~ {TERMS}", 'FLXMRziglm(family = "poisson")', 1),
    ),
    "zero_inflated_binomial": (
        {"family": "zero_inflated_binomial", "trials_column": "n"},
        (f"cbind(y, n - y) ~ {TERMS}", 'FLXMRziglm(family = "binomial")', 1),
    ),
    "shared_columns": ({"shared_columns": ["x2", "x3"]}, ("y ~ x0 + x1", "FLXMRglmfix(fixed = ~ x2 + x3)", 0)),
    "shared_scale": ({"shared_scale": True}, (f"y ~ {TERMS}", "FLXMRglmfix(varFix = TRUE)", 0)),
    "student_t": ({"family": "student_t"}, None),
    "negative_binomial": ({"family": "negative_binomial"}, None),
    "noise": ({"noise": True}, None),
    "tree": ({"n_experts": (2, 2), "gate": "~ x0 + x1"}, None),
}
FLEXMIX = """
suppressMessages(library(flexmix)); set.seed(1); d <- read.csv("%s")
seconds <- system.time(fit <- stepFlexmix(%s, data = d, model = %s, k = %d, nrep = %d, verbose = FALSE))[["elapsed"]]
cat(seconds, fit@logLik)
"""
FLEXMIX_TEST = """
suppressMessages(library(flexmix)); set.seed(1); d <- read.csv("%s"); fit <- flexmix(%s, data = d, k = 2)
cat(system.time(LR_test(fit, R = %d, alternative = "greater", verbose = 0))[["elapsed"]])
"""


def create_table(name, n_rows=N_ROWS, n_experts=N_EXPERTS):
    rng = np.random.default_rng(3)
    x, expert, trials = rng.normal(size=(n_rows, 4)), rng.integers(n_experts, size=n_rows), rng.integers(10, 30, n_rows)
    slopes = 0.4 * rng.normal(size=(n_experts, 4))
    slopes[:, 2:] = slopes[0, 2:]
    output, is_kept = (x * slopes[expert]).sum(1) + expert, rng.uniform(size=n_rows) > 0.2
    targets = {
        # flexmix's gamma has the inverse link. Where the slopes are 0, the two links give the same model.
        "gamma": rng.gamma(10, np.exp(expert) / 10),
        "zero_inflated_poisson": rng.poisson(np.exp(1 + output)) * is_kept,
        "zero_inflated_binomial": rng.binomial(trials, 1 / (1 + np.exp(1 - output))) * is_kept,
        "negative_binomial": rng.negative_binomial(10, 10 / (10 + np.exp(1 + output))),
        "student_t": output + 0.3 * rng.standard_t(4, n_rows),
        "noise": np.where(
            rng.uniform(size=n_rows) < 0.03, rng.uniform(-20, 20, n_rows), output + 0.3 * rng.normal(size=n_rows)
        ),
    }
    return pd.DataFrame(x).add_prefix("x").assign(n=trials, y=targets.get(name, output + 0.3 * rng.normal(size=n_rows)))


def _fit(name):
    table, settings = create_table(name), {"n_experts": N_EXPERTS, "random_state": 0} | MODELS[name][0]
    fit = moejax.MixtureOfExpertsRegressor.from_formula
    (cold, _), (warm, model) = (measure_time(lambda: fit(f"y ~ {TERMS}", table, **settings), 1) for _ in range(2))
    print(cold, warm, model.log_likelihood_, model.n_iter_)


def models():
    """20,000 rows, 4 columns, 3 experts, 10 starts; ours includes standard errors, and cold includes compiling"""
    for name, (_, peer) in MODELS.items():
        output = run_in_new_process(__file__, "--child", "_fit", name)[2]
        cold, warm, likelihood, n_iterations = map(float, output.split())
        line = f"{name}: cold {cold:.1f} s, warm {warm:.1f} s, {n_iterations:.0f} iterations"
        if peer:
            with tempfile.NamedTemporaryFile(suffix=".csv") as file:
                create_table(name).to_csv(file.name, index=False)
                seconds, expected = run_r(FLEXMIX % (file.name, *peer[:2], N_EXPERTS + peer[2], PEER_STARTS))
            seconds *= N_STARTS / PEER_STARTS
            line += (
                f"; cold {seconds / cold:.1f}x, warm {seconds / warm:.1f}x; log-likelihood {likelihood - expected:+.2f}"
            )
        print(line, flush=True)


def likelihood_ratio(n_replicates=200, peer_replicates=6):
    """two experts against three, 200 replicates, compiling included; flexmix's 6 replicates are scaled"""
    for n_rows in 500, 5000:
        table = create_table("gaussian", n_rows, 2)
        model = moejax.MixtureOfExpertsRegressor.from_formula(f"y ~ {TERMS}", table, random_state=0)
        ours, result = measure_time(lambda: model.likelihood_ratio_test(table, table.y, None, n_replicates), 1)  # noqa: B023
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            table.to_csv(file.name, index=False)
            (seconds,) = run_r(FLEXMIX_TEST % (file.name, f"y ~ {TERMS}", peer_replicates))
        print(
            f"{n_rows} rows: {ours:.1f} s, {seconds * n_replicates / peer_replicates / ours:.1f}x; p = {result.p:.2f}"
        )


if __name__ == "__main__":
    run_sections({f.__name__: f for f in (models, _fit, likelihood_ratio)})
