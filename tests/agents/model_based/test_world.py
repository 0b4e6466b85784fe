"""What is learned of a world, and the trajectories that are sampled from it."""

import math
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import dubio
from dubio import agents, inference, models
from dubio.agents.control.spaces import actions_of
from dubio.agents.model_based.experience import Experience
from dubio.agents.model_based.simulator import WorldSimulator
from dubio.core.randomness import normal, torch_stream
from tests.agents.worlds import Regulator
from tests.checks import check_close, double

ACTIONS = actions_of(spaces.Box(-1, 1, (1,)))
A, B = double([[0.9, 0.2], [-0.1, 0.8]]), double([[0.0, 0.5]])


def linear_system(rows=200, noise=0.01):
    generator = torch_stream(0)
    states, actions = normal(generator, rows, 2), normal(generator, rows, 1).clamp(-1, 1)
    following = states @ A.T + actions @ B + noise * normal(generator, rows, 2)
    rewards = states[:, 0] - actions[:, 0] + noise * normal(generator, rows)
    return Experience(states, actions, rewards, following, torch.zeros(rows, dtype=torch.bool))


def learned(data, **settings):
    agent = agents.MPC(**settings)
    return agent, agent._world(data, ACTIONS, 0, None)


def test_it_recovers_a_linear_system_and_doubts_what_is_far_from_the_data():
    posterior = learned(linear_system(), model=models.LinearRegression())[1].steps.posterior
    check_close(posterior.weights.mean[:2, 1:], torch.cat([A - torch.eye(2), B.T], 1), atol=4 * 0.01 / (0.7 * 200**0.5))
    near, far = posterior.predict([[0, 0, 0], [30, 30, 0]]).epistemic_variance
    assert (far > 100 * near).all()


def drifting(q=0.5, **settings):
    """The world x' = x + c + N(0, q), where c ~ N(0, v) after four steps."""
    still = torch.zeros(4, 1, dtype=torch.float64)
    data = Experience(still, still, still[:, 0], double([[1], [-1], [1], [-1]]), still[:, 0] > 0)
    agent, world = learned(data, model=models.LinearRegression(prior_variance=1e-12, noise_variance=q), **settings)
    v = float(world.steps.posterior.predict([[0, 0]]).epistemic_variance)
    assert v == pytest.approx(q / 4, rel=0.05)
    return agent, replace(world, seen=double([[-1e9], [1e9]])), (v, q)


def test_a_particle_keeps_its_model_and_gets_fresh_noise():
    (agent, wide, (v, q)), count, horizon, start = drifting(), 20_000, 5, double([[0]])
    plans, tolerance = torch.zeros(1, horizon, 1, dtype=torch.float64), 4 * math.sqrt(2 / count)
    ends = WorldSimulator(agent, wide, count, 0).rollouts(start, horizon, torch_stream(1))(plans).ends
    check_close(ends.var(), horizon**2 * v + horizon * q, rtol=tolerance)
    # Thompson sampling has one model, so only the noise is left.
    ends = WorldSimulator(agent, wide, count, 0, shared=True).rollouts(start, horizon, torch_stream(1))(plans).ends
    check_close(ends.var(), horizon * q, rtol=tolerance)


def test_trajectory_sampling_is_unbiased_and_all_plans_meet_the_same_noise():
    agent, world, (v, q) = drifting(reward=lambda x, a, after: -(after**2), discount=1)
    rollout = WorldSimulator(agent, world, 20_000, 0).rollouts(double([[0]]), 5, torch_stream(1))
    first, second = rollout(torch.zeros(2, 5, 1, dtype=torch.float64)).returns().T
    check_close(first, second)
    check_close(first.mean(), -sum(h * h * v + h * q for h in range(1, 6)), atol=4 * float(first.std()) / 20_000**0.5)


def test_a_sharp_posterior_plans_as_the_known_model_does_and_additive_noise_changes_nothing():
    planner = agents.GradientAscent(horizon=5, candidates=1, iterations=100, learning_rate=0.1)
    agent = agents.MPC(
        model=models.LinearRegression(), reward=lambda x, a, _: -(x**2 + a**2), planner=planner, random_steps=3000
    )
    for noise, tolerance in ((1e-6, 0.005), (0.3, 0.03)):  # the second is 4 standard errors of the fitted system
        policy = agents.train(replace(agent, discount=1), Regulator(noise), steps=3000).policy
        assert policy([1.0]) == pytest.approx(-0.618034, abs=tolerance)


@pytest.fixture(scope="module", params=[False, True], ids=["constant noise", "heteroscedastic"])
def awkward(request):
    """A network's world with an offset of a million, a constant column, endings and their own rewards."""
    states, actions, rewards, following = linear_system(noise=0.1)[:4]
    ended = following[:, 0] > 1
    states, following = (torch.cat([part + double([1e6, 0]), 3 + 0 * actions], 1) for part in (states, following))
    model = models.NeuralNetwork(hidden=(20, 7), heteroscedastic=request.param)
    data = Experience(states, actions, rewards + 5 * ended, following, ended)
    return *learned(data, model=model, method=inference.Ensemble(members=3, steps=200)), states[ended][:1]


@pytest.mark.parametrize("options", [{}, {"shared": True}, {"optimism": 2.0, "pessimistic": True}], ids=str)
def test_the_native_rollout_is_its_plain_twin(awkward, options):
    agent, world, start = awkward
    plans = normal(torch_stream(2), 70, 6, 1).clamp(-1, 1)
    assert world.steps.networks is not None
    fast, plain = (
        WorldSimulator(agent, world, 4, 5, native=native, **options).rollouts(start, 6, torch_stream(3))(plans)
        for native in (True, False)
    )
    assert plain.carries.min() < 0.5 < plain.carries.max()
    for ours, twins in zip(fast, plain, strict=True):
        check_close(ours, twins, rtol=0, atol=1e-3)


def test_the_gradient_of_a_return_is_its_finite_difference(awkward):
    agent, world, start = awkward
    rollout = WorldSimulator(agent, world, 2, 0, native=False).rollouts(start, 4, torch_stream(3))
    plans = (0.3 * normal(torch_stream(2), 1, 4, 1)).requires_grad_()
    assert torch.autograd.gradcheck(lambda plans: rollout(plans).returns(), plans, eps=1e-4, atol=1e-4)


def test_a_rare_ending_is_placed_and_its_prize_stays_out_of_the_other_rewards():
    states = torch.linspace(0, 1, 600, dtype=torch.float64)[:, None]
    actions, ended = normal(torch_stream(0), 600, 1).clamp(-1, 1), states[:, 0] > 0.997
    actions[ended] = double([[-1], [1]])  # two endings with like actions would leave open which input caused them
    data = Experience(states, actions, 100 * ended - 0.1 * actions[:, 0] ** 2, states + 0.01 * actions, ended)
    agent, world = learned(data, discount=1)
    starts, plans = double([[0.2], [0.8], [1.05]]), torch.ones(3, 1, 1, dtype=torch.float64)
    outlook = WorldSimulator(agent, world, 5, 0).rollouts(starts, 1, torch_stream(0))(plans)
    check_close(outlook.rewards.mean(0)[0, :2], [-0.1, -0.1], atol=0.05)
    assert outlook.rewards.mean(0)[0, 2] > 50


def test_refits_thin_out_as_the_run_grows():
    agent, fits, world = agents.MPC(model=models.LinearRegression()), [], None
    blank = learned(linear_system(), model=models.LinearRegression())[1]
    for rows in range(150, 100_000):
        if agent._stale(world, rows):
            fits.append(rows)
            world = replace(blank, rows=rows)
    assert fits[:3] == [150, 180, 210]
    assert sum(fits) < 25 * 100_000


def test_other_units_give_the_same_actions():
    agent = agents.MPC(planner=agents.CrossEntropy(horizon=4), method=inference.Ensemble(steps=600))
    plain, odd = (agents.train(agent, env, 120).policy for env in (Regulator(), Regulator(0, 1e6, 1e-3, 1e-7)))
    for x in (-1.0, 0.4):
        assert plain([x]) == pytest.approx(-0.618 * x, abs=0.15)
        assert odd([1e6 + 1e-3 * x]) == pytest.approx(plain([x]), abs=0.02)


def test_a_column_that_never_varied_has_no_effect():
    space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    env = gymnasium.wrappers.TransformObservation(Regulator(), lambda x: np.append(x, 3.0), space)
    agent = agents.MPC(planner=agents.CrossEntropy(horizon=1), method=inference.Ensemble(steps=600))
    policy = agents.train(agent, env, 60).policy
    with pytest.warns(dubio.ConvergenceWarning, match="never varied in training"):
        assert policy([1.0, 3.0]) == policy([1.0, 3.1]) == policy([1.0, -1e9])
    # A given function still sees it.
    for model, method in ((agent.model, agent.method), (models.LinearRegression(), None)):
        aimed = replace(agent, model=model, method=method, reward=lambda x, a, to: -((to[:, 0] + 3 - to[:, 1]) ** 2))
        assert agents.train(aimed, env, 150).policy([0.0, 3.5]) == pytest.approx(0.5, abs=0.15)
