"""Chooses an observer's order and curvature by the penalised likelihood, and checks it on held-out steps."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dubio.agents.model_based.history import Episodes
from dubio.agents.model_based.prediction_error import Problem
from dubio.agents.model_based.pruning import Estimate
from dubio.agents.model_based.regression import ParticleFunctions
from dubio.agents.model_based.structure import HeldOut, Structure

_HIGHEST_ORDER, _MOST_STATES, _MOST_WEIGHTS, _MOST_ROWS = 4, 18, 250, 1500
_CLEAR = 4.0  # the log likelihood by which a larger model must lead, beyond the price of its weights
_LEAD = 0.05  # in the log of the held-out error: with a smaller lead, a fit to all steps is tried after a local one
_TIE = 0.02  # in the log of the held-out error. A tie goes to the observer, which has far fewer weights


class Fit(NamedTuple):
    problem: Problem
    estimate: Estimate

    @property
    def loss(self) -> float:
        return self.estimate.loss

    def judged(self, held: np.ndarray, reach: int) -> HeldOut:
        found = self.problem.result(self.estimate)
        assert found.observer is not None
        predict = ParticleFunctions(found.observer.dynamics, 1, 0).mean
        return found.judged(predict, self.problem.data, held, reach, self.problem.estimates(self.estimate))


Judged = tuple[HeldOut, Fit]


def _of_order(problem: Problem, start: Estimate, *, shorten: bool) -> list[Fit]:
    """The linear model, and then each more curved one that pays."""
    linear = Fit(problem, problem.pruned(start))
    if not np.isfinite(linear.loss):
        return []
    fits = [linear := Fit(*problem.shortened(linear.estimate)) if shorten else linear]
    for shape in ("quadratic", "cubic"):
        if not (bent := linear.problem.bent(linear.estimate, shape)) or bent[1].free.sum() > _MOST_WEIGHTS:
            break
        if (fit := Fit(bent[0], bent[0].pruned(bent[1]))).loss < fits[-1].loss - _CLEAR:
            fits.append(fit)
        if problem.structure.shape == "linear":  # cubics are tried only where the rival found a curve
            break
    return fits


def _search(rival: Structure, data: Episodes, held: np.ndarray, reach: int, *, shorten: bool) -> list[Judged]:
    """Fits of rising order, until one that is no better follows one that matches the `rival`."""
    found: list[Judged] = []
    training, least = data.usable & ~held, np.inf
    training &= np.cumsum(training) <= _MOST_ROWS
    if not (long := replace(rival, shape="linear").autoregression(data, training)):
        return []
    predict = ParticleFunctions(long, 1, 0).mean
    for order in range(min(rival.history, _HIGHEST_ORDER, _MOST_STATES // int((~data.setpoints).sum()) - 2) + 1):
        problem = Problem(data, rival, order, training)
        fits = _of_order(problem, problem.start(predict), shorten=shorten)
        if fits and fits[-1].loss < least - _CLEAR:
            found, least = found + [(fit.judged(held, reach), fit) for fit in fits], fits[-1].loss
        elif any(_lead(errors, rival) > 0 for errors, _ in found):
            break
    return found


def _lead(errors: HeldOut, rival: Structure) -> float:
    return float(np.nan_to_num(rival.held_out.scores.mean() - errors.scores.mean(), nan=-1)) if rival.held_out else -1.0


def with_observer(
    rival: Structure, data: Episodes, held: np.ndarray, reach: int, *, shorten: bool
) -> tuple[Structure, tuple[np.ndarray, ...] | None]:
    """A structure with an observer, and its estimates of every step; or the `rival`, if that predicts better."""
    found = _search(rival, data, held, reach, shorten=shorten)
    if rival.local and not any(_lead(errors, rival) > _LEAD for errors, _ in found):
        found += _search(replace(rival, local=False), data, held, reach, shorten=shorten)
    if not (found := [pair for pair in found if _lead(pair[0], rival) > -_TIE]):
        return rival, None
    errors, best = max(found, key=lambda pair: _lead(pair[0], rival))
    problem = replace(best.problem, among=data.usable)
    if not np.isfinite((estimate := problem.optimised(best.estimate)).loss):
        return rival, None
    return replace(problem.result(estimate), held_out=errors), problem.estimates(estimate)
