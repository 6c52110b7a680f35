"""The expert estimators beside flexmix (needs Rscript) and scikit-learn, on data under MOEJAX_TEST_DATA."""

import os
import subprocess
import tempfile
from pathlib import Path

from common import run_in_new_process, np, get_peak_megabytes, run_sections, measure_time  # isort: skip
import pandas as pd
import sklearn.model_selection
from sklearn import datasets
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import moejax
from moejax.cli.main import main

FLEXMIX = """
suppressMessages(library(flexmix)); set.seed(1); d <- read.csv("%s"); terms <- paste(names(d)[1:8], collapse = "+")
seconds <- system.time(fit <- stepFlexmix(as.formula(paste("y ~", terms)), data = d, k = 4, nrep = %d, verbose = FALSE,
    concomitant = FLXPmultinom(as.formula(paste("~", terms)))))[["elapsed"]]
cat(seconds, fit@logLik)
"""
FLEXMIX_ERRORS = """
suppressMessages(library(flexmix)); set.seed(1); d <- read.csv("%s")
fit <- stepFlexmix(%s, data = d, k = %d, nrep = 8, verbose = FALSE, model = FLXMRglm(family = "%s"), concomitant = %s,
    control = list(tolerance = 1e-10, iter.max = 1000, minprior = 0))
cat(fit@logLik, unlist(lapply(refit(fit)@components[[1]], function(part) part[, 2])))
"""


def get_data_path(name):
    return Path(os.environ["MOEJAX_TEST_DATA"]) / name


def run_r(program):
    return [
        *map(
            float,
            subprocess.run(["Rscript", "-e", program], capture_output=True, text=True, check=True).stdout.split(),
        )
    ]


def create_regimes(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 8))
    expert = (x @ rng.normal(size=(8, 4)) + rng.gumbel(size=(rows, 4))).argmax(1)
    y = (x * rng.normal(size=(4, 8))[expert]).sum(1) + expert + rng.normal(size=rows)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def _regression():
    table, model = create_regimes(20_000), moejax.MixtureOfExpertsRegressor(4, random_state=0)
    cold, warm = (measure_time(lambda: model.fit(table.drop(columns="y"), table.y), 1)[0] for _ in range(2))
    print(cold, warm, model.log_likelihood_)


def flexmix():
    """20,000 rows, 8 columns, 4 gated experts, 10 starts; ours includes compiling and standard errors"""
    cold, warm, likelihood = map(float, run_in_new_process(__file__, "--child", "_regression")[2].split())
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        create_regimes(20_000).to_csv(file.name, index=False)
        peer_seconds, peer = run_r(FLEXMIX % (file.name, 10))
    print(
        f"cold {cold:.1f} s, {peer_seconds / cold:.0f}x; warm {peer_seconds / warm:.0f}x; "
        f"log-likelihood {likelihood - peer:+.2f}"
    )


def standard_errors():
    """our log-likelihood minus flexmix's, and the largest gap between the experts' standard errors"""
    for name, target, columns, group, k, family, gate in [
        ("NPreg", "yn", ["x", "x2"], None, 2, "gaussian", []),
        ("NPreg", "yn", ["x", "x2"], "id2", 2, "gaussian", []),
        ("NPreg", "yp", ["x"], None, 2, "poisson", []),
        ("NOdata", "Equivalence", ["NO"], None, 2, "gaussian", ["NO"]),
        ("patent", "Patents", ["lgRD"], None, 3, "poisson", ["RDS"]),
    ]:
        table = moejax.read_table(path := get_data_path(f"regression/{name}.csv"))
        model = moejax.MixtureOfExpertsRegressor(k, family, columns, gate, group, random_state=0).fit(
            table, table[target]
        )
        formula = f"{target} ~ {'+'.join(columns)}" + (f" | {group}" if group else "")
        likelihood, *errors = run_r(
            FLEXMIX_ERRORS % (path, formula, k, family, f"FLXPmultinom(~{gate[0]})" if gate else "NULL")
        )
        gap = np.abs(np.sort(model.summary().query("part == 'expert'").std_error) / np.sort(errors) - 1).max()
        print(f"{name}, {formula}: {model.log_likelihood_ - likelihood:+.3f}, {100 * gap:.1f}%", flush=True)


def cross_validation():
    """Peterson and Barney's four measures: 5 folds x 3 seeds x 3 penalties, 48 hidden units on both sides"""
    table, folds = moejax.datasets.peterson_barney(), sklearn.model_selection.GroupKFold(5)
    data = table[["f0", "f1", "f2", "f3"]], table.vowel

    def work():
        return moejax.cross_validate(
            moejax.MixtureOfExpertsClassifier(n_init=1),
            *data,
            table.speaker,
            folds,
            3,
            {"penalty": [0.3, 1.0, 3.0]},
        )

    (cold, _), (warm, results) = measure_time(work, 1), measure_time(work, 1)
    for solver in ("adam", "lbfgs"):
        peer = make_pipeline(StandardScaler(), MLPClassifier((48,), solver=solver, max_iter=300))
        grid = {
            "mlpclassifier__alpha": [0.03, 0.1, 0.3] if solver == "adam" else [0.3, 1.0, 3.0],
            "mlpclassifier__random_state": range(3),
        }
        search = sklearn.model_selection.GridSearchCV(peer, grid, cv=folds, n_jobs=-1, refit=False)
        peer_seconds = measure_time(lambda search=search: search.fit(*data, groups=table.speaker), 1)[0]
        scores = (
            f"{100 * results.test_score.mean():.1f}% against {100 * search.cv_results_['mean_test_score'].mean():.1f}%"
        )
        print(
            f"{solver}: cold {peer_seconds / cold:.1f}x; warm {warm:.1f} s, {peer_seconds / warm:.1f}x; {scores}",
            flush=True,
        )


def defaults():
    """mean percent error of candidate defaults, on data that `accuracy` does not use"""
    vowels, rng = moejax.datasets.peterson_barney(), np.random.default_rng(0)
    few = vowels[vowels.speaker.isin(rng.choice(76, 12, replace=False))]
    tasks = [(t[["f0", "f1", "f2", "f3"]], t.vowel, t.speaker) for t in (vowels, few)] + [
        (vowels[["f1", "f2"]], vowels.vowel, vowels.speaker)
    ]
    tasks += [
        (*load(return_X_y=True), None)
        for load in (datasets.load_wine, datasets.load_breast_cancer, datasets.load_digits)
    ]
    grid = {"hidden": [(), (16,)], "penalty": [0.3, 1.0, 3.0]}
    results = pd.concat(moejax.cross_validate(moejax.MixtureOfExpertsClassifier(), *task, grid=grid) for task in tasks)
    print((100 - 100 * results.groupby(list(grid)).test_score.mean()).round(2).to_string())


def accuracy():
    """percent error of the default classifier, and of scikit-learn's defaults on standardized inputs, by speaker"""
    vowels, onze = (
        moejax.datasets.read_hillenbrand(get_data_path("formants/vowdata.dat")),
        moejax.read_table(get_data_path("formants/onze.csv")),
    )
    deterding = pd.concat(
        [moejax.read_table(get_data_path(f"formants/deterding-{part}.csv")) for part in ("train", "test")]
    )

    def by_speaker(table, columns):
        table = table.dropna(subset=columns)
        return (
            table[columns],
            table.vowel,
            list(sklearn.model_selection.GroupKFold(5).split(table, groups=table.speaker)),
        )

    for name, (X, y, splits) in {
        "Hillenbrand, F0 to F3": by_speaker(vowels, ["f0", "f1", "f2", "f3"]),
        "Hillenbrand, all but F4": by_speaker(vowels, list(vowels.columns[3:].drop("f4"))),
        "Deterding": (deterding.filter(like="x."), deterding.y, [(np.arange(528), np.arange(528, 990))]),
        "ONZE": by_speaker(onze, ["F1_50", "F2_50"]),
    }.items():
        seeds = 5 if len(splits) == 1 else 1
        ours = moejax.cross_validate(
            moejax.MixtureOfExpertsClassifier(), X, y, cv=splits, seeds=seeds
        ).test_score.mean()
        peers = [
            QuadraticDiscriminantAnalysis(),
            *(MLPClassifier(random_state=seed) for seed in range(seeds)),
        ]
        qda, *mlp = (
            sklearn.model_selection.cross_val_score(
                make_pipeline(StandardScaler(), p), X, y, cv=splits, n_jobs=-1
            ).mean()
            for p in peers
        )
        print(
            f"{name}: ours {100 - 100 * ours:.2f}, MLP {100 - 100 * np.mean(mlp):.2f}, QDA {100 - 100 * qda:.2f}",
            flush=True,
        )


def _command(*arguments):
    main(arguments)
    print(f"\n{get_peak_megabytes():.0f} MB")


def million():
    """`moejax fit` on a CSV of a million rows and 8 columns"""
    with tempfile.TemporaryDirectory() as directory:
        table = create_regimes(1_000_000).round(5)
        table.assign(level=np.where(table.y > 1, "high", "low")).to_csv(f"{directory}/t.csv", index=False)
        common = [
            "fit",
            f"{directory}/t.csv",
            "--features",
            ",".join(table.columns[:8]),
            "-o",
            f"{directory}/m",
            "--max-iter",
            20,
        ]
        for target, model in (("y", "regression"), ("level", "experts"), ("level", "gaussian")):
            seconds, _, stdout = run_in_new_process(
                __file__, "--child", "_command", *common, "--target", target, "--model", model
            )
            print(f"{model}, 20 steps: {stdout.splitlines()[-1]}, {seconds:.0f} s", flush=True)


def read_table():
    """a million rows of eight numbers, a speaker and a label, against `pandas.read_csv`"""
    with tempfile.TemporaryDirectory() as directory:
        table, path = create_regimes(1_000_000).round(5), f"{directory}/t.csv"
        table.assign(speaker=table.index % 97, vowel=np.where(table.y > 1, "IY", "AA")).to_csv(path, index=False)
        ours, peer = (measure_time(lambda read=read: read(path))[0] for read in (moejax.read_table, pd.read_csv))
    print(f"{ours:.2f} s, {ours / peer:.2f} times as long as pandas")


if __name__ == "__main__":
    run_sections(
        {
            f.__name__: f
            for f in (
                flexmix,
                _regression,
                standard_errors,
                cross_validation,
                defaults,
                accuracy,
                million,
                read_table,
                _command,
            )
        }
    )
