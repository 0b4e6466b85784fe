"""Where a config's data sets and objective functions come from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from dubio.agents import Real, Space
from dubio.core.arrays import as_rows, as_targets, require_paired
from dubio.core.errors import InputError, nearest
from dubio.core.isolation import isolated
from dubio.core.settings import Count, Settings


class Dataset(Settings, ABC):
    @abstractmethod
    def _load(self) -> tuple[Any, Any]: ...

    @cached_property
    def arrays(self) -> tuple[Tensor, Tensor]:
        x, y = self._load()
        rows, targets = as_rows(x, "x"), as_targets(y)
        require_paired(rows, targets)
        return rows, targets


@dataclass(frozen=True, kw_only=True)
class SklearnData(Dataset, kind="sklearn"):
    """A regression data set that scikit-learn ships."""

    name: Literal["diabetes", "linnerud"]

    def _load(self) -> tuple[Any, Any]:
        from sklearn import datasets

        return getattr(datasets, f"load_{self.name}")(return_X_y=True)


@dataclass(frozen=True, kw_only=True)
class OwnData(Dataset, kind="python"):
    """`function()` returns `x, y`."""

    function: Callable[[], Any]

    def _load(self) -> tuple[Any, Any]:
        with isolated():
            loaded = self.function()
        if not isinstance(loaded, tuple | list) or len(loaded) != 2:
            raise InputError(f"the data function must return just x, y, but it returned {loaded!r:.80}")
        return loaded[0], loaded[1]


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
