"""Fits the structural models that a user's settings leave open, and weighs them."""

from dataclasses import replace
from typing import Any

import numpy as np

from dubio.core.errors import InputError, counted
from dubio.core.progress import progress
from dubio.inference.state_space.filter_loop import FilterOutputs
from dubio.inference.state_space.linear_fit import MOST_STARTS
from dubio.inference.state_space.recursion import run_filter
from dubio.inference.state_space.residuals import check_residuals
from dubio.inference.state_space.structural_search import StructuralSearch
from dubio.models.state_space.components import supported_harmonics
from dubio.models.state_space.structural import SDS, Prepared, Structural

_LEAST_RANGE = 1.25  # within which a logarithm is too nearly linear to be worth trying
_TEMPERATURE = 2.0  # no candidate is the true model, and Akaike's own weights are then too sure
_LEAST_WEIGHT = 0.03  # as a share of the best candidate's
_ORDER = 2  # the lowest that gives cycles


def one_step_errors(model: Structural, prepared: Prepared) -> np.ndarray:
    """In standard deviations, and NaN for as many first readings as there are states with a wide prior."""
    errors, y = np.full((len(prepared.y), 1), np.nan), prepared.y[:, None]
    run_filter(model._linear(prepared), y, None, FilterOutputs(residuals=errors))
    errors[np.flatnonzero(~np.isnan(prepared.y))[: np.count_nonzero(prepared.prior[1])]] = np.nan
    return errors[:, 0]


def _score(search: StructuralSearch) -> float:
    """Minus half of Akaike's criterion. An autoregression counts double, since it can find a cycle in any noise."""
    return search.optimum.value - sum(1 + name.startswith("ar_") for name in search.unknown)


def weighed_models(
    model: Structural, y: np.ndarray, x: np.ndarray | None, starts: int | None, seed: int
) -> tuple[tuple[tuple[Structural, float], ...], float, str]:
    """The fitted models with their weights, best first; that one's log likelihood; and any reason to doubt it."""
    seen, given = y[~np.isnan(y)], model._given()
    logs = [model.log]
    if model.log == "auto":  # a standard deviation that was given is in y's own units
        logs = [False, *[True] * int(0 < _LEAST_RANGE * seen.min() < seen.max() and given.keys().isdisjoint(SDS))]
    slopes = [model.slope]
    if model.slope == "auto":
        slopes = [True, "damped", False] if "slope_sd" not in given else [True]
    order = model._parts()[1]
    if model.harmonics is None and model.seasons:
        counts = (supported_harmonics(model.seasons, np.log(y) if log and seen.min() > 0 else y) for log in logs)
        model = replace(model, harmonics=min(counts, key=sum))

    with np.errstate(all="ignore"), progress("fitting", None, "evaluation") as bar:

        def search(base: Structural, **parts: Any) -> StructuralSearch:
            candidate = replace(base, **parts)
            return StructuralSearch(candidate, candidate._prepare(y, x), bar)

        found = [search(model, log=log, slope=slopes[0], autoregressive=order) for log in logs]
        if len(seen) < (needed := len(found[0].unknown) + 2):
            raise InputError(f"y has {counted(len(seen), 'reading')}, but this model needs at least {needed}")
        for first in _contenders([each.sketch() for each in found]):
            found += [search(first.model, slope=slope).sketch(first) for slope in slopes[1:]]
        best = max(found, key=_score)
        if model.autoregressive == "auto" and not order and _is_correlated(best):
            found += [search(best.model, slope=slope, autoregressive=_ORDER).sketch(best) for slope in slopes]
        max(found, key=_score).finish(starts or MOST_STARTS, starts or 2, seed)
    found = _contenders(found)
    weights = np.exp([(_score(each) - _score(found[0])) / _TEMPERATURE for each in found])
    weighed = tuple(
        (each.fitted(), weight) for each, weight in zip(found, (weights / weights.sum()).tolist(), strict=True)
    )
    return weighed, found[0].optimum.value, found[0].doubt


def _contenders(found: list[StructuralSearch]) -> list[StructuralSearch]:
    ranked = sorted(found, key=_score, reverse=True)
    if not np.isfinite(_score(ranked[0])):
        raise InputError("the model cannot give y: raise a standard deviation that is 0, or leave it to be learned")
    return [each for each in ranked if _score(each) >= _score(ranked[0]) + _TEMPERATURE * np.log(_LEAST_WEIGHT)]


def _is_correlated(search: StructuralSearch) -> bool:
    errors = one_step_errors(search.fitted(), search.prepared)
    return check_residuals(errors, max(search.model.seasons, default=0), len(search.unknown)).p_value < 0.05
