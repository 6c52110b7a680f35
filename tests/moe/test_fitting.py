"""`moe.fit` with each kind of target, module and optimizer."""

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats
from sklearn.linear_model import PoissonRegressor

from moejax import Batch, Status, moe, optimize

KEY = jax.random.key(0)
LABELS = np.arange(120) % 3
X = (np.random.default_rng(0).normal(size=(120, 2)) / 3 + 2 * np.eye(3)[LABELS, :2] - 0.7).astype(np.float32)


class LinenDropout(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=not train)(nn.relu(nn.Dense(8)(x))))


class NNXDropout(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.output = nnx.Linear(2, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.output(self.dropout(nnx.relu(self.hidden(x))))


def compute_accuracy(model, solver):
    solution = jax.jit(lambda key: moe.fit(key, model, Batch(X, LABELS), solver=solver))(KEY)
    return np.mean(jax.jit(model.predict)(solution.params, Batch(X)).argmax(1) == LABELS)


def test_a_one_dimensional_target_is_one_column(strict, rng):
    x, model = X.astype(float), moe.MixtureOfExperts(1, moe.MLP(1), family=moe.Gaussian())
    y = x @ [1.0, -2.0] + rng.normal(size=120) / 4
    flat, column = (moe.fit(KEY, model, Batch(x, targets)) for targets in (y, y[:, None]))
    chex.assert_trees_all_equal(flat, column)
    design = np.c_[np.ones(120), x]
    residuals = y - design @ np.linalg.lstsq(design, y)[0]
    assert -flat.loss == pytest.approx(stats.norm.logpdf(residuals, 0, residuals.std()).mean())


def test_a_poisson_regression_needs_no_offset(strict, rng):
    x, y = X.astype(float), rng.poisson(np.exp(1 + X[:, 0]))
    model = moe.MixtureOfExperts(1, moe.MLP(1), family=moe.Poisson())
    expected = PoissonRegressor(alpha=0, tol=1e-10).fit(x, y).predict(x)
    np.testing.assert_allclose(model.predict(moe.fit(KEY, model, Batch(x, y)).params, Batch(x))[:, 0], expected, 1e-4)


def test_labels_out_of_range_fail():
    assert moe.fit(KEY, moe.MixtureOfExperts(2, moe.MLP(3)), Batch(X, LABELS + 1)).status == Status.NON_FINITE


@pytest.mark.parametrize("n_experts", [3, (2, 2)])
def test_em_traces_in_both_precisions_in_one_process(n_experts):
    model = moe.MixtureOfExperts(n_experts, moe.MLP(1), family=moe.Gaussian())
    for dtype in np.float64, np.float32:
        with jax.enable_x64(dtype == np.float64):
            batch = Batch(np.asarray(X, dtype), np.asarray(LABELS, dtype))
            assert jax.eval_shape(moe.fit, KEY, model, batch).loss.dtype == dtype


def test_em_refuses_a_classifier():
    with pytest.raises(ValueError, match="EM"):
        moe.fit(KEY, moe.MixtureOfExperts(2, moe.MLP(3)), Batch(X, LABELS), solver=moe.EM())


@pytest.mark.parametrize(
    "create_module",
    [
        lambda: nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(3)]),
        LinenDropout,
        lambda: nnx.Linear(2, 3, rngs=nnx.Rngs(0)),
        lambda: NNXDropout(nnx.Rngs(0)),
    ],
    ids=["sequential", "linen-dropout", "nnx", "nnx-dropout"],
)
def test_flax_modules_serve_as_experts_and_gates(create_module):
    model = moe.MixtureOfExperts(3, create_module(), create_module())
    assert compute_accuracy(model, optimize.OptaxSolver(optax.adam(0.05), max_steps=100, batch_size=40)) > 0.95
    outputs = model.apply_experts(model.init(KEY, Batch(X)), X)
    assert not np.allclose(outputs[:, 0], outputs[:, 1])


def test_dropout_is_unbiased_and_needs_a_key():
    network, x = moe.MLP(2, (50,), "relu", dropout_rate=0.3), np.ones((1, 4000), np.float32)
    params = network.init_copies(np.random.default_rng(0), 1, 1, np.float32)
    first, second = params["layer_0"][0], params["layer_1"][0]
    terms = second[:, 1:] * np.maximum(first.sum(1), 0)[None]
    expected = second[:, 0] + terms.sum(1)
    np.testing.assert_allclose(network.apply_copies(params, x)[0, :, 0], expected, atol=1e-5)
    outputs = network.apply_copies(params, x, KEY)[0]
    np.testing.assert_allclose(outputs.mean(1), expected, atol=0.02)
    np.testing.assert_allclose(outputs.var(1), (terms**2).sum(1) * 0.3 / 0.7, rtol=0.1)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.noisy_sgd(0.5, 1e-4, key=0),
        optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau()),
    ],
    ids=["lbfgs", "polyak_sgd", "noisy_sgd", "reduce_on_plateau"],
)
def test_any_optax_optimizer_trains(optimizer):
    assert compute_accuracy(moe.MixtureOfExperts(2, moe.MLP(3)), optimize.OptaxSolver(optimizer, max_steps=100)) > 0.95
