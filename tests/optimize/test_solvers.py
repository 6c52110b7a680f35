"""The gradient solvers against SciPy and scikit-learn."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from moejax import Batch, Status, moe, optimize, solve
from moejax.core.tree import pytree_dataclass
from moejax.optimize import anderson, line_search

record_trial = jax.jit(line_search.record_trial)


@pytree_dataclass
class Rosenbrock(optimize.Model):
    offset: float = 0.0

    def sum_log_likelihood(self, x, block):
        return -((100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() + self.offset) * block.sample_weight.sum()


def minimize(solver, start):
    return solve(solver, start, Batch(np.zeros((1, 1))))


@pytest.mark.parametrize(("solver_class", "method"), [(optimize.ConjugateGradient, "CG"), (optimize.LBFGS, "L-BFGS-B")])
def test_minima_and_evaluation_counts_match_scipy(strict, rng, solver_class, method):
    starts = rng.uniform(0, 2, (8, 3))  # From four dimensions there is a second minimum.
    ours = jax.vmap(minimize, (None, 0))(solver_class(Rosenbrock(), tol=1e-8, max_steps=5000), starts)
    options = {"gtol": 1e-8} | ({"norm": 2} if method == "CG" else {"ftol": 0})
    expected = [
        scipy.optimize.minimize(scipy.optimize.rosen, x, jac=scipy.optimize.rosen_der, method=method, options=options)
        for x in starts
    ]
    assert (ours.status == Status.CONVERGED).all()
    chex.assert_trees_all_close(ours.params, np.array([fit.x for fit in expected]), atol=1e-5)
    assert ours.n_evaluations.sum() < 1.4 * sum(fit.nfev for fit in expected)
    assert len(set(ours.n_evaluations.tolist())) > 1


@given(st.floats(-3, 2), st.floats(0.1, 5))
def test_an_accepted_step_meets_both_wolfe_conditions(log_step_size, scale):
    def evaluate(t):
        root = np.hypot(1, scale * t)
        return np.float32(root - 0.8 * scale * t), np.float32(scale**2 * t / root - 0.8 * scale)

    loss, slope = evaluate(0.0)
    search, is_accepted = line_search.start_search(loss, slope, jnp.float32(10**log_step_size)), False
    while not is_accepted:
        step_size = float(search.step_size)
        search, is_accepted = record_trial(search, *evaluate(step_size), 0.1)
    assert evaluate(step_size)[0] <= loss + 1e-4 * step_size * slope
    assert abs(evaluate(step_size)[1]) <= 0.1 * abs(slope)


def test_each_run_of_a_batch_has_its_own_status():
    def run(start, tol, max_steps):
        return minimize(optimize.ConjugateGradient(Rosenbrock(1.0), tol=tol, max_steps=max_steps), start)

    starts = np.float32([[0, 0], [0, 0], [0, 0], [np.nan, 0]])
    solutions = jax.vmap(run)(starts, np.float32([1e-1, -1, 0, 0]), np.array([999, 999, 7, 999]))
    assert solutions.status.tolist() == [Status.CONVERGED, Status.STALLED, Status.STEP_LIMIT, Status.NON_FINITE]
    assert solutions.n_evaluations[2:].tolist() == [7, 1]


def test_optax_steps_are_those_of_a_plain_loop(strict):
    x = np.array([0.5, 0.0, 0.3])
    solution = minimize(optimize.OptaxSolver(optax.sgd(1e-3), Rosenbrock(), tol=0.0, max_steps=300), x)
    for _ in range(300):
        x = x - 1e-3 * scipy.optimize.rosen_der(x)
    chex.assert_trees_all_close(solution.params, x)


def test_penalized_fits_reach_scikit_learns_logistic_regression(strict, vowels):
    x = np.log(vowels[["f1", "f2"]].to_numpy())
    batch, model = Batch((x - x.mean(0)) / x.std(0), vowels.vowel.factorize()[0]), moe.MixtureOfExperts(1, moe.MLP(10))
    expected = LogisticRegression(alpha=10, tol=1e-10, max_iter=1000).fit(batch.x, batch.y).predict_proba(batch.x)
    adam, settings = optax.adam(optax.cosine_decay_schedule(0.05, 4000)), {"penalty": 10.0, "tol": 1e-8}
    for solver, atol in [
        (optimize.LBFGS(**settings), 1e-5),
        (optimize.OptaxSolver(adam, batch_size=95, max_steps=4000, **settings), 0.03),
    ]:
        params = moe.fit(jax.random.key(0), model, batch, solver=solver).params
        np.testing.assert_allclose(model.predict(params, batch), expected, atol=atol)


def test_extrapolation_finds_the_fixed_point_of_a_slow_iteration(strict):
    rates, target = np.array([0.01, 0.05, 0.5]), np.array([3.0, -2.0, 1.0])

    def iterate(_, carry):
        point, history = carry
        history = anderson.update_history(history, point, rates * (target - point))
        return anderson.extrapolate_point(history), history

    point, _ = jax.lax.fori_loop(0, 30, iterate, (jnp.zeros(3), anderson.create_history(jnp.zeros(3))))
    # Thirty plain steps would leave three quarters of the first coordinate's error.
    chex.assert_trees_all_close(point, target, atol=1e-4)
