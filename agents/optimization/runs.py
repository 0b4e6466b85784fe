"""A campaign's runs: those that have come back, and those that are still out."""

import math
from typing import Any

import torch
from torch import Tensor

from dubio.agents.optimization.goals import Goals
from dubio.agents.optimization.pareto import undominated
from dubio.agents.optimization.spaces import Setting, Space
from dubio.core.arrays import as_tensor, column_names, require_finite
from dubio.core.errors import InputError, listing

_SAME_RUN = 0.02  # of each range: a result this near to a pending setting is that run, as the lab rounded it


class Runs:
    def __init__(self, space: Space, goals: Goals) -> None:
        self.space, self.goals = space, goals
        self.settings: list[Setting] = []
        self.values = torch.zeros(0, len(goals.outcomes), dtype=torch.float64)  # NaN where nothing was measured
        self.pending: list[Setting] = []

    def add(self, table: Any, *, partial: bool = False) -> None:
        """Either every row is added, or none is. A `partial` table needs only one of the outcomes."""
        if (names := column_names(table)) is None:
            raise InputError(f"tell takes a DataFrame of settings and outcomes, not a {type(table).__name__}")
        if partial and set(names) & set(self.goals.outcomes):
            absent = [outcome for outcome in self.goals.outcomes if outcome not in names]
            table, names = table.assign(**dict.fromkeys(absent, math.nan)), (*names, *absent)
        columns = []
        for outcome in self.goals.outcomes:
            if outcome not in names:
                raise InputError(f"the table has no column {outcome!r}; it has {listing(names, 20)}")
            columns.append(as_tensor(table.iloc[:, names.index(outcome)], place := f"the column {outcome!r}"))
            require_finite(columns[-1], place, blanks_allowed=True)
            if rows := self.goals.far_out_of_bounds(outcome, columns[-1]):
                low, high = self.goals.bounds[outcome]
                raise InputError(f"{place} is far outside its bounds, {low:g} to {high:g} (rows {listing(rows)})")
        settings = self.space._read(table)
        self.settings += settings
        self.values = torch.cat([self.values, torch.stack(columns, 1)])
        self.release(settings)

    def release(self, settings: list[Setting]) -> list[int]:
        """Each setting ends the wait for one run, exact matches first. Gives the positions that matched none."""
        inexact, unmatched = [], []
        for row, setting in enumerate(settings):
            if setting in self.pending:
                self.pending.remove(setting)
            else:
                inexact.append(row)
        # A coarse step away is another setting, not the lab's rounding.
        tolerances = torch.where(self.space._fine & (self.space._listed is None), _SAME_RUN, 1e-9)
        for row in inexact:
            if self.pending:
                offsets = (self.space._points(self.pending) - self.space._points([settings[row]])).abs() / tolerances
                distance, position = offsets.amax(1).min(0)
                if distance <= 1:
                    del self.pending[int(position)]
                    continue
            unmatched.append(row)
        return unmatched

    def valid(self) -> Tensor:
        """Which runs may be called best: they gave every objective, within the limits and the constraints."""
        return self.goals.met(self.values) & self.space._obeyed_by(self.settings)

    def front(self) -> Tensor:
        """The positions of the valid runs that no other beats in every objective."""
        rows = self.valid().nonzero()[:, 0]
        return rows[undominated(self.goals.gains(self.values[rows]))]

    def state(self) -> dict[str, Any]:
        return {"settings": self.settings, "values": self.values.squeeze(1).tolist(), "pending": self.pending}

    def restore(self, settings: Any, values: Any, pending: Any) -> "Runs":
        self.settings, self.pending = list(settings), list(pending)
        self.values = self.values.new_tensor(values).reshape(len(settings), self.values.shape[1])
        return self

    def table(self) -> Any:
        columns = dict(zip(self.goals.outcomes, self.values.numpy().T.copy(), strict=True))
        return self.space._table(self.settings, columns)
