"""A reward as engineers write one: a few penalties on errors and efforts, found among many by forward selection.

A network rounds off the peak of a reward and puts it a little aside, which a controller turns into steady error.
"""

from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from dubio.core.records import Record
from dubio.native.jit import dot, native_in_place

_MOST_TERMS, _MOST_ROWS, _FEW_COLUMNS = 7, 1500, 10
_EVIDENCE, _SHARE = 16.0, 0.04  # twice the log likelihood that a term must add, in all and for each row
_WELL = 5.0  # times that, for a penalty that levels off: it can fit noise, and it gives a plan many valleys
_EXACT = 1e-7  # the share of the variance below which nothing is left to explain
_STARTS = ((2.0, 0.3), (1.0, 0.02), (-1.0, 0.5))  # powers and widths: a square, an absolute value, and a well
_CONVEX, _WELLS, _WIDTHS = (1.0, 4.0), (-4.0, 0.99), (1e-5, 10.0)
_SHARPEST = 0.002  # the least width that a planner meets, in the error's spread


def _penalty(squares: Any, power: Any, width: Any) -> Any:
    """The loss of Barron (2019), up to a factor. It is half the square at power 2, and the absolute value at 1."""
    return ((squares + width**2) ** (power / 2) - width**power) / power


@native_in_place
def _rewards(
    z: Any, slopes: Any, directions: Any, centres: Any, weights: Any, powers: Any, widths: Any, out: Any
) -> None:
    """`Costs`, but for its constants."""
    for row in range(len(z)):
        total = dot(z[row], slopes)
        for t in range(len(weights)):
            one, two = dot(z[row], directions[t, 0]) - centres[t, 0], dot(z[row], directions[t, 1]) - centres[t, 1]
            base, power = one * one + two * two + widths[t] * widths[t], powers[t]
            total -= weights[t] / power * (base if power == 2 else np.sqrt(base) if power == 1 else base ** (power / 2))
        out[row] = total


@dataclass(frozen=True, eq=False)
class Costs(Record, kind="costs"):
    """`constant + z @ slopes - sum(weights * penalty(|directions @ z - centres|))`, where z is the next state and then
    the start of a row. Each of the T terms has two directions, of which the second may be zero.
    """

    constant: float
    slopes: np.ndarray  # [Z]
    directions: np.ndarray  # [T, 2, Z]
    centres: np.ndarray  # [T, 2]
    weights: np.ndarray
    powers: np.ndarray
    widths: np.ndarray

    @property
    def is_convex(self) -> bool:
        """Nearly enough that a linear plant leaves a plan only one valley."""
        return bool((self.powers >= 1).all() and (self.weights > 0).all())

    def __call__(self, z: Any) -> Any:
        """`[..., Z]` to `[...]`, for arrays or tensors."""
        if isinstance(z, np.ndarray):
            found = np.empty(z.shape[:-1])
            shapes = self.weights, self.powers, self.widths
            rows = np.ascontiguousarray(z).reshape(found.size, -1)
            _rewards(rows, self.slopes, self.directions, self.centres, *shapes, found.reshape(-1))
            return found + self.constant + self.widths**self.powers / self.powers @ self.weights
        if not z.requires_grad:
            return torch.from_numpy(self(z.numpy()))
        parts = self.slopes, self.directions, self.centres, self.weights, self.powers, self.widths
        slopes, directions, centres, weights, powers, widths = map(torch.from_numpy, parts)
        squares = (torch.einsum("...z,tmz->...tm", z, directions) - centres).square().sum(-1)
        return self.constant + z @ slopes - _penalty(squares, powers, widths) @ weights

    def expansion(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient `[H, Z]` of the cost, and the curvature of a parabola that lies above it, as in IRLS."""
        flat = self.directions.reshape(-1, z.shape[1])
        errors = (z @ flat.T).reshape(len(z), -1, 2) - self.centres
        stiffness = self.weights * (np.square(errors).sum(2) + self.widths**2) ** (self.powers / 2 - 1)
        gradient = (stiffness[..., None] * errors).reshape(len(z), -1) @ flat - self.slopes
        return gradient, flat.T * (stiffness * np.maximum(self.powers - 1, 1)).repeat(2, 1)[:, None] @ flat


class _Term(NamedTuple):
    """A penalty, or with no `power` a slope. `free` lists the entries of its first direction that may be tuned."""

    directions: np.ndarray  # [2, Z + 1]: the last entry is minus the centre
    power: float | None
    width: float = 1.0
    free: tuple[int, ...] = ()

    @property
    def is_well(self) -> bool:
        return self.power is not None and self.power < 1

    def column(self, z: np.ndarray) -> np.ndarray:
        errors = self.directions @ z.T
        return errors[0] if self.power is None else -_penalty(errors[0] ** 2 + errors[1] ** 2, self.power, self.width)


def _candidates(z: np.ndarray, rewards: np.ndarray, setpoints: np.ndarray, actions: int) -> list[_Term]:
    """Penalties on a column, on its distance from a level or from another column, and on the length of a pair."""
    size, eye = len(setpoints), np.eye(z.shape[1])
    varies, best = np.ptp(z, axis=0) > 0, z[rewards >= np.quantile(rewards, 0.9)]
    moving, held = np.flatnonzero(~setpoints), size + np.flatnonzero(setpoints)
    efforts = 2 * size + np.arange(actions)
    singles = [i for i in (*moving, *(size + moving), *efforts) if varies[i]]
    pairs = [(i, j) for i in (*moving, *(size + moving)) for j in held] + [(i, size + i) for i in moving]
    pairs += [(i, i + size + actions) for i in efforts if varies[i + size + actions]]
    if len(moving) <= _FEW_COLUMNS:
        pairs += [(i + shift, j + shift) for i, j in combinations(moving, 2) for shift in (0, size)]
    errors: list[tuple[Any, Any, tuple[int, ...]]] = [(eye[i], 0, ()) for i in singles]
    errors += [(eye[i] - eye[j], 0, ()) for i, j in pairs]
    errors += [(eye[i], eye[i + 1], ()) for i in singles if i + 1 in singles]
    for i in singles:
        levels = np.median(best[:, i]), *np.quantile(z[:, i], (0.1, 0.5, 0.9))
        errors += [(eye[i] - level * eye[-1], 0, (-1,)) for level in levels]
        for j in held[np.ptp(best[:, held], axis=0) > 0] if i < size else ():  # a setpoint in other units
            slope = np.cov(best[:, i], best[:, j])[0, 1] / best[:, j].var(ddof=1)
            errors.append((eye[i] - slope * eye[j] - (best[:, i] - slope * best[:, j]).mean() * eye[-1], 0, (j, -1)))
    terms = [_Term(np.stack([eye[i], 0 * eye[i]]) / z[:, i].std(), None) for i in singles]
    for one, two, free in errors:
        directions = np.stack([one, two + 0 * one])
        if (spread := np.sqrt((z @ directions.T).var(0).sum())) > 0:
            terms += [_Term(directions / spread, power, width, free) for power, width in _STARTS]
    return terms


class _Fit:
    """Weighted least squares, where rows near the best reward count most: that is where a controller will be."""

    def __init__(self, z: np.ndarray, rewards: np.ndarray) -> None:
        self.z, self.emphasis = z, emphasis(rewards)
        self.target = rewards * self.emphasis

    def design(self, terms: list[_Term]) -> np.ndarray:
        return np.stack([self.z[:, -1], *(term.column(self.z) for term in terms)], 1) * self.emphasis[:, None]

    def solved(self, terms: list[_Term]) -> tuple[np.ndarray, float]:
        design = self.design(terms)
        weights = np.linalg.lstsq(design / (norms := np.linalg.norm(design, axis=0)), self.target)[0] / norms
        return weights, float(np.square(self.target - design @ weights).sum()) + 1e-300

    def tuned(self, terms: list[_Term]) -> list[_Term]:
        """Powers, widths and free entries, by variable projection with Kaufman's (1975) Jacobian."""
        owners = [t for t, term in enumerate(terms) if term.power is not None for _ in range(2 + len(term.free))]
        if not owners:
            return terms
        curved, spreads = [terms[t] for t in sorted(set(owners))], np.append(self.z[:, :-1].std(0), 1.0)
        start = np.concatenate([[term.power, np.log(term.width), *[0.0] * len(term.free)] for term in curved])
        ranges: list[Any] = []
        for term in curved:
            ranges += [_WELLS if term.is_well else _CONVEX, np.log(_WIDTHS), *[(-np.inf, np.inf)] * len(term.free)]
        limits = np.array(ranges)

        def moved(values: np.ndarray, t: int) -> _Term:
            if (term := terms[t]).power is None:
                return term
            (power, width, *steps), directions = values[np.equal(owners, t)], term.directions.copy()
            for entry, step in zip(term.free, steps, strict=True):
                directions[0, entry] += step / spreads[entry]
                directions[0, -1] -= step / spreads[entry] * self.z[:, entry].mean() * (entry != -1)
            return _Term(directions, power or 1e-6, np.exp(width), term.free)

        def residuals(values: np.ndarray) -> np.ndarray:
            basis = np.linalg.qr(self.design([moved(values, t) for t in range(len(terms))]))[0]
            return (basis @ (basis.T @ self.target) - self.target) / unit

        def jacobian(values: np.ndarray) -> np.ndarray:
            basis, triangle = np.linalg.qr(design := self.design([moved(values, t) for t in range(len(terms))]))
            weights = np.linalg.lstsq(triangle, basis.T @ self.target, rcond=0)[0]
            nudged = (
                moved(values + step, t).column(self.z)
                for step, t in zip(1e-6 * np.eye(len(owners)), owners, strict=True)
            )
            slopes = (np.stack(list(nudged), 1) * self.emphasis[:, None] - design[:, 1:][:, owners]) / 1e-6
            slopes *= weights[1:][owners] / unit
            return slopes - basis @ (basis.T @ slopes)

        unit = self.solved(terms)[1] ** 0.5
        found = least_squares(residuals, start.clip(*limits.T), jacobian, limits.T, ftol=3e-3, max_nfev=14).x
        return [moved(found, t) for t in range(len(terms))]

    def gain(self, before: list[_Term], after: list[_Term]) -> float:
        """Twice the gain in log likelihood. A penalty that has become a prize, without bound, gains nothing."""
        weights, loss = self.solved(after)
        if any(weight < 0 and term.power is not None for weight, term in zip(weights[1:], after, strict=True)):
            return -np.inf
        floor = _EXACT * self.solved([])[1]
        return len(self.z) * np.log((self.solved(before)[1] + floor) / (loss + floor))


def emphasis(rewards: np.ndarray) -> np.ndarray:
    gaps = (np.quantile(rewards, 0.98) - rewards).clip(0)
    return 1 / (gaps + (gaps.mean() / 2 or rewards.std() or 1.0))


def fit_costs(z: np.ndarray, rewards: np.ndarray, setpoints: np.ndarray, actions: int) -> Costs:
    """From `z` `[N, Z]`: the next state, the state, the action, and the state and action before those."""
    every = slice(None, None, len(z) // _MOST_ROWS + 1)
    z, rewards = np.hstack([z, np.ones((len(z), 1))])[every], rewards[every]
    fit, candidates = _Fit(z, rewards), _candidates(z, rewards, setpoints, actions)
    columns = fit.design(candidates)[:, 1:]
    terms: list[_Term] = []
    signless, sizes = np.array([term.power is None for term in candidates]), np.square(columns).sum(0)
    least = max(_EVIDENCE, _SHARE * len(z))
    prices = least * np.array([(_WELL if term.is_well else 1) + len(term.free) / 2 for term in candidates])
    for _ in range(_MOST_TERMS if candidates else 0):
        basis = np.linalg.qr(fit.design(terms))[0]
        novel, left = columns - basis @ (basis.T @ columns), fit.target - basis @ (basis.T @ fit.target)
        matches = left @ novel / np.sqrt((np.square(novel).sum(0) + 1e-12 * sizes) * (left @ left) + 1e-300)
        promises = -len(z) * np.log1p(1e-9 - np.where(signless, matches, matches.clip(0)) ** 2) - prices
        best = np.argsort(-promises)[: 3 if len(terms) < 2 else 1]
        tried = [fit.tuned([*terms, candidates[choice]]) for choice in best]
        gains = np.array([fit.gain(terms, each) for each in tried]) - prices[best]
        if gains.max() < 0:
            break
        terms = tried[int(np.argmax(gains))]
        for term in terms[:-1]:  # an early choice may have stood in for a later one
            if fit.gain(terms, rest := [other for other in terms if other is not term]) > -least:
                terms = rest
    for t, power in product(range(len(terms)), (1.0, 2.0)):  # a round power is likelier, and extrapolates better
        rounded = [*terms[:t], terms[t]._replace(power=power), *terms[t + 1 :]]
        terms = rounded if terms[t].power is not None and fit.gain(terms, rounded) > -least / 2 else terms
    (constant, *weights), pairs = fit.solved(terms)[0], list(enumerate(terms))
    line = sum((weights[t] * term.directions[0] for t, term in pairs if term.power is None), np.zeros(z.shape[1]))
    curved = [(weights[t], term) for t, term in pairs if term.power is not None]
    directions = np.array([term.directions for _, term in curved]).reshape(-1, 2, z.shape[1])
    shapes = (
        np.array([(weight, term.power, max(term.width, _SHARPEST)) for weight, term in curved]).reshape(-1, 3).T.copy()
    )
    return Costs(float(constant), line[:-1].copy(), directions[..., :-1].copy(), -directions[..., -1].copy(), *shapes)
