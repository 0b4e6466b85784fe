"""The runs and the pool, from the user's files to what an Optimizer takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dubio.agents import Category, Cost, Integer, Pool, Real, Space
from dubio.agents.optimization.campaign import prediction_columns
from dubio.core.arrays import as_tensor, find_column, find_columns, loosely
from dubio.core.columns.cells import Kind, as_label, kind_of
from dubio.core.errors import InputError, counted, nearest, rows_text
from dubio.experiments.commands.suggest.infer_space import infer_space, not_a_factor, stretched_ranges
from dubio.experiments.commands.suggest.request import SuggestRequest
from dubio.experiments.problems.spaces import as_toml, read_descriptors
from dubio.experiments.tables.inputs import require_finite_column
from dubio.experiments.tables.reading import place, read_cells, typed_table

_STATUS_WORDS = {
    "done": "done ok complete completed finished success succeeded successful",
    "pending": "pending running planned queued todo inprogress",
    "failed": "failed fail failure error",
    "cancelled": "cancelled canceled skip skipped excluded",
}
_STATUSES = {word: status for status, words in _STATUS_WORDS.items() for word in words.split()}
Log = Callable[[str], None]


@dataclass(frozen=True, eq=False)
class Campaign:
    """Tables are indexed by the file's row numbers."""

    space: Space
    finished: pd.DataFrame  # factors and outcomes; a failed run's objectives are blank
    pending: pd.DataFrame
    pool: pd.DataFrame | None  # with the columns that only label its rows
    earlier: dict[str, pd.DataFrame]
    cost: Cost | None


def read_campaign(request: SuggestRequest, log: Log) -> Campaign:
    outcomes, path = request.goals.outcomes, request.runs
    space = request.space_file.space if request.space_file else None
    if request.descriptors and not space:  # what has descriptors is a label, even if it is written as a number
        text = [*(request.reading.text or ()), *request.descriptors]
        request = replace(request, reading=replace(request.reading, text=text))
    pool, names = _read_pool(request, log) if request.pool else (None, list(space.factors) if space else [])
    if shared := [name for name in names if name in outcomes]:
        raise InputError(f"{shared[0]!r} is both a factor and an outcome")
    cells = read_cells(path, [*(names if space else ()), *outcomes, *filter(None, [request.status])], request.reading)
    results, statuses = _outcomes(cells, request, log)
    cells = cells.loc[statuses.index]
    if space is not None:
        kinds = {name: _kind(factor) for name, factor in space.factors.items()}
        settings, earlier = _settings(cells, request, kinds), _earlier(request, kinds, log)
        space = _described(space, request)
    elif pool is not None:
        if absent := [name for name in names if name not in find_columns(names, list(cells.columns))]:
            advice = f"add it, or give --ignore {absent[0]!r} if it is not a factor"
            raise InputError(f"{request.pool} has a column {absent[0]!r} that {path} lacks; {advice}")
        kinds = {name: kind_of(pool[name]) for name in names}
        settings, earlier = _settings(cells, request, kinds), _earlier(request, kinds, log)
        _note_labels_outside_pool(settings, pool, request, log)
        # Earlier runs need not be in the pool, so the model must know their values, but they are not on offer.
        known = _whole_numbers_as_int(pd.concat([pool[names], settings, *(runs[names] for runs in earlier.values())]))
        space = Pool(known, descriptors=_descriptors(request, {name: known[name].unique().tolist() for name in names}))
        space._listed = (space._listed or [])[: len(pool[names].drop_duplicates())]
        pool = pool.assign(**known[: len(pool)])
    else:
        settings = _inferred_settings(cells, request, results.notna().any(axis=1), log)
        earlier = _earlier(request, {str(name): kind_of(column) for name, column in settings.items()}, log)
        space = infer_space(pd.concat([settings, *(runs[list(settings)] for runs in earlier.values())]))
        log(f"drafted this space; to change it, save it as a file and give --space:\n\n{as_toml(space)}\n")
        for name, row in stretched_ranges(space, settings):
            place = f"{name} in {rows_text(settings.index[[row]])}"
            log(f"{place} is far from its other values, and stretches its range; check it")
        space = _described(space, request)
    settings = _checked_against_space(space, settings, path, log)
    waiting = statuses == "pending"
    for file, runs in earlier.items():
        runs[list(space.factors)] = _checked_against_space(space, runs[list(space.factors)], file, lambda _: None)
    cost = request.space_file.cost if request.space_file else None
    if request.cost and pool is not None:
        cost = _pool_cost(pool, names, request)
    named = {str(file): runs for file, runs in earlier.items()}
    return Campaign(space, settings.join(results)[~waiting], settings[waiting], pool, named, cost)


def _earlier(request: SuggestRequest, kinds: dict[str, Any], log: Log) -> dict[Path, pd.DataFrame]:
    """Each earlier campaign's finished runs. They need the first objective, but may lack other outcomes."""
    tables, goals, reading = {}, request.goals, replace(request.reading, sheet=None)
    for path in request.earlier:
        if path.resolve() == request.runs.resolve():
            raise InputError(f"--earlier names {path}, which is this campaign")
        cells = read_cells(path, [*kinds, goals.outcomes[0]], reading)
        present = find_columns(goals.outcomes, list(cells.columns))
        signs = {name: sign for name, sign in goals.signs.items() if name in present}
        limits = {name: ends for name, ends in goals.limits.items() if name in present}
        own = replace(request, runs=path, reading=reading, goals=replace(goals, signs=signs, limits=limits))
        results, statuses = _outcomes(cells, own, log)
        tables[path] = _settings(cells.loc[statuses.index], own, kinds).join(results)[statuses != "pending"].copy()
    return tables


def _descriptors(request: SuggestRequest, values: dict[str, Any]) -> dict[str, pd.DataFrame]:
    if unknown := [name for name in request.descriptors if name not in values]:
        raise InputError(f"--descriptors: {unknown[0]!r} is not a category; {nearest(unknown[0], values)}")
    return {name: read_descriptors(path, values[name], request.reading) for name, path in request.descriptors.items()}


def _described(space: Space, request: SuggestRequest) -> Space:
    values = {name: factor.values for name, factor in space.factors.items() if isinstance(factor, Category)}
    described = {name: Category(values[name], descriptors=rows) for name, rows in _descriptors(request, values).items()}
    return replace(space, factors={**space.factors, **described}) if described else space


def _pool_cost(pool: pd.DataFrame, names: list[str], request: Any) -> Cost:
    costs = _typed(pool, request.pool, request, {request.cost: "number"}, text=None)[request.cost]
    if len(rows := costs.index[~(costs >= 0)]):
        raise InputError(f"{place(request.pool, rows[0], request.cost)}: a cost must be a number of at least 0")
    table = pool[names].assign(**{request.cost: costs}).drop_duplicates(names)
    return Cost(lambda settings: settings.merge(table, "left", names)[request.cost])


def _outcomes(cells: pd.DataFrame, request: SuggestRequest, log: Log) -> tuple[pd.DataFrame, pd.Series]:
    """The outcomes and the status of every run that was not cancelled."""
    path, goals, cells = request.runs, request.goals, cells.copy()
    statuses = pd.Series(None, cells.index, dtype=object)
    name = request.status or "status"
    ignored = find_column(name, list(request.ignore or ())) is not None
    if (position := find_column(name, list(cells.columns))) is not None and not ignored:
        for row, cell in cells.iloc[:, position].dropna().items():
            if (word := loosely(str(cell))) not in _STATUSES:
                at = place(path, row, cells.columns[position])
                raise InputError(f"{at}: {cell!r} is no status; {nearest(word, _STATUS_WORDS)}")
            statuses[row] = _STATUSES[word]
    for outcome, position in find_columns(goals.outcomes, list(cells.columns)).items():
        # People also write the status where the number would be.
        column = cells.iloc[:, position].astype(object)
        words = column.map(lambda cell: _STATUSES.get(loosely(str(cell)))).astype(object)
        words = words.where(words != "done")
        if outcome in goals.signs:
            statuses = statuses.mask(statuses.isna() | ((words == "failed") & (statuses != "cancelled")), words)
        cells.isetitem(position, column.mask(words.notna()))
    _warn_of_pasted_predictions(cells, request, log)
    kept = statuses != "cancelled"
    results, statuses = _typed(cells[kept], path, request, dict.fromkeys(goals.outcomes, "number")), statuses[kept]
    for outcome, (low, high) in goals.bounds.items():
        if outcome in results and (far := goals.far_out_of_bounds(outcome, as_tensor(results[outcome], outcome))):
            at = place(path, results.index[far[0]], outcome)
            raise InputError(f"{at} is far outside its bounds, {low:g} to {high:g}")
    blank = results[list(goals.signs)].isna().all(axis=1)
    if len(rows := statuses.index[(statuses == "pending") & ~blank]):
        raise InputError(f"{path} has a result in {rows_text(rows)}, marked pending; clear the mark or the result")
    if len(rows := statuses.index[(statuses == "failed") & ~blank]):
        log(f"the outcome in {rows_text(rows)} is not used, because the run is marked as failed")
        results.loc[rows, list(goals.signs)] = np.nan
    if len(rows := statuses.index[blank & ~statuses.isin(["pending", "failed"])]):
        statuses[rows] = str(request.blank_outcome)
        other = "failed" if request.blank_outcome == "pending" else "pending"
        advice = f"a status column or --blank-outcome {other} says otherwise"
        log(f"a blank outcome counts as a {request.blank_outcome} run ({rows_text(rows)}), unless {advice}")
    failed, pending = (int((statuses == status).sum()) for status in ("failed", "pending"))
    others = {"failed": failed, "pending": pending, "cancelled": int((~kept).sum())}
    counts = [counted(len(statuses) - failed - pending, "result"), *(f"{n} {word}" for word, n in others.items() if n)]
    log(f"{path.name} has {', '.join(counts)}")
    return results, statuses


def _warn_of_pasted_predictions(cells: pd.DataFrame, request: SuggestRequest, log: Log) -> None:
    """A whole suggestion, pasted below the runs, has its mean, its interval and a chance from the outcome's cell on."""
    for outcome, at in find_columns(list(request.goals.signs), list(cells.columns)).items():
        four = cells.iloc[:, at : at + 4].astype(object)
        if four.shape[1] < 4 or four.columns[1] in prediction_columns(request.goals):
            continue
        mean, lower, upper, chance = numbers = [pd.to_numeric(column, errors="coerce") for _, column in four.items()]
        pasted = mean.between(lower, upper) & (lower < upper) & chance.between(0, 1)
        others = mean.notna() & ~pasted
        if pasted.any() and others.any() and any(column[others].isna().all() for column in numbers):
            log(
                f"warning: {outcome} in {rows_text(cells.index[pasted])} may be a pasted prediction, and counts as a "
                "result; clear it if it was not measured, and clear the three cells to its right"
            )


def _typed(
    cells: pd.DataFrame, path: Path, request: SuggestRequest, kinds: dict[str, Any], **changes: Any
) -> pd.DataFrame:
    options = replace(request.reading, **changes)
    table = typed_table(cells, path, list(kinds), options, kinds=kinds, only_needed=True)[list(kinds)]
    for _, column in table.items():
        require_finite_column(column, path)
    return table


def _settings(
    cells: pd.DataFrame, request: SuggestRequest, kinds: dict[str, Any], path: Path | None = None
) -> pd.DataFrame:
    table = _typed(cells, path or request.runs, request, kinds, text=None)
    for name, column in table.items():
        if len(rows := column.index[column.isna()]):
            advice = "fill it in" if request.space else "fill it in, or --ignore the column if it is not a factor"
            raise InputError(f"{place(path or request.runs, rows[0], name)} is blank; {advice}")
    return table


def _kind(factor: Any) -> Kind:
    types = {type(value) for value in factor.values} if isinstance(factor, Category) else {float}
    return "boolean" if types == {bool} else "number" if types <= {int, float} else "text"


def _candidates(cells: pd.DataFrame, path: Path, request: SuggestRequest) -> tuple[pd.DataFrame, list[str]]:
    """The typed columns that might be factors, and the names of those that the user ruled out."""
    names = list(cells.columns)
    own = [*request.goals.outcomes, *prediction_columns(request.goals), request.status or "status"]
    ignored = find_columns(request.ignore or (), names)
    if path == (request.pool or request.runs) and (absent := [n for n in request.ignore or () if n not in ignored]):
        raise InputError(f"--ignore: {path} has no column {absent[0]!r}; {nearest(absent[0], names)}")
    dropped = {*find_columns(own, names).values(), *ignored.values()}
    cells = cells.iloc[:, [position for position in range(len(names)) if position not in dropped]]
    options = request.reading
    columns = {}
    for name in filter(None, cells.columns):
        column = cells[[name]]
        own_options = replace(options, text=list(find_columns(options.text or (), [name])))
        try:
            columns[name] = typed_table(column, path, [], own_options)[name]
        except InputError as error:
            if "--day-first" not in str(error):  # dates are never factors, so their order does not matter
                raise InputError(f"{error}, or --ignore the column") from None
            columns[name] = pd.Series(pd.Timestamp(0), cells.index, name=name)
    return pd.DataFrame(columns, cells.index), [names[position] for position in ignored.values()]


def _factor_kinds(
    table: pd.DataFrame, request: SuggestRequest, path: Path, measured: pd.Series | None, log: Log
) -> dict[str, Kind]:
    declared_text = table.columns[list(find_columns(request.reading.text or (), list(table.columns)).values())]
    reasons = {
        name: None if name in declared_text else not_a_factor(column, measured) for name, column in table.items()
    }
    if None not in reasons.values():  # then the labels are all there is to choose by
        reasons = {name: None if reason and "label" in reason else reason for name, reason in reasons.items()}
    for name, reason in reasons.items():
        if reason:
            log(f"the column {name!r} of {path.name} {reason}; it is not used as a factor")
    if None not in reasons.values():
        raise InputError(f"{path} has no column that could be a factor")
    return {name: kind_of(table[name]) for name, reason in reasons.items() if not reason}


def _inferred_settings(cells: pd.DataFrame, request: SuggestRequest, measured: pd.Series, log: Log) -> pd.DataFrame:
    if len(cells) < 2:
        raise InputError(f"{request.runs} has too few runs to draft a space from; give --space FILE or --pool FILE")
    table, _ = _candidates(cells, request.runs, request)
    return _settings(cells, request, _factor_kinds(table, request, request.runs, measured, log))


def _read_pool(request: Any, log: Log) -> tuple[pd.DataFrame, list[str]]:
    """The factors, beside the labels as the file has them; and the factors' names."""
    path = request.pool
    cells = read_cells(path, _shared_names(request), replace(request.reading, sheet=None))
    if cells.empty:
        raise InputError(f"{path} has no candidates")
    table, ignored = _candidates(cells, path, request)
    settings = _settings(cells, request, _factor_kinds(table, request, path, None, log), path)
    shown = [name for name in cells if name in table or name in ignored]
    return cells[shown].assign(**settings), list(settings)


def _shared_names(request: SuggestRequest) -> list[str]:
    """One column of the runs that the pool also has, by which its header is found below any title."""
    for name in read_cells(request.runs, request.goals.outcomes, request.reading).columns[:20]:
        try:
            if name and name not in request.goals.outcomes:
                read_cells(request.pool, [name], replace(request.reading, sheet=None))  # type: ignore[arg-type]
                return [name]
        except InputError:
            continue
    return []


def _note_labels_outside_pool(settings: pd.DataFrame, pool: pd.DataFrame, request: SuggestRequest, log: Log) -> None:
    """A label that the pool spells differently would let a finished run be suggested again."""
    for name in (name for name, column in settings.items() if kind_of(column) == "text"):
        offered = {loosely(label).rstrip("."): label for label in pool[name].unique()}
        for row, label in settings[name][~settings[name].isin(pool[name])].drop_duplicates().items():
            twin = offered.get(loosely(label).rstrip("."))
            advice = f", and counts as different from its {twin!r}" if twin else ""
            log(f"{place(request.runs, row, name)}: {label!r} is not in the pool{advice}")


def _whole_numbers_as_int(table: pd.DataFrame) -> pd.DataFrame:
    whole = [
        name for name, c in table.items() if kind_of(c) == "number" and (c % 1 == 0).all() and c.abs().max() < 2**53
    ]
    return table.astype(dict.fromkeys(whole, int))


def _checked_against_space(space: Space, settings: pd.DataFrame, path: Path, log: Log) -> pd.DataFrame:
    """The settings as the space's own values. Messages name the file's rows."""
    settings = settings.copy()
    for name, factor in space.factors.items():
        column = settings[name]
        if isinstance(factor, Category):
            own = {as_label(value): value for value in factor.values}
            for row, label in column.map(as_label).items():
                if label not in own:
                    raise InputError(f"{place(path, row, name)}: {label!r} is not in the space; {nearest(label, own)}")
            settings[name] = pd.Series([own[as_label(cell)] for cell in column], column.index, dtype=object)
        elif isinstance(factor, Real):
            if isinstance(factor, Integer) and len(rows := column.index[column % 1 != 0]):
                raise InputError(f"{place(path, rows[0], name)}: {column[rows[0]]} is not a whole number")
            if factor.log and len(rows := column.index[column <= 0]):
                raise InputError(f"{place(path, rows[0], name)}: a log scale needs values above 0")
            if len(rows := column.index[~column.between(factor.low, factor.high)]):
                log(f"{name} is outside its range in {rows_text(rows)}; such runs still inform the model")
    if len(rows := settings.index[~space._obeyed_by(space._read(settings)).numpy()]):
        log(f"a constraint is broken in {rows_text(rows)}; such runs inform the model, and cannot be the best")
    return settings
