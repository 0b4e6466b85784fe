"""What the solvers return, and the bounds on its error."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.mdp.evaluation import EPSILON
from dubio.core.errors import InputError, counted, warn
from dubio.core.settings import Positive, checked
from dubio.core.storage import Saveable
from dubio.models import MDP


@dataclass(frozen=True, eq=False, repr=False)
class Solution(Saveable, kind="mdp_solution"):
    """The optimal `values` `[S]` and a `policy` `[S]` of action numbers. With a finite horizon, a row for each step.

    In no state do `values`, or the true values of `policy`, differ from the optimal ones by more than `error_bound`.
    """

    values: Tensor
    policy: Tensor
    error_bound: float
    iterations: int

    def __repr__(self) -> str:
        size = f"{counted(len(self.policy), 'step')}, " * (self.policy.ndim == 2)
        size += counted(self.values.shape[-1], "state")
        return f"Solution({size}, error_bound={self.error_bound:.2g}, iterations={self.iterations})"


def require_mdp(mdp: Any) -> None:
    if not isinstance(mdp, MDP):
        raise InputError(f"mdp cannot be {mdp!r:.80}: build one with models.MDP(...) or models.MDP.from_env(...)")


class ErrorBounds:
    """The error that is asked for, and MacQueen's (1966) bounds on the error that is left.

    If a Bellman backup changes the values by between `low` and `high`, the optimal values and those of the greedy
    policy lie between `scale * low` and `scale * high` above its result, where `scale = discount / (1 - discount)`.
    """

    def __init__(self, mdp: MDP, tolerance: float | None) -> None:
        require_mdp(mdp)
        self._asked, self.can_end, self._rewards = tolerance is not None, mdp._can_end, mdp._table.rewards
        self.scale = mdp.discount / (1 - mdp.discount) if mdp.discount < 1 else np.inf
        if tolerance is None:
            self.tolerance = 1e-6 * min(1.0, mdp._reward_scale)
        else:
            self.tolerance = checked(tolerance, Positive, "tolerance")

    def assess(self, low: float, high: float, size: float) -> tuple[float, float, float, float]:
        """The span of the changes; the span to aim for; the bound; and a shift that puts the values within theirs.

        `size` is the largest size of the values.
        """
        if self.can_end:  # as if there were one more state, whose value never changes
            low, high = min(low, 0.0), max(high, 0.0)
        noise = 2 * EPSILON * (size + max(abs(low), abs(high)) + self.scale * max(low, -high, 0.0))
        slack = (1 + self.scale) * noise
        goal = max((self.tolerance - slack) / max(self.scale, 1e-300), 4 * noise)
        # Values that may be right as they are stay so, which keeps a terminal state at exactly 0.
        shift = 0.0 if low <= 0 <= high else self.scale * (low + high) / 2
        return high - low, goal, self.scale * (high - low) + slack, shift

    def solution(self, values: np.ndarray, policy: np.ndarray, bound: float, iterations: int) -> Solution:
        self.check(values, bound)
        return Solution(torch.from_numpy(values), torch.from_numpy(policy), float(bound), iterations)

    def check(self, values: np.ndarray, bound: float) -> None:
        if not bound <= self.tolerance and (self._asked or not bound <= self._negligible(values)):
            warn(
                f"the error is only known to be below {bound:.2g}, not {self.tolerance:.2g}: "
                f"rounding allows no better with values as large as {abs(values).max():.2g} at this discount"
            )

    def _negligible(self, values: np.ndarray) -> float:
        """Small beside the values, and beside the lesser rewards too, which a few huge ones could otherwise drown."""
        sizes = abs(self._rewards.max(1))
        lesser = np.quantile(sizes[sizes > 0], 0.1, method="lower") if sizes.any() else np.inf
        return float(min(1e-6 * abs(values).max(), 1e-3 * lesser))
