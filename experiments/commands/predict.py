"""The work of `dubio predict`."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

import dubio
from dubio.core.columns.encoding import Column, encode
from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.errors import InputError, counted, listing
from dubio.core.posterior import Layout, Posterior
from dubio.core.progress import note, progress
from dubio.core.settings import Fraction, Settings, checked
from dubio.experiments.commands.arguments import named_settings
from dubio.experiments.tables.inputs import complete_rows, rows_text
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.reading import place, read_cells, typed_table
from dubio.experiments.tables.writing import to_csv
from dubio.experiments.user_code.references import UserCode, located

_CHUNK = 2000


def load_posterior(path: Path, named: Sequence[str]) -> Posterior:
    """`named` are the user's modules, and inline tables for models that hold the user's functions."""
    code, given = UserCode(), []
    for text in named:
        if text.lstrip().startswith("{"):
            given.append(named_settings(text, Settings, "--code", code))
        else:
            with located("--code"):
                given.append(code.module(text.partition(":")[0].removesuffix(".py")))
    try:
        posterior = dubio.load(path, code=given)
    except InputError as error:
        message = str(error).replace("dubio.load(path, code=...)", "--code MODULE")
        table = """--code '{ kind = "...", ... }'"""
        raise InputError(re.sub(r"dubio\.load\(path, code=\w+\(\.\.\.\)\)", table, message)) from None
    if not isinstance(posterior, Posterior):
        raise InputError(f"{path} holds a saved {type(posterior).__name__}, not a model that predicts")
    return posterior


def predict_table(
    posterior: Posterior, data: Path, level: float, flag_outside: bool, skip_incomplete: bool, options: ReadOptions
) -> str:
    """The file's cells and the predictions for each row, as CSV."""
    level = checked(level, Fraction, "--level (such as 0.9)")
    layout = posterior._layout
    cells = read_cells(data, layout.input_names or (), options)
    names = layout.input_names or _by_position(cells, layout, data)
    columns = layout.columns or [Column(name, "number") for name in names]
    kinds = {name: column.holds for name, column in zip(names, columns, strict=True)}
    table = typed_table(cells, data, names, options, kinds=kinds, only_needed=True)
    table = table[complete_rows(table, data, skip_incomplete)]
    if len(skipped := cells.index.difference(table.index)):
        note(f"no prediction for {counted(len(skipped), 'row')} with a blank input ({rows_text(skipped)})")
    x = encode(columns, table, names, partial(place, data))

    chunks, flag = [], f"{(layout.target_names or [layout.target_name or 'y'])[0]}_outside"
    with progress("predicting", len(x), "row") as bar:
        for rows in x.split(_CHUNK):
            chunks.append(_predictions(posterior, rows, level))
            if taken := [repr(name) for name in [*chunks[0], *[flag] * flag_outside] if name in cells.columns]:
                raise InputError(f"{data} already has the columns {listing(taken)}; rename or delete them")
            bar.update(len(rows))
    found = pd.concat(chunks).set_axis(table.index)
    if layout.extent is None and not flag_outside:
        note("this model was not fitted to a table, so rows far from its training data cannot be pointed out")
    else:
        far = posterior.outside(x).numpy()
        _note_outside(posterior, columns, table[list(names)][far], x[far])
        found = found.assign(**{flag: far}) if flag_outside else found
    return to_csv(pd.concat([cells, found.astype(object).reindex(cells.index)], axis=1))


def _by_position(cells: pd.DataFrame, layout: Layout, path: Path) -> tuple[str, ...]:
    names, wanted = tuple(filter(None, cells.columns)), len(layout.columns or ()) or layout.inputs
    if len(names) != wanted or pd.to_numeric(pd.Series(names), errors="coerce").notna().all():
        raise InputError(
            f"this model knows no column names, so {path} needs a header and just its {counted(wanted, 'input')}, "
            f"in order; its first row is {listing(names)}"
        )
    return names


def _predictions(posterior: Posterior, x: Tensor, level: float) -> pd.DataFrame:
    predictive, layout = posterior.predict(x), posterior._layout
    targets = layout.target_names or (layout.target_name or "y",)
    found: dict[str, Any] = {}
    if isinstance(predictive, ClassPredictive):
        found[f"{targets[0]}_predicted"] = np.array(predictive.classes, object)[predictive.probs.argmax(1).numpy()]
        for label, probs in zip(predictive.classes, predictive.probs.T, strict=True):
            found[f"{targets[0]}_p_{label}"] = probs.numpy()
        return pd.DataFrame(found)
    fields = [predictive.mean, predictive.variance.sqrt(), *predictive.interval(level)]
    fields = [field if field.ndim == 2 else field[:, None] for field in fields]
    outputs = fields[0].shape[1]
    for output, name in enumerate(targets if len(targets) == outputs else [f"y{at}" for at in range(outputs)]):
        for ending, field in zip(("mean", "sd", "lower", "upper"), fields, strict=True):
            found[f"{name}_{ending}"] = field[:, output].numpy()
    return pd.DataFrame(found)


def _note_outside(posterior: Posterior, columns: Any, table: pd.DataFrame, x: Tensor) -> None:
    """Name the far rows, with the reason for the first few."""
    if (extent := posterior._layout.extent) is None or table.empty:
        return
    note(
        f"warning: {counted(len(table), 'row')} far outside the training data ({rows_text(table.index)}), where "
        "intervals may not hold; --flag-outside marks each in a column"
    )
    owners = [column for column in columns for _ in column.features]
    for row, values, beyond in zip(table.index[:5], x, extent.beyond_range(x), strict=False):
        if not beyond.any():
            note(f"row {row}: each value is in range, but no training row combines them so")
            continue
        at = int(beyond.nonzero()[0])
        value, low, high = (owners[at].shown(float(number[at])) for number in (values, extent.low, extent.high))
        note(f"row {row}: {owners[at].name!r} is {value}, but was from {low} to {high} in training")
