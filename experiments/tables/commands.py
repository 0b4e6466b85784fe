"""The `dubio fit` and `dubio predict` commands."""

from pathlib import Path
from typing import Annotated

import typer

from dubio.experiments.printing import print_table
from dubio.experiments.tables import options as reading

Data = Annotated[Path, typer.Argument(help="A CSV, TSV, Parquet or xlsx file.")]


def fit(
    data: Data,
    target: Annotated[str, typer.Option(help="The column to predict: numbers, or class labels.", metavar="COLUMN")],
    out: Annotated[Path, typer.Option(help="Where to save the model.", metavar="MODEL")],
    model: Annotated[
        str | None,
        typer.Option(help="A kind from `dubio list`, or a config's inline table.  [default: auto]", metavar="KIND"),
    ] = None,
    method: Annotated[str | None, typer.Option(help="Likewise.  [default: the model's own]", metavar="KIND")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same model.", metavar="N")] = 0,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML page with plots.", metavar="FILE")] = None,
    calibrate: Annotated[
        str | None, typer.Option(help="Recalibrate on a fifth of the rows, such as by conformal.", metavar="KIND")
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(
            min=0, max=5, help="How many fifths to hold out in turn.  [default: 200 rows' worth]", metavar="N"
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A column that is not an input. Repeatable.", metavar="COLUMN")
    ] = None,
    skip_incomplete: Annotated[
        bool, typer.Option("--skip-incomplete", help="Leave out rows with a blank input.")
    ] = False,
    text: reading.Text = None,
    blank: reading.Blank = None,
    decimal_comma: reading.DecimalComma = False,
    thousands: reading.Thousands = None,
    day_first: reading.DayFirst = None,
    encoding: reading.Encoding = "utf-8",
    separator: reading.Separator = None,
    sheet: reading.Sheet = None,
) -> None:
    """Fit a model that predicts one column from the others, and save it.

    Its error and coverage on held-out rows go to standard output as CSV. The saved model has seen all rows.
    """
    options = reading.ReadOptions.among(locals())
    from dubio.experiments.tables.fitting import FitRequest, fit_table

    request = FitRequest(
        data, target, out, model, method, seed, report, calibrate, folds, ignore or [], skip_incomplete, options
    )
    print_table(fit_table(request))


def predict(
    model: Annotated[Path, typer.Argument(help="A file from `dubio fit` or `posterior.save`.")],
    data: Data,
    level: Annotated[float, typer.Option(help="The probability that an interval holds.", metavar="P")] = 0.9,
    flag_outside: Annotated[
        bool, typer.Option("--flag-outside", help="Add TARGET_outside: is the row far from the training data?")
    ] = False,
    skip_incomplete: Annotated[
        bool, typer.Option("--skip-incomplete", help="Give rows with a blank input blank predictions.")
    ] = False,
    blank: reading.Blank = None,
    decimal_comma: reading.DecimalComma = False,
    thousands: reading.Thousands = None,
    day_first: reading.DayFirst = None,
    encoding: reading.Encoding = "utf-8",
    separator: reading.Separator = None,
    sheet: reading.Sheet = None,
) -> None:
    """Print DATA's columns as CSV, then TARGET_mean, _sd, _lower and _upper.

    A classifier gives TARGET_predicted and TARGET_p_CLASS. Rows far outside the training data are named on standard
    error.
    """
    options = reading.ReadOptions.among(locals())
    from dubio.experiments.tables.predicting import predict_table

    print_table(predict_table(model, data, level, flag_outside, skip_incomplete, options))
