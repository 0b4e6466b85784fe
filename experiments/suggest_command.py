"""The `dubio suggest` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from dubio.experiments.printing import print_table
from dubio.experiments.tables import options as reading


class Status(StrEnum):
    PENDING = "pending"
    FAILED = "failed"


def _option(text: str, metavar: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, **more)


def suggest(
    runs: Annotated[Path, typer.Argument(help="The runs so far: a CSV, TSV, Parquet or xlsx file. It is only read.")],
    maximize: Annotated[list[str] | None, _option("An outcome to make large. Repeatable.", "COLUMN")] = None,
    minimize: Annotated[list[str] | None, _option("An outcome to make small. Repeatable.", "COLUMN")] = None,
    limit: Annotated[list[str] | None, _option("On an outcome, such as 'impurity<=2'. Repeatable.", "RULE")] = None,
    space: Annotated[Path | None, _option("A TOML file of factors.  [default: drafted from RUNS]", "FILE")] = None,
    pool: Annotated[Path | None, _option("A table of the only settings on offer.", "FILE")] = None,
    n: Annotated[int, _option("How many settings to suggest.", "N", "-n", min=1)] = 1,
    seed: Annotated[int, _option("The same table and seed give the same suggestions.", "N", min=0)] = 0,
    report: Annotated[Path | None, _option("Also write an HTML page with plots.", "FILE")] = None,
    ignore: Annotated[list[str] | None, _option("A column that is not a factor. Repeatable.", "COLUMN")] = None,
    status: Annotated[
        str | None, _option("Marks runs as done, pending, failed or cancelled.  [default: status]", "COLUMN")
    ] = None,
    blank_outcome: Annotated[
        Status, typer.Option(help="What a blank outcome means, where no status says.")
    ] = Status.PENDING,
    replicates: Annotated[int, _option("Rows for each suggested setting.", "N", min=1)] = 1,
    repeats: Annotated[bool, typer.Option("--repeats", help="Allow settings that already have a result.")] = False,
    random_every: Annotated[int | None, _option("Pick every Nth run at random.", "N", min=1)] = None,
    model: Annotated[str | None, _option("A kind from `dubio list`, or a config's inline table.", "KIND")] = None,
    method: Annotated[str | None, _option("Likewise.  [default: the model's own]", "KIND")] = None,
    acquisition: Annotated[str | None, _option("Likewise.  [default: expected_improvement]", "KIND")] = None,
    text: reading.Text = None,
    blank: reading.Blank = None,
    decimal_comma: reading.DecimalComma = False,
    thousands: reading.Thousands = None,
    day_first: reading.DayFirst = None,
    encoding: reading.Encoding = "utf-8",
    separator: reading.Separator = None,
    sheet: reading.Sheet = None,
) -> None:
    """Print the next runs to do, as CSV.

    Each comes with OUTCOME_mean, a 90% interval from OUTCOME_lower to OUTCOME_upper, and OUTCOME_p_improve, its chance
    of beating the best so far. How the table was read, the best runs and a hint on stopping go to standard error.
    """
    arguments = dict(locals())
    from dubio.experiments.suggesting.request import Request
    from dubio.experiments.suggesting.suggestion import suggest_runs

    print_table(suggest_runs(Request.among(arguments)))
