"""Planners search for a good sequence of choices in [-1, 1]. They see only an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.optim.adam import adam

from dubio.core.errors import InputError
from dubio.core.records import is_users
from dubio.core.settings import Count, Fraction, Positive, Settings

Objective = Callable[[Tensor], Tensor]  # plans [C, H, A] to scores [C]
_ROUNDING = 1e-6
_BETA1, _BETA2 = 0.5, 0.8  # Adam's: a search is too short for the usual long averages
_AUTOCORRELATIONS = (0.95, 0.8, -0.3)  # correlations of a perturbation from one step to the next
_INITIAL_SCALES = (1.5, 1.0, 0.7, 0.25, 0.08)  # in turn with those, so that every pair occurs


@lru_cache(maxsize=8)
def _ar1_factors(horizon: int) -> np.ndarray:
    steps = np.arange(horizon)
    return np.stack([np.linalg.cholesky(rate ** np.abs(steps[:, None] - steps)) for rate in _AUTOCORRELATIONS])


def perturbations(count: int, guess: Tensor, generator: torch.Generator) -> np.ndarray:
    """Standard normal `[count, H, A]`. Some dynamics average out what is not slow, and others need quick changes."""
    kinds, (horizon, size) = len(_AUTOCORRELATIONS), guess.shape
    # NumPy's stream, unlike torch's, begins the same however long it is: more candidates include the fewer.
    rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
    white = rng.standard_normal((-(-count // kinds), kinds, horizon, size))
    return (_ar1_factors(horizon) @ white).reshape(-1, horizon, size)[:count]


def _around(guess: Tensor, noise: np.ndarray) -> np.ndarray:
    """The guess, and plans at several distances from it: useful actions may be extreme, or a sliver of the range."""
    sizes = np.resize(_INITIAL_SCALES, len(noise))
    sizes[0] = 0
    return (guess.numpy() + sizes[:, None, None] * noise).clip(-1, 1)


def _ranking(scores: Tensor) -> np.ndarray:
    """The best first, and NaN last."""
    values = scores.detach().numpy()
    order = np.argsort(-values, kind="stable")
    if np.isnan(values[order[0]]):
        raise FloatingPointError("every plan's return is NaN; look at the model, and at any function that you gave")
    return order


@dataclass(frozen=True, kw_only=True)
class Planner(Settings, ABC):
    """A search for good plans. To write one, subclass this as a frozen dataclass, and define `plan`.

    A choice is A numbers in [-1, 1]: a rescaled Box action, or a score for each discrete action, of which the highest
    is taken.

    Args:
        horizon: The steps H in a plan.
    """

    horizon: Annotated[Count, Field(le=2000)] = 20

    @abstractmethod
    def plan(self, objective: Objective, guess: Tensor, generator: torch.Generator) -> Tensor:
        """The best plan `[H, A]` that it finds, in [-1, 1]. All tensors are float64, and gradients are off.

        Args:
            objective: Maps plans `[C, H, A]` to their predicted returns `[C]`, the same at every call. It is
                differentiable under `torch.enable_grad()`.
            guess: `[H, A]`: the last plan moved on by a step, or zeros.
            generator: The source of all its randomness.
        """

    def _checked_plan(self, objective: Objective, guess: Tensor, generator: torch.Generator) -> Tensor:
        if not is_users(type(self)):
            return self.plan(objective, guess, generator)
        name, shape = type(self).__name__, list(guess.shape)

        def checked_objective(plans: Tensor) -> Tensor:
            if list((plans := torch.as_tensor(plans)).shape[1:]) != shape:
                raise InputError(f"{name} should score plans [C, {str(shape)[1:]}, not {list(plans.shape)}")
            return objective(plans.double().clamp(-1, 1))  # an action out of bounds cannot be taken

        plan = self.plan(checked_objective, guess.clone(), generator)
        if not isinstance(plan, Tensor | np.ndarray) or list(plan.shape) != shape:
            raise InputError(f"{name}.plan should give a tensor {shape}, not {getattr(plan, 'shape', plan)!r:.80}")
        plan = torch.as_tensor(plan).detach().double()
        if not (reach := float(plan.abs().max())) <= 1 + _ROUNDING:
            raise InputError(f"{name}.plan should give choices in [-1, 1], but one has the size {reach:g}")
        return plan.clamp(-1, 1)


@dataclass(frozen=True, kw_only=True)
class RandomShooting(Planner, kind="random_shooting"):
    """Random shooting: keeps the best of some random plans, which are of several sizes and autocorrelations.

    Args:
        candidates: The plans that are scored, the starting guess among them.
    """

    candidates: Count = 256

    def plan(self, objective: Objective, guess: Tensor, generator: torch.Generator) -> Tensor:
        plans = torch.from_numpy(_around(guess, perturbations(self.candidates, guess, generator)))
        return plans[_ranking(objective(plans))[0]]


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Planner, kind="cross_entropy"):
    """The cross-entropy method (Rubinstein, 1999): refits a Gaussian to the best plans, and samples again.

    The first round is random shooting. As in iCEM (Pinneri et al., 2020), noise is correlated in time and the best plan
    is kept. The spread is measured from the previous mean.

    Args:
        candidates: The plans that are scored in each round.
        iterations: The rounds.
        elite: The share of the plans that the Gaussian is fitted to.
    """

    candidates: Count = 48
    iterations: Count = 4
    elite: Fraction = 0.15

    def plan(self, objective: Objective, guess: Tensor, generator: torch.Generator) -> Tensor:
        noise = np.split(perturbations(self.iterations * max(3, self.candidates), guess, generator), self.iterations)
        mean, plans = guess.numpy(), _around(guess, noise[0])
        for fresh in noise[1:]:
            elites = plans[_ranking(objective(torch.from_numpy(plans)))[: max(2, round(self.elite * self.candidates))]]
            # Spread is measured from the old mean, so it does not collapse while the mean is still travelling.
            mean, sd = elites.mean(0), np.sqrt(np.square(elites - mean).mean(0))
            plans = (mean + sd * fresh).clip(-1, 1)
            plans[0], plans[1] = elites[0], mean  # the best so far competes, so the score never falls
        return torch.from_numpy(plans[_ranking(objective(torch.from_numpy(plans)))[0]])


@dataclass(frozen=True, kw_only=True)
class GradientAscent(Planner, kind="gradient_ascent"):
    """Projected Adam (Kingma and Ba, 2015) on the return, which is backpropagated through the rollout.

    Args:
        candidates: The starting plans, which guard against local optima.
        iterations: The steps from each.
        learning_rate: The first step size, where actions span [-1, 1]. It falls to zero.
    """

    candidates: Count = 16
    iterations: Count = 12
    learning_rate: Positive = 0.3

    def plan(self, objective: Objective, guess: Tensor, generator: torch.Generator) -> Tensor:
        plans = torch.from_numpy(_around(guess, perturbations(self.candidates, guess, generator)))
        # The function, not the class, whose first use imports torch's compiler for over a second.
        state: Any = [torch.zeros_like(plans)], [torch.zeros_like(plans)], [], [torch.zeros(())]
        update = partial(adam, beta1=_BETA1, beta2=_BETA2, eps=1e-300, weight_decay=0, amsgrad=False, maximize=True)
        best, best_score = guess, -torch.inf
        for step in range(self.iterations + 1):
            with torch.enable_grad():
                scores = objective(plans.requires_grad_())
                if (top := float(scores.detach()[first := _ranking(scores)[0]])) > best_score:
                    best, best_score = plans.detach()[first].clone(), top
                if step == self.iterations or not scores.requires_grad:  # nothing is yet known to depend on the plan
                    break
                gradients = torch.autograd.grad(scores.sum(), plans)[0].nan_to_num(0, 0, 0)
            plans = plans.detach()
            update([plans], [gradients], *state, lr=self.learning_rate * (1 - step / self.iterations))
            plans.clamp_(-1, 1)
        return best
