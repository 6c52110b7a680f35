"""What every public solver and pure function promises under JAX's transformations."""

from dataclasses import replace
from functools import cache

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from moejax import Batch, Status, adaptation, gaussian_network, gmm, moe, optimize, select_best, solve, solve_many
from moejax.core.tree import tree_stack, tree_take
from moejax.execution import Plan

pytestmark = pytest.mark.usefixtures("strict")
N_SAMPLES = 90
CLASSIFIER = moe.MixtureOfExperts(2, moe.MLP(3, (3,)))
REGRESSOR = moe.MixtureOfExperts(2, moe.MLP(1), family=moe.Gaussian())
SOLVERS = {
    "gmm.EM": gmm.EM(reg_covar=1e-3, max_steps=12),
    "moe.EM": moe.EM(REGRESSOR, penalty=0.1, max_steps=12),
    "LBFGS": optimize.LBFGS(CLASSIFIER, penalty=0.1, max_steps=12),
    "ConjugateGradient": optimize.ConjugateGradient(CLASSIFIER, penalty=0.1, max_steps=12),
    "OptaxSolver": optimize.OptaxSolver(optax.adam(0.05), CLASSIFIER, penalty=0.1, max_steps=12),
}
PLANS = [
    Plan("runs", 1),
    Plan("runs", 2, blocks_per_iteration=2, initial_steps=3),
    Plan("runs", 2, sequential=True),
    Plan("chunks", 1),
    Plan("stream", 2),
    Plan("devices", 2),
]
for_each_solver = pytest.mark.parametrize("name", SOLVERS)


def create_batch(name="LBFGS", seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(N_SAMPLES) % 3
    x = rng.normal(size=(N_SAMPLES, 2)) + 2.5 * np.eye(3)[labels, :2]
    targets = {"gmm.EM": None, "moe.EM": x[:, 0] * (-1) ** labels + 0.3 * rng.normal(size=N_SAMPLES)}
    return Batch(x, targets.get(name, labels), rng.uniform(0.5, 1.5, N_SAMPLES))


@cache
def get_initial_params(name):
    """Return three runs' initial parameters."""
    batch, rng = create_batch(name), np.random.default_rng(0)
    if name == "gmm.EM":
        return tree_stack([gmm.create_params(np.ones(3) / 3, batch.x[i : i + 3], [np.eye(2)] * 3) for i in range(3)])
    return tree_stack([SOLVERS[name].model.init(rng, batch) for _ in range(3)])


@cache
def get_vmap_solution(name):
    return jax.vmap(lambda params: solve(SOLVERS[name], params, create_batch(name)))(get_initial_params(name))


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-6, atol=1e-8)


@for_each_solver
def test_vmap_equals_a_loop(name):
    runs = [solve(SOLVERS[name], tree_take(get_initial_params(name), run), create_batch(name)) for run in range(3)]
    assert_close(tree_stack(runs), get_vmap_solution(name))
    assert all(run.loss < run.loss_history[0] for run in runs)


@for_each_solver
def test_eager_equals_jit(name):
    arguments = replace(SOLVERS[name], max_steps=2), tree_take(get_initial_params(name), 0), create_batch(name)
    with jax.disable_jit():
        eager = solve(*arguments)
    assert_close(eager, solve(*arguments))


@for_each_solver
@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: f"{plan.strategy}-{plan.slot_count}-{plan.sequential}")
def test_solve_many_equals_vmap(name, plan):
    solutions = solve_many(SOLVERS[name], get_initial_params(name), create_batch(name), plan=plan)
    assert_close(solutions, get_vmap_solution(name))


@for_each_solver
def test_a_sweep_of_hyperparameters_traces_once(name):
    chex.clear_trace_counter()
    traced_solve = jax.jit(chex.assert_max_traces(solve, n=1))
    hyperparameter, params = "reg_covar" if name == "gmm.EM" else "penalty", tree_take(get_initial_params(name), 0)
    solvers = [replace(SOLVERS[name], tol=1e-9 * i, max_steps=9 + i, **{hyperparameter: 0.1 * i}) for i in (1, 2, 3)]
    assert len({float(traced_solve(solver, params, create_batch(name)).loss) for solver in solvers}) == 3


@for_each_solver
def test_derivatives_through_a_fit_match_finite_differences(name):
    batch, params = create_batch(name), tree_take(get_initial_params(name), 0)
    hyperparameter = "reg_covar" if name == "gmm.EM" else "penalty"
    solver = replace(SOLVERS[name], tol=0.0)
    if solver.differentiates_implicitly:
        solver = replace(solver, tol=1e-13, max_steps=3000)
    reference_solver = solver
    if name == "ConjugateGradient":  # It stalls too far from the optimum for finite differences, so L-BFGS finds that.
        reference_solver = replace(SOLVERS["LBFGS"], penalty=2.0, tol=1e-13, max_steps=3000)
        params = solve(reference_solver, params, batch).params

    def compute_held_out_score(value, sample_weight, solver=solver):
        fit = solve(replace(solver, **{hyperparameter: value}), params, batch._replace(sample_weight=sample_weight))
        held_out = create_batch(name, seed=1)
        if name == "gmm.EM":
            return gmm.log_prob(fit.params, held_out.x).sum()
        return solver.model.log_likelihood(fit.params, held_out)

    gradients = jax.jit(jax.grad(compute_held_out_score, (0, 1)))(2.0, batch.sample_weight)
    direction, step = np.cos(np.arange(N_SAMPLES)), 1e-2
    for value_step, weight_step in ((step, 0 * direction), (0.0, step * direction)):
        after, before = (
            compute_held_out_score(2.0 + sign * value_step, batch.sample_weight + sign * weight_step, reference_solver)
            for sign in (1, -1)
        )
        expected = gradients[0] * value_step + gradients[1] @ weight_step
        np.testing.assert_allclose((after - before) / 2, expected, rtol=5e-3)
        assert abs(expected) > 1e-7


@for_each_solver
def test_wrong_ranks_raise(name):
    batch, params = create_batch(name), tree_take(get_initial_params(name), 0)
    for invalid in (
        batch._replace(x=batch.x[:, 0]),
        batch._replace(x=batch.x.T),
        batch._replace(sample_weight=batch.x),
    ):
        with pytest.raises(ValueError, match=r"x |sample_weight"):
            solve(SOLVERS[name], params, invalid)


def get_mixture():
    return tree_take(get_initial_params("gmm.EM"), 0)


def get_classifier_params():
    return tree_take(get_initial_params("LBFGS"), 0)


@cache
def get_network():
    return gaussian_network.fit(jax.random.key(0), create_batch(), 3, 1).params


def adapt_means(method):
    return lambda x: adaptation.adapt_gmm(get_mixture(), Batch(x), method).params.means


LABELS = np.arange(N_SAMPLES) % 3
PRIOR = adaptation.SpeakerPrior(np.ones((3, 2, 1)))
#: Functions of `x` that are also differentiable in it.
FUNCTIONS = {
    "gmm.log_prob": lambda x: gmm.log_prob(get_mixture(), x),
    "gmm.predict_proba": lambda x: gmm.predict_proba(get_mixture(), x),
    "gmm.m_step": lambda x: gmm.get_covariances(gmm.m_step(get_mixture(), gmm.e_step(get_mixture(), Batch(x)))),
    "predict": lambda x: CLASSIFIER.predict(get_classifier_params(), Batch(x)),
    "log_likelihood": lambda x: CLASSIFIER.log_likelihood(get_classifier_params(), Batch(x, LABELS)),
    "apply_experts": lambda x: CLASSIFIER.apply_experts(get_classifier_params(), x),
    "apply_gate": lambda x: CLASSIFIER.apply_gate(get_classifier_params(), x),
    "responsibilities": lambda x: CLASSIFIER.compute_responsibilities(get_classifier_params(), Batch(x, LABELS)),
    "gaussian_network.predict": lambda x: gaussian_network.predict(get_network(), x),
    "gaussian_network.predict_proba": lambda x: gaussian_network.predict_proba(get_network(), x),
    "ML": adapt_means(adaptation.ML(5.0, max_steps=2)),
    "MAP": adapt_means(adaptation.MAP(max_steps=2, update=("means", "covariances", "weights"))),
    "MLLR": adapt_means(adaptation.MLLR(max_steps=2)),
    "Eigenvoices": adapt_means(adaptation.Eigenvoices(PRIOR, max_steps=2)),
    "Cascade": adapt_means(adaptation.Cascade(PRIOR, max_steps=2)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_transform_and_check_ranks(name):
    function, xs = FUNCTIONS[name], np.stack([create_batch(seed=seed).x for seed in range(2)])
    eager = np.stack([function(x) for x in xs])
    assert_close(jax.jit(jax.vmap(function))(xs), eager)

    def compute_scalar(x):
        return jnp.sin(function(x)).sum()

    expected = (compute_scalar(xs[0] + 1e-5 * xs[1]) - compute_scalar(xs[0] - 1e-5 * xs[1])) / 2e-5
    forward = jax.jit(lambda x, tangent: jax.jvp(compute_scalar, (x,), (tangent,))[1])(*xs)
    reverse = jnp.vdot(jax.jit(jax.grad(compute_scalar))(xs[0]), xs[1])
    np.testing.assert_allclose([forward, reverse], expected, rtol=1e-4)
    for invalid in (xs[0, :, 0], xs[0].T, xs):
        with pytest.raises(ValueError, match=r"shape|features"):
            function(invalid)


def test_whole_fits_nest_under_vmap_over_seeds_sizes_and_speakers():
    x, keys = create_batch().x, jax.random.split(jax.random.key(0), 2)
    sample_weight = (np.arange(N_SAMPLES) < np.array([[N_SAMPLES], [60]])).astype(float)

    def fit(key, n_active, weight):
        return gmm.fit(key, Batch(x, sample_weight=weight), 4, n_active=n_active, solver=gmm.EM(reg_covar=0.0))

    over_seeds = jax.vmap(fit, (0, None, None))
    fits = jax.jit(jax.vmap(jax.vmap(over_seeds, (None, 0, None)), (None, None, 0)))(keys, np.r_[1, 3], sample_weight)
    best = select_best(fits, axis=2)
    np.testing.assert_array_equal((best.params.weights > 0).sum(-1), [[1, 3], [1, 3]])
    assert_close(best.params.means[:, 0, 0], np.array([x.mean(0), x[:60].mean(0)]))
    assert (best.loss[:, 1] < best.loss[:, 0]).all()


def test_experts_sweep_over_sigma_and_the_number_of_active_experts():
    batch = create_batch()

    def fit(sigma, n_active):
        model = moe.MixtureOfExperts(3, moe.MLP(3), family=moe.SquaredError(sigma), n_active=n_active)
        solution = moe.fit(jax.random.key(0), model, batch, solver=optimize.LBFGS(penalty=0.1, max_steps=50))
        return model.apply_gate(solution.params, batch.x).max(0), solution.loss

    gate, loss = jax.jit(jax.vmap(fit))(np.array([0.5, 0.5, 1.0]), np.array([1, 2, 1]))
    np.testing.assert_array_equal((gate > 0).sum(1), [1, 2, 1])
    assert loss[2] < 0.5 * loss[0]


def test_select_best_never_chooses_a_failed_or_collapsed_run():
    solutions = get_vmap_solution("gmm.EM")._replace(
        loss=jnp.array([jnp.nan, -9.0, 1.0]), status=jnp.array([Status.NON_FINITE, Status.COLLAPSED, Status.STEP_LIMIT])
    )
    assert_close(select_best(solutions), tree_take(solutions, 2))
