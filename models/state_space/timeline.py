"""Reading a pandas series by its index: in order, at even steps, and with labels that go on past its end."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dubio.core.arrays import as_tensor, by_name, index_of, is_series, is_table, warn_if_shuffled
from dubio.core.errors import InputError, counted, listing, warn
from dubio.core.records import Record
from dubio.core.settings import Count, checked

_JITTER = 0.2  # of a step: how far a clock may be off
_MAX_FILLED = 2**24


@dataclass(frozen=True)
class Timeline(Record, kind="timeline"):
    """Evenly spaced labels. For dates and periods `step` is a pandas frequency, or for dates a number of months."""

    holds: str  # "dates", "periods", "durations" or "numbers"
    first: Any
    step: Any
    name: str | None = None
    zone: str | None = None
    unit: str = "ns"

    def labels(self, start: int, stop: int) -> Any:
        """The pandas index of the steps from `start` up to `stop`."""
        import pandas as pd

        if self.holds == "numbers":
            return pd.Index(self.first + self.step * np.arange(start, stop), name=self.name)
        if self.holds == "durations":
            return pd.to_timedelta(self.first + self.step * np.arange(start, stop), self.unit).rename(self.name)
        if self.holds == "periods":
            first = pd.Period(ordinal=self.first, freq=self.step)
            return pd.period_range(first + start, periods=stop - start, name=self.name)
        first = pd.Timestamp(self.first)
        first = first if self.zone is None else first.tz_convert(self.zone)
        step = self.step if isinstance(self.step, str) else pd.DateOffset(months=self.step)
        try:
            if self.zone and isinstance(self.step, str) and self.step.lstrip("0123456789") == "D":
                # Days follow the wall clock, which pandas 2 does not do by itself.
                days = pd.date_range(first.tz_localize(None), periods=stop, freq=step, name=self.name, unit=self.unit)
                return days[start:].tz_localize(self.zone, ambiguous=True, nonexistent="shift_forward")
            return pd.date_range(first, periods=stop, freq=step, name=self.name, unit=self.unit)[start:]
        except (OverflowError, pd.errors.OutOfBoundsDatetime):
            raise InputError(f"{counted(stop, 'step')} from {first} go past the last date that pandas holds") from None


def on_grid(
    y: Any, controls: Any = None, *, name: str = "controls", blanks_allowed: bool = False
) -> tuple[Any, Any, Timeline | None]:
    """`y` in the order of its index with a row of NaN for each gap, the `controls` to match, and their labels.

    Anything without an index of times comes back as it is. Rows of the controls that a gap lacks are NaN if that is
    allowed, and an error if not.
    """
    if (times := times_of(y)) is None:
        warn_if_shuffled(y, controls, f"y and {name}")
        return y, controls, _row_numbers(y)
    order = _order(times, "y")
    positions, timeline = _grid(ordered := times[order])
    if timeline is None:
        warn(
            f"the index of y is not evenly spaced ({_uneven(ordered)}), so each row is taken as one step; resample it",
            UserWarning,
        )
    elif (steps := positions[-1] + 1) > max(_MAX_FILLED, 4 * len(y)):
        raise InputError(f"filling the gaps in the index of y would take {steps:,} steps: {_uneven(ordered)}")
    rows = _spread(as_tensor(y, "y").numpy()[order], positions)
    if controls is None:
        return rows, None, timeline
    grid = ordered if timeline is None else timeline.labels(0, len(rows))
    if (own := times_of(controls)) is not None and own.dtype.kind == times.dtype.kind:
        _order(own, name)
        found = own.get_indexer(grid)
        found[positions] = own.get_indexer(ordered)  # a clock's jitter puts these beside the grid
        moves = np.where(found.reshape(-1, *[1] * (controls.ndim - 1)) < 0, np.nan, as_tensor(controls, name)[found])
    else:
        moves = np.atleast_1d(as_tensor(controls, name).numpy())
        if len(moves) != len(y):
            if not times.is_monotonic_increasing:
                raise InputError(f"y is not in the order of its index, so {name} needs an index too, or a row for each")
            return rows, controls, timeline
        found, moves = np.nan_to_num(_spread(order, positions), nan=-1), _spread(moves[order], positions)
    if blanks_allowed:
        return rows, moves, timeline
    if (absent := found[:-1] < 0).any():
        raise InputError(
            f"{name} has no row for {_listed(grid[:-1][absent])}; it is needed even where y is missing. If each row "
            "is one step, however long, pass y.to_numpy()"
        )
    return rows, moves[:-1], timeline


def _future_rows(table: Any, timeline: Timeline | None, start: int, steps: int, name: str) -> Any:
    """The rows of the `steps` from `start` on. They are found by their index if they have one of times."""
    if timeline is None or (own := times_of(table)) is None:
        return table
    if own.dtype.kind != (labels := timeline.labels(start, start + steps)).dtype.kind:
        return table
    _order(own, name)
    if (absent := (found := own.get_indexer(labels)) < 0).any():
        raise InputError(f"{name} have no row for {_listed(labels[absent])}")
    return table.iloc[found]


def forecast_regressors(
    table: Any, columns: tuple[str, ...] | None, timeline: Timeline | None, observed: int, steps: int
) -> Any:
    """The regressors of the `steps` that follow the `observed` ones, by name and by time."""
    return _future_rows(by_name(table, columns, "controls"), timeline, observed, steps, "the future regressors")


def forecast_controls(
    table: Any, columns: tuple[str, ...] | None, timeline: Timeline | None, observed: int, steps: Any
) -> Any:
    """The controls of a forecast, by name and by time. The first is that of the last of the `observed` steps.

    A table of just the right length whose labels do not fit is read by position, with a warning.
    """
    steps = checked(steps, Count, "steps")
    try:
        table = by_name(table, columns, "controls")
    except InputError as error:
        warn(f"{error}, so its columns are taken by position", UserWarning)
    try:
        return _future_rows(table, timeline, observed - 1, steps, "the future controls")
    except InputError as error:
        if len(table) != steps or not times_of(table).is_monotonic_increasing:
            raise
        warn(f"{error}, so their rows are taken by position: the first leads from the last observed step", UserWarning)
        return table


def by_position(y: Any, *, uneven_allowed: bool) -> Timeline | None:
    """The labels of a series whose rows cannot move, because they go with a model's slots. It warns if they should."""
    if (times := times_of(y)) is None:
        return _row_numbers(y)
    if times.is_monotonic_increasing and times.is_unique:
        positions, timeline = _grid(times)
        if timeline is not None and positions[-1] == len(times) - 1:
            return timeline
    if not (uneven_allowed and times.is_monotonic_increasing):
        fault = "is not evenly spaced" if times.is_monotonic_increasing else "is not in order"
        warn(f"the index of y {fault}, but the model varies in time, so row t is read with slot t", UserWarning)
    return None


def times_of(values: Any) -> Any:
    """The index of a Series or DataFrame if it tells the time. Whole numbers without a name only number the rows."""
    if not (is_series(values) or is_table(values)) or not len(values):
        return None
    import pandas as pd

    index = values.index
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return index
    if index.dtype.kind == "f" or (index.dtype.kind in "iu" and index.name is not None):
        return index
    if index.inferred_type in ("date", "datetime") or (
        index.inferred_type == "string" and index.str.match(r"\d{4}-\d\d(-\d\d|$)").all()
    ):
        try:
            return pd.to_datetime(index, format="ISO8601")
        except ValueError as error:
            raise InputError(f"the index looks like dates, but cannot be read as such: {error}") from None
    return None


def _row_numbers(y: Any) -> Timeline | None:
    """Sorting or filtering a table leaves its row numbers in disorder, so they are never a reason to move a row."""
    if (index := index_of(y)) is None or index.dtype.kind not in "iu" or not len(index):
        return None
    gaps = np.diff(index.to_numpy(np.int64))
    if (gaps == (step := int(gaps[0]) if len(gaps) else 1)).all() and step > 0:
        return Timeline("numbers", int(index[0]), step)
    warn(
        "the index of y is out of order or has gaps, but is taken for row numbers, so each row is one step; if it is "
        'the time, name it with y.rename_axis("time"), and if not, pass y.to_numpy()',
        UserWarning,
    )
    return None


def _order(times: Any, name: str) -> np.ndarray:
    if times.hasnans:
        raise InputError(f"the index of {name} has no time at row {listing(np.flatnonzero(times.isna()).tolist())}")
    if not times.is_unique:
        repeated = _listed(times[times.duplicated()].unique())
        raise InputError(f"the index of {name} has duplicates: {repeated}; keep one row for each time, or average them")
    return times.argsort()


def _listed(times: Any) -> str:
    return listing(list(times[:7].astype(str)) + [""] * max(len(times) - 7, 0))


def _uneven(times: Any) -> str:
    gaps = np.diff(times.asi8 if hasattr(times, "asi8") else times.to_numpy())
    ends = [" to ".join(times[at : at + 2].astype(str)) for at in (gaps.argmin(), gaps.argmax())]
    return f"its steps range from {ends[0]}, to {ends[1]}"


def _spread(rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    result = np.full((positions[-1] + 1, *rows.shape[1:]), np.nan)
    result[positions] = rows
    return result


def _steps(values: np.ndarray, jitter: float = 0.0) -> tuple[np.ndarray, Any]:
    """Each value's place on an even grid, and the grid's step; None if there is no such grid."""
    if not len(gaps := np.diff(values)):
        return np.zeros(1, np.int64), 1
    ordered = np.sort(gaps)
    short = ordered[ordered <= 1.4 * ordered[len(gaps) // 10]]  # one stray row must not halve the step
    if (step := short[len(short) // 2].item()) <= 0:
        return np.arange(len(values)), None
    counts = np.rint(gaps / step).astype(np.int64)
    if counts.min() < 1 or np.abs(gaps / step - counts).max() > jitter:
        return np.arange(len(values)), None
    return np.concatenate([[0], counts.cumsum()]), step


def _grid(times: Any) -> tuple[Any, Timeline | None]:
    """Each of the sorted times' step, and the grid. Without one, the steps are the rows."""
    import pandas as pd

    name = None if times.name is None else str(times.name)
    if isinstance(times, pd.DatetimeIndex):
        zone = None if times.tz is None else str(times.tz)
        zone = zone if zone is None or zone[:1].isupper() else times[0].isoformat()[-6:]
        positions, step = _calendar_steps(times)
        timeline = Timeline("dates", times[0].isoformat(), step, name, zone, times.unit)
    elif isinstance(times, pd.PeriodIndex):
        positions, step = _steps(times.asi8)
        every = step and pd.period_range(times[0], periods=1, freq=times.freq.base * step).freqstr
        timeline = Timeline("periods", int(times.asi8[0]), every, name)
    elif isinstance(times, pd.TimedeltaIndex):
        positions, step = _steps(times.asi8, _JITTER)
        timeline = Timeline("durations", int(times.asi8[0]), step, name, unit=times.unit)
    else:
        values = times.to_numpy(np.float64 if times.dtype.kind == "f" else np.int64)
        positions, step = _steps(values, _JITTER * (times.dtype.kind == "f"))
        if isinstance(step, float):  # labels that were rounded would otherwise drift
            step = float(values[-1] - values[0]) / int(positions[-1])
        timeline = Timeline("numbers", values[0].item(), step, name)
    return positions, None if step is None else timeline


def _calendar_steps(times: Any) -> tuple[np.ndarray, Any]:
    import pandas as pd

    regular = times.freqstr
    if (
        regular
        and regular.lstrip("0123456789")[0] not in "C<"
        and times.freq == pd.tseries.frequencies.to_offset(regular)
    ):
        return np.arange(len(times)), regular
    local = times.tz_localize(None)
    if (local - local.normalize()).nunique() == 1:
        months = (12 * local.year + local.month).to_numpy(np.int64)
        if len(times) > 1 and (monthly := _steps(months))[1]:
            for anchor in ("MS", "ME", "BMS", "BME"):
                if all(map(pd.tseries.frequencies.to_offset(anchor).is_on_offset, local)):
                    return monthly[0], f"{monthly[1]}{anchor}"
            if local.day.nunique() == 1 and local.day[0] <= 28:
                return monthly
        days = local.to_numpy().astype("datetime64[D]")
        positions, step = _steps(days.astype(np.int64))
        if step == 1 and positions[-1] > 12 and np.is_busday(days).all():
            return np.busday_count(days[0], days), "B"
        if step:
            return positions, f"{step}D"
    positions, step = _steps(times.asi8, _JITTER)
    return positions, step and f"{step}{times.unit}"
