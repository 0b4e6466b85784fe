"""What a bandit believes about its K arms' mean rewards."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from dubio.core.posterior import Posterior
from dubio.core.protocols import Conjugate, Method, Model
from dubio.core.randomness import derive
from dubio.inference.fitting import refit

Context = np.ndarray | None
_GROWTH = 1.25  # an arm's model is fitted again when its rows have grown by this factor


class ArmBeliefs(ABC):
    def __init__(self, arms: int) -> None:
        self.counts = np.zeros(arms, int)

    def update(self, arm: int, reward: float, context: Context) -> None:
        self.counts[arm] += 1

    def unexplored(self) -> np.ndarray:
        """The arms that must be pulled before there is anything to believe."""
        return np.zeros(0, int)

    @abstractmethod
    def moments(self, context: Context) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the sd `[K]`."""

    @abstractmethod
    def sample(self, context: Context, rng: np.random.Generator) -> np.ndarray:
        """One joint draw `[K]`."""


class BetaBeliefs(ArmBeliefs):
    """Rewards of 0 or 1, and a uniform prior on each arm's probability."""

    def __init__(self, arms: int) -> None:
        super().__init__(arms)
        self._successes = np.zeros(arms)

    def update(self, arm: int, reward: float, context: Context) -> None:
        super().update(arm, reward, context)
        self._successes[arm] += reward

    def moments(self, context: Context) -> tuple[np.ndarray, np.ndarray]:
        mean = (self._successes + 1) / (self.counts + 2)
        return mean, np.sqrt(mean * (1 - mean) / (self.counts + 3))

    def sample(self, context: Context, rng: np.random.Generator) -> np.ndarray:
        return rng.beta(self._successes + 1, self.counts - self._successes + 1)


class NormalBeliefs(ArmBeliefs):
    """Flat priors on the arms' means, and one noise sd for all: given, or else learned. So units do not matter."""

    def __init__(self, arms: int, noise_sd: float | None) -> None:
        super().__init__(arms)
        self._means, self._squares, self._noise_sd = np.zeros(arms), 0.0, noise_sd

    def update(self, arm: int, reward: float, context: Context) -> None:
        super().update(arm, reward, context)
        residual = reward - self._means[arm]  # Welford's update
        self._means[arm] += residual / self.counts[arm]
        self._squares += residual * (reward - self._means[arm])

    def unexplored(self) -> np.ndarray:
        if self._noise_sd is not None:
            return np.flatnonzero(self.counts == 0)
        # Rewards that have never varied may be coarse, not certain, so every arm keeps a growing share of pulls.
        return np.flatnonzero(self.counts < (2 if self._squares else 2 + math.log1p(self.counts.sum())))

    def _degrees_of_freedom(self) -> int:
        return int(self.counts.sum()) - len(self.counts)

    def moments(self, context: Context) -> tuple[np.ndarray, np.ndarray]:
        noise_sd = math.sqrt(self._squares / self._degrees_of_freedom()) if self._noise_sd is None else self._noise_sd
        return self._means, noise_sd / np.sqrt(self.counts)

    def sample(self, context: Context, rng: np.random.Generator) -> np.ndarray:
        mean, sd = self.moments(context)
        if self._noise_sd is None:
            sd = sd * math.sqrt(self._degrees_of_freedom() / rng.chisquare(self._degrees_of_freedom()))
        return rng.normal(mean, sd)


class CorrelatedBeliefs(ArmBeliefs):
    """A zero-mean Gaussian prior over the arms, held as a square root so that it stays positive."""

    def __init__(self, covariance: np.ndarray, noise_sd: float) -> None:
        super().__init__(len(covariance))
        values, vectors = np.linalg.eigh(covariance)
        self._mean, self._root = np.zeros(len(covariance)), vectors * np.sqrt(values.clip(0))
        self._noise_sd = noise_sd

    def update(self, arm: int, reward: float, context: Context) -> None:
        """Potter's square-root form of the Kalman update."""
        super().update(arm, reward, context)
        row = self._root[arm].copy()
        column, total = self._root @ row, row @ row + self._noise_sd**2
        self._mean = self._mean + column * (reward - self._mean[arm]) / total
        self._root -= np.outer(column, row) / (total + self._noise_sd * math.sqrt(total))

    def moments(self, context: Context) -> tuple[np.ndarray, np.ndarray]:
        return self._mean, np.linalg.norm(self._root, axis=1)

    def sample(self, context: Context, rng: np.random.Generator) -> np.ndarray:
        return self._mean + self._root @ rng.normal(size=len(self._mean))


class ModelBeliefs(ArmBeliefs):
    """A posterior for each arm, from context to reward. Between fits it takes exact updates, where it has them.

    A classifier needs both rewards, so until it has seen them an arm keeps a Beta belief that ignores the context.
    """

    def __init__(self, arms: int, model: Model, method: Method, seed: int) -> None:
        super().__init__(arms)
        self._model, self._method, self._seed, self._beta = model, method, seed, BetaBeliefs(arms)
        self._rows: list[list[list[float]]] = [[] for _ in range(arms)]  # each a context, then its reward
        self._posteriors: dict[int, tuple[Posterior, int]] = {}  # with the number of rows at the last fit

    def update(self, arm: int, reward: float, context: Any) -> None:
        rows = [*self._rows[arm], [*context, reward]]
        posterior, fitted = self._posteriors.get(arm, (None, 0))
        if self._model.classifies:
            self._beta.update(arm, reward, None)
        due = 0 if self._has_constant_rewards(arm) else _GROWTH * fitted
        if len(rows) >= max(self._fewest_rows(len(context)), due):
            x, y = torch.tensor(rows, dtype=torch.float64).split(len(context), 1)
            if not self._model.classifies or y.min() < y.max():
                seed = derive(self._seed, arm, len(rows))
                self._posteriors[arm] = refit(self._model, self._method, x, y, seed, posterior), len(rows)
        elif posterior is not None and posterior._offers(Conjugate):
            self._posteriors[arm] = posterior.condition(context[None], [reward]), fitted
        self._rows[arm] = rows
        super().update(arm, reward, context)

    @staticmethod
    def _fewest_rows(width: int) -> int:
        return min(width, 10) + 4

    def unexplored(self) -> np.ndarray:
        if self._model.classifies:
            return super().unexplored()
        few = self.counts < math.sqrt(self.counts.sum())
        return np.flatnonzero(
            [a not in self._posteriors or (few[a] and self._has_constant_rewards(a)) for a in range(len(few))]
        )

    def _has_constant_rewards(self, arm: int) -> bool:
        """Equal rewards are fitted as free of noise, which could rule the arm out for good."""
        return all(row[-1] == self._rows[arm][0][-1] for row in self._rows[arm])

    def moments(self, context: Any) -> tuple[np.ndarray, np.ndarray]:
        mean, sd = self._beta.moments(None)
        for arm, (posterior, _) in self._posteriors.items():
            if self._model.classifies:
                chances = posterior.draw(64, self._seed)(context[None])[..., -1]
                mean[arm], sd[arm] = chances.mean(), chances.std()
            else:
                predictive = posterior.predict(context[None])
                mean[arm], sd[arm] = predictive.mean.item(), predictive.epistemic_variance.sqrt().item()
        return mean, sd

    def sample(self, context: Any, rng: np.random.Generator) -> np.ndarray:
        values = self._beta.sample(None, rng)
        for arm, (posterior, _) in self._posteriors.items():
            values[arm] = posterior.draw(1, int(rng.integers(2**62)))(context[None]).flatten()[-1].item()
        return values
