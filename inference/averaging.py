"""How many independent draws an average needs, and step sizes under which a stochastic average converges."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dubio.core.settings import Count, Fraction, Positive, Settings, checked


def hoeffding_sample_size(error: float, failure_probability: float, *, span: float = 1.0) -> int:
    """Enough independent, bounded draws for their mean to be near the truth, by Hoeffding's (1963) inequality.

    It does not hold for the draws of a Markov chain.

    Args:
        error: How far from the truth the mean may be.
        failure_probability: The chance that it is farther.
        span: The width of the range in which every draw lies.
    """
    error, span = checked(error, Positive, "error"), checked(span, Positive, "span")
    failure_probability = checked(failure_probability, Fraction, "failure_probability")
    return math.ceil((span / error) ** 2 * math.log(2 / failure_probability) / 2)


@dataclass(frozen=True, kw_only=True)
class RobbinsMonro(Settings, kind="robbins_monro"):
    """Step sizes `scale * t ** -power` whose sum diverges while that of their squares converges (Robbins-Monro, 1951).

    Args:
        scale: The first step size.
        power: Above 1/2, and at most 1.
    """

    scale: Positive = 1.0
    power: Annotated[Positive, Field(gt=0.5, le=1)] = 1.0

    def __call__(self, t: int) -> float:
        """The size of step `t`, counted from 1."""
        return float(self.scale * checked(t, Count, "t") ** -self.power)
