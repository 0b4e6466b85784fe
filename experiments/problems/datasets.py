"""Where a config's data sets come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from dubio.core.arrays import as_rows, as_targets, require_finite, require_paired
from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.core.posterior import Posterior
from dubio.core.protocols import Model
from dubio.core.settings import Settings
from dubio.experiments.user_code.references import user_errors


class Dataset(Settings, ABC):
    """Where a task's rows come from. To write one, subclass this as a frozen dataclass, and define `load`."""

    @abstractmethod
    def load(self) -> tuple[Any, Any]:
        """Inputs `[N]` or `[N, D]`, and targets `[N]` or `[N, L]`. It is called once, with global generators seeded."""

    @cached_property
    def arrays(self) -> tuple[Tensor, Tensor]:
        """What a task should read: the loaded `x` `[N, D]` and `y`, as finite float64 tensors."""
        require_finite(self._with_blanks[1], "y")
        return self._with_blanks

    @cached_property
    def _with_blanks(self) -> tuple[Tensor, Tensor]:
        source = f"the data function {self.function!r}" if isinstance(self, FunctionData) else f"{self.kind}'s load"
        with user_errors(source), isolated():
            loaded = self.load()
        if not isinstance(loaded, tuple | list) or len(loaded) != 2:
            raise InputError(f"{source} must return just x, y, but it returned {loaded!r:.80}")
        rows, targets = as_rows(loaded[0], "x"), as_targets(loaded[1], blanks_allowed=True)
        require_paired(rows, targets)
        return rows, targets

    def _require_suits(self, model: Model) -> None:
        """Refuse a model that would misread the target."""

    def _require_time_first(self) -> None:
        """Refuse data whose first column may not be the one that the user means as the time."""

    def _with_column_names(self, posterior: Posterior, x: Tensor) -> Posterior:
        """A posterior that was fitted to the rows `x`, made to take and give the data's own columns."""
        return posterior


@dataclass(frozen=True, kw_only=True)
class SklearnData(Dataset, kind="sklearn"):
    """A data set that scikit-learn ships.

    Args:
        name: diabetes or linnerud for regression; digits, iris, wine or breast_cancer for classification.
    """

    name: Literal["diabetes", "linnerud", "digits", "iris", "wine", "breast_cancer"]

    def load(self) -> tuple[Any, Any]:
        from sklearn import datasets

        return getattr(datasets, f"load_{self.name}")(return_X_y=True)


@dataclass(frozen=True, kw_only=True)
class StatsmodelsData(Dataset, kind="statsmodels"):
    """A series that statsmodels ships, against the year.

    Args:
        name: co2 for weekly Mauna Loa CO2, or nile for the Nile's annual flow.
    """

    name: Literal["co2", "nile"]

    def load(self) -> tuple[Any, Any]:
        from statsmodels import datasets

        table = getattr(datasets, self.name).load_pandas().data
        if self.name == "nile":
            return table["year"], table["volume"]
        return 1970 + table.index.to_numpy("datetime64[D]").astype(float) / 365.2425, table["co2"]


@dataclass(frozen=True, kw_only=True)
class FunctionData(Dataset, kind="python"):
    """Data that your code makes or reads.

    Args:
        function: Takes no arguments, and returns `x, y`.
    """

    function: Callable[[], Any]

    def load(self) -> tuple[Any, Any]:
        return self.function()
