"""The `dubio` command. Commands import what they need, so that `--help` is instant."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import fields
from enum import StrEnum
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import IO, Annotated, Any, NoReturn

import typer

import dubio
from dubio.core.docstrings import arguments_in
from dubio.core.files import NO_ROOM, held_back
from dubio.experiments.tables.options import ReadOptions

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_SET = "Change a setting, such as task.NAME.steps=500 or 'task.*.arm.NAME.method.members=10'. Repeatable."
_KIND = "A kind from `dubio list`, your own module:Class, or a config's inline table."
_CODE = "Your module that the model was fitted with, or the inline table that named your function. Repeatable."
_METAVARS = {"thousands": "MARK", "separator": "MARK", "blank": "WORD", "text": "COLUMN"}
_Data = Annotated[Path, typer.Argument(help="A CSV, TSV, Parquet or xlsx file.")]
_Results = Annotated[
    Path | None, typer.Option(help="Write the table here instead: .csv, .tsv, .xlsx or .parquet.", metavar="FILE")
]


class _Status(StrEnum):
    PENDING = "pending"
    FAILED = "failed"


def _option(text: str, metavar: str | None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, **more)


def _flag(text: str, name: str) -> Any:
    return typer.Option(name, help=text)


def _reads_tables(*, without: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command an option for each field of `ReadOptions`, which it receives together as `reading`."""
    options, described = {}, arguments_in(ReadOptions.__doc__)
    for field in fields(ReadOptions):
        flag = f"--{field.name.replace('_', '-')}" + "/--month-first" * (field.name == "day_first")
        metavar = None if field.type in (bool, bool | None) else _METAVARS.get(field.name, "NAME")
        text = described[field.name].partition(": ")[2] + " Repeatable." * (field.type == list[str] | None)
        hint = Annotated[field.type, _option(text, metavar, flag)]  # type: ignore[name-defined]
        options[field.name] = Parameter(field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=hint)
    options.pop(without, None)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command, assigned=("__name__", "__doc__"))
        def gathered(**arguments: Any) -> None:
            reading = ReadOptions(**{name: arguments.pop(name) for name in options})
            command(reading=reading, **arguments)

        own = [parameter for parameter in signature(command).parameters.values() if parameter.name != "reading"]
        vars(gathered)["__signature__"] = signature(command).replace(parameters=[*own, *options.values()])
        return gathered

    return decorate


@contextmanager
def _printed() -> Iterator[IO[bytes]]:
    """What is written here goes to standard output, if the block ends well."""
    # As bytes, because a redirected stream's own encoding may lack the user's letters.
    sys.stdout.flush()
    with held_back(sys.stdout.buffer) as file:
        yield file


def _print_table(table: str) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(table.encode())
    sys.stdout.flush()


def _require_results(out: Path | None, others: dict[str, Path | None]) -> None:
    from dubio.experiments.commands.arguments import require_writable
    from dubio.experiments.tables.writing import require_format

    require_writable("--out", out, others, table=True)
    require_format(out)


def _give_results(chunks: Iterable[Any], out: Path | None) -> None:
    """`chunks` are DataFrames, which may be worked out as they are asked for."""
    from dubio.experiments.tables.results import save_results
    from dubio.experiments.tables.writing import write_table

    with _printed() as printed, _stdout_to_stderr():
        if out is None:
            write_table(chunks, printed)
        else:
            save_results(chunks, out)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What the user's code prints, or a simulator that it starts, does not land among the results."""
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dubio {dubio.__version__}")
        raise typer.Exit


@app.callback()
def _(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Decisions under uncertainty."""


@app.command()
def run(
    config: Annotated[str, typer.Argument(help="A TOML file, or a shipped config's name, such as quickstart.")],
    out: Annotated[Path | None, _option("The run's folder.  [default: runs/NAME]", "DIR")] = None,
    jobs: Annotated[int, _option("How many trials run at once, in local processes.", "N", min=1)] = 1,
    cluster: Annotated[str | None, _option("A Dask scheduler to run them on.", "ADDRESS")] = None,
    seeds: Annotated[str | None, _option("Seeds for every task: 0,1,5 or 0-9.", "LIST")] = None,
    overrides: Annotated[list[str] | None, _option(_SET, "KEY=VALUE", "--set")] = None,
) -> None:
    """Run an experiment, and write results.csv and report.html.

    Running it again with the same folder does only what is missing. The results also go to standard output.
    A config that names your own code runs it.
    """
    from dubio.experiments.config.grids import parse_override
    from dubio.experiments.config.parsing import parse_seeds, read_config
    from dubio.experiments.execution.runner import run_experiment

    changes = dict(map(parse_override, overrides or ()))
    with _stdout_to_stderr():
        experiment = read_config(config, changes, None if seeds is None else parse_seeds(seeds))
        summary = run_experiment(experiment, out or Path("runs") / experiment.name, jobs, cluster)
    _print_table(summary.results)
    if summary.failures:
        raise typer.Exit(1)


@app.command()
@_reads_tables()
def fit(
    data: _Data,
    target: Annotated[str, _option("The column to predict: numbers, or class labels.", "COLUMN")],
    out: Annotated[Path, _option("Where to save the model.", "MODEL")],
    reading: ReadOptions,
    model: Annotated[str | None, _option(f"{_KIND}  [default: auto]", "KIND")] = None,
    method: Annotated[str | None, _option("Likewise.  [default: the model's own]", "KIND")] = None,
    seed: Annotated[int, _option("The same seed gives the same model.", "N", min=0)] = 0,
    report: Annotated[Path | None, _option("Also write an HTML page with plots.", "FILE")] = None,
    calibrate: Annotated[
        str | None, _option("Recalibrate on a fifth of the rows, such as by conformal.", "KIND")
    ] = None,
    folds: Annotated[
        int | None, _option("How many fifths to hold out in turn.  [default: 200 rows' worth]", "N", min=0, max=5)
    ] = None,
    ignore: Annotated[list[str] | None, _option("A column that is not an input. Repeatable.", "COLUMN")] = None,
    skip_incomplete: Annotated[bool, _flag("Leave out rows with a blank input.", "--skip-incomplete")] = False,
    group: Annotated[str | None, _option("New rows will come from new groups: hold out whole ones.", "COLUMN")] = None,
    time: Annotated[str | None, _option("New rows will come later: hold out the latest.", "COLUMN")] = None,
) -> None:
    """Fit a model that predicts one column from the others, and save it.

    Its error and coverage on held-out rows go to standard output as CSV. The saved model has seen all rows.
    """
    arguments = dict(locals())
    from dubio.experiments.commands.fit.fitting import FitRequest, fit_table

    with _stdout_to_stderr():
        scores = fit_table(FitRequest(**arguments))
    _print_table(scores)


@app.command()
@_reads_tables(without="text")
def predict(
    model: Annotated[Path, typer.Argument(help="A file from `dubio fit` or `posterior.save`.")],
    data: _Data,
    reading: ReadOptions,
    level: Annotated[float, _option("The probability that an interval holds.", "P")] = 0.9,
    flag_outside: Annotated[
        bool, _flag("Add TARGET_outside: is the row far from the training data?", "--flag-outside")
    ] = False,
    skip_incomplete: Annotated[
        bool, _flag("Give rows with a blank input blank predictions.", "--skip-incomplete")
    ] = False,
    code: Annotated[list[str] | None, _option(_CODE, "MODULE")] = None,
    out: _Results = None,
) -> None:
    """Print DATA's columns as CSV, then TARGET_mean, _sd, _lower and _upper.

    A classifier gives TARGET_predicted and TARGET_p_CLASS. If some inputs are blank or have unseen labels, TARGET_note
    names them. Rows far outside the training data, or beyond its dates, are counted on standard error.
    """
    from dubio.experiments.commands.predict.predicting import load_posterior, predict_table

    _require_results(out, {"the data": data, "the model": model})
    with _stdout_to_stderr():
        posterior = load_posterior(model, code or ())
    _give_results(predict_table(posterior, data, out, level, flag_outside, skip_incomplete, reading), out)


@app.command()
@_reads_tables()
def suggest(
    runs: Annotated[Path, typer.Argument(help="The runs so far: a CSV, TSV, Parquet or xlsx file. It is only read.")],
    reading: ReadOptions,
    maximize: Annotated[list[str] | None, _option("An outcome to make large. Repeatable.", "COLUMN")] = None,
    minimize: Annotated[list[str] | None, _option("An outcome to make small. Repeatable.", "COLUMN")] = None,
    limit: Annotated[list[str] | None, _option("On an outcome, such as 'impurity<=2'. Repeatable.", "RULE")] = None,
    match: Annotated[list[str] | None, _option("An outcome's target, such as 'ph=7'. Repeatable.", "RULE")] = None,
    bounds: Annotated[list[str] | None, _option("An outcome's ends, like 'yield=0:100'. Repeatable.", "RULE")] = None,
    earlier: Annotated[list[Path] | None, _option("The runs of a related campaign. Repeatable.", "FILE")] = None,
    descriptors: Annotated[list[str] | None, _option("For a category: 'ligand=FILE'. Repeatable.", "RULE")] = None,
    shared: Annotated[list[str] | None, _option("A factor with one value per batch. Repeatable.", "COLUMN")] = None,
    cost: Annotated[str | None, _option("The pool's column of costs.", "COLUMN")] = None,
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
        _Status, _option("What a blank outcome means, where no status says.", None)
    ] = _Status.PENDING,
    gain: Annotated[list[str] | None, _option("The least gain worth more runs: 2, or 'yield=2'.", "AMOUNT")] = None,
    cross_validate: Annotated[bool, _flag("Print each run's held-out prediction instead.", "--cross-validate")] = False,
    replicates: Annotated[int, _option("Rows for each suggested setting.", "N", min=1)] = 1,
    repeats: Annotated[bool, _flag("Allow settings that already have a result.", "--repeats")] = False,
    random_every: Annotated[int | None, _option("Pick every Nth run at random.", "N", min=1)] = None,
    model: Annotated[str | None, _option(_KIND, "KIND")] = None,
    method: Annotated[str | None, _option("Likewise.  [default: the model's own]", "KIND")] = None,
    acquisition: Annotated[str | None, _option("Likewise.  [default: expected_improvement]", "KIND")] = None,
    out: _Results = None,
) -> None:
    """Print the next runs to do, as CSV.

    Each comes with OUTCOME_mean, a 90% interval from OUTCOME_lower to OUTCOME_upper, and OUTCOME_p_improve, its chance
    of beating the best so far. How the table was read, the best runs and a hint on stopping go to standard error.
    """
    arguments = dict(locals())
    from dubio.experiments.commands.suggest.request import SuggestRequest
    from dubio.experiments.commands.suggest.suggestion import suggest_runs

    _require_results(out, {"the runs": runs, "the space": space, "the pool": pool, "the report": report})
    with _stdout_to_stderr():
        table = suggest_runs(SuggestRequest.among(arguments))
    _give_results([table], out)


@app.command("list")
def list_kinds(
    word: Annotated[str | None, typer.Argument(help="A section, such as agents, or a kind to describe.")] = None,
) -> None:
    """Show what a config can name, with default settings, and which methods fit each model."""
    from dubio.experiments.commands.catalogue import catalogue

    print(catalogue(word))


@app.command("compile")
def compile_ahead(
    parts: Annotated[list[str] | None, typer.Argument(help="Only these, such as samplers or agents.")] = None,
) -> None:
    """Compile dubio's native loops now, as for a container or a cluster, and print where they are kept."""
    from dubio.experiments.commands.compiling import compile_parts

    with _stdout_to_stderr():
        folder = compile_parts(parts or [])
    print(folder)


def main() -> None:
    if (
        getattr(sys.stdout, "errors", None) in ("strict", "surrogateescape")
        and "utf" not in sys.stdout.encoding.lower()
    ):
        # Windows gives a redirected stream a code page, which may lack the user's letters.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="dubio")
    except dubio.InputError as error:
        _stop(str(error), 2)
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch has no class of its own for this.
        if not isinstance(error, MemoryError) and not re.search("allocate memory|out of memory|bad_alloc", str(error)):
            raise
        _stop("out of memory; use fewer rows or columns, or a lighter --model", 1)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        with suppress(OSError):  # or Python would try once more, as it exits, to write what is left
            sys.stdout.close()
        _stop(f"cannot write to standard output or the temporary folder: {error.strerror}", 1)


def _stop(message: str, status: int) -> NoReturn:
    print(f"dubio: {message}", file=sys.stderr)
    sys.exit(status)
