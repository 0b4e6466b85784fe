"""Learning targets, as pure functions of arrays. `discounts` is 0 after a termination, and the discount elsewhere."""

from typing import Any

import numpy as np


def td_target(rewards: Any, discounts: Any, next_values: Any) -> Any:
    return rewards + discounts * next_values


def greedy_values(values: np.ndarray, chooser: np.ndarray) -> np.ndarray:
    """`values` `[B, A]` at the actions that `chooser` prefers: themselves in DQN, another network in Double DQN."""
    return values[np.arange(len(values)), chooser.argmax(1)]


def smoothed(choices: np.ndarray, noise: np.ndarray, limit: float) -> np.ndarray:
    """TD3's target actions: clipped noise is added, and the result stays in [-1, 1]."""
    return (choices + noise.clip(-limit, limit)).clip(-1, 1)


def soft_values(critics: np.ndarray, log_probs: np.ndarray, temperature: float) -> np.ndarray:
    """SAC's value from drawn actions: the least of the `critics` `[K, B]`, plus the entropy's worth."""
    return critics.min(0) - temperature * log_probs


def discounted_sums(terms: np.ndarray, discounts: np.ndarray, last: float = 0.0) -> np.ndarray:
    """`G[t] = terms[t] + discounts[t] * G[t + 1]`, where `last` stands for all that follows."""
    sums = []
    for term, discount in zip(terms[::-1].tolist(), discounts[::-1].tolist(), strict=True):
        last = term + discount * last
        sums.append(last)
    return np.array(sums[::-1])


def advantages(
    rewards: np.ndarray, discounts: np.ndarray, values: np.ndarray, next_values: np.ndarray, traces: np.ndarray
) -> np.ndarray:
    """A return less `values`, as a sum of TD errors. `traces` is 0 at the last step of a segment of an episode.

    Where it is 1 elsewhere, the return runs to the end of the segment, and is bootstrapped there. A constant below 1
    gives the lambda-return.
    """
    return discounted_sums(td_target(rewards, discounts, next_values) - values, discounts * traces)
