"""The work of `dubio fit`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from dubio.core.arrays import find_column
from dubio.core.columns.cells import kind_of
from dubio.core.errors import ConvergenceWarning, InputError, counted, listing
from dubio.core.holdout import Holdout
from dubio.core.posterior import Posterior
from dubio.core.progress import note
from dubio.core.protocols import Method, Model
from dubio.experiments.commands.arguments import named_settings, require_writable, write_page
from dubio.experiments.commands.fit.cross_validation import cross_validate, splits_for
from dubio.experiments.commands.fit.verdicts import (
    MIN_ROWS_TO_VALIDATE,
    forecast_check,
    forecasting_advice,
    summary_and_caveats,
)
from dubio.experiments.tables.inputs import training_table
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.writing import to_csv
from dubio.experiments.user_code.references import UserCode
from dubio.inference.auto.training import without_copies
from dubio.inference.calibration import calibrate
from dubio.inference.calibration.calibrating import MIN_ROWS, recalibration_for
from dubio.inference.calibration.protocols import Recalibration
from dubio.inference.fitting import default_model, fit_rows, method_for
from dubio.inference.preparation import prepare_data, table_of
from dubio.models import Auto

_MAX_CLASSES = 1000
_LATEST = "rmse", "coverage", "accuracy", "log_likelihood"


@dataclass(frozen=True)
class FitRequest:
    data: Path
    target: str
    out: Path
    model: str | None
    method: str | None
    seed: int
    report: Path | None
    calibrate: str | None
    folds: int | None
    ignore: Sequence[str] | None
    skip_incomplete: bool
    reading: ReadOptions
    group: str | None = None
    time: str | None = None


def fit_table(request: FitRequest) -> str:
    """Fit, check and save; returns the held-out scores as CSV."""
    require_writable("--out", request.out, {"the data": request.data})
    require_writable("--report", request.report, {"the data": request.data, "the model": request.out})
    code = UserCode()
    model = named_settings(request.model, Model, "--model", code)
    method = named_settings(request.method, Method, "--method", code)
    recalibration = named_settings(request.calibrate, Recalibration, "--calibrate", code)
    inputs, target, left_out, notes = training_table(
        request.data,
        request.target,
        request.ignore or (),
        request.skip_incomplete,
        request.reading,
        splitting=[*filter(None, (request.group, request.time))],
    )
    inputs, holdout = _holdout(request, inputs)
    model, target = _model_for(model, target, notes)
    try:
        method = method_for(model, method)
    except InputError as error:
        raise InputError(f"{error}{'' if request.model else ', or choose a --model'}") from None
    recalibration = recalibration and recalibration_for(recalibration, model.classifies)
    if recalibration and len(target) < 10 * MIN_ROWS + 10:
        raise InputError(f"--calibrate takes at least {10 * MIN_ROWS + 10} rows, but there are {len(target)}")
    x, y, layout = prepare_data(model, inputs, target, lenient=True)
    layout = replace(layout, units=tuple(item for item in inputs.attrs["units"].items() if item[0] in inputs))
    table = table_of(layout, holdout)
    if (isinstance(model, Auto) or recalibration) and (copies := len(y) - len(kept := without_copies(x, y))):
        notes.append(f"left out {counted(copies, 'row')} that only repeat others")
        x, y, inputs, left_out = x[kept], y[kept], inputs.iloc[kept.numpy()], left_out + copies
        table = table.at(kept)
    for text in notes:
        note(text)

    def fit(rows: Tensor) -> Posterior:
        def on(rows: Tensor) -> Posterior:
            return fit_rows(model, method, x[rows], y[rows], layout, request.seed, table=table.at(rows))

        if not recalibration:
            return on(rows)
        if not (
            splits := splits_for(y[rows], model.classifies, table.holdout.at(rows), 1, request.seed, "calibration")
        ):
            raise InputError(
                "--calibrate finds no rows to keep apart that leave every class to learn from; leave it out"
            )
        seen, apart = (rows[at] for at in splits[0])
        truth = y[apart] if layout.classes is None else [layout.classes[int(label)] for label in y[apart]]
        return calibrate(on(seen), x[apart], truth, recalibration)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        posterior = fit(torch.arange(len(y)))
        # The fits that follow are thrown away, and would only say the same again.
        caveats = [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]
        folds = request.folds if len(y) >= MIN_ROWS_TO_VALIDATE else 0
        splits = splits_for(y, model.classifies, table.holdout, folds, request.seed)
        held_out = cross_validate(fit, x, y, layout.classes, splits)
        metrics = held_out.metrics() if held_out.folds else {}
        summary, findings = summary_and_caveats(
            metrics, held_out.rows, bool(recalibration), _how_held_out(request), held_out.has_atoms
        )
        if table.dates and metrics and not request.time:
            dates = x[:, table.dates[0]]
            splits = Holdout(table.holdout.groups, dates.nan_to_num(-torch.inf)).origins(1, request.seed)
            if (latest := cross_validate(fit, x, y, layout.classes, splits)).folds:
                later = latest.metrics()
                sentence, doubts = forecast_check(metrics, later, latest.rows, layout.columns)
                summary, findings = f"{summary}; {sentence}", [*findings, *doubts]
                metrics |= {f"latest_{name}": later[name] for name in _LATEST if name in later}
    if any("no better than" in caveat for caveat in caveats):  # Auto says so by itself
        findings = [finding for finding in findings if "no better than" not in finding]
    caveats = [*dict.fromkeys(caveats), *findings]
    if weights := _stack_weights(posterior):
        notes.append(weights)
    times = table.holdout.times if request.time else x[:, table.dates[0]] if table.dates else None
    if advice := "" if times is None or model.classifies else forecasting_advice(times, y, str(target.name)):
        notes.append(advice)

    posterior.save(request.out)
    note(f"saved {request.out}: {model.kind} on {counted(len(y), 'row')} of {listing(list(inputs.columns))}")
    for text in (
        *filter(None, [weights]),
        summary,
        *(f"warning: {caveat}" for caveat in caveats),
        *filter(None, [advice]),
    ):
        note(text)
    if request.report:
        from dubio.experiments.commands.fit.report import render_fit_report

        page = render_fit_report(request, posterior, inputs, held_out, metrics, summary, caveats, notes)
        write_page(request.report, page)
    counts = {"rows": len(y), "rows_left_out": left_out, "held_out_rows": held_out.rows}
    values = counts | {name: float(f"{value:.6g}") for name, value in metrics.items()}
    return to_csv(pd.DataFrame(values.items(), columns=["metric", "value"], dtype=object))


def _holdout(request: FitRequest, inputs: pd.DataFrame) -> tuple[pd.DataFrame, Holdout]:
    """The inputs without the column of groups, which says nothing of a new group."""
    group, time = (name and inputs.columns[find_column(name, list(inputs))] for name in (request.group, request.time))
    try:
        holdout = Holdout.of(inputs, len(inputs), *(inputs[name] if name else None for name in (group, time)))
    except InputError as error:
        raise InputError(
            str(error).replace("groups", f"--group {group!r}").replace("times", f"--time {time!r}")
        ) from None
    if list(inputs) == [group]:
        raise InputError(f"{request.data} has no column but {group!r} from which to predict {request.target!r}")
    return inputs.drop(columns=[group] if group else []), holdout


def _how_held_out(request: FitRequest) -> str:
    ways = [f"of other {request.group!r} groups"] * bool(request.group) + [f"later in {request.time!r}"] * bool(
        request.time
    )
    return f" ({' and '.join(ways)})" if ways else ""


def _model_for(model: Model | None, target: pd.Series, notes: list[str]) -> tuple[Model, pd.Series]:
    """The model that suits the target's kind, and the target as that model takes it."""
    name, distinct, labelled = repr(target.name), target.nunique(), kind_of(target) == "text"
    model = model or default_model(classifies=labelled)
    if labelled and hasattr(model, "task"):
        model = replace(model, task="classification")  # type: ignore[call-arg]
    if not model.classifies:
        if labelled:
            raise InputError(f"the column {name} holds labels, but {model.kind} predicts numbers; leave out --model")
        if distinct == 2:
            notes.append(f"{name} has just two values; if they are classes, give --text {name}")
        return model, target
    if distinct > _MAX_CLASSES or 2 * distinct > max(len(target), 10):
        raise InputError(f"the column {name} has {distinct} labels in {len(target)} rows, too many to be classes")
    if blanks := [label for label in target.unique() if str(label).lower() in ("na", "n/a", "nan", "null", "?")]:
        notes.append(f"{blanks[0]!r} counts as a class; if it stands for no value, give --blank {blanks[0]!r}")
    return model, target if labelled or (target % 1).any() else target.astype(int)


def _stack_weights(posterior: Posterior) -> str:
    found = posterior.hyperparameters if isinstance(posterior.model, Auto) else {}
    weights = {name.removeprefix("weight_"): float(found[name]) for name in found if name.startswith("weight_")}
    shares = [f"{weight:.0%} {name.replace('_', ' ')}" for name, weight in weights.items() if weight >= 0.005]
    return f"the stack is {', '.join(shares)}" if shares else ""
