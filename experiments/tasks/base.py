"""What every task has: a name, arms to compare, and trials that yield rows of results."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import pandas as pd
from pydantic import AfterValidator, BeforeValidator

from dubio.core.settings import Natural, Settings
from dubio.experiments.outcomes import Row

LONGEST_NAME = 100
MAX_TRIALS = 100_000


def _plain_name(name: str) -> str:
    # A first character such as = or + would make a spreadsheet run the name as a formula.
    if not name[:1].isalnum() or any(character < " " for character in name) or len(name) > LONGEST_NAME:
        raise ValueError(
            f"a name starts with a letter or a digit, and is one line of at most {LONGEST_NAME} characters"
        )
    return name


def _counted_out(seeds: Any) -> Any:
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
Seeds = Annotated[tuple[Natural, ...], BeforeValidator(_counted_out), AfterValidator(_distinct)]


class Streams(NamedTuple):
    """A trial's seeds. All arms get the same `task` seed, and so the same split or the same episodes."""

    task: int
    arm: int


class Finished(NamedTuple):
    rows: list[Row]
    fitted: Any  # anything with `save(path)`


@dataclass(frozen=True, kw_only=True)
class Arm(Settings):
    name: Name


@dataclass(frozen=True, kw_only=True)
class Task(Settings, ABC):
    """`seeds` replaces the config's seeds for this task."""

    name: Name
    seeds: Seeds | None = None

    arm_type: ClassVar[type[Arm]]
    saved_as: ClassVar[str]
    # Metrics by which arms are ranked, with 1 where higher is better or else -1. The first that is present is used.
    ranked_by: ClassVar[dict[str, int]] = {}

    @abstractmethod
    def run(self, arm: Any, streams: Streams) -> Finished: ...

    @abstractmethod
    def caption(self) -> str:
        """What was done and how to read it, for the report."""

    @abstractmethod
    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        """Text cells for the report, from this task's rows of results.csv."""

    @abstractmethod
    def plot(self, results: pd.DataFrame, figure: Any) -> None: ...

    def check(self, arm: Any) -> None:
        """Refuse an arm that cannot run in this task, before any work."""

    def arrays(self) -> tuple[Any, ...]:
        """The arrays that the task reads from outside the config, to be hashed."""
        return ()
