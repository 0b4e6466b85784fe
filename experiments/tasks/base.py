"""What every task has: a name, arms to compare, and trials that yield rows of results."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from inspect import cleandoc
from typing import Annotated, Any, ClassVar, Literal

import pandas as pd
from pydantic import AfterValidator, BeforeValidator
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.settings import Natural, Settings, checked
from dubio.experiments.problems.datasets import Dataset
from dubio.experiments.reports import summaries
from dubio.experiments.tasks.trial import Trial

LONGEST_NAME = 100
MAX_TRIALS = 100_000


def _plain_name(name: str) -> str:
    # A first character such as = or + would make a spreadsheet run the name as a formula.
    if not name[:1].isalnum() or any(character < " " for character in name) or len(name) > LONGEST_NAME:
        raise ValueError(
            f"a name starts with a letter or a digit, and is one line of at most {LONGEST_NAME} characters"
        )
    return name


def _expanded_count(seeds: Any) -> Any:
    if isinstance(seeds, dict) and seeds.keys() == {"count"} and type(seeds["count"]) is int:
        if seeds["count"] > MAX_TRIALS:
            raise ValueError(f"the limit is {MAX_TRIALS:,} trials")
        return range(seeds["count"])
    if not isinstance(seeds, list | tuple | range):
        raise ValueError("it should be a list such as [0, 1, 2], or { count = 3 } for the same")
    return seeds


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("it should list one or more different seeds")
    return seeds


Name = Annotated[str, AfterValidator(_plain_name)]
Seeds = Annotated[tuple[Natural, ...], BeforeValidator(_expanded_count), AfterValidator(_distinct)]


@dataclass(frozen=True, kw_only=True)
class Arm(Settings):
    """One of the things that a task compares. A subclass's fields are the keys of a config's `[[task.arm]]`.

    Args:
        name: Its name in the results, which starts with a letter or a digit.
    """

    name: Name


@dataclass(frozen=True, kw_only=True)
class Task(Settings, ABC):
    """A way to compare arms.

    To write one, subclass this as a frozen dataclass, whose fields are the keys of a config's `[[task]]`, and define
    `run`. A field that is a `Dataset` is loaded once, hashed, and sent to the workers.

    Attributes:
        Arm: The class of its arms: a frozen dataclass below `experiments.Arm`, which may be nested under this name.
        rank_by: Metrics that rank the arms, each with "minimize" or "maximize". The first that was logged is used.
        headings: The metrics of the report's table and plot, each with its heading. By default, all that were logged.
        step_label: What a step counts, for the axis of a curve.

    Args:
        name: Its name in the results, which starts with a letter or a digit.
        seeds: Replaces the config's seeds for this task.
    """

    name: Name
    seeds: Seeds | None = None

    Arm: ClassVar[Any] = Arm
    rank_by: ClassVar[Mapping[str, str]] = {}
    headings: ClassVar[Mapping[str, str]] = {}
    step_label: ClassVar[str] = "step"

    def __post_init__(self) -> None:
        super().__post_init__()
        checked(self.rank_by, dict[str, Literal["minimize", "maximize"]], f"{type(self).__name__}.rank_by")
        if not isinstance(self.Arm, type) or not issubclass(self.Arm, Arm):
            raise InputError(f"{type(self).__name__}.Arm should be a subclass of experiments.Arm")

    @abstractmethod
    def run(self, arm: Any, trial: Trial) -> None:
        """Try `arm` once, on the seeds of `trial`, and record what is measured with `trial.log`."""

    def check(self, arm: Any) -> None:
        """Raise `InputError` for an `arm` that cannot run in this task. It is called before any work."""

    def caption(self) -> str:
        """What was done and how to read it, for the report. By default, the first paragraph of the docstring."""
        text = type(self).__doc__ or ""
        return "" if text.startswith(f"{type(self).__name__}(") else cleandoc(text).partition("\n\n")[0]

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        """The report's cells, with a row for each arm. `results` holds this task's rows of results.csv."""
        return summaries.final_values(results, self._logged_headings(results))

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        """Draw `results` on a Matplotlib `figure`. By default each metric gets curves, or dots if it has one step."""
        summaries.panels(figure, results, self._logged_headings(results), self.step_label)

    def _logged_headings(self, results: pd.DataFrame) -> dict[str, str]:
        logged = {metric: metric.replace("_", " ") for metric in results.metric.unique()}
        return {metric: heading for metric, heading in self.headings.items() if metric in logged} or logged

    def _arrays(self) -> tuple[Tensor, ...]:
        """The arrays that the task reads from outside the config, to be hashed."""
        values = [getattr(self, field.name) for field in fields(self)]
        members = [member for value in values for member in (value if isinstance(value, tuple) else [value])]
        return tuple(array for data in members if isinstance(data, Dataset) for array in data._with_blanks)
