"""How promising a setting is. Each builds one of BoTorch's acquisition functions, which is imported only then."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from torch import Tensor

from dubio.core.settings import Fraction, NonNegative, Settings

if TYPE_CHECKING:
    from dubio.agents.bandits.posteriors import ArmBeliefs

Formula = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Situation:
    """What a choice is made from. Points are in the unit cube, and outcomes are standardised and maximised."""

    model: Any  # a BoTorch model from surrogate.py
    leaders: Tensor  # [K, D]: the tried points with the best predictions
    best: Tensor  # the best of those predictions
    pending: Tensor | None = None  # [P, D]
    step: int = 1  # the number of this run
    options: float = 1  # how many settings there are to choose from
    seed: int = 0
    record: float = -math.inf  # the best measurement


class Acquisition(Settings, ABC):
    _is_log_gain: ClassVar[bool] = False  # otherwise the score is on the outcome's scale

    @abstractmethod
    def _build(self, at: Situation) -> Any:
        """A score for `[..., 1, D]` points."""

    def _formula(self, at: Situation) -> Formula | None:
        """The same score from the mean and the sd of a Gaussian outcome, with nothing pending."""
        return None


class BanditPolicy(Settings, ABC):
    """A way for a bandit to choose. UCB and Thompson sampling are both this and an acquisition."""

    @abstractmethod
    def _arm_scores(self, beliefs: "ArmBeliefs", context: Any, step: int, rng: np.random.Generator) -> np.ndarray:
        """`[K]`; the highest is pulled."""


@dataclass(frozen=True, kw_only=True)
class UCB(Acquisition, BanditPolicy, kind="ucb"):
    """The upper confidence bound `mean + multiplier * sd` of the noise-free outcome.

    With `multiplier="schedule"`, run t among n options uses `sqrt(2 log(n t^2 pi^2 / (6 delta)))`, under which the
    regret bound holds with probability `1 - delta`. That explores far more than is usually best.
    """

    multiplier: NonNegative | Literal["schedule"] = 2.0
    delta: Fraction = 0.1

    def _multiplier(self, step: int, options: float) -> float:
        if isinstance(self.multiplier, str):
            return math.sqrt(2 * (math.log(options) + math.log((step * math.pi) ** 2 / (6 * self.delta))))
        return self.multiplier

    def _build(self, at: Situation) -> Any:
        from botorch.acquisition import UpperConfidenceBound, qUpperConfidenceBound

        beta = self._multiplier(at.step, at.options) ** 2  # BoTorch takes its square root
        if at.model.gaussian and at.pending is None:
            return UpperConfidenceBound(at.model, beta)
        return qUpperConfidenceBound(at.model, beta, at.model.sampler(), X_pending=at.pending)

    def _formula(self, at: Situation) -> Formula:
        multiplier = self._multiplier(at.step, at.options)
        return lambda mean, sd: mean + multiplier * sd

    def _arm_scores(self, beliefs: "ArmBeliefs", context: Any, step: int, rng: np.random.Generator) -> np.ndarray:
        mean, sd = beliefs.moments(context)
        return mean + self._multiplier(step, len(mean)) * sd


@dataclass(frozen=True, kw_only=True)
class Thompson(Acquisition, BanditPolicy, kind="thompson"):
    """Thompson sampling: each suggestion is the best setting for one function drawn from the posterior."""

    def _build(self, at: Situation) -> Any:
        from botorch.acquisition import PosteriorMean
        from botorch.models.deterministic import GenericDeterministicModel

        function = at.model.functions(1, at.seed)
        return PosteriorMean(GenericDeterministicModel(lambda points: function(points).squeeze(-3)))

    def _arm_scores(self, beliefs: "ArmBeliefs", context: Any, step: int, rng: np.random.Generator) -> np.ndarray:
        return beliefs.sample(context, rng)


@dataclass(frozen=True, kw_only=True)
class ExpectedImprovement(Acquisition, kind="expected_improvement"):
    """The expected gain over the best result, computed on a log scale. In a batch, pending runs count too.

    The best is the best measurement, or with `over="predicted"` the best prediction among the settings tried. Under
    noise the first is a little out of reach, which keeps a search from settling on a lesser peak.
    """

    over: Literal["observed", "predicted"] = "observed"

    _is_log_gain = True

    def _bar(self, at: Situation) -> Tensor:
        return at.best.clamp_min(at.record) if self.over == "observed" else at.best

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "ExpectedImprovement":
        return cls(over=state.get("over", "predicted"))  # all there was in the first files

    def _build(self, at: Situation) -> Any:
        from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement, qLogNoisyExpectedImprovement

        if at.pending is None and at.model.gaussian:
            return LogExpectedImprovement(at.model, self._bar(at))
        if at.pending is None:
            return qLogExpectedImprovement(at.model, self._bar(at), at.model.sampler())
        return qLogNoisyExpectedImprovement(
            at.model, at.leaders[:3], at.model.sampler(), X_pending=at.pending, prune_baseline=False, cache_root=False
        )

    def _formula(self, at: Situation) -> Formula:
        best = float(self._bar(at))
        return lambda mean, sd: np.log(sd) + _log_improvement((mean - best) / sd)


def _log_improvement(z: np.ndarray) -> np.ndarray:
    """`log(phi(z) + z Phi(z))`, by `h(z) = z + h(-z)` and Mills's ratio, so that nothing underflows."""
    from scipy.special import erfcx

    size = np.abs(z)
    # Far out, the difference is lost to rounding, and its series takes over.
    near, far = np.minimum(size, 1e3), np.maximum(size, 1e3) ** -2.0
    rest = np.where(size < 1e3, 1 - near * math.sqrt(math.pi / 2) * erfcx(near / math.sqrt(2)), far * (1 - 3 * far))
    below = np.log(rest) - 0.5 * (z * z + math.log(2 * math.pi))
    return np.where(z > 0, np.log(np.maximum(size, 1e-300) + np.exp(below)), below)
