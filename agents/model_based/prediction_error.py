"""Fits an `Observer` by the prediction-error method (Ljung, 1999): the likelihood of its filter's innovations.

An autoregression needs a long history to average a sensor's noise away, and pays for it with many weights and a poor
start to each episode. This needs only the plant's own order and delays. Needless weights are dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from dubio.agents.model_based.autoregression import linear_posterior, row_units
from dubio.agents.model_based.curved_terms import curved_terms
from dubio.agents.model_based.history import Episodes
from dubio.agents.model_based.observer import SENSOR, SHOCK, Observer, filtered
from dubio.agents.model_based.pruning import Estimate
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.structure import Structure

_CUT = 3.0  # in sds, beyond which the loss grows only as a logarithm
_PRICE, _LAG_PRICE = 5.0, 10.0  # in twice the log likelihood: of a weight, and of one among many past actions or curves
_TAIL_PRICE = 3.0  # of each weight, where all from some age on are dropped together
_ITERATIONS, _SETTLED = 25, 0.5  # the second in log likelihood
_DAMPINGS = np.array([1e-9, 1e-6, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0])
_START = np.array([0.7, 0.15, 0.03, 0.5, 0.3])  # each sd of an `Observer`, as a share of the innovations'
_FINEST = 1e-4  # of a column's spread: the least noise that a running filter assumes of its sensor
_CURVE_SDS = 0.25, 0.1  # the prior's, of a power and of a product of two columns, beside the usual change
_PRIOR_SDS, _NUDGE = (3.0, 2.5, 1.0), 1e-6  # of weights, of the logs of sds, and of the resting action


@dataclass(frozen=True, eq=False)
class Problem:
    """Models of one `order`, in scaled units. Curved terms are taken at given `states`, so the filter stays linear.

    A point holds the weights `[F, M]`, the logs of the sds `[5, M]` and the shift `[A]` of the resting action.
    """

    data: Episodes
    structure: Structure
    order: int
    among: np.ndarray
    curved: Any = None
    states: np.ndarray | None = None  # rows, as `data.rows` gives them

    @cached_property
    def _rows(self) -> np.ndarray:
        return self.data.rows(self.structure.history, self.structure.rest)

    @cached_property
    def _order(self) -> np.ndarray:
        """The rows to filter, episode by episode: those that count, and all before them."""
        last = np.full(len(self.among), -1)
        np.maximum.at(last, self.data.firsts[self.among], np.flatnonzero(self.among))
        return self.data.in_order[(np.arange(len(last)) <= last[self.data.firsts])[self.data.in_order]]

    @cached_property
    def _prices(self) -> np.ndarray:
        """`[F M]`, of the weights."""
        prices = np.full(len(self._mapping), _PRICE)
        prices[1 + self._width :] = _LAG_PRICE
        prices[1 + self._places], prices[0] = _PRICE, 0
        return prices.repeat(len(self._moving))

    @cached_property
    def _holds(self) -> np.ndarray:
        return self.data.ordinary | (not self.structure.local)

    @cached_property
    def _units(self) -> Any:
        return row_units(self._rows[self.data.usable & self._holds], self._width)

    @property
    def _width(self) -> int:
        return self.data.states.shape[1] + self.data.actions.shape[1]

    @cached_property
    def _places(self) -> np.ndarray:
        return (self._width * np.arange(self.order + 1)[:, None] + np.flatnonzero(~self.data.setpoints)).ravel()

    @cached_property
    def _moving(self) -> np.ndarray:
        return np.flatnonzero(~self.data.setpoints)

    def _scaled(self, rows: np.ndarray) -> np.ndarray:
        return self._units.to_model(torch.from_numpy(rows)).numpy()

    @cached_property
    def _features(self) -> np.ndarray:
        """`[N, F]`, episode by episode."""
        x = self._scaled(self._rows if self.states is None else self.states)[self._order]
        return np.c_[np.ones(len(x)), self.curved(torch.from_numpy(x)).numpy() if self.curved else x]

    @cached_property
    def _mapping(self) -> np.ndarray:
        """To weights on the features. Past states enter by their differences from the present."""
        mapping, count = np.eye(self._features.shape[1]), len(self._moving)
        mapping[1 + np.tile(self._moving, self.order), 1 + self._places[count:]] = -1
        return mapping

    @cached_property
    def _steps(self) -> tuple[np.ndarray, ...]:
        data, order, scales = self.data, self._order, self._units.scale.numpy()[self._moving]
        before = self._scaled(self._rows)[:, self._moving]
        parts = before, before + data.changes[:, self._moving] / scales, data.previous < 0
        return tuple(np.ascontiguousarray(part[order]) for part in parts)

    @cached_property
    def _counted(self) -> np.ndarray:
        return (self.among & self._holds)[self._order]

    def _parts(self, points: np.ndarray) -> list[np.ndarray]:
        count, features = len(self._moving), len(self._mapping)
        weights, logs, rest = np.split(points, [features * count, (features + 5) * count])
        return [weights.reshape(features, count, *points.shape[1:]), logs.reshape(5, count, *points.shape[1:]), rest]

    def _run(self, points: np.ndarray, own: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`filtered`, for `points` `[P, B]`."""
        (weights, logs, rest), ages = self._parts(points), self.data.ages[self._order]
        weights = np.tensordot(self._mapping, weights, 1)
        slopes, weights[1 + self._places] = weights[1 + self._places].swapaxes(0, 1), 0
        forcing = np.tensordot(self._features, weights, 1)
        for lag in range(1, self.structure.history + 1):
            end = 1 + (lag + 1) * self._width
            forcing[ages < lag] += (weights[end - len(rest) : end] * rest[:, None]).sum(0)
        return filtered(slopes, forcing, np.exp(2 * logs[..., :own].clip(-16, 4)), self._steps)

    def start(self, predict: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        """From a regression on what a long autoregression will `predict`, since one on noisy readings is biased."""
        data, size, count = self.data, len(self.data.setpoints), len(self._moving)
        at = np.flatnonzero(self.among & self._holds)
        rows, scales = self._rows[at], self._units.scale.numpy()[self._moving]
        sds = 1.5 * np.median(np.abs(data.changes[at] - predict(rows))[:, self._moving], 0) / scales + 1e-6
        for _ in range(self.order + 1):
            rows, at = rows[goes_on := data.following[at] >= 0], data.following[at][goes_on]
            rows = np.hstack([rows[:, :size] + predict(rows), data.actions[at], rows[:, : -self._width]])
        read = np.resize(np.arange(self._width) >= size, rows.shape[1])
        read[self._places], read[:size] = True, ~data.setpoints | self.structure.driven
        read = np.r_[True, read & (np.ptp(self._rows, axis=0) > 0)]
        real = data.ages[at] > min(self.structure.history + self.order, np.median(data.ages))
        x = (np.c_[np.ones(len(rows)), self._scaled(rows)] @ self._mapping)[real][:, read]
        weights, y = np.zeros((len(read), count)), predict(rows)[real][:, self._moving] / scales
        weights[read] = np.linalg.solve(x.T @ x + 1e-8 * np.eye(x.shape[1]), x.T @ y)
        others = np.r_[np.log(np.outer(_START, sds)).ravel(), np.zeros(self._width - size)]
        free = np.r_[read.repeat(count), np.ones(len(others), bool)]
        return Estimate(np.r_[weights.ravel(), others], free, np.r_[0 * weights.ravel(), others])

    def _precisions(self, estimate: Estimate) -> np.ndarray:
        weights, logs, rest = self._parts(sds := np.empty(len(estimate.point)))
        weights[:], logs[:], rest[:] = _PRIOR_SDS
        if self.curved:
            monomials, moves = self.curved.monomials.numpy(), self._steps[1] - self._steps[0]
            shares = np.where(monomials[:, 0] == monomials[:, 1], *_CURVE_SDS)
            weights[-len(shares) :] = np.outer(shares, moves[self._counted].std(0))
        return sds**-2

    @np.errstate(all="ignore")
    def _losses(self, points: np.ndarray, estimate: Estimate) -> np.ndarray:
        errors, variances, _ = self._run(points, points.shape[1])
        squares = np.square(errors[self._counted]) / (variances := variances[self._counted])
        robust = np.minimum(squares, _CUT**2) + _CUT**2 * np.log(np.maximum(squares / _CUT**2, 1))
        prior = self._precisions(estimate) @ np.square(points - estimate.centre[:, None])
        return np.nan_to_num(((robust + np.log(variances)).sum((0, 1)) + prior) / 2, nan=np.inf)

    @np.errstate(all="ignore")
    def _expansion(self, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
        """The loss's gradient and Fisher's information, in what is free. Only some of that moves the filter's gains."""
        weights, logs, _ = self._parts(moves := np.zeros(len(estimate.point), bool))
        weights[1 + self._places], logs[:] = True, True
        free = np.flatnonzero(estimate.free)
        lanes, own = np.argsort(~moves[free], kind="stable"), int(moves[free].sum())
        points = estimate.point[:, None].repeat(1 + len(free), 1)
        points[free[lanes], 1 + np.arange(len(free))] += _NUDGE
        errors, variances = (part[self._counted].reshape(-1, part.shape[2]) for part in self._run(points, 1 + own)[:2])
        z = errors[:, 0] / (sds := np.sqrt(variances[:, 0]))
        trust = np.minimum(1, _CUT / np.abs(z))
        shifts = (errors[:, 1:] - errors[:, :1]) * (trust / sds / _NUDGE)[:, None]
        widenings = (variances[:, 1:] / variances[:, :1] - 1) / _NUDGE
        gradient, information = (trust * z) @ shifts, shifts.T @ shifts
        gradient[:own] += (1 - np.square(trust * z)) @ widenings / 2
        information[:own, :own] += widenings.T @ widenings / 2
        back, precisions = np.argsort(lanes), self._precisions(estimate)[free]
        gradient = gradient[back] + precisions * (estimate.point - estimate.centre)[free]
        return gradient, information[np.ix_(back, back)] + np.diag(precisions)

    def optimised(self, estimate: Estimate) -> Estimate:
        """By Fisher scoring, which tries several of Marquardt's dampings at once."""
        free, weights = estimate.free, self._parts(estimate.point)[0].size
        for _ in range(_ITERATIONS):
            gradient, information = self._expansion(estimate)
            if not np.isfinite(information).all():
                return estimate._replace(loss=np.inf)
            sizes = np.sqrt(information.diagonal())
            values, vectors = np.linalg.eigh(information / sizes / sizes[:, None])
            values, vectors = values.clip(1e-14), vectors / sizes[:, None]
            steps = vectors @ ((gradient @ vectors)[:, None] / (values[:, None] + _DAMPINGS))
            points = estimate.point[:, None].repeat(len(_DAMPINGS) + 4, 1)
            points[free, 1:] -= np.c_[steps, steps[:, :1] * [0.5, 0.2, 2.0]]
            losses = self._losses(points, estimate)
            loss, covariance = losses.min() + self._prices @ free[:weights] / 2, vectors / values @ vectors.T
            estimate = estimate._replace(point=points[:, losses.argmin()], loss=loss, covariance=covariance)
            if not losses[0] - losses.min() > _SETTLED:
                break
        return estimate

    def pruned(self, estimate: Estimate) -> Estimate:
        """Optimised, without the oldest actions and then the single weights that are not worth their price."""
        estimate = self.optimised(estimate)
        first = (1 + self._width * (self.order + 1)) * len(self._moving)
        oldest = partial(Estimate.without_last, first=first, end=len(self._prices), price=_TAIL_PRICE)
        weakest = partial(Estimate.without_weakest, prices=self._prices)
        for drop in ([] if self.curved else [oldest] * 2) + [weakest] * 2:
            if np.isfinite(estimate.loss) and (fewer := drop(estimate)).free.sum() < estimate.free.sum():
                estimate = min(estimate, self.optimised(fewer), key=lambda each: each.loss)
        return estimate

    def shortened(self, estimate: Estimate) -> tuple["Problem", Estimate]:
        """With no more history than a linear `estimate` reads."""
        count = len(self._moving)
        last = np.flatnonzero(self._parts(estimate.free)[0].any(1))[-1]
        history = max(1, self.order, int(last - 1) // self._width)
        surplus = slice((1 + (history + 1) * self._width) * count, len(self._mapping) * count)
        point, free, centre = (np.delete(part, surplus) for part in estimate[:3])
        shorter = estimate._replace(point=point, free=free, centre=centre)
        return replace(self, structure=replace(self.structure, history=history)), shorter

    def bent(self, estimate: Estimate, shape: str) -> tuple["Problem", Estimate] | None:
        """A linear `estimate` with the curved terms of a `shape` to learn as well, if that suits the plant."""
        size, count, rows = len(self.data.setpoints), len(self._moving), self.estimates(estimate)[0]
        core = np.flatnonzero(np.r_[~self.data.setpoints, np.ptp(self.data.actions, axis=0) > 0])
        x = self._scaled(rows)[self.data.usable & self._holds]
        if (curved := curved_terms(shape, x, core, self._width, size, self._units, speeds=self.order > 0)) is None:
            return None
        end, more = len(self._mapping) * count, (len(curved.monomials) + len(curved.centres)) * count
        point, free, centre = (np.insert(part, [end] * more, 0) for part in estimate[:3])
        free[end : end + more] = True
        free[((1 + core[:, None]) * count + np.arange(count)).ravel()] = True
        problem = replace(self, structure=replace(self.structure, shape=shape), curved=curved, states=rows)
        return problem, Estimate(point, free, centre)

    def _rest(self, estimate: Estimate) -> np.ndarray:
        scales = self._units.scale.numpy()[len(self.data.setpoints) : self._width]
        return self.structure.rest + scales * self._parts(estimate.point)[2]

    def estimates(self, estimate: Estimate) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What the filter holds at each step: its row, the disturbance, and the state once the step has been seen."""
        data, count, (shift, scale) = (
            self.data,
            len(self._moving),
            (self._units.shift.numpy(), self._units.scale.numpy()),
        )
        whole = replace(self, among=np.ones(len(self.among), bool))
        found = whole._run(estimate.point[:, None], 1)[2][np.argsort(data.in_order)]
        rows = data.rows(self.structure.history, self._rest(estimate))
        disturbances, following = 0 * data.states, data.states + data.changes
        rows[:, self._places] = found[:, 0, :-count] * scale[self._places] + shift[self._places]
        disturbances[:, self._moving] = found[:, 0, -count:] * scale[self._moving]
        following[:, self._moving] = found[:, 1, :count] * scale[self._moving] + shift[self._moving]
        return rows, disturbances, following

    def result(self, estimate: Estimate) -> Structure:
        (weights, logs, _), count = self._parts(estimate.point), len(self._moving)
        scales, places = self._units.scale.numpy()[self._moving], np.flatnonzero(estimate.free)
        variances, laws = np.exp(2 * logs.clip(-16, 4)), []
        variances[SENSOR] = variances[SENSOR].clip(_FINEST**2)
        for m in range(count):
            own = (places < weights.size) & (places % count == m)
            values, vectors = np.linalg.eigh(estimate.covariance[np.ix_(own, own)])
            root = self._mapping[:, places[own] // count] @ vectors * np.sqrt(values.clip(0))
            laws.append((self._mapping @ weights[:, m], root, variances[SHOCK, m]))
        span = torch.stack(torch.from_numpy(self.data.changes).aminmax(dim=0))
        posterior, moves = linear_posterior(laws, self._units, scales, self.curved), ~self.data.setpoints
        dynamics = Regression(posterior, torch.from_numpy(moves), span.new_zeros(len(moves)), span, autoregressive=True)
        observer = Observer(dynamics, self.order, variances * scales**2)
        shape = self.structure.shape if self.curved else "linear"
        return replace(self.structure, rest=self._rest(estimate), observer=observer, shape=shape)
