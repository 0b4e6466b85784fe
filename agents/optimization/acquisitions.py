"""How promising a setting is. Each builds one of BoTorch's acquisition functions, which is imported only then."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dubio.core.settings import NonNegative, Settings

if TYPE_CHECKING:
    from dubio.agents.optimization.surrogate import Surrogate


class Acquisition(Settings, ABC):
    @abstractmethod
    def _build(self, surrogate: "Surrogate", observed: Tensor, pending: Tensor | None, seed: int) -> Any:
        """A score for `[..., 1, D]` points, given the points `observed` and those whose results are still to come."""


@dataclass(frozen=True, kw_only=True)
class UCB(Acquisition, kind="ucb"):
    """The upper confidence bound `mean + multiplier * sd` of the noise-free outcome."""

    multiplier: NonNegative = 2.0

    def _build(self, surrogate: "Surrogate", observed: Tensor, pending: Tensor | None, seed: int) -> Any:
        from botorch.acquisition import UpperConfidenceBound, qUpperConfidenceBound

        beta = self.multiplier**2  # BoTorch takes its square root
        if surrogate.gaussian and pending is None:
            return UpperConfidenceBound(surrogate, beta)
        return qUpperConfidenceBound(surrogate, beta, surrogate.sampler(), X_pending=pending)


@dataclass(frozen=True, kw_only=True)
class Thompson(Acquisition, kind="thompson"):
    """Thompson sampling: each suggestion is the best setting for one function drawn from the posterior."""

    def _build(self, surrogate: "Surrogate", observed: Tensor, pending: Tensor | None, seed: int) -> Any:
        from botorch.acquisition import PosteriorMean
        from botorch.models.deterministic import GenericDeterministicModel

        function = surrogate.functions(1, seed)
        return PosteriorMean(GenericDeterministicModel(lambda points: function(points).squeeze(-3)))


@dataclass(frozen=True, kw_only=True)
class ExpectedImprovement(Acquisition, kind="expected_improvement"):
    """The expected gain over the best predicted outcome among the settings tried, computed on a log scale."""

    def _build(self, surrogate: "Surrogate", observed: Tensor, pending: Tensor | None, seed: int) -> Any:
        from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement

        best = surrogate.posterior(observed[:, None]).mean.max().detach()
        if surrogate.gaussian and pending is None:
            return LogExpectedImprovement(surrogate, best)
        return qLogExpectedImprovement(surrogate, best, surrogate.sampler(), X_pending=pending)
