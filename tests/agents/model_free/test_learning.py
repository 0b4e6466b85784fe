"""Each agent on small tasks whose answers are known."""

import math
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformAction
from torch import nn

import dubio
from dubio import agents
from dubio.agents.model_free.distributions import SquashedGaussian
from tests.agents.model_free.small_tasks import Cue, Hill, Point, Spot, best_move, one_state, two_states
from tests.agents.worlds import Cliff, OneShot

GRADIENT = [agents.REINFORCE(), agents.A2C(), agents.ActorCritic()]
DISCRETE = [agents.DQN(), agents.DoubleDQN(), *GRADIENT]
CONTINUOUS = [agents.DDPG(), agents.TD3(), agents.SAC(), *GRADIENT]


def each(options):
    return pytest.mark.parametrize("agent", options, ids=lambda agent: agent.kind)


def trained(agent, env, steps, seed=0, **settings):
    """The agents without a buffer get more steps, which cost them less."""
    return agents.train(replace(agent, **settings), env, steps * (1 if hasattr(agent, "warmup") else 4), seed)


def converged(agent, env, steps, **settings):
    """A score-function gradient is noisy. Where one run must reach the optimum, it gets three times the steps.

    With continuous actions the default rate then wanders about the optimum, so that is lowered.
    """
    if agent in GRADIENT:
        steps *= 3
        if isinstance(getattr(env, "single_action_space", env.action_space), spaces.Box):
            settings["learning_rate"] = min(agent.learning_rate, 5e-4)
    return trained(agent, env, steps, **settings)


def check_steers(policy, discrete):
    """It gains at least 85% of what the best policy gains over standing still."""
    best = (lambda x: int(np.clip(np.round(-4 * x[0]), -1, 1))) if discrete else best_move
    still = (lambda x: 0) if discrete else (lambda x: np.zeros(1, np.float32))
    found, most, least = (agents.evaluate(rule, Point(discrete), 20).mean() for rule in (policy, best, still))
    assert found - least > 0.85 * (most - least)


@each(DISCRETE)
def test_it_steers_with_discrete_actions(agent):
    check_steers(converged(agent, Point(discrete=True), 1000).policy, discrete=True)


@each(CONTINUOUS)
def test_it_steers_with_continuous_actions_in_any_units(agent):
    policy = converged(agent, Point(scale=1e-3, offset=500), 1000).policy
    check_steers(lambda x: policy(1e-3 * x + 500), discrete=False)


@each(CONTINUOUS)
def test_it_learns_twelve_and_its_file_ignores_a_column_that_never_varied(agent, tmp_path):
    env = OneShot(spaces.Box(10, 20, (1,)), lambda action: -((action[0] - 12) ** 2))
    policy = converged(agent, env, 500).policy
    policy.save(tmp_path / "policy.dubio")
    seen, unseen = ({"level": np.array([1000.5, last]), "mode": 2} for last in (3, 3.1))
    assert policy(seen)[0] == pytest.approx(12, abs=0.5)
    assert dubio.load(tmp_path / "policy.dubio")(unseen) == policy(seen)


@each(DISCRETE)
def test_discrete_actions_keep_their_start(agent):
    env = OneShot(spaces.Discrete(3, start=5), lambda action: float(action == 6))
    assert trained(agent, env, 200).policy(env.reset(seed=0)[0]) == 6


@each([agents.DQN(), *GRADIENT])
def test_only_termination_stops_the_future(agent):
    policy = trained(agent, one_state([1, 1]), 100, discount=0.9).policy
    assert policy.value(0) == pytest.approx(10)
    assert trained(agent, TimeLimit(Cliff(), 20), 500, discount=0.9).policy(0) == 0
    assert trained(agent, TimeLimit(Cliff(), 20), 500, discount=0.2).policy(0) == 1


@each([agents.DDPG(), agents.TD3(), agents.SAC(temperature=0.01)])
def test_only_termination_stops_the_future_of_a_continuous_action(agent):
    env = TimeLimit(TransformAction(Cliff(), lambda action: int(action[0] > 0), spaces.Box(-1, 1, (1,))), 5)
    agent = replace(agent, discount=0.9, n_step=1, target_rate=0.1, hidden=(32, 32), batch_size=32)
    assert trained(agent, env, 1000).policy(0) < 0
    # A critic overshoots beside a jump such as the cliff's, and bootstrapping multiplies that. So this one is smooth.
    policy = trained(agent, TimeLimit(Hill(), 5), 1500).policy
    assert policy.value(0) == pytest.approx(10, abs=1)  # a time limit that ended it would give 3.57


def test_dqn_finds_the_optimal_values_from_random_actions():
    policy = trained(agents.DQN(n_step=1, target_every=20, epsilon=1), one_state([0, 1]), 4000, discount=0.9).policy
    assert policy.value(0) == pytest.approx(10, abs=0.05)


@pytest.mark.parametrize("baseline", ["mean", "none"])
def test_reinforce_learns_without_a_critic_in_episodes_that_never_end(baseline):
    policy = trained(agents.REINFORCE(baseline=baseline), two_states(), 2000, discount=0.9).policy
    assert [policy(0), policy(1)] == [1, 1]
    with pytest.raises(dubio.InputError, match="no value estimate"):
        policy.value(0)


def test_td_finds_the_value_of_a_given_policy():
    policy = trained(agents.SemiGradientTD(policy=lambda state: 1 - state), two_states(), 2000, discount=0.7).policy
    exact, _ = two_states().values(np.array([[0, 1], [1, 0]]), 0.7)
    assert [policy(0), policy(1)] == [1, 0]
    np.testing.assert_allclose([policy.value(0), policy.value(1)], exact, atol=0.1)


def test_a_frozen_actor_gives_its_own_action_values():
    episodes, env = [], TimeLimit(two_states(), 100)
    agent = agents.ActorCritic(discount=0.5, learning_rate=1e-12, critic_speed=1e9)
    agents.train(agent, env, 10_000, callback=episodes.append)
    learner, probs, found = episodes[0]._learner, [], []
    for x in np.eye(2, dtype=np.float32):
        probs.append(torch.tensor(learner.actor.forward_one(x)).softmax(0).numpy())
        value, *gradients = learner.critic.forward_one(x)
        found.append(learner.scale.values(value + (np.eye(2) - probs[-1]) @ gradients))
    np.testing.assert_allclose(found, two_states().values(np.array(probs), 0.5)[1], atol=0.15)


def soft_policy(steps, **settings):
    """The mean, the variance and the entropy of SAC's choices when the reward is -20 (a - 0.2)**2."""
    episodes, env = [], OneShot(spaces.Box(-1, 1, (1,)), lambda action: -20 * (action[0] - 0.2) ** 2)
    agents.train(agents.SAC(hidden=(32, 32), batch_size=64, **settings), env, steps, callback=episodes.append)
    learner = episodes[0]._learner
    outputs = learner.actor.forward(learner.sample().states)[0].repeat(100, 0)
    choices, logs = SquashedGaussian(1).choices(outputs, np.random.default_rng(0).normal(size=(len(outputs), 1)))
    return choices.mean(), choices.var(), -logs.mean()


def test_sac_draws_in_proportion_to_the_exponential_of_the_reward():
    mean, variance, _ = soft_policy(2000, temperature=1.6)
    assert (mean, math.sqrt(variance)) == pytest.approx((0.2, math.sqrt(1.6 / 40)), abs=0.02)


def test_a_learned_temperature_reaches_the_target_entropy():
    assert soft_policy(2000, target_entropy=-0.5, anneal=False)[2] == pytest.approx(-0.5, abs=0.1)


@each([agents.DQN(), agents.SAC(batch_size=32), *GRADIENT])
def test_it_learns_in_several_environments_at_once(agent):
    discrete = not isinstance(agent, agents.SAC)
    env = gymnasium.vector.SyncVectorEnv([lambda: Point(discrete)] * 3)
    check_steers(converged(agent, env, 1000, hidden=(64, 64)).policy, discrete)


def convolution():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1))


@each([agents.DQN(batch_size=16, learning_rate=5e-3), agents.A2C(learning_rate=5e-3, n_step=16)])
def test_a_convolutional_encoder_learns_from_pixels(agent):
    policy = agents.train(replace(agent, encoder=convolution()), Spot(), 400 if agent.kind == "dqn" else 1200).policy
    assert agents.evaluate(policy, Spot(), 50).mean() == 1


def test_a_recurrent_encoder_remembers_until_it_is_reset():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        agent = agents.DQN(encoder=nn.GRU(2, 8), memory=3, batch_size=16, learning_rate=5e-3)
    policy = agents.train(agent, Cue(), 400).policy
    assert agents.evaluate(policy, Cue(), 20).mean() == 1
    values = []
    for cue in (-1, 1):
        policy([cue, 0]), policy([0, 1 / 3])
        assert policy.value([0, 2 / 3]) == policy.value([0, 2 / 3])
        assert policy([0, 2 / 3]) == (cue > 0)
        policy.reset()
        values.append(policy.value([0, 2 / 3]))
    assert values[0] == values[1]


@each([agents.DQN(), *GRADIENT])
def test_a_memory_alone_stacks_observations(agent):
    assert agents.evaluate(trained(agent, Cue(), 600, memory=3).policy, Cue(), 20).mean() == 1
