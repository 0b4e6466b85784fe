"""Policies and checkpoints of the agents with networks, in format 1. Never write these files again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import dubio
from dubio import agents
from tests.agents.model_free.small_tasks import Point, best_move

FOLDER = Path(__file__).parent / "format-1"
EXPECTED = {
    "dqn": [-1.0, -77.4285927, 0.051315],
    "td3": [-0.1020333, -59.6387062, 0.0545119],
    "sac": [-0.0360897, -70.5202286, 0.0218152],
    "reinforce": [-0.0687791, -45.8990268, 0.0373693],
    "a2c": [-0.0116889, -48.8955568, -0.0002971],
    "actor_critic": [-0.0671754, -45.9892109, 0.0628749],
    "td": [-0.4, -10.6322807, 0.0557364],
}
SAVED, RESUMED = ["dqn", "sac", "a2c", "td"], ["dqn", "td3", "sac", "reinforce", "actor_critic"]


def recurrent():
    module = nn.GRU(1, 2)
    nn.utils.vector_to_parameters(torch.linspace(-1, 1, 30), module.parameters())
    return module


AGENTS = {
    "dqn": agents.DQN(hidden=(4,), batch_size=8),
    "td3": agents.TD3(hidden=(4,), batch_size=8),
    "sac": agents.SAC(hidden=(4,), batch_size=8, memory=2),
    "reinforce": agents.REINFORCE(hidden=(4,), batch_size=30),
    "a2c": agents.A2C(hidden=(4,), n_step=5, encoder=recurrent(), memory=3),
    "actor_critic": agents.ActorCritic(hidden=(4,)),
    "td": agents.SemiGradientTD(hidden=(4,), policy=best_move),
}


def world(agent):
    return Point(discrete=isinstance(agent, agents.DQN))


def answers(policy):
    """An action, a value, and by how much that is above another."""
    action = float(np.ravel(policy(np.array([0.1])))[0])
    return [action, policy.value([0.3]), policy.value([0.3]) - policy.value([-0.6])]


@pytest.mark.parametrize("name", SAVED)
def test_a_policy_gives_what_it_gave(name):
    policy = dubio.load(FOLDER / f"{name}_policy.dubio", model=AGENTS[name])
    np.testing.assert_allclose(answers(policy), EXPECTED[name], atol=1e-5)


@pytest.mark.parametrize("name", RESUMED)
def test_a_checkpoint_ends_as_the_unbroken_run_did(name, tmp_path):
    path = shutil.copy(FOLDER / f"{name}.checkpoint", tmp_path)
    assert dubio.load(path).step == 20
    policy = agents.train(AGENTS[name], world(AGENTS[name]), 30, checkpoint=path).policy
    np.testing.assert_allclose(answers(policy), EXPECTED[name], atol=1e-5)
