"""Where a config's objective functions come from."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio.agents import Pool, Real, Space
from dubio.core.arrays import as_rows
from dubio.core.columns.cells import kind_of
from dubio.core.errors import InputError, nearest
from dubio.core.settings import Count, Finite, Settings, plain
from dubio.experiments.problems.spaces import space_of
from dubio.experiments.problems.table_files import TableFile


class Objective(Settings, ABC):
    """What an optimization task searches. To write one, subclass this as a frozen dataclass.

    Attributes:
        maximize: Whether larger values are better.
    """

    maximize: bool = False

    @abstractmethod
    def space(self) -> Space:
        """The factors and their ranges."""

    @abstractmethod
    def values(self, settings: pd.DataFrame) -> Any:
        """The noise-free values `[N]` at the rows of `settings`, with NaN for a run that failed."""

    def optimum(self) -> float:
        """The best value, from which regret is measured. NaN if it is not known."""
        return math.nan


@dataclass(frozen=True, kw_only=True)
class SyntheticObjective(Objective, kind="test_function"):
    """One of BoTorch's standard test functions, to be minimised.

    Args:
        name: Its name in lower case, such as branin, hartmann or ackley.
        dimensions: How many inputs it has, where that is a choice.
    """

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

    def optimum(self) -> float:
        try:
            return float(self._function.optimal_value)
        except NotImplementedError:
            return math.nan


@dataclass(frozen=True, kw_only=True)
class FunctionObjective(Objective, kind="function"):
    """A function of your own.

    Args:
        function: Takes the factors by name, and gives a number, or NaN or None for a failed run.
        factors: Their ranges or values, as in a space's file for `dubio suggest`.
        mixture: Constraints that factors add up to a total, likewise.
        linear: Linear constraints, likewise.
        cardinality: How many of some factors may differ from zero, likewise.
        maximize: Whether larger values are better.
        best: The optimum, if it is known.
    """

    function: Callable[..., Any]
    factors: dict[str, Any]
    mixture: list[dict[str, Any]] | None = None
    linear: list[dict[str, Any]] | None = None
    cardinality: list[dict[str, Any]] | None = None
    maximize: bool = False
    best: Finite | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        factors = self.space().factors
        try:
            inspect.signature(self.function).bind(**factors)
        except ValueError:  # compiled code may not say what it takes
            pass
        except TypeError as error:
            raise InputError(f"{self.function!r} must take the factors by name: {error}") from None

    def space(self) -> Space:
        factors = dict(sorted(self.factors.items()))  # their order decides the design, and writing TOML may change it
        rules = {"mixture": self.mixture, "linear": self.linear, "cardinality": self.cardinality}
        return space_of({"factors": factors} | {kind: entries or [] for kind, entries in rules.items()})

    def values(self, settings: pd.DataFrame) -> Tensor:
        rows = settings[list(self.factors)].to_dict("records")
        return torch.tensor([self._value(setting) for setting in rows], dtype=torch.float64)

    def _value(self, setting: dict[Any, Any]) -> float:
        result = self.function(**setting)
        with suppress(TypeError, ValueError, RuntimeError):
            if not math.isinf(value := math.nan if result is None else float(np.reshape(plain(result), ()))):
                return value
        raise InputError(f"{self.function!r} gave {result!r:.80} at {setting}; give a number, or None for a failed run")

    def optimum(self) -> float:
        return math.nan if self.best is None else self.best


@dataclass(frozen=True, kw_only=True)
class MeasuredObjective(TableFile, Objective, kind="measured"):
    """Replays a finished campaign: the table's settings are on offer, and each gives the mean of its measurements.

    Args:
        maximize: Whether larger targets are better.
    """

    maximize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.space()

    @cached_property
    def _means(self) -> pd.Series:
        x, y = self._read()
        if kind_of(y) != "number":
            raise InputError(f"the column {self.target!r} of {self.path} must hold numbers")
        plain = x.astype({name: object for name in x if kind_of(x[name]) != "number"})
        return y.groupby([plain[name] for name in plain]).mean()

    def space(self) -> Space:
        return Pool(self._means.index.to_frame(index=False))

    def values(self, settings: pd.DataFrame) -> Tensor:
        found = settings[list(self._means.index.names)].merge(self._means.reset_index(), how="left")
        return torch.tensor(found.iloc[:, -1].to_numpy(float))

    def optimum(self) -> float:
        return float(self._means.max() if self.maximize else self._means.min())
