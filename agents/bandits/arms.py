"""Simulated arms with known mean rewards, on which regret can be measured."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from dubio.core.errors import InputError
from dubio.core.settings import Count, Discount, Finite, NonNegative, Positive, Settings, plain
from dubio.models import LinearRegression

_Numbers = Annotated[tuple[Finite, ...], Field(min_length=1), BeforeValidator(plain)]


class Arms(Settings, ABC):
    def _bandit_options(self) -> dict[str, Any]:
        """What a `Bandit` is told about these arms."""
        return {}

    @abstractmethod
    def _rounds(self, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """Each arm's mean reward `[T, K]`, or `[1, K]` if it never changes; and the contexts `[T, D]`, if any."""

    def _reward(self, mean: float, rng: np.random.Generator) -> float:
        return mean + self.noise_sd * rng.normal()  # type: ignore[attr-defined]


@dataclass(frozen=True)
class BernoulliArms(Arms, kind="bernoulli_arms"):
    """Each arm pays 1 with its probability, and otherwise 0.

    Args:
        probabilities: One for each arm.
    """

    probabilities: Annotated[tuple[Discount, ...], Field(min_length=1), BeforeValidator(plain)]

    def _bandit_options(self) -> dict[str, Any]:
        return {"rewards": "bernoulli"}

    def _rounds(self, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, None]:
        return np.array([self.probabilities]), None

    def _reward(self, mean: float, rng: np.random.Generator) -> float:
        return float(rng.random() < mean)


@dataclass(frozen=True)
class GaussianArms(Arms, kind="gaussian_arms"):
    """Each arm pays its mean plus Gaussian noise, whose sd the bandit has to learn.

    Args:
        means: One for each arm.
        noise_sd: The noise's sd.
    """

    means: _Numbers
    _: KW_ONLY
    noise_sd: NonNegative = 1.0

    def _rounds(self, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, None]:
        return np.array([self.means]), None


@dataclass(frozen=True)
class ProcessArms(Arms, kind="process_arms"):
    """Arms along [0, 1], whose means are drawn from a Gaussian process with a unit RBF kernel.

    The bandit knows that prior and the noise, so the information-gain bound applies.

    Args:
        count: How many arms.
        lengthscale: The kernel's. At 0 the arms are independent.
        noise_sd: The sd of a reward about its mean.
    """

    count: Annotated[Count, Field(le=2000)] = 50
    _: KW_ONLY
    lengthscale: NonNegative = 0.1
    noise_sd: Positive = 0.3

    def _covariance(self) -> np.ndarray:
        if not self.lengthscale:
            return np.eye(self.count)
        places = np.linspace(0, 1, self.count) / self.lengthscale
        return np.exp(-0.5 * (places[:, None] - places) ** 2)

    def _bandit_options(self) -> dict[str, Any]:
        return {"covariance": self._covariance(), "noise_sd": self.noise_sd}

    def _rounds(self, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, None]:
        factor = np.linalg.cholesky(self._covariance() + 1e-10 * np.eye(self.count))
        return (factor @ rng.normal(size=self.count))[None], None


@dataclass(frozen=True)
class ContextualArms(Arms, kind="contextual_arms"):
    """Each round shows a standard normal context, and arm k pays `weights[k] . context` plus Gaussian noise.

    Args:
        weights: `[K, D]`: a row for each arm.
        noise_sd: The noise's sd.
    """

    weights: Annotated[tuple[_Numbers, ...], Field(min_length=1), BeforeValidator(plain)]
    _: KW_ONLY
    noise_sd: NonNegative = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if len({len(row) for row in self.weights}) > 1:
            raise InputError("ContextualArms: every arm needs the same number of weights")

    def _bandit_options(self) -> dict[str, Any]:
        return {"model": LinearRegression()}

    def _rounds(self, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        contexts = rng.normal(size=(steps, len(self.weights[0])))
        return contexts @ np.array(self.weights).T, contexts
