"""Acquisition functions: how promising a setting is. BoTorch is imported only when one is built."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.records import KINDS
from dubio.core.settings import Fraction, NonNegative, Settings

if TYPE_CHECKING:
    from dubio.agents.bandits.posteriors import ArmBeliefs

LEAST_VARIANCE = 1e-9  # of a standardised outcome


@dataclass(frozen=True, eq=False, kw_only=True)
class AcquisitionContext:
    """What an `Acquisition` chooses from. Points are in the unit cube, with a column for each value of a category.

    The outcome is standardised, and more is better, also when minimising. With several objectives it is the
    hypervolume that a run would add to the Pareto front, so the best so far is 0. Limits are applied afterwards.

    Args:
        model: A BoTorch model of the outcome. `model.posterior(points)` has `mean`, `variance` and `rsample`.
        incumbents: The few tried points `[K, D]` with the best predictions, best first; or those on the front.
        best_predicted: The best of those predictions, as a tensor of one number.
        best_observed: The best measurement within the limits, likewise; or `best_predicted` if there is none.
        tried: Every point `[N, D]` that has given a result.
        pending: The runs under way `[P, D]`, earlier picks of this batch included, that `model` does not allow for.
            None if there are none, and always unless the acquisition `uses_pending`.
        step: The number of this run, from 1.
        space_size: How many settings there are, where a continuous factor counts for 100.
        seed: For this choice. Torch's and NumPy's global generators are seeded too.
    """

    model: Any
    incumbents: Tensor
    best_predicted: Tensor
    best_observed: Tensor
    tried: Tensor
    pending: Tensor | None = None
    step: int = 1
    space_size: float = 1
    seed: int = 0
    _candidates: Callable[[int], Tensor] | None = field(default=None, repr=False)  # that many valid points

    def draw(self, count: int) -> Callable[[Tensor], Tensor]:
        """`count` fixed functions from the posterior, as one that maps points `[..., D]` to values `[count, ...]`."""
        functions = self.model.draw(count, self.seed)
        return lambda points: functions(points.reshape(1, -1, points.shape[-1]))[0].reshape(count, *points.shape[:-1])

    def sampler(self) -> Any:
        """A sampler for BoTorch's Monte Carlo acquisitions, which scores every point with the same draws."""
        return self.model.sampler()


class Acquisition(Settings):
    """How an `Optimizer` values a setting. It runs the untried setting with the highest value.

    To write one, subclass this as a frozen dataclass of its settings, and define either `score` or `build`.

    Attributes:
        uses_pending: Whether `build` allows for `context.pending` itself. Otherwise the model is told that pending runs
            came out as predicted: the kriging believer of Ginsbourger, Le Riche and Carraro (2010).
        log_scale: Whether values are the logarithm of a gain. Under limits, the gain is multiplied by the chance of
            meeting them. Of any other value, the gain is its excess over the best incumbent's.
    """

    uses_pending: ClassVar[bool] = False
    log_scale: ClassVar[bool] = False
    _has_formula: ClassVar[bool] = False

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__(kind)
        # A subclass that replaces one hook must not be bypassed through its parent's other one.
        if vars(cls).keys() & {"score", "build"}:
            cls._has_formula = "score" in vars(cls)
            if "build" not in vars(cls):
                cls.build, cls.uses_pending = Acquisition.build, False  # type: ignore[method-assign]

    @classmethod
    def _missing_hooks(cls) -> list[str]:
        written = cls.score is not Acquisition.score or cls.build is not Acquisition.build
        return super()._missing_hooks() + ["score(self, mean, sd, context) or build(self, context)"] * (not written)

    @classmethod
    def _adopt(cls, foreign: type, options: dict[str, Any]) -> Any:
        return KINDS["botorch"](foreign, options)  # by its kind, as it imports this file

    def score(self, mean: Tensor, sd: Tensor, context: AcquisitionContext) -> Tensor:
        """Values `[N]` from the `mean` and the `sd` `[N]` of the noise-free outcome, and the `context`."""
        raise InputError(f"{type(self).__name__} is not a formula of the mean and the sd")

    def build(self, context: AcquisitionContext) -> Callable[[Tensor], Tensor]:
        """For this `context`, a BoTorch acquisition or any function from points `[N, 1, D]` to values `[N]`.

        It should give the same values at every call. One that torch cannot differentiate gets finite differences.
        """
        return partial(self._score_at, context)

    def _score_at(self, context: AcquisitionContext, points: Tensor) -> Tensor:
        posterior = context.model.posterior(points)
        sd = posterior.variance.flatten().clamp_min(LEAST_VARIANCE).sqrt()
        return self.score(posterior.mean.flatten(), sd, context)


class BanditPolicy(Settings, ABC):
    """A way for a bandit to choose. UCB and Thompson sampling are both this and an acquisition."""

    @abstractmethod
    def _arm_scores(self, beliefs: "ArmBeliefs", context: Any, step: int, rng: np.random.Generator) -> np.ndarray:
        """`[K]`; the highest is pulled."""


@dataclass(frozen=True, kw_only=True)
class UCB(Acquisition, BanditPolicy, kind="ucb"):
    """The upper confidence bound `mean + multiplier * sd` of the noise-free outcome.

    It is GP-UCB (Srinivas, Krause, Kakade and Seeger 2010), by default with a constant multiplier. With pending runs,
    or a posterior that is not Gaussian, it is the Monte Carlo q-UCB of Wilson, Hutter and Deisenroth (2018).

    Args:
        multiplier: How many sds to add. With "schedule", run t among n options uses
            `sqrt(2 log(n t^2 pi^2 / (6 delta)))`, under which the regret bound holds. That explores far more than is
            usually best.
        delta: For the schedule, the probability with which the bound may fail.
    """

    multiplier: NonNegative | Literal["schedule"] = 2.0
    delta: Fraction = 0.1

    uses_pending = True

    def _multiplier(self, step: int, options: float) -> float:
        if isinstance(self.multiplier, str):
            return math.sqrt(2 * (math.log(options) + math.log((step * math.pi) ** 2 / (6 * self.delta))))
        return self.multiplier

    def score(self, mean: Tensor, sd: Tensor, context: AcquisitionContext) -> Tensor:
        return mean + self._multiplier(context.step, context.space_size) * sd

    def build(self, context: AcquisitionContext) -> Any:
        from botorch.acquisition import UpperConfidenceBound, qUpperConfidenceBound

        beta = self._multiplier(context.step, context.space_size) ** 2  # BoTorch takes its square root
        if context.model.gaussian and context.pending is None:
            return UpperConfidenceBound(context.model, beta)
        return qUpperConfidenceBound(context.model, beta, context.sampler(), X_pending=context.pending)

    def _arm_scores(self, beliefs: "ArmBeliefs", context: Any, step: int, rng: np.random.Generator) -> np.ndarray:
        mean, sd = beliefs.moments(context)
        return mean + self._multiplier(step, len(mean)) * sd


@dataclass(frozen=True, kw_only=True)
class Thompson(Acquisition, BanditPolicy, kind="thompson"):
    """Thompson sampling (Thompson 1933): each suggestion is the best for one function drawn from the posterior."""

    uses_pending = True  # each pick of a batch has a draw of its own

    def build(self, context: AcquisitionContext) -> Callable[[Tensor], Tensor]:
        function = context.draw(1)
        return lambda points: function(points)[0, :, 0]

    def _arm_scores(self, beliefs: "ArmBeliefs", context: Any, step: int, rng: np.random.Generator) -> np.ndarray:
        return beliefs.sample(context, rng)


@dataclass(frozen=True, kw_only=True)
class ExpectedImprovement(Acquisition, kind="expected_improvement"):
    """The expected gain over the best result (Jones, Schonlau and Welch 1998), on the log scale of Ament et al. (2023).

    With pending runs it is noisy expected improvement (Letham et al. 2019), over those and only three incumbents.

    Args:
        over: The best is the best measurement ("observed"), or the best prediction among the settings tried
            ("predicted"). Under noise the first is a little out of reach, which keeps a search off a lesser peak.
    """

    over: Literal["observed", "predicted"] = "observed"

    uses_pending = log_scale = True

    def _best(self, context: AcquisitionContext) -> Tensor:
        best = context.best_predicted
        return best.maximum(context.best_observed) if self.over == "observed" else best

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        return super()._restore({"over": "predicted"} | state)  # all there was in the first files

    def score(self, mean: Tensor, sd: Tensor, context: AcquisitionContext) -> Tensor:
        z = (mean - self._best(context)) / sd
        return sd.log() + torch.from_numpy(_log_improvement(z.numpy()))

    def build(self, context: AcquisitionContext) -> Any:
        from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement, qLogNoisyExpectedImprovement

        model, pending = context.model, context.pending
        if pending is None and model.gaussian:
            return LogExpectedImprovement(model, self._best(context))
        if pending is None:
            return qLogExpectedImprovement(model, self._best(context), context.sampler())
        return qLogNoisyExpectedImprovement(
            model, context.incumbents[:3], context.sampler(), X_pending=pending, prune_baseline=False, cache_root=False
        )


def _log_improvement(z: np.ndarray) -> np.ndarray:
    """`log(phi(z) + z Phi(z))`, by `h(z) = z + h(-z)` and Mills's ratio, so that nothing underflows."""
    from scipy.special import erfcx

    size = np.abs(z)
    rest = 1 - size * math.sqrt(math.pi / 2) * erfcx(size / math.sqrt(2))
    if (size > 1e3).any():  # far out, the difference is lost to rounding, and its series takes over
        far = np.maximum(size, 1e3) ** -2.0
        rest = np.where(size > 1e3, far * (1 - 3 * far), rest)
    logs = np.asarray(np.log(rest) - 0.5 * (z * z + math.log(2 * math.pi)))
    above = z > 0
    logs[above] = np.log(size[above] + np.exp(logs[above]))
    return logs
