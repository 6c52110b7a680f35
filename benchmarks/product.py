"""Every feature through each interface, small and large, cold and warm, beside its peer, with peak memory.

    python benchmarks/product.py [small | large] [FEATURE]

Each side of each case runs in a process of its own. A ratio is the peer's time over ours. Nothing was tuned
to these inputs. Cold has an empty cache of executables, and cached is a first call with it filled.
The commands are timed whole, against a script of pandas and scikit-learn.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import create_clusters, run_in_new_process, np, get_peak_megabytes, measure_time  # isort: skip
import pandas as pd

import moejax

SIZES = {"small": 1_500, "large": 60_000}


def create_data(rows):
    """Five columns, six classes and 30 speakers who each shift them."""
    rng = np.random.default_rng(11)
    y, speaker = rng.integers(6, size=rows), rng.integers(30, size=rows)
    x = create_clusters(rows, 5, 3, float, 11) / 3 + rng.normal(size=(6, 5))[y] + rng.normal(size=(30, 5))[speaker] / 2
    return pd.DataFrame(x).add_prefix("x"), pd.Series(y).map("c{}".format), speaker


def mixture_function(ours, X, y, speaker):
    if not ours:
        from sklearn.mixture import GaussianMixture

        model = GaussianMixture(6, tol=0, max_iter=30, init_params="random_from_data", random_state=0)
        return partial(model.fit, np.float32(X))
    import jax

    x = np.float32(X)
    start = moejax.gmm.create_params(np.full(6, 1 / 6, "f"), x[:6], np.float32([np.eye(5)] * 6))
    solver = moejax.gmm.EM(reg_covar=1e-6, tol=0.0, max_steps=30, kernel=moejax.gmm.QuadraticKernel())
    fit = jax.jit(lambda start, x: moejax.solve(solver, start, moejax.Batch(x)))
    return lambda: jax.block_until_ready(fit(start, x))


def _mixture(ours, **settings):
    import sklearn.mixture

    return (moejax if ours else sklearn.mixture).GaussianMixture(6, tol=1e-4, random_state=0, **settings)


def mixture_fit(ours, X, y, speaker):
    model = _mixture(ours)
    return lambda: model.fit(X)


def mixture_sweep(ours, X, y, speaker):
    model = _mixture(ours)
    if ours:
        return lambda: model.sweep(X, range(1, 5), ["full", "diag"])
    return lambda: [
        model.set_params(n_components=k, covariance_type=t).fit(X).bic(X) for k in range(1, 5) for t in ("full", "diag")
    ]


def mixture_predict(ours, X, y, speaker):
    model = _mixture(ours).fit(X[:1000])
    return lambda: model.predict_proba(X)


def _classifier(ours):
    from sklearn.neural_network import MLPClassifier

    return moejax.MixtureOfExpertsClassifier(random_state=0) if ours else MLPClassifier(random_state=0)


def classifier_fit(ours, X, y, speaker):
    model = _classifier(ours)
    return lambda: model.fit(X, y)


def classifier_predict(ours, X, y, speaker):
    model = _classifier(ours).fit(X[:500], y[:500])
    return lambda: model.predict_proba(X)


def regressor_fit(ours, X, y, speaker):
    from sklearn.neural_network import MLPRegressor

    model = moejax.MixtureOfExpertsRegressor(random_state=0) if ours else MLPRegressor(random_state=0)
    return lambda: model.fit(X, np.abs(X.x0) + X.x1 + speaker % 5 / 5)


def network_fit(ours, X, y, speaker):
    if ours:
        model = moejax.GaussianNetworkClassifier(random_state=0)
        return lambda: model.fit(X, y).predict(X)
    model = _mixture(False).set_params(n_components=3, tol=1e-3)
    return lambda: np.argmax([model.fit(X[y == label]).score_samples(X) for label in y.unique()], 0)


def network_adapt(ours, X, y, speaker):
    if ours:
        X = X.assign(speaker=speaker)
        model = moejax.GaussianNetworkClassifier(group_column="speaker").fit(X[:1000], y[:1000])
        return lambda: model.adapt(X, y, method="map")
    models = {
        label: _mixture(False).set_params(n_components=3).fit(X[y == label].to_numpy()[:200]) for label in y.unique()
    }

    def adapt(model, rows):
        responsibilities = model.predict_proba(rows)
        return (10 * model.means_ + responsibilities.T @ rows) / (10 + responsibilities.sum(0))[:, None]

    return lambda: [adapt(models[label], rows.to_numpy()) for (label, _), rows in X.groupby([y, speaker])]


def experts_function(ours, X, y, speaker):
    x, labels = np.float32(X), y.factorize()[0]
    if not ours:
        from sklearn.neural_network import MLPClassifier

        return partial(MLPClassifier((48,), "tanh", solver="lbfgs", max_iter=10**6, max_fun=50, tol=0).fit, x, labels)
    import jax

    model, solver = moejax.moe.MixtureOfExperts(3, moejax.moe.MLP(6, (16,))), moejax.optimize.LBFGS(max_steps=50)
    fit = jax.jit(lambda key: moejax.moe.fit(key, model, moejax.Batch(x, labels), solver=solver))
    return lambda: jax.block_until_ready(fit(jax.random.key(0)))


def viterbi_function(ours, X, y, speaker):
    rng, lengths = np.random.default_rng(0), [300] * (len(X) // 300)
    emissions, transitions = rng.normal(size=(len(lengths), 300, 61)), rng.dirichlet(np.ones(61), 61)
    if not ours:
        from hmmlearn.base import BaseHMM

        peer = type("GivenEmissions", (BaseHMM,), {"_compute_log_likelihood": lambda self, X: X})(61)
        peer.startprob_, peer.transmat_ = transitions[0], transitions
        return partial(peer.predict, emissions.reshape(-1, 61), lengths)
    import jax

    decode, model = (
        jax.jit(jax.vmap(moejax.hmm.viterbi, (None, 0))),
        moejax.hmm.HMM(*map(np.log, (transitions[0], transitions))),
    )
    return lambda: jax.block_until_ready(decode(model, emissions))


def formula_fit(ours, X, y, speaker):
    data = X.assign(site=y, count=np.random.default_rng(0).negative_binomial(3, 3 / (3 + np.exp(X.x0 / 3))))
    formula = "count ~ x0 + I(x1**2) + C(site)"
    if ours:
        fit = moejax.MixtureOfExpertsRegressor.from_formula
        return lambda: fit(formula, data, n_experts=1, family="negative_binomial").summary()
    from statsmodels.discrete.discrete_model import NegativeBinomial

    return lambda: NegativeBinomial.from_formula(formula, data).fit(disp=0).bse


def outliers(ours, X, y, speaker):
    if ours:
        model = moejax.GaussianNetworkClassifier(random_state=0).fit(X[:1000], y[:1000])
        return lambda: model.flag_outliers(X)
    from sklearn.covariance import EmpiricalCovariance

    models = [EmpiricalCovariance().fit(X[y == label]) for label in y.unique()]
    return lambda: np.min([model.mahalanobis(X) for model in models], 0) > 20.5


def overlap(ours, X, y, speaker):
    X = X[["x0", "x1"]].assign(speaker=speaker)
    if ours:
        measures = moejax.SpeakerMeasures("speaker", n_resamples=200)
        return lambda: measures.fit(X, y).overlap([("c0", "c1")])
    from scipy import stats

    def compute_pillai(first, second):
        within = sum((part.shape[1] - 1) * np.cov(part) for part in (first, second))
        total = (first.shape[1] + second.shape[1] - 1) * np.cov(np.hstack([first, second]))
        return np.trace((total - within) @ np.linalg.pinv(total))

    def measure(rows):
        parts = [rows[["x0", "x1"]][y[rows.index] == label].to_numpy().T for label in ("c0", "c1")]
        indices = [np.arange(part.shape[1]) for part in parts]
        return stats.bootstrap(
            indices, lambda i, j: compute_pillai(parts[0][:, i], parts[1][:, j]), n_resamples=200, method="percentile"
        )

    return lambda: [measure(rows) for _, rows in X.groupby("speaker")]


def normalize(ours, X, y, speaker):
    if ours:
        return partial(moejax.SpeakerNormaliser(group_column="speaker").fit_transform, X.assign(speaker=speaker))
    return lambda: X.groupby(speaker).transform(lambda values: (values - values.mean()) / values.std())


def read_table(ours, X, y, speaker):
    path = Path(tempfile.mkdtemp(dir=sys.argv[-1])) / "t.csv"
    X.assign(y=y).to_csv(path, index=False)
    reader = moejax.read_table if ours else pd.read_csv
    return lambda: reader(path)


FEATURES = {
    f.__name__: f
    for f in (
        mixture_function,
        mixture_fit,
        mixture_sweep,
        mixture_predict,
        classifier_fit,
        classifier_predict,
        regressor_fit,
        network_fit,
        network_adapt,
        experts_function,
        viterbi_function,
        formula_fit,
        outliers,
        overlap,
        normalize,
        read_table,
    )
}
PEER_SCRIPT = "import pandas as pd, joblib, sys; from sklearn import neural_network as n, model_selection as s; "
PEER_SCRIPT += "t = pd.read_csv(sys.argv[1]); X = t.filter(like='x'); "
COMMANDS = {
    "fit": (
        "fit {0}/t.csv --target y --model experts -o {0}/m",
        "joblib.dump(n.MLPClassifier().fit(X, t.y), sys.argv[1] + '.m')",
    ),
    "predict": (
        "predict {0}/m {0}/t.csv -o {0}/p.csv",
        "t.join(pd.DataFrame(joblib.load(sys.argv[1] + '.m').predict_proba(X))).to_csv(sys.argv[1] + '.p')",
    ),
    "evaluate": (
        "evaluate {0}/t.csv --target y --model experts --folds 2",
        "s.cross_val_score(n.MLPClassifier(), X, t.y, groups=t.speaker, cv=s.GroupKFold(2), n_jobs=-1)",
    ),
}


def measure_feature(name, size, side):
    work = FEATURES[name](side == "ours", *create_data(SIZES[size]))
    cold = measure_time(work, 1)[0]
    print(
        json.dumps(
            [
                cold,
                cold if side == "peer" and cold > 2 else measure_time(work, 1 if cold > 3 else 5)[0],
                get_peak_megabytes(),
            ]
        )
    )


def print_row(name, size, cold, cached, peer):
    """Each side has its first call's seconds, a later call's seconds and its peak memory."""
    ratios = peer[0] / cold[0], peer[0] / cached[0], peer[1] / cached[1]
    cells = name, size, f"{cached[1]:.3g}", *(f"{ratio:.2g}" for ratio in ratios), f"{cold[2]:.0f}", f"{peer[2]:.0f}"
    print("|", " | ".join(cells), "|", flush=True)


def main(selected):
    print("| feature | size | warm seconds | cold | cached | warm | our MB | peer's MB |\n" + "|---" * 8 + "|")
    sizes, selected = [size for size in SIZES if size in selected] or SIZES, set(selected) - set(SIZES)
    for size, rows in ((size, SIZES[size]) for size in sizes):
        with tempfile.TemporaryDirectory() as directory:
            for name in (name for name in FEATURES if name in selected or not selected):
                cache = {"MOEJAX_CACHE": f"{directory}/{name}", "MOEJAX_NO_CACHE": ""}
                sides = (
                    run_in_new_process(__file__, "--child", name, size, side, directory, **cache)[2]
                    for side in ("ours", "ours", "peer")
                )
                print_row(name, size, *map(json.loads, sides))
            X, y, speaker = create_data(rows)
            X.assign(y=y, speaker=speaker).to_csv(f"{directory}/t.csv", index=False)
            for name, (line, script) in COMMANDS.items() if "commands" in selected or not selected else ():
                cold, warm = (
                    run_in_new_process(
                        "-m", "moejax", *line.format(directory).split(), MOEJAX_CACHE=directory, MOEJAX_NO_CACHE=""
                    )
                    for _ in range(2)
                )
                peer = run_in_new_process("-W", "ignore", "-c", PEER_SCRIPT + script, f"{directory}/t.csv")
                print_row(f"moejax {name}", size, *((side[0], *side[:2]) for side in (cold, warm, peer)))


if __name__ == "__main__":
    measure_feature(*sys.argv[2:5]) if sys.argv[1:2] == ["--child"] else main(sys.argv[1:])
