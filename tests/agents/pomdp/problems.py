"""Random POMDPs, and plain ways of solving them."""

import numpy as np

from dubio import models


def distributions(rng, shape, density=1.0):
    weights = rng.dirichlet(np.full(shape[-1], 0.5), shape[:-1])
    weights *= (rng.random(shape) < density) | (weights == weights.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def random_pomdp(seed, states=3, actions=2, observations=2, discount=0.8, density=1.0, scale=1.0, shift=0.0):
    rng = np.random.default_rng(seed)
    return models.POMDP(
        distributions(rng, (states, actions, states), density),
        distributions(rng, (states, actions, observations), density),
        shift + scale * rng.normal(size=(states, actions)),
        discount=discount,
        start=distributions(rng, (states,), density),
    )


def tables(pomdp):
    return pomdp.transitions.numpy(), pomdp.emissions.numpy(), pomdp.rewards.numpy()


def expectimax(pomdp, belief, horizon):
    """The whole tree of unnormalised beliefs, a level at a time."""
    transitions, emissions, rewards = tables(pomdp)

    def values(beliefs, left):
        if not left:
            return np.zeros(beliefs.shape[:-1])
        following = np.einsum("...s,sat,tao->...aot", beliefs, transitions, emissions)
        return (beliefs @ rewards + pomdp.discount * values(following, left - 1).sum(-1)).max(-1)

    return values(np.asarray(belief), horizon)


def check_same(first, second, tolerance=1e-12):
    for name in ("transitions", "emissions", "rewards", "start"):
        np.testing.assert_allclose(getattr(first, name), getattr(second, name), rtol=tolerance, atol=tolerance)
    assert first.discount == second.discount


def check_mean(returns, low, high):
    """Within four standard errors of the range."""
    error = 4 * float(returns.std()) / len(returns) ** 0.5
    assert low - error <= float(returns.mean()) <= high + error
