"""What holds for every run of every agent with networks: repeatability, checkpoints, files and refusals."""

import pickle
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import dubio
from dubio import agents
from dubio.agents.model_free.networks import NativeNetwork
from tests.agents.model_free.small_tasks import Point, Spot, best_move, learner_of
from tests.agents.test_baselines import Clock, Counter

SMALL = {"hidden": (16, 16)}
AGENTS = [
    agents.DQN(**SMALL, target_every=7, buffer_size=50, updates_per_step=0.4),
    agents.DDPG(**SMALL, updates_per_step=1.5),
    agents.TD3(**SMALL, memory=2),
    agents.SAC(**SMALL),
    agents.REINFORCE(**SMALL, batch_size=25),
    agents.REINFORCE(**SMALL, batch_size=25, baseline="mean"),
    agents.A2C(**SMALL, n_step=7),
    agents.ActorCritic(**SMALL),
    agents.SemiGradientTD(**SMALL, policy=best_move),
]
every_agent = pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.kind)


def world(agent, **units):
    return Point(isinstance(agent, agents.DQN), **units)


def answers(policy, scale=1.0):
    policy.reset()
    points = scale * np.linspace(-1, 1, 5)[:, None]
    has_value = getattr(policy, "_critic", True) is not None
    return np.array([(np.ravel(policy(x))[0], has_value and policy.value(x) / scale) for x in points])


def check_resumes(agent, path):
    whole = agents.train(agent, world(agent), 100, seed=3)
    options = {"seed": 3, "checkpoint": path, "evaluate_every": 15, "evaluation_episodes": 1}
    agents.train(agent, world(agent), 100, callback=lambda episode: episode.number == 7, **options)
    assert dubio.load(path, model=agent).step == 70
    resumed = agents.train(agent, world(agent), 100, **options)
    assert torch.equal(resumed.returns, whole.returns)
    np.testing.assert_array_equal(answers(resumed.policy), answers(whole.policy))
    return whole


@every_agent
def test_a_run_resumes_exactly_and_its_policy_is_saved_whole(agent, tmp_path):
    generator = torch.get_rng_state()
    run = check_resumes(agent, tmp_path / "run.dubio")
    run.policy.save(tmp_path / "policy.dubio")
    opened = dubio.load(tmp_path / "policy.dubio", model=agent if agent._holds_own_code() else None)
    for copy in (opened, pickle.loads(pickle.dumps(run.policy))):
        np.testing.assert_array_equal(answers(copy), answers(run.policy))
    assert not torch.equal(agents.train(agent, world(agent), 100, seed=4).returns, run.returns)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("agent", AGENTS[:-1], ids=lambda agent: agent.kind)
@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_the_units_of_observations_and_rewards_change_nothing(agent, scale):
    plain, scaled = (agents.train(agent, world(agent, scale=factor), 60) for factor in (1.0, scale))
    assert torch.equal(scaled.returns / scale, plain.returns)
    np.testing.assert_array_equal(answers(scaled.policy, scale), answers(plain.policy))


@every_agent
def test_an_identity_encoder_changes_nothing(agent):
    native, twin = (agents.train(replace(agent, encoder=it), world(agent), 30) for it in (None, nn.Identity()))
    np.testing.assert_allclose(answers(twin.policy), answers(native.policy), atol=1e-3)


def test_an_encoder_is_trained_as_a_copy_and_passed_back_at_load(tmp_path):
    module = nn.LSTM(1, 3, batch_first=True)
    before = [value.clone() for value in module.parameters()]
    agent = agents.TD3(encoder=module, batch_size=4, updates_per_step=0.2, **SMALL)
    policy = check_resumes(agent, tmp_path / "run.dubio").policy
    assert policy.memory == 8
    assert all(map(torch.equal, before, module.parameters()))
    assert not np.array_equal(policy._actor.encoder_weights, nn.utils.parameters_to_vector(before).detach())
    policy.save(path := tmp_path / "policy.dubio")
    fresh = dubio.load(path, model=agents.TD3(encoder=nn.LSTM(1, 3, batch_first=True)))
    np.testing.assert_array_equal(answers(fresh), answers(policy))
    with pytest.raises(dubio.InputError, match="holds your own code"):
        dubio.load(path)
    with pytest.raises(dubio.InputError, match="trainable weights"):
        answers(dubio.load(path, model=agents.TD3(encoder=nn.LSTM(1, 4))))


@pytest.mark.parametrize(("rate", "updates"), [(0.25, 20), (1, 80), (2.5, 200)])
def test_updates_per_step_may_be_a_fraction(rate, updates):
    episodes = []
    agents.train(agents.DQN(updates_per_step=rate, warmup=20), Point(True), 100, callback=episodes.append)
    assert episodes[0]._learner.critic.steps == updates
    assert isinstance(episodes[0]._learner.critic, NativeNetwork)


def test_a_buffer_of_images_takes_a_byte_a_pixel(tmp_path):
    agents.train(agents.DQN(), Spot(), 20, checkpoint=tmp_path / "run.dubio")
    frames = dubio.load(tmp_path / "run.dubio")._learner["replay"]["stored"][0]
    assert (frames.dtype, frames.shape) == (np.uint8, (40, 64))


@pytest.mark.parametrize("agent", [agents.DQN(), agents.DoubleDQN(), agents.DDPG(), agents.TD3(), agents.SAC()])
def test_actions_of_the_wrong_kind_are_refused_at_once(agent):
    with pytest.raises(dubio.InputError, match=f"{type(agent).__name__} cannot act in .* it needs"):
        learner_of(agent, Point(discrete=not isinstance(agent, agents.DQN)))


class Mixing(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Failing(nn.Module):
    def forward(self, x):
        return x.where(x != 0, torch.nan)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": nn.Conv2d(3, 4, 3)}, r"batch of shape \(3, 1\)"),
        ({"encoder": Mixing()}, "depends on the other rows"),
        ({"encoder": "cnn"}, "should be a torch.nn.Module"),
        ({"encoder": nn.LazyLinear(3)}, "lazy layers"),
        ({"hidden": (10**5, 10**5)}, "more than the limit"),
        ({"updates_per_step": 0}, "updates_per_step"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
)
def test_bad_settings_are_refused_before_the_first_step(settings, message):
    with pytest.raises(dubio.InputError, match=message):
        learner_of(agents.SAC(**settings), Point())


def test_a_network_that_gives_nan_stops_the_run():
    with pytest.raises(FloatingPointError, match=r"at step 1, .*check the encoder"):
        agents.train(agents.A2C(encoder=Failing()), Point(True), 10)


def test_td_refuses_a_policy_that_does_not_fit():
    with pytest.raises(dubio.InputError, match="SemiGradientTD chose no valid action at step 1: 2 is not in Discrete"):
        agents.train(agents.SemiGradientTD(policy=lambda x: 2), Point(True), 10)


def test_td_follows_a_policy_with_a_memory_in_each_member_of_a_vector():
    run = agents.train(
        agents.SemiGradientTD(policy=Counter()),
        gymnasium.vector.SyncVectorEnv([lambda: Clock(spaces.Box(0, 9, (1,)))] * 2),
        20,
    )
    assert run.returns.tolist() == [5] * 4


def test_actions_of_any_shape_and_with_an_entry_that_cannot_vary():
    env = gymnasium.wrappers.TransformAction(Point(), lambda action: action[0, :1], None)
    env.action_space = spaces.Box(np.float32([[-1, 3], [0, -9]]), np.float32([[1, 3], [5, -8]]))
    for agent in (agents.SAC(**SMALL), agents.TD3(**SMALL), agents.A2C(), agents.ActorCritic()):
        assert env.action_space.contains(agents.train(agent, env, 40).policy([0.5]))
