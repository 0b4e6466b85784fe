"""Stacking: the method of `models.Auto`."""

from dataclasses import dataclass

from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.errors import warn
from dubio.core.holdout import Holdout
from dubio.core.protocols import Belief, Data, Method, Table
from dubio.core.randomness import derive
from dubio.inference.auto.belief import StackedBelief
from dubio.inference.auto.candidates import DEFAULT_EFFORT
from dubio.inference.auto.classification import fit_classifier
from dubio.inference.auto.regression import fit_stack
from dubio.inference.auto.support import Support
from dubio.inference.auto.training import Training, without_copies
from dubio.models.auto import Auto
from dubio.native.clock import working_time

_MOST_EFFORT = 40  # that a budget in seconds is spent on


@dataclass(frozen=True, kw_only=True)
class Stacking(Method, kind="stacking"):
    """Fits the members of `models.Auto`, and weighs them by the log score of their held-out predictions.

    It is stacking (Wolpert 1992) by the log score (Yao, Vehtari, Simpson and Gelman 2018). They mix the members'
    densities; for regression this averages their means and variances, and the weights have a weak prior.
    """


@fits(Stacking, Auto)
def fit_stacking(method: Stacking, model: Auto, data: Data, seed: int, start: Belief | None) -> Belief:
    table = data._table or Table(Holdout(), searched=True)

    def support(y: Tensor) -> Support:
        if model.support is not None:
            return Support.given(model.support, y)
        return Support() if table.searched else Support.inferred(y)

    def at(effort: int) -> tuple[Belief, list[bool]]:
        found = []
        for position, y in enumerate(data.y.split(1, 1)):
            rows = without_copies(data.x, y)
            training = Training.of(data.x[rows], table.at(rows), effort, derive(seed, position))
            if model.classifies:
                belief, _, useless = fit_classifier(training, y[rows])
                return belief, [useless]
            found.append(fit_stack(training, y[rows], support(y)))
        return StackedBelief(tuple(stack for stack, _ in found)), [useless for _, useless in found]

    effort = 1 if model.seconds else model.effort or DEFAULT_EFFORT
    deadline = working_time() + (model.seconds or 0)
    while True:
        began = working_time()
        belief, useless = at(effort)
        # Some of the time does not grow with the effort, so this errs on the safe side.
        now = working_time()
        affordable = min(int(0.9 * effort * (deadline - now) / (now - began)), _MOST_EFFORT)
        if affordable < 1.5 * effort:
            break
        effort = affordable
    for position in (position for position, flag in enumerate(useless) if flag):
        target = "y" if len(useless) == 1 else f"column {position} of y"
        guess = "the frequency of each class" if model.classifies else "its mean"
        warn(f"on held-out rows, Auto predicts {target} no better than {guess} does; x says little or nothing of it")
    return belief
