"""Where a config's data sets come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from dubio.core.arrays import as_rows, as_targets, require_finite, require_paired
from dubio.core.errors import InputError
from dubio.core.posterior import Posterior
from dubio.core.protocols import Model
from dubio.core.settings import Settings
from dubio.experiments.own_code import called


class Dataset(Settings, ABC):
    @abstractmethod
    def _load(self) -> tuple[Any, Any]: ...

    @cached_property
    def with_blanks(self) -> tuple[Tensor, Tensor]:
        x, y = self._load()
        rows, targets = as_rows(x, "x"), as_targets(y, blanks_allowed=True)
        require_paired(rows, targets)
        return rows, targets

    @cached_property
    def arrays(self) -> tuple[Tensor, Tensor]:
        require_finite(self.with_blanks[1], "y")
        return self.with_blanks

    def require_suits(self, model: Model) -> None:
        """Refuse a model that would misread the target."""

    def require_time_first(self) -> None:
        """Refuse data whose first column may not be the one that the user means as the time."""

    def named(self, posterior: Posterior, x: Tensor) -> Posterior:
        """A posterior that was fitted to the rows `x`, made to take and give the data's own columns."""
        return posterior


@dataclass(frozen=True, kw_only=True)
class SklearnData(Dataset, kind="sklearn"):
    """A data set that scikit-learn ships."""

    name: Literal["diabetes", "linnerud", "digits", "iris", "wine", "breast_cancer"]

    def _load(self) -> tuple[Any, Any]:
        from sklearn import datasets

        return getattr(datasets, f"load_{self.name}")(return_X_y=True)


@dataclass(frozen=True, kw_only=True)
class StatsmodelsData(Dataset, kind="statsmodels"):
    """A series that statsmodels ships, against the year: weekly Mauna Loa CO2, or the Nile's annual flow."""

    name: Literal["co2", "nile"]

    def _load(self) -> tuple[Any, Any]:
        from statsmodels import datasets

        table = getattr(datasets, self.name).load_pandas().data
        if self.name == "nile":
            return table["year"], table["volume"]
        return 1970 + table.index.to_numpy("datetime64[D]").astype(float) / 365.2425, table["co2"]


@dataclass(frozen=True, kw_only=True)
class OwnData(Dataset, kind="python"):
    """`function()` returns `x, y`."""

    function: Callable[[], Any]

    def _load(self) -> tuple[Any, Any]:
        loaded = called(self.function, "the data function")
        if not isinstance(loaded, tuple | list) or len(loaded) != 2:
            raise InputError(f"the data function must return just x, y, but it returned {loaded!r:.80}")
        return loaded[0], loaded[1]
