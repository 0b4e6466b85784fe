"""Planners search for a good sequence of choices in [-1, 1]. They see only an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.core.randomness import normal
from dubio.core.settings import Count, Fraction, Settings

Objective = Callable[[Tensor], Tensor]  # plans [C, H, A] to scores [C]
_FIRST_SD = 0.9
_PERSISTENCE = 0.8  # the correlation of a perturbation from one step to the next, at first


@dataclass(frozen=True, kw_only=True)
class Planner(Settings, ABC):
    horizon: Count = 20

    @abstractmethod
    def _plan(self, objective: Objective, guess: Tensor, generator: torch.Generator) -> Tensor:
        """The best plan `[H, A]` found, starting from `guess`."""


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Planner, kind="cross_entropy"):
    """Scores `candidates` plans, refits a Gaussian to the best share `elite` of them, and repeats `iterations` times.

    Perturbations start out correlated in time, because white noise averages out in most dynamics, and then get finer.
    """

    candidates: Count = 48
    iterations: Count = 4
    elite: Fraction = 0.15

    def _plan(self, objective: Objective, guess: Tensor, generator: torch.Generator) -> Tensor:
        steps = torch.arange(len(guess), dtype=torch.float64)
        mean, sd, best = guess, torch.full_like(guess, _FIRST_SD), guess
        for iteration in range(self.iterations):
            smoothing = torch.linalg.cholesky(_PERSISTENCE ** ((1 + iteration / 3) * (steps[:, None] - steps).abs()))
            noise = smoothing @ normal(generator, self.candidates, *guess.shape)
            # The best plan so far always competes, so the score never falls.
            plans = torch.cat([torch.stack([best, mean]), (mean + sd * noise).clamp(-1, 1)])
            order = objective(plans).nan_to_num(-torch.inf).argsort(descending=True, stable=True)
            elites = plans[order[: max(2, round(self.elite * self.candidates))]]
            # Spread is measured from the old mean, so it does not collapse while the mean is still travelling.
            mean, sd, best = elites.mean(0), (elites - mean).square().mean(0).sqrt(), elites[0]
        return best
