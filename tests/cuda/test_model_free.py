"""Agents on a GPU. They train by the torch twin, so they meet the CPU's results only over a few steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import dubio
from dubio import agents
from tests.agents.model_free.small_tasks import Cue, Point, Spot, best_move

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

AGENTS = [agents.DQN(), agents.DoubleDQN(), agents.DDPG(), agents.TD3(), agents.SAC(), agents.REINFORCE(batch_size=10)]
AGENTS += [agents.A2C(n_step=5), agents.ActorCritic(), agents.SemiGradientTD(policy=best_move)]


@pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.kind)
def test_the_gpu_agrees_with_the_cpu(agent):
    env, episodes = Point(isinstance(agent, agents.DQN)), []
    here = agents.train(agent, env, 20)
    there = agents.train(replace(agent, device="cuda"), env, 20, callback=episodes.append)
    assert episodes[0]._learner.critic.state.is_cuda
    np.testing.assert_allclose(there.returns, here.returns, atol=1e-2)
    assert there.policy.value([0.3]) == pytest.approx(here.policy.value([0.3]), abs=1e-2)


@pytest.mark.parametrize(("env", "encoder"), [(Spot(), nn.Conv2d(1, 4, 3)), (Cue(), nn.GRU(2, 4))])
def test_an_encoder_on_the_gpu_resumes_exactly_and_its_policy_runs_on_the_cpu(env, encoder, tmp_path):
    agent, path = agents.DQN(encoder=encoder, batch_size=8, target_every=5, device="cuda"), tmp_path / "run.dubio"
    whole = agents.train(agent, env, 30)
    agents.train(agent, env, 30, checkpoint=path, callback=lambda episode: episode.step >= 15)
    agents.train(agent, env, 30, checkpoint=path).policy.save(tmp_path / "policy.dubio")
    opened, observation = dubio.load(tmp_path / "policy.dubio", model=replace(agent, device="cpu")), env.reset()[0]
    assert opened.value(observation) == whole.policy.value(observation)
