"""Episodes of a POMDP with their hidden states, many at once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.models import POMDP
from dubio.models.mdp.simulation import checked_count

_BATCH = 2**20  # numbers in the beliefs of the episodes that run together


def as_pomdp(pomdp: Any) -> POMDP:
    if not isinstance(pomdp, POMDP):
        raise InputError(f"the problem cannot be {pomdp!r:.80}: it should be a models.POMDP, such as POMDP.read(path)")
    return pomdp


def steps_until(weight: float, pomdp: POMDP, argument: str) -> int:
    """The steps after which the discount has fallen to `weight`."""
    if pomdp.discount == 1:
        raise InputError(f"with a discount of 1 an episode has no natural length; give {argument}=")
    return math.ceil(math.log(weight) / math.log(max(pomdp.discount, weight)))


def reward_scale(pomdp: POMDP) -> float:
    """The size of the rewards, unless a huge penalty or an offset puts that far above their usual differences."""
    levels = np.unique(pomdp._rewards)
    gaps = np.diff(levels)
    gaps = gaps[gaps > 1e-13 * abs(levels[1:])]  # the others come of rounding
    usual = np.quantile(gaps, 0.5, method="lower") if len(gaps) else np.inf
    return float(min(abs(levels).max(), 1000 * usual))


def sample_index(weights: np.ndarray, rng: np.random.Generator) -> int:
    """A position, drawn in proportion to `weights`. It is several times quicker than `rng.choice`."""
    totals = weights.cumsum()
    return int(totals.searchsorted(totals[-1] * (1 - rng.random())))


class _RowSampler:
    """Draws a column from each of several rows of a sparse table of probabilities."""

    def __init__(self, matrix: Any, rng: np.random.Generator) -> None:
        self._matrix, self._rng, self._totals = matrix, rng, np.append(0, matrix.data.cumsum())

    def draw(self, rows: np.ndarray) -> np.ndarray:
        first, end = self._matrix.indptr[rows], self._matrix.indptr[rows + 1]
        entries = self._totals.searchsorted(self._totals[first] + self._rng.random(len(rows)), "right") - 1
        return self._matrix.indices[np.minimum(entries, end - 1)].astype(np.int64)


def simulate(
    pomdp: POMDP, act: Callable[[np.ndarray, int], np.ndarray], episodes: int, steps: int, seed: int
) -> Tensor:
    """Discounted returns `[episodes]`. `act` takes beliefs `[N, S]` and the step, and gives N actions."""
    rng, (size, choices) = numpy_stream(seed, "simulation"), pomdp._rewards.shape
    transitions, emissions = _RowSampler(pomdp._transitions, rng), _RowSampler(pomdp._emissions, rng)
    returns, batch = np.zeros(checked_count(episodes, "episodes")), max(1, _BATCH // size)
    with progress("simulating", len(returns) * steps) as bar:
        for first in range(0, len(returns), batch):
            totals = returns[first : first + batch]
            states = rng.choice(size, len(totals), p=pomdp._start)
            beliefs = np.tile(pomdp._start, (len(totals), 1))
            for step in range(steps):
                actions = act(beliefs, step)
                totals += pomdp.discount**step * pomdp._rewards[states, actions]
                states = transitions.draw(states * choices + actions)
                seen = emissions.draw(states * choices + actions)
                for action in np.unique(actions):
                    (forward, likelihoods), rows = pomdp._by_action[action], actions == action
                    joint = (forward @ beliefs[rows].T).T * likelihoods[seen[rows]].toarray()
                    beliefs[rows] = joint / joint.sum(1, keepdims=True)
                bar.update(len(totals))
    return torch.from_numpy(returns)
