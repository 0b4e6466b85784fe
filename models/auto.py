"""The model for those who would rather not choose one."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.protocols import Model
from dubio.core.scaling import Scaling
from dubio.core.settings import Count, Positive


@dataclass(frozen=True, kw_only=True)
class Auto(Model, kind="auto"):
    """A linear model, a Gaussian process and two kinds of network ensemble, stacked by their held-out log score.

    The target is transformed where that helps. The posterior's `hyperparameters` hold the weights and the held-out
    scores, and it warns if it is no better than the mean.

    Args:
        effort: Counts the work, about in proportion to the time. None is 10.
        seconds: About how long it may take, in place of `effort`. The same seed may then give another result.
        task: "regression" or "classification".
        support: Where the target can lie: "real", "positive" (zero or more), "count", or `(low, high)`. None reads it
            from the target.
    """

    effort: Count | None = None
    seconds: Positive | None = None
    task: Literal["regression", "classification"] = "regression"
    support: Literal["real", "positive", "count"] | tuple[float, float] | None = None

    default_method = "stacking"
    _predicts_by_program = False
    _reads_tables = True
    _shares_outputs = True  # so that the targets share the budget; each has a stack of its own

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.effort and self.seconds:
            raise InputError("Auto: give effort or seconds, not both")
        if self.classifies and self.support is not None:
            raise InputError("Auto: classes have no support; leave it out")
        if isinstance(self.support, tuple) and not self.support[0] < self.support[1]:
            raise InputError(f"Auto: support must be (low, high) with low below high, not {self.support}")

    @property
    def classifies(self) -> bool:  # type: ignore[override]
        return self.task == "classification"

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        return Scaling.identity(x.shape[1], 1 if self.classifies else y.shape[1])
