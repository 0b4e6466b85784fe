"""The actor-critic's rollouts, their gradients and its optimiser."""

import numpy as np
import pytest
import torch

from dubio import agents, inference, models
from dubio.agents.control.protocols import Setup, Transition
from dubio.agents.model_based import imagination, soap
from dubio.agents.model_based.imagination import TapedSimulator
from dubio.agents.model_free import base
from dubio.agents.model_free.networks import NativeNetwork, initial_weights
from dubio.agents.model_free.passes import GRADIENT, WEIGHTS
from dubio.agents.model_free.torch_network import TorchNetwork
from dubio.core.randomness import torch_stream
from tests.agents.worlds import Regulator
from tests.checks import check_close

HORIZON, ROWS = 4, 140  # more than a chunk for each of two particles
GIVEN = {
    "dynamics": lambda states, actions: states + actions.sin(),
    "reward": lambda states, actions, following: -(following * actions)[:, 0],
    "termination": lambda states, actions, following: (3 * following[:, 0] - 3).sigmoid(),
}


def practised(**settings):
    """A learner on a plant that is curved, and that ends with a reward which depends on the action."""
    agent = agents.ModelBasedActorCritic(
        model=models.NeuralNetwork(hidden=(8, 8), heteroscedastic=True),
        method=inference.Ensemble(members=2, steps=100),
        **{"hidden": (8,), "particles": 2, "critics": 2} | settings,
    )
    learner = agent.learner(Setup(*agent._spaces(Regulator.observation_space, Regulator.action_space), 10, 0))
    states, actions = np.random.default_rng(0).uniform(-1, 1, (2, 200, 1))
    steps = zip(states, actions, states + np.sin(actions) / 3, strict=True)
    learner.begin_from(Transition(x, a, float(a[0] - x[0] ** 2), y, bool(y[0] > 0.9), True) for x, a, y in steps)
    learner.actor.state[WEIGHTS] *= 3
    return learner


def rolled_out(learner, simulator):
    imagine = imagination.Imagination(learner.actor, learner.critic, learner.normaliser, learner.scale, HORIZON, ROWS)
    return imagine(simulator, np.linspace(-0.5, 0.9, ROWS)[:, None], HORIZON, 0, 0, np.random.default_rng(0))


@pytest.mark.parametrize("given", [{}, GIVEN, {"reward": GIVEN["reward"]}], ids=["learned", "given", "reward"])
def test_returns_and_their_derivatives_are_those_of_autograd_through_the_simulator(given, monkeypatch):
    monkeypatch.setattr(imagination, "_CLIP", np.inf)
    monkeypatch.setattr("dubio.agents.model_based.simulator.normal", lambda _, *shape: next(shocks).reshape(shape))
    learner = practised(**given)
    agent, world, scale = learner.agent, learner._current_simulator().world, learner.scale
    found = rolled_out(learner, TapedSimulator(agent, world, 2, 0, pessimistic=True))

    plain = TapedSimulator(agent, world, 2, 0, pessimistic=True, native=False)
    draws = np.random.default_rng(0).standard_normal((HORIZON + 1, ROWS, 2), np.float32)
    shocks, (shift, gain) = iter(torch.from_numpy(draws[..., 0]).double()), torch.tensor(learner.normaliser.units)
    states, weights = torch.linspace(-0.5, 0.9, ROWS).double()[:, None], learner.actor.state[WEIGHTS].double()
    total, reached, choices = 0, 1, []
    weights.requires_grad_()
    for _ in range(HORIZON):
        choices.append(learner.actor.differentiable(weights, (states - shift) * gain)[0].tanh())
        rewards, carries, states = plain.step(states.view(2, -1, 1), choices[-1].view(2, -1, 1), torch_stream(0))
        total, states = total + reached * scale.rewards(rewards, carries).flatten(), states.flatten(0, 1)
        reached = reached * carries.flatten()
    x = (states - shift) * gain
    last = learner.actor.differentiable(weights.detach(), x)[0].tanh()
    total = total + reached * learner.critic.differentiable(learner.critic.state[WEIGHTS], x, last).amin(0)[:, 0]
    in_weights, in_choices = torch.autograd.grad(total.sum(), [weights, choices[0]])

    assert reached.min() < reached.max() / 2  # so endings matter
    check_close(found.returns[0], total.detach(), atol=1e-4)
    check_close(found.gradient, -in_weights / ROWS, atol=1e-3 * float(in_weights.abs().max()) / ROWS)
    # A row may lie on the other side of a ReLU's kink in float32.
    assert np.isclose(found.slopes[0, :, 1], in_choices[:, 0], rtol=1e-3, atol=1e-4).mean() > 0.97


def test_networks_in_torch_as_on_a_gpu_learn_what_the_native_ones_do(monkeypatch):
    native = practised()
    monkeypatch.setattr(base, "NativeNetwork", lambda *layers: TorchNetwork(*layers, None, torch.device("cpu")))
    plain = practised()
    for learner in (native, plain, native, plain):
        learner._improve(HORIZON)
    for name in ("actor", "critic"):
        ours, theirs = (getattr(learner, name).state[GRADIENT] for learner in (native, plain))
        assert (ours - theirs).norm() < 0.05 * ours.norm()


def descended(step_of, steps, spread):
    """The excess loss of a linear network on inputs whose principal axes have these `spread`s."""
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((256, len(spread))) * spread) @ np.linalg.qr(rng.standard_normal([len(spread)] * 2))[0]
    y, widths = x @ rng.standard_normal((len(spread), 2)), (len(spread), 2)
    step = step_of(network := NativeNetwork(widths, initial_weights(widths, 1, rng)))
    for done in range(steps):
        network.backward((errors := network.forward(x) - y) / len(x))
        step(0.05 * (1 - done / steps))
    return np.square(errors).mean()


def test_soap_begins_as_adam():
    network = NativeNetwork((2, 3, 1), initial_weights((2, 3, 1), 2, np.random.default_rng(0)))
    ours, weights, first, second = soap.Soap(network), network.state[WEIGHTS].double(), 0, 0
    for step, gradient in enumerate(torch.randn(10, len(weights), generator=torch_stream(0)), 1):
        network.state[GRADIENT] = gradient
        ours.step(0.01)
        first, second = 0.9 * first + 0.1 * gradient, 0.98 * second + 0.02 * gradient**2
        weights -= 0.01 * first / (1 - 0.9**step) / (second / (1 - 0.98**step)).sqrt()
    check_close(network.state[WEIGHTS], weights, atol=1e-5)


def test_soap_descends_a_slanted_valley_that_adam_crawls_along():
    spread = np.geomspace(1, 100, 8)
    ours, adams = (descended(each, 800, spread) for each in (lambda net: soap.Soap(net).step, lambda net: net.step))
    assert ours < adams / 100
