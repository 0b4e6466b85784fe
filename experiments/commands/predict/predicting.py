"""The work of `dubio predict`, on a file of any length."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

import dubio
from dubio.core.arrays import find_columns
from dubio.core.columns.encoding import Column, encode
from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.errors import InputError, counted, listing
from dubio.core.layout import Layout
from dubio.core.posterior import Posterior
from dubio.core.progress import note, progress
from dubio.core.settings import Fraction, Settings, checked
from dubio.experiments.commands.arguments import named_settings
from dubio.experiments.commands.predict.row_notes import FarRows, Rows, UnknownCells
from dubio.experiments.tables.columns import place, typed_chunks
from dubio.experiments.tables.echo import echo_for
from dubio.experiments.tables.inputs import complete_rows
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.reading import read_chunks
from dubio.experiments.tables.spool import spool
from dubio.experiments.tables.units import same_unit
from dubio.experiments.tables.writing import require_format
from dubio.experiments.user_code.references import UserCode, located

_BATCH = 2000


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
    posterior: Posterior,
    data: Path,
    out: Path | None,
    level: float,
    flag_outside: bool,
    skip_incomplete: bool,
    options: ReadOptions,
) -> Iterator[pd.DataFrame]:
    """The file's cells and the predictions for each row, in chunks. Every cell is checked before the first comes."""
    level = checked(level, Fraction, "--level (such as 0.9)")
    layout = posterior._layout
    with spool() as raw, spool() as tables:
        chunks = read_chunks(data, layout.input_names or (), options, raw)
        header = next(iter(chunks))
        names = layout.input_names or _by_position(header, layout, data)
        columns = layout.columns or [Column(name, "number") for name in names]
        kinds = {name: column.holds for name, column in zip(names, columns, strict=True)}
        unknown, skipped, total = UnknownCells(dict(zip(names, columns, strict=True)), data), Rows(), 0
        with progress("checking", None, "row") as bar:
            for table in typed_chunks(chunks, data, names, options, kinds, only_needed=True):
                # A model from before blanks were accepted, or one that was fitted to arrays, has no donors.
                complete = complete_rows(table, data, skip_incomplete or layout.donors is not None)
                if skip_incomplete:
                    skipped.add(table.index[~complete])
                _require_units(layout, table, data)
                unknown.add(table[complete] if skip_incomplete else table)
                tables.append(table)
                total += len(table)
                bar.update(len(table))
        if skipped.count:
            note(f"no prediction for {counted(skipped.count, 'row')} with a blank input ({skipped})")
        require_format(out, total, header.shape[1])

        echo = echo_for(chunks, find_columns(names, list(header.columns)), out)
        far, target = FarRows(layout, columns), (layout.target_names or [layout.target_name or "y"])[0]
        with progress("predicting", total - skipped.count, "row") as bar:
            for cells, table in zip(chunks, tables, strict=True):
                usable, results = table.dropna() if skip_incomplete else table, []
                for start in range(0, max(1, len(usable)), _BATCH):
                    batch = usable.iloc[start : start + _BATCH]
                    x = encode(columns, batch, names, partial(place, data))
                    results.append(found := _predictions(posterior, x, level).set_axis(batch.index))
                    if layout.extent is not None or flag_outside:
                        far.add(batch.index, x, outside := posterior.outside(x))
                        if flag_outside:
                            found[f"{target}_outside"] = pd.array(outside.numpy(), "boolean")
                    if unknown.found:
                        found[f"{target}_note"] = unknown.notes(batch, layout.unknown(x).numpy())
                    if taken := [repr(name) for name in found if name in cells.columns]:
                        raise InputError(f"{data} already has the columns {listing(taken)}; rename or delete them")
                    bar.update(len(batch))
                yield pd.concat([echo(cells, table), pd.concat(results).reindex(cells.index)], axis=1)
    unknown.tell(f"{target}_note")
    far.tell()


def _require_units(layout: Layout, table: pd.DataFrame, path: Path) -> None:
    for name, fitted in layout.units:
        if (unit := table.attrs["units"].get(name)) is None:
            note(f"{path}: the column {name!r} is taken to be in {fitted}, as in training")
        elif same_unit(unit) != same_unit(fitted):
            raise InputError(f"the column {name!r} of {path} is in {unit}, but was in {fitted} in training; convert it")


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
        # As categories, the classes have one type in every chunk, even in one without a prediction.
        classes = pd.Index(predictive.classes, tupleize_cols=False)
        found[f"{targets[0]}_predicted"] = pd.Categorical.from_codes(predictive.probs.argmax(1).numpy(), classes)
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
