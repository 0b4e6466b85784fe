"""Each agent's hand-derived gradient against autograd on its textbook loss, and the identities of each method."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from dubio import agents
from dubio.agents.control.protocols import Transition
from dubio.agents.model_free import targets
from dubio.agents.model_free.distributions import Softmax, SquashedGaussian
from dubio.agents.model_free.passes import GRADIENT, TARGET, WEIGHTS
from dubio.agents.model_free.policy_gradient import Segment
from dubio.agents.model_free.replay import Batch
from tests.agents.model_free.small_tasks import Point, learner_of, two_states

ROWS, UNIT_SPREAD = 40, SimpleNamespace(after=lambda *_: 1.0)


def close(actual, expected, atol=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol)


def scrambled(agent, env):
    """A learner whose targets differ from its weights, and whose steps change nothing, with a batch for it."""
    learner, rng = learner_of(replace(agent, hidden=(8, 8)), env), np.random.default_rng(0)
    for network in filter(None, (getattr(learner, name, None) for name in ("actor", "critic"))):
        network.state[[WEIGHTS, TARGET]] = torch.tensor(rng.normal(0, 0.35, (2, network.state.shape[1]))).float()
        network.step = network.move_target = lambda _: None
    states, following, choices = rng.uniform(-1, 1, (3, ROWS, 1))
    choices = choices if env.action_space.shape else rng.integers(3, size=(ROWS, 1))
    parts = (states, choices, rng.normal(size=ROWS), 0.9 * rng.integers(2, size=ROWS), following)
    learner.rng, learner.spread = np.random.default_rng(5), UNIT_SPREAD
    return learner, Batch(*(part.astype(np.float32) for part in parts))


def functions(network):
    """The weights, and the network and its target as torch functions."""
    weights = network.state[WEIGHTS].clone().requires_grad_()
    return weights, *(lambda *x, w=w: network.differentiable(w, *x) for w in (weights, network.state[TARGET]))


def check_gradient(network, weights, loss):
    expected = torch.autograd.grad(loss, weights, retain_graph=True)[0]
    assert expected.abs().max() > 1e-3
    close(network.state[GRADIENT], expected)


def gaussian(outputs):
    return Normal(outputs[:, :1], (-2 + 3 * (outputs[:, 1:] + math.atanh(1.7 / 3)).tanh()).exp())


@pytest.mark.parametrize("double", [False, True])
def test_dqn_descends_the_squared_error_with_the_target_held(double):
    learner, batch = scrambled(agents.DQN(double=double, target_every=1), Point(discrete=True))
    x, a, r, g, y = map(torch.tensor, batch)
    weights, q, old = functions(learner.critic)
    before = learner.critic.state[TARGET].clone()
    learner.learn(batch)
    target = r + g * old(y)[0, range(ROWS), (q if double else old)(y)[0].argmax(1)]
    check_gradient(learner.critic, weights, (q(x)[0, range(ROWS), a[:, 0].long()] - target).square().mean() / 2)
    assert torch.equal(learner.critic.state[TARGET], before)


@pytest.mark.parametrize("agent", [agents.DDPG(), agents.TD3(target_noise=0.4)])
def test_ddpg_and_td3_regress_the_critics_and_ascend_the_first(agent):
    learner, batch = scrambled(agent, Point())
    x, a, r, g, y = map(torch.tensor, batch)
    (by_actor, actor, old_actor), (by_critic, q, old_q) = functions(learner.actor), functions(learner.critic)
    learner.learn(batch)
    noise = torch.tensor(np.random.default_rng(5).standard_normal((ROWS, 1), np.float32)).clamp(-2.5, 2.5)
    target = r + g * old_q(y, (old_actor(y)[0].tanh() + agent.target_noise * noise).clamp(-1, 1))[..., 0].amin(0)
    check_gradient(learner.critic, by_critic, (q(x, a)[..., 0] - target).square().mean(1).sum() / 2)
    check_gradient(learner.actor, by_actor, -q(x, actor(x)[0].tanh())[0].mean())


def test_sac_regresses_on_the_soft_value_and_descends_through_the_action():
    learner, batch = scrambled(agents.SAC(temperature=0.3), Point())
    x, a, r, g, y = map(torch.tensor, batch)
    (by_actor, actor, _), (by_critic, q, old_q) = functions(learner.actor), functions(learner.critic)
    learner.learn(batch)

    def soft(critics, states, noise):
        law, squash = gaussian(actor(states)[0]), TanhTransform(cache_size=1)
        choices = squash(law.loc + law.scale * noise)
        log_probs = TransformedDistribution(law, squash).log_prob(choices)
        return (critics(states, choices).amin(0) - 0.3 * log_probs)[:, 0]

    noise = torch.tensor(np.random.default_rng(5).standard_normal((2, ROWS, 1), np.float32))
    target = (r + g * soft(old_q, y, noise[0])).detach()
    check_gradient(learner.critic, by_critic, (q(x, a)[..., 0] - target).square().mean(1).sum() / 2)
    check_gradient(learner.actor, by_actor, -soft(q, x, noise[1]).mean())


@pytest.mark.parametrize("discrete", [False, True])
def test_a2c_weighs_the_score_by_a_bootstrapped_return_less_the_value(discrete):
    agent = agents.A2C(discount=0.9, n_step=ROWS, trace_decay=1, exploration_bonus=0.1 * discrete)
    learner, batch = scrambled(agent, Point(discrete))
    x, a, r, _, y = map(torch.tensor, batch)
    (by_actor, actor, _), (by_critic, v, _) = functions(learner.actor), functions(learner.critic)
    draws = batch.choices[:, 0].astype(int) if discrete else batch.choices
    cuts = ((slice(0, 15), True), (slice(15, ROWS), False))
    learner.learn(
        [Segment(batch.states[k], draws[k], batch.rewards[k], draws[k], y[0].numpy(), end) for k, end in cuts]
    )
    paid = [r[:15].tolist(), [*r[15:].tolist(), v(y)[0, 0, 0].item()]]
    returns = [sum(0.9**k * pay for k, pay in enumerate(part[t:])) for part in paid for t in range(len(part))]
    advantage = torch.tensor(returns[:ROWS]) - v(x)[0, :, 0]
    logs = actor(x)[0].log_softmax(1)
    log_probs = logs[range(ROWS), draws] if discrete else gaussian(actor(x)[0]).log_prob(a)[:, 0]
    check_gradient(learner.critic, by_critic, advantage.square().mean() / 2)
    check_gradient(learner.actor, by_actor, -(advantage.detach() * log_probs).mean() - 0.1 * discrete * logs.mean())


def tabular(agent):
    """A learner with no hidden layer, in the user's units, and its first network's weights `[outputs, states + 1]`."""
    learner = learner_of(replace(agent, hidden=(), discount=0.9), two_states())
    learner.scale.observe, learner.spread = lambda *_: None, UNIT_SPREAD
    network = getattr(learner, "actor", learner.critic)
    network.step = lambda _: None
    return learner, *(network.state[row].numpy().reshape(-1, 3) for row in (WEIGHTS, GRADIENT))


def experience(count):
    env, rng = two_states(), np.random.default_rng(0)
    state, _ = env.reset(seed=0)
    for action in rng.integers(2, size=count):
        following, reward, *_ = env.step(action)
        yield state, action, reward, following
        state = following


def test_one_hot_features_give_tabular_td():
    learner, weights, gradient = tabular(agents.SemiGradientTD(policy=lambda state: 0))
    weights[:], values, hot = 0, np.zeros(2), np.eye(2)
    for x, a, r, y in experience(100):
        learner.act((hot[x], x), 0)
        learner.update(Transition((hot[x], x), a, r, (hot[y], y), False))
        weights[:, :2] -= 0.1 * gradient[:, :2]
        values[x] += 0.1 * (r + 0.9 * values[y] - values[x])
    close(weights[0, :2], values)


def test_one_hot_features_and_constant_copying_give_q_learning():
    learner, weights, gradient = tabular(agents.DQN())
    weights[:], q, hot = 0, np.zeros((2, 2)), np.eye(2)
    for x, a, r, y in experience(100):
        learner.critic.move_target(1.0)
        learner.learn(Batch(hot[[x]], np.array([[a]]), np.array([r]), np.array([0.9]), hot[[y]]))
        weights[:, :2] -= 0.1 * gradient[:, :2]
        q[x, a] += 0.1 * (r + 0.9 * q[y].max() - q[x, a])
    close(weights[:, :2].T, q)


def test_double_dqn_is_never_above_dqn_and_has_no_bias():
    old, online = np.random.default_rng(0).normal(size=(2, 200_000, 2))
    plain, double = targets.greedy_values(old, old), targets.greedy_values(old, online)
    assert (plain == old.max(1)).all()
    assert (double <= plain).all()
    close([plain.mean(), double.mean()], [1 / math.sqrt(math.pi), 0], atol=4 / 200_000**0.5)


def softmax(logits):
    return torch.tensor(logits, dtype=torch.float64).softmax(-1).numpy()


def differences(function, logits):
    steps = 1e-5 * np.eye(logits.size).reshape(-1, *logits.shape)
    return np.array([function(logits + step) - function(logits - step) for step in steps]).reshape(logits.shape) / 2e-5


def test_a_softmax_bandit_has_the_known_gradient():
    logits, rewards = np.array([0.3, -1, 0.8]), np.array([1, 5, -2])
    score, probs = Softmax(3).derivatives(np.tile(logits, (3, 1)), np.arange(3))[0], softmax(logits)
    close(probs * rewards @ score, probs * (rewards - probs @ rewards))
    close(probs * rewards @ score, differences(lambda logits: softmax(logits) @ rewards, logits))


@pytest.mark.parametrize("baseline", ["none", "mean", "value"])
def test_reinforces_mean_update_is_the_exact_gradient_with_any_baseline(baseline):
    agent = agents.REINFORCE(baseline=baseline, batch_size=1, exact_gradient=True, exploration_bonus=0)
    (learner, weights, gradient), env = tabular(agent), two_states()
    weights[:] = [[0.5, -0.3, 0], [-0.2, 0.9, 0]]
    if learner.critic:
        learner.critic.state[WEIGHTS], learner.critic.step = torch.tensor([3.0, -2, 1]), lambda _: None
    paths = [(np.array([0, *bits[:2]]), np.array(bits[2:])) for bits in itertools.product((0, 1), repeat=5)]

    def chance(logits, x, a):
        return softmax(logits)[x, a].prod() * env.moves[x[:-1], a[:-1], x[1:]].prod()

    logits, mean = weights[:, :2].T.astype(float), 0
    for x, a in paths:
        learner._mean_return = 4.0 * (baseline == "mean")
        learner.learn([Segment(np.eye(2)[x], a, env.rewards[x, a], np.arange(3), np.zeros(2), True)])
        mean -= chance(logits, x, a) * gradient[:, :2].T
    exact = differences(lambda z: sum(chance(z, x, a) * env.rewards[x, a] @ [1, 0.9, 0.81] for x, a in paths), logits)
    close(mean, exact)


def test_the_policy_gradient_theorem_and_the_mean_td_error():
    env, logits = two_states(), np.array([[0.5, -0.2], [-0.3, 0.9]])
    probs = softmax(logits)
    v, q = env.values(probs, 0.9)
    visits = np.linalg.inv(np.eye(2) - 0.9 * np.einsum("sa,sat->st", probs, env.moves))[0]
    x, a, y = np.indices((2, 2, 2)).reshape(3, -1)
    errors = targets.advantages(env.rewards[x, a], np.full(8, 0.9), v[x], v[y], np.zeros(8)).reshape(2, 2, 2)
    advantage = (errors * env.moves).sum(2)
    close(advantage, q - v[:, None])
    close([*(probs * advantage).sum(1), visits.sum()], [0, 0, 10])
    score = Softmax(2).derivatives(logits[:, None].repeat(2, 1), np.array([[0, 1], [0, 1]]))[0]
    for weight in (q, advantage):
        found = np.einsum("s,sa,sal->sl", visits, probs * weight, score)
        close(found, differences(lambda logits: env.values(softmax(logits), 0.9)[0][0], logits))


def test_returns_add_up_backwards():
    sums = targets.discounted_sums(np.array([1.0, 2, 3, 4]), np.array([0.5, 0, 0.5, 0.5]), 8)
    assert sums.tolist() == [2, 2, 7, 8]


def test_ddpg_is_td3_with_equal_critics_no_noise_and_no_delay():
    learners = [learner_of(agent, Point()) for agent in (agents.DDPG(), agents.TD3(target_noise=0, delay=1))]
    learners[1].critic.state.copy_(learners[0].critic.state.repeat(1, 2))
    for learner in learners:
        for _ in range(5):
            learner.learn(scrambled(agents.DDPG(), Point())[1])
    assert torch.equal(*(learner.actor.state for learner in learners))


def test_a_fixed_critic_draws_the_actor_to_its_peak():
    learner, batch = learner_of(agents.DDPG(), Point()), scrambled(agents.DDPG(), Point())[1]
    learner.critic.choice_gradient = lambda *_: -2 * (np.tanh(learner.actor.forward(batch.states)[0]) - 0.4)
    for _ in range(200):
        learner.update_actor(batch)
    close(np.tanh(learner.actor.forward(batch.states)), 0.4, atol=0.01)


def test_the_squashed_density_integrates_to_one():
    choices, logs = SquashedGaussian(1).choices(np.array([[0.7, -0.1]]), np.linspace(-8, 8, 20_001)[:, None])
    close(np.trapezoid(np.exp(logs), choices[:, 0]), 1)
    assert np.isfinite(SquashedGaussian(1).choices(np.float32([[50, 0]]), np.float32([[1]]))[1])


def test_the_reparameterised_gradient_has_the_scores_mean_and_tends_to_ddpgs():
    law, (noise, mass) = SquashedGaussian(1), np.polynomial.hermite_e.hermegauss(80)
    noise, mass, outputs = noise[:, None], mass / mass.sum(), np.array([[0.3, -0.1]])
    choices, _ = law.choices(outputs, noise)
    mean, log_sd, _ = law.parameters(outputs)
    score, by_entropy = law.derivatives(outputs, mean + np.exp(log_sd) * noise)
    close(mass @ law.reparameterised(outputs, noise, 2 * (choices - 0.5), 0), mass @ ((choices - 0.5) ** 2 * score))
    close(mass @ by_entropy, differences(lambda outputs: -mass @ law.choices(outputs, noise)[1], outputs)[0])
    close(mass @ law.reparameterised(np.array([[0.3, -20]]), noise, 1.0, 0), [1 - math.tanh(0.3) ** 2, 0], atol=1e-4)


def test_the_soft_value_of_one_state_is_a_logsumexp_and_a_softmax_attains_it():
    rewards, temperature = np.array([1.0, 0.2, -0.5]), 0.7

    def value(logits):
        probs, v = softmax(logits), 0.0
        for _ in range(300):
            q = targets.td_target(rewards, 0.9, v)
            v = probs @ targets.soft_values(np.array([q + 1, q]), np.log(probs), temperature)
        return v

    close(value(rewards / temperature), temperature * np.logaddexp.reduce(rewards / temperature) / 0.1)
    close(differences(value, rewards / temperature), 0)
