"""The forward and backward passes of the extended and unscented filters, from any step on."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.isolation import in_float64
from dubio.core.records import Record
from dubio.inference.state_space.nonlinear.inputs import Inputs, at_step, constant_root, gathered, require_gaussian
from dubio.inference.state_space.nonlinear.recursion import Arrays
from dubio.inference.state_space.nonlinear.steps import TAPE, GaussianSteps, Rule, backward, triangular
from dubio.inference.state_space.nonlinear.system import System
from dubio.models.state_space import StateSpace


class FilterFailure(InputError):
    """The model is well formed, but under its values the readings have no finite density."""


@dataclass(frozen=True, eq=False)
class Position(Record, kind="nonlinear_position"):
    """The filter after `steps` steps: the state is `mean + root @ z`."""

    mean: np.ndarray
    root: np.ndarray
    steps: int = 0
    log_likelihood: float = 0.0

    @classmethod
    def first(cls, model: StateSpace) -> Self:
        mean, covariance = model.initial_mean.numpy(force=True), model.initial_cov.numpy(force=True)
        return cls(mean, constant_root(covariance.tobytes(), len(mean))[0])


class Pass:
    """Over the steps after `start`, or from the prior, with the readings `y` or that many blanks."""

    def __init__(
        self,
        model: StateSpace,
        rule: Rule,
        y: np.ndarray | int,
        controls: np.ndarray | None,
        start: Position | None = None,
        covariates: np.ndarray | None = None,
    ) -> None:
        self._system, self._inputs = gathered(model, y, controls, start.steps if start else 0, covariates)
        self._rule, self._start = rule, start or Position.first(model)
        self._length = y if isinstance(y, int) else len(y)
        require_gaussian(model, self._system)

    def forward(self, *wanted: str) -> tuple[Arrays, Position]:
        """Those of the steps' results that are wanted, with their residuals and variances; and where it ends."""
        system, start, count = self._system, self._start, len(Inputs._fields)
        predicts, smooths = "reading" in wanted, "link" in wanted

        def step(mean: Tensor, root: Tensor, *others: Tensor) -> dict[str, Tensor]:
            with torch._C.DisableTorchFunction():
                steps = GaussianSteps(self._rule, *system.functions(others[count:]), smooths)
                found, seen = steps.forward(mean, root, *others[:count])
                found |= {} if smooths else {"covariance": found["root"] @ found["root"].T}
                return found | ({"reading": seen.mean, "reading_cov": seen.root @ seen.root.T} if predicts else {})

        sources = GaussianSteps(self._rule, system.transition, system.observation, smooths).sources
        root = np.zeros((len(start.mean), sources))
        root[:, : start.root.shape[1]] = start.root
        found, (mean, root), done = system.recursion(self._rule, predicts, smooths).run(
            step,
            [start.mean, root],
            [*self._inputs, *system.parameter_rows()],
            self._length,
            [*wanted, "residuals", "variances"],
        )
        if done < self._length:
            raise FilterFailure(self._why_not_finite(done))
        residuals, variances = found["residuals"].ravel(), found["variances"].ravel()
        variances = variances if variances.all() else variances[variances > 0]
        gained = -(residuals @ residuals + np.log(variances).sum() + len(variances) * math.log(math.tau)) / 2
        if not math.isfinite(gained):
            raise FilterFailure(
                f"y is impossible at step {start.steps + np.abs(found['residuals']).max(1).argmax()}: the model gives "
                "a reading there no variance, but predicts another value; add noise to observation_cov or "
                "transition_cov"
            )
        return found, Position(mean, root, start.steps + done, start.log_likelihood + float(gained))

    def backward(self, tape: Arrays) -> Arrays:
        """The smoothed "mean" and "covariance", from the `TAPE` of a forward pass."""
        size, steps = len(self._start.mean), [tape[name] for name in TAPE]
        recursion, wanted = self._system.recursion("backward"), ["mean", "covariance"]
        return recursion.run(backward, [np.zeros(size), np.eye(size)], steps, self._length, wanted, reverse=True)[0]

    def _why_not_finite(self, done: int) -> str:
        """Takes the step that failed in plain torch, to see which function is at fault."""
        before, step = self._start, self._start.steps + done
        if done:
            self._inputs, self._length, inputs = Inputs(*(each[:done] for each in self._inputs)), done, self._inputs
            before, self._inputs = self.forward()[1], inputs
        mean, root = torch.tensor(before.mean), torch.tensor(before.root)
        given = Inputs(*map(torch.tensor, at_step(self._inputs, done)))  # type: ignore[arg-type]
        return f"the filter fails at step {step}: " + _fault(self._system, self._rule, mean, root, given)


def _fault(system: System, rule: Rule, mean: Tensor, root: Tensor, given: Any) -> str:
    parts = [(system.transition, given.controls, given.transition_root), (system.observation, given.covariates, None)]
    with in_float64(), torch.no_grad():
        for function, extra, noise in parts[int(given.is_first) :]:
            found = rule(function, mean, triangular(root), extra)
            if not (found.mean.isfinite().all() and found.root.isfinite().all()):
                at = f"the state {[float(f'{value:.6g}') for value in mean.tolist()]}"
                if not function(mean, extra).isfinite().all():
                    return f"{function.name} is not finite at {at}"
                if rule.needs_triangle:
                    return (
                        f"{function.name} is not finite at a sigma point around {at}; lower alpha, or clamp the state"
                    )
                return f"{function.name} has no finite Jacobian at {at}; start elsewhere, or use the unscented filter"
            if noise is not None:
                mean, root = found.mean, torch.cat([found.root, noise], 1)
    return "a state that is not observed grows without bound, or the numbers are too large to square"
