"""Policies and checkpoints of the model-based agents, as format 1 wrote them."""

import shutil
from pathlib import Path

import numpy as np

import dubio
from dubio import agents, inference, models
from tests.agents.worlds import Ledge, Regulator
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"
SMALL = {"model": models.NeuralNetwork(hidden=(8,)), "method": inference.Ensemble(members=2, steps=300)}
SWINGS = [[np.cos(angle), np.sin(angle), v] for angle, v in [(0, 0), (1, -2), (2, 1), (3, 0), (-2, 3), (-2.5, -1)]]


def test_the_first_policies_act_as_they_did():
    policy = dubio.load(FOLDER / "policy_network.dubio")
    check_close([policy(state)[0] for state in SWINGS], [2, 2, 1.7825449705, 1.6948956251, -2, -2], 1e-6)
    assert dubio.load(FOLDER / "policy.dubio")([0.13]) == 20
    assert dubio.load(FOLDER / "policy_discrete.dubio")({"level": [-0.97, 0.11], "mode": 1}) == 7


def test_a_policy_with_endings_and_a_learned_value_acts_as_it_did():
    policy = dubio.load(FOLDER / "policy_predictive.dubio")
    found = [(policy([x])[0], policy.value([x])) for x in (-0.2, 0, 0.2)]
    check_close(found, [(1, 0.817613), (0.658430, 0.848765), (0.331366, 0.934903)], atol=1e-3)


def test_a_run_of_mpc_goes_on_from_its_checkpoint(tmp_path):
    path = shutil.copy(FOLDER / "checkpoint_mpc.dubio", tmp_path)
    agent = agents.MPC(**SMALL, planner=agents.CrossEntropy(horizon=3), random_steps=70)
    run = agents.train(agent, Ledge(effort=0.01), 100, checkpoint=path)
    assert run.steps[:6].tolist() == [5, 17, 57, 65, 74, 79]
    assert run.returns[6:].min() > 0.9


def test_a_run_of_the_actor_critic_goes_on_from_its_checkpoint(tmp_path):
    path = shutil.copy(FOLDER / "checkpoint_model_based_actor_critic.dubio", tmp_path)
    agent = dubio.load(path)._settings["agent"]
    kept = {name: agent[name] for name in ("horizon", "hidden", "batch_size", "warmup", "learning_rate")}
    run = agents.train(agents.ModelBasedActorCritic(**SMALL, **kept), Regulator(), 30, checkpoint=path)
    check_close(run.returns[:2], [-45.5894, -6.3635], atol=1e-4)
    assert len(run.returns) == 3


def test_a_pid_and_a_policy_with_a_history_still_hold_the_servo():
    pid = dubio.load(FOLDER / "pid.dubio")
    check_close([pid([x, 0.1])[0] for x in (0.09, 0.091, 0.093)], [0.4005, 0.27095, 0.0563], atol=1e-6)
    policy = dubio.load(FOLDER / "policy_history.dubio")
    check_close(policy.held_out_error, 0.34436, atol=1e-5)
    assert agents.evaluate(policy, "dubio/Servo-v0", 2).sum() > -8  # the PID has -7.0, and doing nothing -86
