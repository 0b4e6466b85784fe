"""Small tasks that the agents must really learn, and runs that must be repeatable."""

from dataclasses import fields, replace

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import dubio
from dubio import agents, inference, models
from dubio.agents.model_based import learner
from tests.agents.worlds import Corridor, Ledge, OneShot, Regulator
from tests.checks import check_close

SMALL = {"model": models.NeuralNetwork(hidden=(16, 16)), "method": inference.Ensemble(members=3, steps=600)}
SHORT = agents.CrossEntropy(horizon=4, iterations=3)
ACTOR = agents.ModelBasedActorCritic(**SMALL, horizon=2, hidden=(16, 16), batch_size=30, learning_rate=0.01)
STATES = np.array([[-1.0], [-0.5], [0.5], [1.0]])


def check_regulates(policy, tolerance=0.15):
    check_close([policy(state) for state in STATES], -0.618 * STATES, atol=tolerance)


def logged(rows=200):
    rng = np.random.default_rng(0)
    x, a = rng.uniform(-1.5, 1.5, rows), rng.uniform(-1, 1, rows)
    return {"observations": x, "actions": a, "rewards": -(x**2) - a**2, "next_observations": x + a}


def test_the_default_model_plans_through_noise():
    agent = agents.MPC(planner=agents.CrossEntropy(horizon=4, iterations=10), random_steps=900)
    check_regulates(agents.train(agent, Regulator(noise=0.2), 1000).policy, 0.2)


def test_a_reward_at_the_end_alone_is_enough():
    policy = agents.train(agents.MPC(**SMALL, planner=SHORT, random_steps=300), Ledge(), 300).policy
    assert agents.evaluate(policy, Ledge(), 5).tolist() == [1] * 5


def test_optimism_finds_a_prize_that_planning_on_the_mean_never_sees():
    env = Ledge(goal=1.5, prize=100, effort=0.1, pit=-np.inf)
    agent = agents.MPC(**SMALL, planner=agents.CrossEntropy(horizon=8, iterations=2), random_steps=40)
    assert agents.train(agent, env, 240).returns.max() <= 0
    assert agents.evaluate(agents.train(replace(agent, exploration="optimism"), env, 240).policy, env, 3).min() > 95


def test_while_nothing_has_paid_or_ended_the_default_explores():
    env = Ledge(goal=1.5, prize=100, pit=-np.inf)
    agent = agents.MPC(**SMALL, planner=agents.CrossEntropy(horizon=8, iterations=2), random_steps=40)
    run = agents.train(agent, env, 240)
    assert run.returns[0] == 0
    assert agents.evaluate(run.policy, env, 3).min() == 100


def test_thompson_sampling_on_one_state_and_one_step_is_the_bandits():
    # It pulls an arm as often as the posterior says that the arm is best. The model is fitted only once here.
    pulls = []

    def pull(action):
        pulls.append(action)
        return 0.3 * action  # the model's noise keeps it unsure, whatever the first pulls are

    env = gymnasium.wrappers.TransformObservation(OneShot(spaces.Discrete(2), pull), lambda _: 0, spaces.Discrete(1))
    model, planner = models.LinearRegression(prior_variance=1, noise_variance=1), agents.RandomShooting(horizon=1)
    agent = agents.MPC(model=model, planner=planner, terminal_value="none", random_steps=10, refit_every=999)
    rewards = agents.train(replace(agent, exploration="thompson"), env, 400).returns
    weights = dubio.fit(model, np.eye(2)[pulls[:10]], rewards[:10]).weights
    contrast = torch.tensor([0, -1, 1.0]).double()
    chance = float(torch.special.ndtr(contrast @ weights.mean / (contrast @ weights.covariance @ contrast).sqrt()))
    assert 0.1 < chance < 0.9
    assert np.mean(pulls[10:]) == pytest.approx(chance, abs=4 * (chance * (1 - chance) / 390) ** 0.5)


def test_thompson_sampling_keeps_one_draw_for_an_episode_and_its_regret_falls(monkeypatch):
    seeds, simulator = [], learner.WorldSimulator

    def recorded(agent, world, particles, seed, **options):
        seeds.append(seed)
        return simulator(agent, world, particles, seed, **options)

    monkeypatch.setattr(learner, "WorldSimulator", recorded)
    model = models.LinearRegression(noise_variance=0.01)
    agent = agents.MPC(model=model, planner=SHORT, exploration="thompson", random_steps=1, refit_every=5)
    regrets = 10 - agents.train(agent, gymnasium.wrappers.TimeLimit(Corridor(), 5), 60).returns
    assert [len(set(episode)) for episode in np.reshape(seeds[4:], (11, 5))] == [1] * 11
    assert len(set(seeds)) == 12
    assert regrets[-4:].mean() < 1 < regrets[:2].mean()


def test_the_actor_learns_through_the_model():
    check_regulates(policy := agents.train(ACTOR, Regulator(noise=0.05), 900).policy)
    assert policy.value([0.0]) - policy.value([1.0]) == pytest.approx(1.618, abs=0.4)  # from Riccati's equation


def test_the_actor_begins_from_a_log_takes_no_random_step_and_resumes(tmp_path):
    agent, log = replace(ACTOR, noise=0.02, warmup=100, anneal=False), pd.DataFrame(logged(400))
    run = agents.train(agent, Regulator(), 30, log=log)
    assert run.returns.min() > -5  # the best from the worst start is -3.9; random steps earn about -25
    check_regulates(run.policy)
    agents.train(agent, Regulator(), 30, log=log, checkpoint=tmp_path / "run", callback=lambda episode: True)
    assert torch.equal(agents.train(agent, Regulator(), 30, log=log, checkpoint=tmp_path / "run").returns, run.returns)
    with pytest.raises(dubio.InputError, match="horizon=0"):
        agents.train(replace(agent, horizon=0), Regulator(), 30, log=log)


def test_the_actor_with_its_default_model_reaches_a_prize_at_the_end():
    agent = agents.ModelBasedActorCritic(discount=0.9, batch_size=20, horizon=3, warmup=300, refit_every=999)
    env = Ledge(goal=0.15)  # near enough for the random steps to meet it
    assert agents.evaluate(agents.train(agent, env, 500).policy, env, 5).tolist() == [1] * 5


def test_the_actor_learns_through_given_dynamics_and_reward():
    known = {"dynamics": lambda x, a: x + a, "reward": lambda x, a, _: -(x**2 + a**2)[:, 0]}
    agent = agents.ModelBasedActorCritic(**known, horizon=4, hidden=(16, 16), batch_size=30, learning_rate=0.01)
    check_regulates(agents.train(agent, Regulator(), 250).policy)


def test_with_no_horizon_the_actor_critic_is_ddpg():
    agent = replace(ACTOR, horizon=0, updates_per_step=2)
    twin = agents.DDPG(**{field.name: getattr(agent, field.name) for field in fields(agents.DDPG)})
    ours, theirs = (agents.train(each, Regulator(), 100, seed=3) for each in (agent, twin))
    assert torch.equal(ours.returns, theirs.returns)
    assert ours.policy([0.5]) == theirs.policy([0.5])


@pytest.mark.parametrize(
    "agent",
    [
        agents.MPC(**SMALL, planner=SHORT, random_steps=15, refit_every=12, exploration="thompson"),
        agents.MPC(model=models.LinearRegression(), planner=SHORT, random_steps=15, terminal_value="learned"),
        replace(ACTOR, warmup=15, refit_every=12, anneal=False),
    ],
    ids=["thompson", "value", "actor"],
)
def test_a_run_resumes_exactly_and_is_not_moved_by_a_look_at_its_policy(agent, tmp_path, monkeypatch):
    monkeypatch.setattr(learner, "_FINAL_SWEEPS", 2)
    whole = agents.train(agent, Regulator(0.1), 60, callback=lambda episode: episode.number == 2 and episode.policy)
    agents.train(agent, Regulator(0.1), 60, checkpoint=tmp_path / "run", callback=lambda episode: episode.number == 3)
    resumed = agents.train(agent, Regulator(0.1), 60, checkpoint=tmp_path / "run")
    assert torch.equal(resumed.returns, whole.returns)
    resumed.policy.save(tmp_path / "policy")
    assert dubio.load(tmp_path / "policy").value([0.3]) == whole.policy.value([0.3])


@pytest.mark.parametrize("agent", [agents.MPC(**SMALL, planner=SHORT), ACTOR], ids=lambda agent: agent.kind)
def test_environments_of_different_lengths_feed_one_model(agent):
    env = SyncVectorEnv([lambda length=length: Regulator(length=length) for length in (4, 7, 9)])
    check_regulates(agents.train(agent, env, 700).policy, 0.2)


@pytest.mark.parametrize("agent", [agents.MPC(**SMALL, planner=SHORT), ACTOR], ids=lambda agent: agent.kind)
def test_a_log_is_enough_to_learn_from(agent):
    log = pd.DataFrame(logged())
    log["actions"] = 15 + 5 * log.actions
    policy = agents.learn_from_log(agent, **log, action_space=spaces.Box(10, 20, (1,)), updates=250)
    check_regulates(lambda state: (policy(state) - 15) / 5)


def test_a_log_may_hold_discrete_observations_actions_and_endings():
    agent = agents.MPC(model=models.LinearRegression(), planner=SHORT, discount=0.9)
    both = {"action_space": spaces.Discrete(2, start=5), "observation_space": spaces.Discrete(1, start=3)}
    policy = agents.learn_from_log(agent, [3] * 40, [5, 6] * 20, [1, 2] * 20, [3] * 40, [False, True] * 20, **both)
    assert (policy(3), policy.value(3)) == (5, pytest.approx(10, abs=0.1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [0.0] * 3}, "rewards has 3, next_observations has 4"),
        ({"rewards": [0, np.nan, 0, 0]}, "rewards has 1 missing value"),
        ({"actions": [0, 0, 1.5, 0]}, "outside action_space .* in rows 2"),
        ({"actions": np.zeros((4, 2))}, "action_space holds 1 number"),
        ({"action_space": spaces.Discrete(2)}, "not in action_space in rows 0, 1, 2, 3"),
        ({"next_observations": np.zeros((4, 2))}, "row 0 of next_observations"),
        ({"terminated": [0, 0.5, 0, 1]}, "neither true nor false in rows 1"),
        ({"agent": agents.SAC()}, r"one of ModelBasedActorCritic\(\), MPC\(\)"),
    ],
)
def test_a_faulty_log_is_refused(change, message):
    with pytest.raises(dubio.InputError, match=message):
        agents.learn_from_log(**{"agent": agents.MPC(), "action_space": Regulator.action_space} | logged(4) | change)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(dubio.InputError, match="at least 2"):
        agents.MPC(exploration="optimism", particles=1)
    with pytest.raises(dubio.InputError, match="leave out encoder and memory"):
        agents.ModelBasedActorCritic(memory=4)
    with pytest.raises(dubio.InputError, match="its limit is 2,000"):
        agents.train(agents.MPC(), OneShot(spaces.Discrete(5000), float), 10)
    with pytest.raises(dubio.InputError, match="needs a Box of actions"):
        agents.train(agents.ModelBasedActorCritic(), "CartPole-v1", 10)
