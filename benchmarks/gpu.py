"""moejax beside the peers that run on the same GPU, or else on the CPU: `python benchmarks/gpu.py [SECTION]`."""

import multiprocessing
import os
import time
from functools import lru_cache, partial

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn needs it, before SciPy is imported, to work on tensors.

from common import create_clusters, get_start, np, run_sections, measure_time  # isort: skip
import gaussians
import jax
import jax.numpy as jnp
import sklearn.mixture

import moejax
from moejax.experiments import nowlan

SHAPES = [
    *gaussians.SHAPES[:3],
    (150_000, 7, 12, "full", np.float32),
    (120_000, 12, 16, "full", np.float64),
    (50_000, 128, 8, "full", np.float32),
    (1_000_000, 39, 64, "full", np.float32),
    (3_000_000, 10, 25, "diag", np.float32),
]
REPEATS = 3
#: Seconds allowed for a first fit, compiling included.
TIMEOUT_SECONDS = 50

_get_samples = lru_cache(1)(create_clusters)


def get_torch_device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def pomegranate(x, k, covariance_type):
    return gaussians.pomegranate(x, k, covariance_type, get_torch_device())


def scikit_learn(x, k, covariance_type):
    import torch

    def tensor(values):
        return torch.from_numpy(values).to(get_torch_device())

    model = gaussians.create_estimator(sklearn.mixture, x, k, covariance_type).set_params(init_params="random")
    model.weights_init, model.means_init, model.precisions_init = map(tensor, get_start(x, k, covariance_type))
    with sklearn.config_context(array_api_dispatch=True):
        return float(model.fit(tensor(x)).lower_bound_), gaussians.ITERATIONS


def torchgmm(x, k, covariance_type):
    import torch
    from torchgmm.bayes import GaussianMixture

    trainer = {"accelerator": get_torch_device(), "devices": 1, "max_epochs": gaussians.ITERATIONS}
    trainer |= {"enable_progress_bar": False, "enable_model_summary": False}
    model = GaussianMixture(
        k, covariance_type=covariance_type, init_means=torch.from_numpy(x[:k]), convergence_tolerance=0.0
    ).set_params({"trainer_params": trainer})
    model.fit(torch.from_numpy(x))
    return -model.nll_, model.num_iter_


@jax.jit
def _run_plain_em(x, weights, means, covariances):
    """EM on whole arrays, as one would first write it in JAX."""

    def step(params, _):
        weights, means, covariances = params
        covariances = covariances if covariances.ndim == 3 else covariances[:, None]
        if covariances.shape[1] == 1:
            log_densities = jax.scipy.stats.norm.logpdf(x, means[:, None], covariances**0.5).sum(2)
        else:
            log_densities = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0))(x, means, covariances)
        log_joint = log_densities + jnp.log(weights)[:, None]
        responsibilities = jax.nn.softmax(log_joint, 0)
        counts = responsibilities.sum(1, keepdims=True)
        means = responsibilities @ x / counts
        deviations = x - means[:, None]
        weighted = deviations * (responsibilities / counts)[..., None]
        if covariances.shape[1] == 1:
            covariances = (weighted * deviations).sum(1) + 1e-6
        else:
            covariances = weighted.mT @ deviations + 1e-6 * jnp.eye(x.shape[1], dtype=x.dtype)
        return (counts[:, 0] / len(x), means, covariances), jax.nn.logsumexp(log_joint, 0).mean()

    return jax.lax.scan(step, (weights, means, covariances), length=gaussians.ITERATIONS)[1][-1]


def plain_jax(x, k, covariance_type):
    with jax.enable_x64(x.dtype == np.float64), jax.default_matmul_precision("highest"):
        return float(_run_plain_em(x, *get_start(x, k, covariance_type))), gaussians.ITERATIONS


def ours(x, k, covariance_type):
    return gaussians.create_estimator(moejax, x, k, covariance_type).fit(x).lower_bound_, gaussians.ITERATIONS


def _measure(library, shape, repeats):
    """Seconds for 20 iterations, and the log-likelihood."""
    n, d, k, covariance_type, dtype = shape
    x = _get_samples(n, d, k, dtype)
    seconds, (likelihood, done) = measure_time(lambda: library(x, k, covariance_type), repeats)
    return seconds / done * gaussians.ITERATIONS, likelihood


def em():
    """a whole warm fit of 20 iterations from rows in host memory; ratio (log-likelihood minus ours)"""
    # A process for each library, so that one that hangs or exhausts its memory does not take the others with it.
    process = partial(multiprocessing.get_context("spawn").Pool, 1)
    pools = {library: process() for library in (ours, gaussians.gmmx, scikit_learn, pomegranate, torchgmm, plain_jax)}
    for shape in SHAPES:
        deadline, failures = time.monotonic() + TIMEOUT_SECONDS, {}
        first_fits = {library: pool.apply_async(_measure, (library, shape, 1)) for library, pool in pools.items()}
        for library, fit in first_fits.items():
            try:
                fit.get(max(deadline - time.monotonic(), 0))
            except (ImportError, ValueError, RuntimeError, multiprocessing.TimeoutError) as error:
                failures[library] = repr(error)[:80]
                pools[library].terminate()
                pools[library] = process()
        seconds, likelihood = pools[ours].apply(_measure, (ours, shape, REPEATS))
        line = "{:,} x {}, {} {}, {.__name__}: ".format(*shape) + f"{1e3 * seconds:.1f} ms"
        for peer in list(pools)[1:]:
            if peer in failures:
                line += f"; {peer.__name__} fails ({failures[peer]})"
            else:
                peer_seconds, their_likelihood = pools[peer].apply(_measure, (peer, shape, REPEATS))
                line += f"; {peer.__name__} {peer_seconds / seconds:.1f}x ({their_likelihood - likelihood:+.0e})"
        print(line, flush=True)
    for pool in pools.values():
        pool.terminate()


def table_2():
    """both recipes, 20 cells of 25 runs"""
    (cold, _), (warm, runs) = (measure_time(lambda: nowlan.reproduce([2]), 1) for _ in range(2))
    print(f"{cold:.1f} s cold, {warm:.1f} s warm; {runs.evaluations.sum():,} evaluations")
    print(runs.groupby(["recipe", "system", "inputs"]).train_error.mean().unstack().round(1))


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    run_sections({f.__name__: f for f in (em, table_2)})
