"""Rules that a setting must obey, known before it is run."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from dubio.core.errors import InputError
from dubio.core.settings import Count, Finite, Settings


class Constraint(Settings, ABC):
    """A rule on numeric factors."""


class Linear(Constraint):
    @abstractmethod
    def _terms(self) -> tuple[dict[str, float], float, float]:
        """The weight of each factor, and the least and the most that their weighted sum may be."""


@dataclass(frozen=True)
class LinearConstraint(Linear, kind="linear_constraint"):
    """A weighted sum of factors, in their own units: `LinearConstraint({"acid": 1, "base": 2}, at_most=10)`.

    Args:
        weights: Each factor's coefficient.
        at_least: The least that the sum may be, if any.
        at_most: The most, if any.
        equals: Its exact value, in place of those two.
    """

    weights: dict[str, Finite]
    _: KW_ONLY
    at_least: Finite | None = None
    at_most: Finite | None = None
    equals: Finite | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not any(self.weights.values()):
            raise InputError("LinearConstraint: at least one factor needs a weight that is not zero")
        if (self.equals is None) == (self.at_least is None and self.at_most is None):
            raise InputError("LinearConstraint: give at_least, at_most or both; or else equals")
        if self._terms()[1] > self._terms()[2]:
            raise InputError(f"LinearConstraint: at_least is {self.at_least}, which is above at_most, {self.at_most}")

    def _terms(self) -> tuple[dict[str, float], float, float]:
        if self.equals is not None:
            return self.weights, self.equals, self.equals
        low = -math.inf if self.at_least is None else self.at_least
        return self.weights, low, math.inf if self.at_most is None else self.at_most


@dataclass(frozen=True)
class Mixture(Linear, kind="mixture_constraint"):
    """Factors with a fixed sum, such as fractions or percentages.

    Args:
        factors: Their names.
        total: Their sum.
    """

    factors: tuple[str, ...]
    _: KW_ONLY
    total: Finite = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.factors)) < max(2, len(self.factors)):
            raise InputError(f"Mixture: it needs two or more different factors, not {list(self.factors)}")

    def _terms(self) -> tuple[dict[str, float], float, float]:
        return dict.fromkeys(self.factors, 1.0), self.total, self.total


@dataclass(frozen=True)
class Cardinality(Constraint, kind="cardinality_constraint"):
    """How many of some factors may differ from zero: `Cardinality(["a", "b", "c"], at_most=2)`.

    Args:
        factors: Their names. Each must be able to be 0.
        at_most: How many may be in use at once.
    """

    factors: tuple[str, ...]
    _: KW_ONLY
    at_most: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.factors)) < max(2, len(self.factors)):
            raise InputError(f"Cardinality: it needs two or more different factors, not {list(self.factors)}")
