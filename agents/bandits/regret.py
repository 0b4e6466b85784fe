"""Playing simulated arms, and the regret that theory allows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.bandits.arms import Arms, ContextualArms, ProcessArms
from dubio.agents.bandits.bandit import Bandit
from dubio.agents.bandits.posteriors import CorrelatedBeliefs
from dubio.agents.optimization.acquisitions import UCB, BanditPolicy
from dubio.core.errors import InputError, counted
from dubio.core.progress import progress
from dubio.core.protocols import Method, Model
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, checked, not_one_of

_MOST_STEPS = 10_000_000


@dataclass(frozen=True, eq=False, repr=False)
class BanditRun:
    """Arrays are `[T]`. `regret` is the best arm's mean reward less the pulled arm's, so noise plays no part in it.

    `bound` is what cumulative regret stays below with probability `1 - delta`. Theory gives it only for
    `UCB(multiplier="schedule")` on `ProcessArms`; otherwise it is None.
    """

    arms: Tensor
    rewards: Tensor
    regret: Tensor
    bound: Tensor | None
    bandit: Bandit

    @property
    def cumulative_regret(self) -> Tensor:
        return self.regret.cumsum(0)

    @property
    def average_regret(self) -> Tensor:
        return self.cumulative_regret / torch.arange(1, len(self.regret) + 1)

    @property
    def simple_regret(self) -> Tensor:
        """The regret of the best pull so far."""
        return self.regret.cummin(0).values

    def __repr__(self) -> str:
        return f"BanditRun({counted(len(self.arms), 'pull')}, cumulative_regret={self.regret.sum():.4g})"


def play(
    arms: Arms,
    steps: int,
    *,
    policy: BanditPolicy | None = None,
    model: Model | None = None,
    method: Method | None = None,
    seed: int = 0,
) -> BanditRun:
    """Lets a `Bandit` pull simulated arms, and measures its regret.

    Args:
        arms: `BernoulliArms`, `GaussianArms`, `ProcessArms` or `ContextualArms`.
        steps: How many pulls.
        policy: As in `Bandit`.
        model: For `ContextualArms`. None is linear regression.
        method: How that is fitted. None is the model's default.
        seed: One seed gives every policy the same arms, contexts and noise.
    """
    if not isinstance(arms, Arms):
        raise not_one_of(Arms, arms, "the arms")
    if (steps := checked(steps, Count, "steps")) > _MOST_STEPS:
        raise InputError(f"steps cannot be {steps:,}: the limit is {_MOST_STEPS:,}")
    require_context_for(arms, model, method)
    means, contexts = arms._rounds(steps, numpy_stream(seed, "arms"))
    means, noise = np.broadcast_to(means, (steps, means.shape[1])), numpy_stream(seed, "rewards")
    options: dict[str, Any] = arms._bandit_options() | ({"model": model} if model else {})
    bandit = Bandit(means.shape[1], policy=policy, method=method, seed=seed, **options)
    pulled, rewards = np.zeros(steps, int), np.zeros(steps)
    with progress("pulling arms", steps, "pull") as bar:
        for step in range(steps):
            context = None if contexts is None else contexts[step]
            pulled[step] = arm = bandit.choose(context)
            rewards[step] = reward = arms._reward(means[step, arm], noise)
            bandit.update(arm, reward, context)
            bar.update()
    bound = None
    if isinstance(arms, ProcessArms) and isinstance(policy, UCB) and policy.multiplier == "schedule":
        bound = torch.from_numpy(regret_bound(arms._covariance(), arms.noise_sd, steps, policy))
    regret = means.max(1) - means[np.arange(steps), pulled]
    return BanditRun(torch.from_numpy(pulled), torch.from_numpy(rewards), torch.from_numpy(regret), bound, bandit)


def require_context_for(arms: Arms, model: Model | None, method: Method | None) -> None:
    if (model or method) and not isinstance(arms, ContextualArms):
        raise InputError(f"a model learns from contexts, which {type(arms).__name__} does not have")


def greedy_information(covariance: np.ndarray, noise_sd: float, steps: int) -> np.ndarray:
    """The information `[T]` from always pulling the most uncertain arm: at least `1 - 1/e` of the most there is."""
    beliefs, gains = CorrelatedBeliefs(covariance, noise_sd), np.zeros(steps)
    for step in range(steps):
        sd = beliefs.moments(None)[1]
        gains[step] = 0.5 * math.log1p((sd.max() / noise_sd) ** 2)
        beliefs.update(int(sd.argmax()), 0.0, None)
    return gains.cumsum()


def regret_bound(covariance: np.ndarray, noise_sd: float, steps: int, policy: UCB) -> np.ndarray:
    """`b_T sqrt(8 T G_T / log(1 + 1 / noise))` (Srinivas et al. 2010), for prior variances up to 1."""
    times = np.arange(1, steps + 1)
    multipliers = np.array([policy._multiplier(step, len(covariance)) for step in times.tolist()])
    information = greedy_information(covariance, noise_sd, steps) / (1 - 1 / math.e)
    return multipliers * np.sqrt(8 * times * information / math.log1p(noise_sd**-2))
