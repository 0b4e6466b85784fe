"""What every task has: a name, arms to compare, and trials that log metrics."""

import re
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from inspect import cleandoc
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import pandas as pd
from pydantic import AfterValidator, BeforeValidator
from torch import Tensor

from dubio.core.errors import InputError, warn
from dubio.core.settings import Natural, Settings, checked, plain
from dubio.experiments.problems.datasets import Dataset
from dubio.experiments.reports import summaries

MAX_NAME_LENGTH = 100
MAX_TRIALS = 100_000
_SEQUENCES = (list, tuple, range)


def _plain_name(name: str) -> str:
    # A first character such as = or + would make a spreadsheet run the name as a formula.
    if not name[:1].isalnum() or any(character < " " for character in name) or len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"a name starts with a letter or a digit, and is one line of at most {MAX_NAME_LENGTH} characters"
        )
    return name


def _expanded_count(seeds: Any) -> Any:
    if isinstance(seeds, dict) and seeds.keys() == {"count"} and type(seeds["count"]) is int:
        if seeds["count"] > MAX_TRIALS:
            raise ValueError(f"the limit is {MAX_TRIALS:,} trials")
        return range(seeds["count"])
    if not isinstance(seeds, _SEQUENCES):
        raise ValueError("it should be a list such as [0, 1, 2], or { count = 3 } for the same")
    return seeds


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("it should list one or more different seeds")
    return seeds


Name = Annotated[str, AfterValidator(_plain_name)]
Seeds = Annotated[tuple[Natural, ...], BeforeValidator(_expanded_count), AfterValidator(_distinct)]


class Trial:
    """One arm of one task under one of the config's seeds.

    Args:
        task_seed: The same for every arm. Use it for what arms should share: the split, the noise, the episodes.
        arm_seed: This arm's own. Use it to fit or to train.
    """

    def __init__(self, task_seed: int, arm_seed: int) -> None:
        self.task_seed, self.arm_seed = task_seed, arm_seed
        self._rows: list[tuple[int, str, float]] = []
        self._saved_name, self._saved, self._seconds_saving = "", b"", 0.0

    def log(self, metric: str, value: Any, step: Any = None) -> None:
        """Add rows to results.csv. The report's table shows the last value of each metric.

        Args:
            metric: What was measured, such as "rmse".
            value: A number, or a curve `[T]` of them. NaN stands for no value.
            step: A whole number, or one for each point of a curve. None is 0 for a number, and 1 to T for a curve.
        """
        # A first character such as = or + would make a spreadsheet run the name as a formula.
        if not isinstance(metric, str) or not metric[:1].isalnum():
            raise InputError(f"a metric's name is text that starts with a letter or a digit, not {metric!r:.80}")
        values = _numbers(value := plain(value), f"the value of {metric!r}")
        if step is None:
            step = range(1, len(values) + 1) if isinstance(value, _SEQUENCES) else 0
        steps = _numbers(plain(step), f"the step of {metric!r}")
        if len(steps) != len(values) or any(at % 1 for at in steps):
            raise InputError(f"{metric!r} needs a whole-number step for each value ({len(values)}), not {step!r:.80}")
        self._rows += [(int(at), metric, float(number)) for at, number in zip(steps, values, strict=True)]

    def save(self, fitted: Any, name: str = "model") -> None:
        """Keep one thing in the trial's folder, for `dubio.load`. A later call replaces it.

        Args:
            fitted: Anything with a method `save(path)`, such as a posterior, a trace, an optimizer or a policy.
            name: The file's name, without ".dubio".
        """
        if not callable(getattr(fitted, "save", None)) or not re.fullmatch(r"[\w-]+", str(name)):
            raise InputError(f"save takes something with save(path), and a word; not {fitted!r:.80} and {name!r}")
        began = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            try:
                fitted.save(path := Path(folder) / f"{name}.dubio")
                self._saved_name, self._saved = path.name, path.read_bytes()
            except InputError as error:  # a user's own class may hold what no file can; the results still stand
                warn(f"the {name} was not saved: {error}", UserWarning)
        self._seconds_saving += time.perf_counter() - began


def _numbers(values: Any, name: str) -> list[Any]:
    numbers = [*map(plain, values)] if isinstance(values, _SEQUENCES) else [values]
    if not all(isinstance(number, int | float) for number in numbers):
        raise InputError(f"{name} should be a number or a flat sequence of numbers, not {values!r:.80}")
    return numbers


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
