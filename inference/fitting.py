"""From a model and a user's data to a posterior."""

import zlib
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from dubio.core.arrays import is_table
from dubio.core.devices import CPU, checked_device
from dubio.core.dispatch import fitter_for
from dubio.core.errors import InputError, listing
from dubio.core.holdout import Holdout
from dubio.core.layout import Layout
from dubio.core.posterior import Part, Posterior
from dubio.core.protocols import Data, Method, Model, Table
from dubio.core.randomness import derive
from dubio.core.settings import checked, from_table, kinds_of, not_one_of
from dubio.core.storage import uses_own_class
from dubio.inference.preparation import group_columns, prepare_data, table_of, warn_of_suspects, with_donors
from dubio.inference.program_models.belief import predicts_all_targets
from dubio.inference.samplers.nuts import NUTS
from dubio.models import Auto


@torch.inference_mode(False)  # in which gradients would silently be missing
def fit(
    model: Model,
    x: Any,
    y: Any,
    method: Method | None = None,
    seed: int = 0,
    *,
    missing: Literal["error", "drop"] = "error",
    device: str | torch.device = "cpu",
    groups: Any = None,
    times: Any = None,
) -> Posterior:
    """The posterior of a model given data.

    Args:
        model: One of `dubio.models`, or your own.
        x: The inputs `[N]` or `[N, D]`. A DataFrame may have text, boolean and date columns; later tables are matched
            to them by name. `Auto` also takes blanks.
        y: The targets `[N]` or `[N, M]`, or for a classifier a label for each row.
        method: One of `dubio.inference`, or your own. None is the model's default.
        seed: Fixes whatever is random in the fit.
        missing: With "drop", each target uses the rows where it is not blank.
        device: Gaussian processes and networks can work on "cuda". Results are on the CPU either way.
        groups: For `Auto`, a label for each row, where new rows will come from new groups. Groups are held out whole.
        times: For `Auto`, a number or date for each row, where new rows will come later. The latest are held out.
    """
    method, where = method_for(model, method), checked_device(device)
    if where != CPU and not model._runs_on_cuda:
        raise InputError(f"{type(model).__name__} runs only on the CPU; leave out device=")
    drop = checked(missing, Literal["error", "drop"], "missing") == "drop"
    rows, targets, layout = prepare_data(model, x, y, drop)
    if not model._reads_tables:
        if groups is not None or times is not None:
            raise InputError(f"{type(model).__name__} holds no rows out; leave out groups= and times=, or use Auto")
        return fit_rows(model, method, rows, targets, layout, seed, where)
    holdout = Holdout.of(x, len(rows), groups, times)
    table = table_of(layout, holdout, unused := group_columns(x, groups))
    if is_table(x):
        warn_of_suspects(x, targets, layout, unused, groups is not None)
    return fit_rows(model, method, rows, targets, layout, seed, where, table)


def fit_rows(
    model: Model,
    method: Method,
    x: Tensor,
    y: Tensor,
    layout: Layout,
    seed: int,
    device: torch.device = CPU,
    table: Table | None = None,
) -> Posterior:
    """The posterior given some or all of the rows that `prepare_data` returned."""
    layout = with_donors(layout, x) if layout.donors else layout
    x = layout.usable(x)
    parts = _fit_parts(model, method, x, y, seed, device=device, table=table)
    if layout.extent and all(getattr(part.belief, "forecasts", False) for part in parts):
        layout = replace(layout, extent=replace(layout.extent, dates=()))
    return Posterior(model, method, parts, replace(layout, digest=digest(x, y)))


def digest(x: Tensor, y: Tensor) -> int:
    """A quick mark by which the same data can be recognised, from about a thousand of its rows."""
    step = len(x) // 1000 + 1
    return zlib.crc32(torch.cat([x[::step], y[::step]], 1).numpy().tobytes())


@torch.inference_mode(False)
def refit(
    model: Model, method: Method, x: Tensor, y: Tensor, seed: int, start: Posterior | None, extent: Tensor | None = None
) -> Posterior:
    """For agents, which fit again as checked rows `[N, D]` and `[N, L]` arrive.

    The search begins from `start`. Inputs are scaled by `extent`, points that span their range, if that is known.
    """
    parts = _fit_parts(model, method, x, y, seed, start, extent)
    return Posterior(model, method, parts, Layout(x.shape[1], None, None, False, None))


def default_model(*, classifies: bool) -> Model:
    """The model for users who name none."""
    return Auto(task="classification" if classifies else "regression")


def methods_for(model: Model) -> list[type[Method]]:
    """Every built-in method that can fit `model`, the default first."""
    found = sorted(kinds_of(Method).items(), key=lambda item: (item[0] != model.default_method, item[0]))
    return [cls for _, cls in found if fitter_for(cls, model)]


def method_for(model: Model, method: Method | None) -> Method:
    """`method`, or the model's default. An unsupported pair fails here, before any work."""
    if not isinstance(model, Model):
        hint = "; wrap a Pyro program in models.PyroProgram" if callable(model) and not isinstance(model, type) else ""
        raise InputError(f"{not_one_of(Model, model, 'the model')}{hint}")
    if method is None:
        method = _default_method(model)
    if not isinstance(method, Method):
        raise not_one_of(Method, method, "the method")
    if not fitter_for(type(method), model):
        fitting = ", ".join(f"{other.__name__} (kind {other.kind!r})" for other in methods_for(model))
        advice = f"use {fitting}" if fitting else "pass method=, or give the model a default_method"
        raise InputError(f"{type(method).__name__} cannot fit {type(model).__name__}; {advice}")
    return method


def _default_method(model: Model) -> Method:
    if not isinstance(model.default_method, str):
        return model.default_method() if isinstance(model.default_method, type) else model.default_method
    method = from_table(model.default_method, Method, f"{type(model).__name__}: default_method")
    # A subclass that replaces its parent's program loses the parent's algorithms, and perhaps its default.
    return NUTS() if model._has_own_program and not fitter_for(type(method), model) else method


def regression_method_for(model: Model, method: Method | None) -> Method:
    method = method_for(model, method)
    if model.classifies:
        raise InputError(f"this needs a regression model, but {model} is a classifier")
    return method


def _fit_parts(
    model: Model,
    method: Method,
    x: Tensor,
    y: Tensor,
    seed: int,
    start: Posterior | None = None,
    extent: Tensor | None = None,
    device: torch.device = CPU,
    table: Table | None = None,
) -> tuple[Part, ...]:
    present = ~y.isnan()
    if empty := (~present.any(0)).nonzero()[:, 0].tolist():
        raise InputError("y has no values" if y.shape[1] == 1 else f"y has no values in column {listing(empty)}")
    together = model._shares_outputs and bool((present == present[:, :1]).all())
    if model._has_own_program and y.shape[1] > 1:
        together = predicts_all_targets(model, x, y.nan_to_num())
        if together and not present.all():
            raise InputError("this program predicts all targets at once, so it needs rows in which none is blank")
    parts, earlier = [], iter([belief for belief, _ in start._beliefs()] if start else [])
    for columns in [y] if together else y.split(1, 1):
        kept = ~columns[:, 0].isnan()
        inputs, targets = x[kept], columns[kept]
        units = Model._scaling if model._has_own_program else type(model)._scaling
        scaling = units(model, inputs if extent is None else extent, targets)
        data = Data(
            scaling.x.to_model(inputs), scaling.y.to_model(targets), scaling, device, kept, table and table.at(kept)
        )
        belief = method._fit(model, data, derive(seed, "fit"), next(earlier, None))
        parts.append(Part(belief, scaling, data.x[:4].clone() if uses_own_class([model, belief]) else None))
    return tuple(parts)
