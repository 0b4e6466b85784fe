"""Iterative LQR, costs and autoregressions, each against a closed form or a plain twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import solve_discrete_are
from scipy.optimize import minimize

from dubio.agents.model_based import ilqr
from dubio.agents.model_based.costs import fit_costs
from dubio.agents.model_based.differences import cost_expansion
from dubio.agents.model_based.history import DRIFTS, Episodes, kalman_gains
from dubio.agents.model_based.regression import ParticleFunctions
from dubio.agents.model_based.structure import Structure
from tests.checks import check_close

A, B = np.array([[1.1, 0.2], [0.0, 0.9]]), np.array([[0.1, 0.0], [0.5, 1.0]])


def backward(horizon, start, bound=np.inf):
    """For x' = A x + B u at the cost (|x'|^2 + |u|^2) / 2, around the plan of no action."""
    rows = np.zeros((horizon + 1, 8))
    rows[:, :2] = [np.linalg.matrix_power(A, t) @ start for t in range(horizon + 1)]
    curvatures = np.tile(np.diag([1.0, 1, 0, 0, 1, 1, 0, 0, 0, 0]), (horizon, 1, 1))
    jacobians = np.tile(np.hstack([A, B, np.zeros((2, 4))]), (horizon, 1, 1))
    local = jacobians, np.zeros((horizon, 2)), np.pad(rows[1:, :2], ((0, 0), (0, 8))), curvatures
    bounds = np.array([[-bound] * 2, [bound] * 2])
    return ilqr.backward(local, rows[:-1], bounds, np.full((horizon, 2), np.inf), np.zeros(2))


def test_the_backward_pass_solves_the_riccati_equation():
    value = solve_discrete_are(A, B, np.eye(2), np.eye(2))
    gain, start = -np.linalg.solve(np.eye(2) + B.T @ value @ B, B.T @ value @ A), np.array([1.0, -0.5])
    steps, gains = backward(60, start)
    check_close(gains[0, :, :2], gain, atol=1e-5)
    check_close(steps[0], gain @ start, atol=1e-4)


def test_an_action_at_its_bound_has_no_feedback_and_the_other_makes_up_for_it():
    start = np.array([1.0, 2.0])
    steps, gains = backward(1, start, bound=0.7)
    best = minimize(lambda u: np.square(A @ start + B @ u).sum() + u @ u, [0, 0], bounds=[(-0.7, 0.7)] * 2, tol=1e-12).x
    assert best[1] == -0.7 < best[0]
    check_close(steps[0], best, atol=1e-5)
    assert not gains[0, 1].any()
    check_close(gains[0, 0, :2], -B[:, 0] @ A / (1 + B[:, 0] @ B[:, 0]), atol=1e-6)


def test_differences_give_a_parabola_exactly():
    curvature, z = np.array([[2.0, -1, 0], [-1, 3, 0], [0, 0, 0]]), np.array([[0.3, -2.0, 5.0]])
    found = cost_expansion(lambda x: -((x @ curvature) * x).sum(1) / 2, z, np.array([1.0, 10, 0]), sharp=True)
    check_close(found[0], z @ curvature, atol=1e-6)
    check_close(found[1][0], curvature, atol=1e-5)


@pytest.mark.parametrize("penalty", [np.abs, np.square])
def test_costs_recover_a_tracking_reward_and_hold_beyond_their_data(penalty):
    def steps(rng, reach):
        level, target, action, change = reach * rng.uniform(-1, 1, (4, 300))
        z = np.c_[level + change, target, level, target, action, np.zeros((300, 3))]
        return z, 3 - 2 * penalty(level + change - target) - 0.1 * action**2

    rng = np.random.default_rng(0)
    costs = fit_costs(*steps(rng, 1), np.array([False, True]), 1)
    z, rewards = steps(rng, 3)
    check_close(costs(z), rewards, atol=0.01 * np.ptp(rewards))
    # The native loop, its twin in torch, and the gradient that the planner is given.
    twin = costs(inputs := torch.from_numpy(z).requires_grad_())
    check_close(twin.detach(), costs(z), atol=1e-8)
    check_close(-torch.autograd.grad(twin.sum(), inputs)[0], costs.expansion(z)[0], atol=1e-8)


def test_the_disturbance_filter_is_the_gaussian_posterior_mean():
    (variance, growth), steps = DRIFTS[3], np.arange(12)
    prior, residuals = variance + growth * np.minimum.outer(steps, steps), np.random.default_rng(0).normal(size=12)
    estimate = 0.0
    for gain, residual in zip(kalman_gains(3, 0), residuals, strict=False):
        estimate += gain * (residual - estimate)
    check_close(estimate, prior[-1] @ np.linalg.solve(prior + np.eye(12), residuals))


@pytest.fixture(scope="module")
def noisy_lag():
    """x' = 0.9 x + 0.1 u, seen through noise that is as large as the state."""
    rng, x = np.random.default_rng(0), [0.0]
    for action in (actions := rng.uniform(-1, 1, (3000, 1)))[:, 0]:
        x.append(0.9 * x[-1] + 0.1 * action)
    y = (x + 0.1 * rng.normal(size=3001))[:, None]
    return Episodes(y[:-1], actions, np.zeros(3000), np.diff(y, axis=0), np.zeros(3000, bool), np.arange(3000) - 1)


def test_with_a_history_sensor_noise_is_not_taken_for_dynamics(noisy_lag):
    def response(history):
        structure = Structure(np.zeros(1), np.zeros(1, bool), history, shape="linear")
        model = ParticleFunctions(structure.autoregression(noisy_lag, noisy_lag.usable), 1, 0)
        row = np.zeros(2 * history + 2)
        for _ in range(10):
            row[1] = 1.0
            row = np.r_[row[0] + model.mean(row[None])[0, 0], 0.0, row[:-2]]
        return row[0]

    assert response(0) < 0.35
    assert response(12) == pytest.approx(1 - 0.9**10, abs=0.06)  # the standard error is about 0.012


@pytest.mark.parametrize("shape", ["linear", "cubic", "radial"])
def test_native_autoregressions_are_their_plain_twins(noisy_lag, shape):
    data = replace(noisy_lag, changes=noisy_lag.changes + np.sin(3 * noisy_lag.actions))
    fitted = Structure(np.zeros(1), np.zeros(1, bool), 2, 2, shape).autoregression(data, data.ages < 300)
    rng = np.random.default_rng(1)
    plans, rows, gains, shocks = (rng.normal(size=size) for size in [(5, 70, 1), (5, 6), (5, 1, 6), (5, 3, 1, 1)])
    gains[..., 1], box = 0, np.array([[-9.0], [9.0], [0.1]])
    course = ilqr.Course(plans, rows, gains, np.array([[-2.0], [2.0]]), np.ones((5, 1)), shocks, box)
    fast, plain = np.zeros((2, 6, 3, 70, 6))
    ParticleFunctions(fitted, 3, 4).follow(course, fast, mean=False)
    ParticleFunctions(fitted, 3, 4, native=False).follow(course, plain, mean=False)
    check_close(fast, plain, atol=1e-8)
    check_close(ParticleFunctions(fitted, 3, 4).mean(rows), fitted.posterior.predict(rows).mean, atol=1e-9)
