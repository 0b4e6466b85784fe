"""Where a config's objective functions come from."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from dubio.agents import Real, Space
from dubio.core.arrays import as_rows
from dubio.core.errors import InputError, nearest
from dubio.core.randomness import normal, torch_stream
from dubio.core.settings import Count, Settings


class Objective(Settings, ABC):
    """A function to minimise."""

    @abstractmethod
    def space(self) -> Space: ...

    @abstractmethod
    def values(self, settings: pd.DataFrame) -> Tensor: ...

    @abstractmethod
    def minimum(self) -> float:
        """NaN if it is not known."""


@dataclass(frozen=True, kw_only=True)
class SyntheticObjective(Objective, kind="test_function"):
    """One of BoTorch's standard test functions, by its name in lower case."""

    name: str
    dimensions: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.space()

    @cached_property
    def _function(self) -> Any:
        from botorch.test_functions import synthetic

        names = (
            "Ackley Beale Branin Griewank Hartmann Levy Michalewicz Rastrigin Rosenbrock SixHumpCamel StyblinskiTang"
        )
        known = {name.lower(): getattr(synthetic, name) for name in names.split()}
        if self.name not in known:
            raise InputError(f"unknown test function {self.name!r}; {nearest(self.name, known)}")
        try:
            return known[self.name](**({"dim": self.dimensions} if self.dimensions else {}))
        except (TypeError, ValueError):
            raise InputError(f"the test function {self.name!r} cannot have dimensions = {self.dimensions}") from None

    def space(self) -> Space:
        return Space({f"x{i}": Real(*ends) for i, ends in enumerate(self._function.bounds.T.tolist(), 1)})

    def values(self, settings: pd.DataFrame) -> Tensor:
        return torch.as_tensor(self._function(as_rows(settings[list(self.space().factors)], "the settings")))

    def minimum(self) -> float:
        try:
            return float(self._function.optimal_value)
        except NotImplementedError:
            return math.nan


def waves() -> tuple[Tensor, Tensor]:
    """Generated data for the shipped active-learning config: a wavy surface, seen mostly near its middle."""
    draws = normal(torch_stream(0, "waves"), 1500, 3)
    x = draws[:, :2]
    return x, (2 * x[:, 0]).sin() + x[:, 0] * x[:, 1].cos() + 0.05 * draws[:, 2]
