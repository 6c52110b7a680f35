"""The mixture of experts against plain NumPy and SciPy."""

import chex
import jax
import numpy as np
import pytest
from scipy import special, stats

from moejax import Batch, moe
from moejax.core.tree import tree_take
from moejax.moe.blended import BlendedExperts
from moejax.moe.growth import get_active_experts

pytestmark = pytest.mark.usefixtures("strict")
KEY = jax.random.key(0)
X, GATE_X = np.split(np.random.default_rng(0).normal(size=(12, 5)), [2], 1)
BATCH = Batch(X, np.random.default_rng(1).integers(4, size=12), gate_x=GATE_X)


def create_mixture(family):
    model = moe.MixtureOfExperts(3, moe.MLP(4, (5,), "sigmoid"), moe.MLP(3, (2,)), family)
    return model, jax.tree.map(np.array, model.init(np.random.default_rng(0), BATCH))


def apply_layers(layers, copy, x, activation):
    first, second = layers["layer_0"][copy], layers["layer_1"][copy]
    return activation(x @ first[:, 1:].T + first[:, 0]) @ second[:, 1:].T + second[:, 0]


def compute_reference(params, gate_x=GATE_X):
    """Return the gate `(n_samples, n_experts)` and the experts' logits `(n_experts, n_samples, n_classes)`."""
    gate = special.softmax(apply_layers(params["gate"], 0, gate_x, np.tanh), 1)
    return gate, np.array([apply_layers(params["experts"], i, X, special.expit) for i in range(3)])


@pytest.mark.parametrize("y", [BATCH.y, np.eye(4)[BATCH.y]], ids=["labels", "one-hot"])
def test_equation_1_responsibilities_and_prediction(y):
    (model, params), batch = create_mixture(moe.SquaredError()), BATCH._replace(y=y)
    gate, logits = compute_reference(params)
    outputs = special.expit(logits)
    joint = gate.T * np.exp(-((np.eye(4)[BATCH.y] - outputs) ** 2).sum(2) / (2 * 0.25**2))
    chex.assert_trees_all_close(model.log_likelihood(params, batch), np.log(joint.sum(0)).sum())
    chex.assert_trees_all_close(model.compute_responsibilities(params, batch), (joint / joint.sum(0)).T)
    chex.assert_trees_all_close(model.predict(params, batch._replace(y=None)), np.einsum("ne,enc->nc", gate, outputs))


def test_a_narrow_sigma_stays_finite():
    model, params = create_mixture(moe.SquaredError(0.001))
    chex.assert_tree_all_finite(jax.jit(jax.value_and_grad(model.log_likelihood))(params, BATCH))


def test_a_group_sums_its_samples_before_the_logsumexp(rng):
    model, params = create_mixture(moe.Categorical())
    weight, group_index, group_weight = rng.uniform(size=12), np.arange(12) % 3, np.array([1.0, 2, 0])
    batch = Batch(X, BATCH.y, weight, GATE_X[group_index], None, group_index, group_weight)
    gate, logits = compute_reference(params)
    likelihoods = special.softmax(logits, 2)[:, np.arange(12), BATCH.y] ** weight
    expected = group_weight @ [np.log(gate[g] @ likelihoods[:, group_index == g].prod(1)) for g in range(3)]
    chex.assert_trees_all_close(model.log_likelihood(params, batch), expected)


def test_families_match_scipy(rng):
    outputs, y, exposure = rng.normal(size=(12, 1)), BATCH.y[:, None] * 1.0, np.full((12, 1), 5.0)
    gaussian_params = moe.Gaussian().init_params(np.array([[2.0]]))
    for family, params, expected in [
        (moe.Gaussian(), gaussian_params, stats.norm.logpdf(y, outputs, 2.0)),
        (moe.Poisson(), {}, stats.poisson.logpmf(y, np.exp(outputs + exposure))),
        (moe.Binomial(), {}, stats.binom.logpmf(y, exposure, special.expit(outputs))),
    ]:
        chex.assert_trees_all_close(family.log_prob(outputs, y, exposure, params), expected[:, 0])


def test_quadratic_experts_see_squares_and_products(rng):
    model = moe.MixtureOfExperts(1, moe.MLP(2, quadratic=True))
    params, (a, b) = model.init(rng, Batch(X)), X.T
    expected = params["experts"]["layer_0"][0] @ np.array([a**0, a, a * a, b, a * b, b * b])
    chex.assert_trees_all_close(model.apply_experts(params, X)[:, 0], expected.T)


def test_an_overflowing_sample_of_weight_zero_does_not_affect_the_gradient(rng):
    model = moe.MixtureOfExperts(3, moe.MLP(4, quadratic=True))
    params, compute_gradient = model.init(rng, BATCH), jax.jit(jax.grad(model.log_likelihood))
    weight = np.r_[0.0, np.ones(11)]
    overflowing = BATCH._replace(x=np.where(weight[:, None] > 0, X, 1e300), sample_weight=weight)
    expected = compute_gradient(params, tree_take(BATCH, slice(1, None)))
    chex.assert_trees_all_close(compute_gradient(params, overflowing), expected)


def test_growth_keeps_the_function_until_the_copies_are_jittered(rng):
    model, params = create_mixture(moe.SquaredError())
    wider = BATCH._replace(gate_x=np.c_[GATE_X, rng.normal(size=(12, 2))])
    (larger, exact), (_, jittered) = (moe.grow(rng, model, params, wider, 10, jitter) for jitter in (0.0, 0.05))
    chex.assert_trees_all_close(larger.log_likelihood(exact, wider), model.log_likelihood(params, BATCH))
    assert not np.allclose(*jittered["experts"]["layer_0"][::3][:2])


def test_pruning_removes_an_unused_expert_and_keeps_the_predictions():
    model, params = create_mixture(moe.SquaredError())
    params["gate"]["layer_1"][0, 1, 0] -= 50
    active = get_active_experts(np.asarray(model.apply_gate(params, GATE_X)).mean(0))
    assert active == [0, 2]
    smaller, kept = moe.prune(model, params, active)
    assert smaller.n_experts == len(kept["experts"]["layer_0"]) == 2
    chex.assert_trees_all_close(smaller.predict(kept, BATCH), model.predict(params, BATCH))


def test_a_gate_without_inputs_compiles_under_a_plain_jit(rng):
    model, x = BlendedExperts(8, 10, 3), rng.normal(size=(2048, 2)).astype(np.float32)
    batch = Batch(x, np.arange(2048) % 10, gate_x=x[:, :0])
    with jax.enable_x64(False):
        shapes = jax.eval_shape(model.init, KEY, batch)
        params = jax.tree.map(lambda leaf: 0.1 * rng.normal(size=leaf.shape).astype(np.float32), shapes)
        chex.assert_trees_all_close(jax.jit(model.predict)(params, batch), model.predict(params, batch), atol=1e-4)


def test_blended_experts_are_student_densities_that_move_with_the_gate(rng):
    model = BlendedExperts(2, 4, temperature=3.0)
    params = jax.tree.map(lambda leaf: 0.3 * rng.normal(size=leaf.shape), jax.eval_shape(model.init, KEY, BATCH))
    kernel = params["gate"]["layer_0"][0]
    blend = 3 * (2 * special.softmax((kernel[:, 0] + kernel[:, 1:] @ GATE_X[0]) / 3) - 1)
    densities = []
    for c in range(4):
        factor = np.tril(params["whitening"][c], -1) + np.diag(np.exp(np.diag(params["whitening"][c])))
        offset = (params["shared_offsets"] + params["class_offsets"][c]) @ blend
        center = params["means"][c] + params["mode_offsets"][0, c] + offset
        densities.append(stats.multivariate_t(center, np.linalg.inv(factor.T @ factor), df=8).pdf(X[0]))
    chex.assert_trees_all_close(model.predict(params, BATCH)[0], np.array(densities) / sum(densities))
