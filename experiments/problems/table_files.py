"""A user's table in a config, read as `dubio fit` reads it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
from torch import Tensor

from dubio.core.arrays import find_column
from dubio.core.columns.cells import kind_of
from dubio.core.columns.extent import Extent
from dubio.core.errors import InputError, listing, nearest
from dubio.core.layout import Layout
from dubio.core.posterior import Posterior
from dubio.core.progress import note
from dubio.core.protocols import Model
from dubio.core.settings import Settings
from dubio.experiments.problems.datasets import Dataset
from dubio.experiments.tables.inputs import training_table
from dubio.experiments.tables.options import ReadOptions, as_keys
from dubio.experiments.user_code.files import UserFile
from dubio.inference.preparation import prepare_data
from dubio.models import LinearRegression, LogisticRegression


@dataclass(frozen=True, kw_only=True)
class TableFile(ReadOptions, Settings):
    """The keys are the options of `dubio fit`. Subclasses keep what they read: a worker gets that, not the file.

    Args:
        path: A CSV, TSV, Parquet or xlsx file, from the config's folder.
        target: The column of outcomes.
        ignore: Columns that are not inputs.
        skip_incomplete: Whether to leave out rows with a blank input, which are otherwise an error.
    """

    path: UserFile
    target: str
    ignore: tuple[str, ...] = ()
    skip_incomplete: bool = False

    def _read(self) -> tuple[pd.DataFrame, pd.Series]:
        try:
            x, y, _, notes = training_table(self.path.path, self.target, self.ignore, self.skip_incomplete, self)
        except InputError as error:
            raise InputError(as_keys(str(error))) from None
        for text in notes:
            note(f"{self.path.name}: {as_keys(text)}")
        return x, y

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"path": self.path.name}


@dataclass(frozen=True, kw_only=True)
class TableData(TableFile, Dataset, kind="table"):
    """A table, in which all columns but `target` and `ignore` are inputs.

    Args:
        time: The column that a forecast takes as the time.
    """

    time: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.load()

    @cached_property
    def _laid_out(self) -> tuple[Tensor, Tensor, Layout]:
        x, y = self._read()
        if self.time is not None:
            if (at := find_column(self.time, names := list(x.columns))) is None:
                raise InputError(f"{self.path} has no input {self.time!r}; {nearest(self.time, names)}")
            if kind_of(x[names[at]]) not in ("number", "date"):
                raise InputError(f"the column {self.time!r} of {self.path} holds neither numbers nor dates")
            x = x[[names.pop(at), *names]]
        return prepare_data(LogisticRegression() if kind_of(y) == "text" else LinearRegression(), x, y)

    def load(self) -> tuple[Any, Any]:
        return self._laid_out[0], self._laid_out[1][:, 0]

    def _require_suits(self, model: Model) -> None:
        if (classes := self._laid_out[2].classes) and not model.classifies:
            raise InputError(f"the column {self.target!r} holds labels ({listing(classes)}), but this predicts numbers")

    def _require_time_first(self) -> None:
        if self.time is None and self._laid_out[2].inputs > 1:
            raise InputError(f'{self.path} has several inputs; say which is the time: time = "COLUMN"')

    def _with_column_names(self, posterior: Posterior, x: Tensor) -> Posterior:
        layout, classes = self._laid_out[2], posterior._layout.classes
        if classes and layout.classes:
            classes = tuple(layout.classes[int(position)] for position in classes)
        return replace(posterior, _layout=replace(layout, classes=classes, extent=Extent.of(x)))
