"""Gaussian mixtures beside oneDAL, scikit-learn, gmmx and pomegranate: `python benchmarks/gaussians.py [SECTION]`."""

import os
import subprocess
import tempfile
from pathlib import Path

from common import get_start, create_clusters, run_in_new_process, np, get_peak_megabytes, run_sections, measure_time  # isort: skip
import pandas as pd
import sklearn.mixture
from threadpoolctl import threadpool_limits

import moejax

ITERATIONS = 20
SHAPES = [
    (102_400, 16, 32, "full", np.float32),
    (204_800, 39, 64, "diag", np.float32),
    (409_600, 2, 10, "full", np.float32),
    (150_000, 7, 12, "full", np.float32),
    (80_000, 24, 20, "full", np.float32),
    (300_000, 10, 25, "diag", np.float32),
    (120_000, 12, 16, "full", np.float64),
    (250_000, 4, 6, "full", np.float64),
    (50_000, 64, 12, "full", np.float32),
    (50_000, 64, 12, "full", np.float64),
    (50_000, 128, 8, "full", np.float32),
    (50_000, 128, 8, "full", np.float64),
]


def create_estimator(library, x, k, covariance_type, iterations=ITERATIONS, tol=0):
    weights, means, unit = get_start(x, k, covariance_type)
    options = {"weights_init": weights, "means_init": means, "precisions_init": unit}
    return library.GaussianMixture(
        k, covariance_type=covariance_type, tol=tol, max_iter=iterations, reg_covar=1e-6, **options
    )


def run_onedal(*arguments):
    """Run onedal.py under ONEDAL_PYTHON, an interpreter that has daal4py. Return seconds and the log-likelihood."""
    command = [os.environ["ONEDAL_PYTHON"], Path(__file__).with_name("onedal.py"), *map(str, arguments)]
    return tuple(map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()))


def gmmx(x, k, covariance_type):
    import gmmx
    import jax

    weights, means, unit = get_start(x, k, covariance_type)
    with jax.enable_x64(x.dtype == np.float64):
        model = gmmx.GaussianMixtureModelJax.from_squeezed(means, unit, weights, covariance_type=covariance_type)
        result = gmmx.EMFitter(max_iter=ITERATIONS, tol=-np.inf).fit(x=x, gmm=model)
        return float(result.log_likelihood), int(result.n_iter)


def pomegranate(x, k, covariance_type, device="cpu"):
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    (weights, means, unit), rows = map(torch.tensor, get_start(x, k, covariance_type)), torch.from_numpy(x).to(device)
    parts = [Normal(*part, covariance_type=covariance_type, check_data=False) for part in zip(means, unit, strict=True)]
    model = GeneralMixtureModel(parts, weights, check_data=False).to(device)
    for _ in range(ITERATIONS):
        likelihood = model.summarize(rows)
        model.from_summaries()
    return float(likelihood) / len(x), ITERATIONS


def iterations():
    """a whole fit of 20 iterations from one start, warm; ratio per iteration (log-likelihood minus ours)"""
    for n, d, k, covariance_type, dtype in SHAPES:
        x = create_clusters(n, d, k, dtype)
        given = pd.DataFrame(x) if dtype == np.float64 else x
        ours, model = measure_time(lambda: create_estimator(moejax, x, k, covariance_type).fit(given), 6)  # noqa: B023

        def scikit_learn(x, k, covariance_type):
            return create_estimator(sklearn.mixture, x, k, covariance_type).fit(x).lower_bound_, ITERATIONS

        line = f"{n:,} x {d}, {k} {covariance_type}, {dtype.__name__}: {1e3 * ours / ITERATIONS:.2f} ms"
        slow = [scikit_learn, gmmx, pomegranate] if (n, d, k, covariance_type, dtype) in SHAPES[:3] else [scikit_learn]
        native_seconds, likelihood = run_onedal("iterations", n, d, k, covariance_type, dtype.__name__, ITERATIONS)
        line += f"; oneDAL {native_seconds / ours:.1f}x ({likelihood - model.lower_bound_:+.0e})"
        for peer in [] if os.environ.get("ONEDAL_ONLY") else slow:
            repeats = 2 if peer is gmmx else 1
            peer_seconds, (likelihood, done) = measure_time(lambda: peer(x, k, covariance_type), repeats)  # noqa: B023
            ratio = peer_seconds / done * ITERATIONS / ours
            line += f"; {peer.__name__} {ratio:.1f}x ({likelihood - model.lower_bound_:+.0e})"
        print(line, flush=True)


def _iterate_convergence_cases():
    data_directory = Path(os.environ["MOEJAX_TEST_DATA"])
    onze = pd.read_csv(data_directory / "formants/onze.csv")[["F1_50", "F2_50"]].to_numpy(float)
    frames = moejax.speech.load_frames(data_directory / "timit-sample", "paper").X.iloc[:, :15].to_numpy(float)
    yield from (("ONZE", onze, 10), ("TIMIT frames", frames, 8), ("TIMIT frames", frames, 32))
    for n, d, k in (120_000, 3, 12), (90_000, 9, 16), (60_000, 20, 24):
        yield "synthetic", create_clusters(n, d, k, np.float64, seed=1), k


def convergence():
    """time to come within 1e-3 of plain EM's final mean log-likelihood, from one start, float64, warm"""
    ratios = []
    for name, x, k in _iterate_convergence_cases():
        x = (x - x.mean(0)) / x.std(0)
        start = moejax.GaussianMixture(k, max_iter=0, random_state=0).fit(x)
        model = moejax.GaussianMixture(
            k, weights_init=start.weights_, means_init=start.means_, precisions_init=start.precisions_
        )
        plain, accelerated = (np.array(model.set_params(reg_covar=r).fit(x).lower_bounds_) for r in (1e-12, None))
        line = f"{name}, {len(x):,} x {x.shape[1]}, {k}: final {accelerated[-1] - plain[-1]:+.4f}"
        if accelerated[-1] < plain[-1] - 1e-3:
            print(f"{line}; not reached", flush=True)
            continue
        plain_count, count = (int(np.argmax(history >= plain[-1] - 1e-3)) + 1 for history in (plain, accelerated))
        ours = measure_time(lambda: model.set_params(max_iter=count).fit(x))[0]  # noqa: B023
        with tempfile.NamedTemporaryFile(suffix=".npz") as file:
            np.savez(file.name, x=x, weights=start.weights_, means=start.means_, covariances=start.covariances_)
            peer_seconds, likelihood = run_onedal("convergence", file.name, plain_count)
        ratios.append(peer_seconds / ours)
        gap = likelihood - model.lower_bound_
        print(f"{line}; {count} passes against {plain_count}; oneDAL {ratios[-1]:.1f}x ({gap:+.0e})", flush=True)
    print(f"geometric mean {np.exp(np.log(ratios).mean()):.1f}x")


def many():
    """1,000 data sets of 400 x 2, two components, each library's own start, all run to the same tolerance"""
    sets = [create_clusters(400, 2, 2, seed=seed) for seed in range(1000)]
    for tol in (1e-3, 1e-6):

        def scikit_learn(tol=tol):
            model = sklearn.mixture.GaussianMixture(2, tol=tol, max_iter=1000, random_state=0)
            with threadpool_limits(1):
                return np.mean([model.fit(x).lower_bound_ for x in sets])

        ours, models = measure_time(
            lambda tol=tol: moejax.GaussianMixture(2, tol=tol, random_state=0).fit_many(sets), 4
        )
        line = f"tol {tol:g}: {ours:.3f} s"
        peers = {"scikit-learn": measure_time(scikit_learn, 1)}
        peers |= {f"oneDAL, {name}": run_onedal("many", name, tol) for name in ("own start", "first rows")}
        for name, (peer_seconds, likelihood) in peers.items():
            line += (
                f"; {name} {peer_seconds / ours:.1f}x ({likelihood - np.mean([m.lower_bound_ for m in models]):+.0e})"
            )
        print(line, flush=True)


def _default_fit(library, n, d, k):
    fit = (moejax if library == "moejax" else sklearn.mixture).GaussianMixture(int(k), random_state=0).fit
    x = create_clusters(int(n), int(d), int(k), np.float64)
    cold, model = measure_time(lambda: fit(x), 1)
    print(cold, measure_time(lambda: fit(x), 1)[0], model.score(x), model.n_iter_)


def default_fit():
    """a whole default float64 fit in a new process, start and compile included"""
    for shape in [(n, d, k) for d, k in ((2, 10), (8, 8), (16, 32)) for n in (10_000, 30_000, 100_000, 300_000)]:
        ours, peer_seconds = (
            [*map(float, run_in_new_process(__file__, "--child", "_default_fit", library, *shape)[2].split())]
            for library in ("moejax", "sklearn")
        )
        print(
            f"{shape}: cold {ours[0]:.2f} s, {peer_seconds[0] / ours[0]:.1f}x; warm {peer_seconds[1] / ours[1]:.1f}x; "
            f"log-likelihood {ours[2] - peer_seconds[2]:+.4f}; iterations {ours[3]:.0f} against {peer_seconds[3]:.0f}",
            flush=True,
        )


def scoring():
    """predict and score_samples against scikit-learn, warm"""
    for n, d, k, covariance_type, dtype in [*SHAPES[:3], (1000, 4, 3, "full", np.float64)]:
        x = create_clusters(n, d, k, dtype)
        models = [create_estimator(library, x, k, covariance_type, 2).fit(x) for library in (moejax, sklearn.mixture)]
        for method in ("predict", "score_samples"):
            ours, peer_seconds = (measure_time(lambda m=m: getattr(m, method)(x))[0] for m in models)  # noqa: B023
            print(f"{n:,} x {d}, {k} {covariance_type}, {method}: {peer_seconds / ours:.1f}x", flush=True)


def _memory(n, covariance_type, dtype):
    x = np.random.default_rng(0).standard_normal((int(n), 39), dtype)
    model = moejax.GaussianMixture(64, covariance_type=covariance_type, max_iter=5, tol=0, random_state=0)
    before = get_peak_megabytes()
    model.fit(x)
    print(f"{get_peak_megabytes() - before:.0f} MB, {measure_time(lambda: model.fit(x), 1)[0]:.2f} s warm")


def memory():
    """39 columns, 64 components, five iterations: peak memory beyond the data and the imports"""
    for case in [
        (250_000, "full", "float32"),
        (1_000_000, "full", "float32"),
        (1_000_000, "diag", "float64"),
    ]:
        print(case, run_in_new_process(__file__, "--child", "_memory", *case)[2], flush=True)


if __name__ == "__main__":
    run_sections(
        {f.__name__: f for f in (iterations, convergence, many, default_fit, _default_fit, scoring, memory, _memory)}
    )
