"""Times oneDAL for gaussians.py. It needs only NumPy and daal4py, which has no build for Python 3.15."""

import sys

from common import create_clusters, get_start, measure_time, np  # isort: skip
import daal4py


def fit(x, k, covariance_type, max_iterations, tol=0.0, start=None):
    weights, means, unit = get_start(x, k, covariance_type)
    em = daal4py.em_gmm(
        k,
        "float" if x.dtype == np.float32 else "double",
        maxIterations=max_iterations,
        accuracyThreshold=tol * len(x),
        covarianceStorage="full" if covariance_type == "full" else "diagonal",
    )
    result = em.compute(x, *(start or (weights[None], means, list(map(np.atleast_2d, unit)))))
    return result.goalFunction.item() / len(x), result.nIterations.item()


def iterations(n, d, k, covariance_type, dtype, count):
    x = create_clusters(int(n), int(d), int(k), np.dtype(dtype))
    seconds, (likelihood, completed) = measure_time(lambda: fit(x, int(k), covariance_type, int(count)))
    return seconds / completed * int(count), likelihood


def convergence(path, max_iterations):
    """Run EM from the start in an .npz file for `max_iterations`."""
    with np.load(path) as arrays:
        x, start = arrays["x"], (arrays["weights"][None], arrays["means"], list(arrays["covariances"]))
    seconds, (likelihood, _) = measure_time(lambda: fit(x, len(start[1]), "full", int(max_iterations), start=start), 2)
    return seconds, likelihood


def many(start_name, tol):
    datasets, init = [create_clusters(400, 2, 2, seed=seed) for seed in range(1000)], daal4py.em_gmm_init(2, "float")

    def fit_dataset(x):
        start = init.compute(x) if start_name == "own start" else None
        return fit(x, 2, "full", 1000, float(tol), start and (start.weights, start.means, start.covariances))[0]

    return measure_time(lambda: np.mean(list(map(fit_dataset, datasets))), 1)


if __name__ == "__main__":
    print(*{"iterations": iterations, "convergence": convergence, "many": many}[sys.argv[1]](*sys.argv[2:]))
