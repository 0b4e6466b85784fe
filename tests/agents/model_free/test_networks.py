"""The native passes against torch's autograd and Adam, and the running units against NumPy."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from dubio.agents.model_free.networks import NativeNetwork, initial_weights
from dubio.agents.model_free.passes import GRADIENT, TARGET, WEIGHTS
from dubio.agents.model_free.scales import Normaliser, ValueScale
from dubio.agents.model_free.torch_network import TorchNetwork
from dubio.core.devices import CPU


def close(actual, expected, atol=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol)


def pair(widths, members):
    weights = initial_weights(widths, members, np.random.default_rng(0))
    return NativeNetwork(widths, weights), TorchNetwork(widths, weights, None, CPU)


@pytest.mark.parametrize("widths", [(3, 1), (3, 1, 2), (5, 7, 33, 3), (40, 64, 64, 13, 1)])
@pytest.mark.parametrize("members", [1, 3])
def test_the_native_network_follows_its_twin_update_by_update(widths, members):
    native, twin = pair(widths, members)
    rng = np.random.default_rng(1)
    for rows in (150, 1, 17, 64, 200):  # a smaller batch must not see what a larger one left behind
        states, choices = rng.normal(size=(rows, widths[0] - 2)), rng.normal(size=(rows, 2))
        upstream, found = rng.normal(size=(members, rows, widths[-1])), []
        for network in (native, twin):
            found.append([network.forward(states, choices, target=True), network.forward(states, choices, members=1)])
            found[-1] += [network.choice_gradient(upstream[:1], 2), network.forward(states, choices)]
            found[-1] += [network.choice_gradient(upstream, 2)]
            network.forward(states, choices)
            network.backward(upstream)
            network.step(1e-3)
            network.move_target(0.3)
        for mine, theirs in zip(*found, strict=True):
            close(mine, theirs)
        close(native.state, twin.state, atol=1e-4)


@pytest.mark.parametrize("widths", [(1, 1), (5, 7, 33, 3)])
def test_one_row_gives_what_a_batch_of_one_does(widths):
    native, twin = pair(widths, 1)
    rng = np.random.default_rng(1)
    for _ in range(3):
        state, upstream = rng.normal(size=widths[0]), rng.normal(size=widths[-1])
        close(native.forward_one(state), twin.forward_one(state))
        native.backward_one(upstream)
        twin.backward_one(upstream)
        close(native.state[GRADIENT], twin.state[GRADIENT])


def test_the_optimiser_is_adam_and_a_whole_share_copies():
    native, _ = pair((3, 4, 1), 1)
    weights = native.state[WEIGHTS].clone().requires_grad_()
    adam = torch.optim.Adam([weights], lr=0.01)
    for gradient in torch.randn(20, len(weights), generator=torch.Generator().manual_seed(0)):
        weights.grad = native.state[GRADIENT] = gradient
        adam.step()
        native.step(0.01)
    native.move_target(1.0)
    close(native.state[TARGET], weights.detach(), atol=1e-6)


def test_threads_change_no_digit(monkeypatch):
    states = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        network, _ = pair((4, 200, 200, 2), 2)
        network.backward(network.forward(np.random.default_rng(0).normal(size=(250, 4))))
        assert network._parts == threads
        states.append(network.state)
    assert torch.equal(*states)


def test_only_measurements_are_standardised_and_a_constant_one_is_ignored():
    parts = [spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2), spaces.Box(0, 255, (1, 1), np.uint8)]
    normaliser = Normaliser(spaces.Tuple(parts))
    times = 1.7e9 + np.random.default_rng(0).normal(size=100)
    for time in times:
        normaliser.observe(np.array([time, 3, 0, 1, 7]))
    found = normaliser(np.array([[1.7e9 + 1, 3.1, 1, 0, 51], [0, 1e30, 0, 1, 255]]))
    close(found, [[(1.7e9 + 1 - times.mean()) / times.std(), 0, 1, 0, 0.2], [-10, 0, 0, 1, 1]])


def test_the_level_leaves_errors_of_mean_zero_and_their_spread_is_the_unit():
    rng, scale = np.random.default_rng(0), ValueScale(0.9)
    ends = rng.random(500) < 0.1
    rewards = rng.normal(size=500) + 5 + 3 * ends
    for reward, ended in zip(rewards.tolist(), ends.tolist(), strict=True):
        scale.observe(reward, ended)
    errors = rewards + 0.9 * ~ends * scale.level - scale.level
    close([errors.mean(), errors.std()], [0, scale.step_unit], atol=1e-9)
    close(scale.values(scale.rewards(2.0, 0.9) + 0.9 * 0.7), 2 + 0.9 * scale.values(0.7))
