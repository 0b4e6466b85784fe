"""The `dubio` command. Commands import what they need, so that `--help` is instant."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import dubio
from dubio.experiments.printing import print_table
from dubio.experiments.suggest_command import suggest
from dubio.experiments.tables.commands import fit, predict

_SET = "Change a setting, such as task.NAME.steps=500 or 'task.*.arm.NAME.method.members=10'. Repeatable."

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dubio {dubio.__version__}")
        raise typer.Exit


@app.callback()
def _(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Decisions under uncertainty."""


@contextmanager
def _output_diverted() -> Iterator[None]:
    """A simulator that the user's code starts writes to standard error, not among the results."""
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@app.command()
def run(
    config: Annotated[str, typer.Argument(help="A TOML file, or a shipped config's name, such as quickstart.")],
    out: Annotated[Path | None, typer.Option(help="The run's folder.  [default: runs/NAME]", metavar="DIR")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="How many trials run at once, in local processes.", metavar="N")] = 1,
    cluster: Annotated[str | None, typer.Option(help="A Dask scheduler to run them on.", metavar="ADDRESS")] = None,
    seeds: Annotated[str | None, typer.Option(help="Seeds for every task: 0,1,5 or 0-9.", metavar="LIST")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help=_SET, metavar="KEY=VALUE")] = None,
) -> None:
    """Run an experiment, and write results.csv and report.html.

    Running it again with the same folder does only what is missing. The results also go to standard output.
    A config that names your own code runs it.
    """
    from dubio.experiments.config import parse_seeds, read_config
    from dubio.experiments.grids import parse_override
    from dubio.experiments.running import run_experiment

    changes = dict(map(parse_override, overrides or ()))
    with _output_diverted():
        experiment = read_config(config, changes, None if seeds is None else parse_seeds(seeds))
        outcome = run_experiment(experiment, out or Path("runs") / experiment.name, jobs, cluster)
    print_table(outcome.results)
    if outcome.failures:
        raise typer.Exit(1)


app.command()(fit)
app.command()(predict)
app.command()(suggest)


@app.command("list")
def list_kinds(
    word: Annotated[str | None, typer.Argument(help="A section, such as agents, or a kind to describe.")] = None,
) -> None:
    """Show what a config can name, with default settings, and which methods fit each model."""
    from dubio.experiments.catalogue import catalogue

    print(catalogue(word))


def main() -> None:
    try:
        app(prog_name="dubio")
    except dubio.InputError as error:
        print(f"dubio: {error}", file=sys.stderr)
        sys.exit(2)
