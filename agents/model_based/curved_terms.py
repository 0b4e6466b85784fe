"""The features of an autoregression, in torch and as a native loop."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.agents.model_based.ilqr import Course, advance, steer
from dubio.core.posterior import Posterior
from dubio.core.randomness import torch_stream
from dubio.core.records import Record
from dubio.core.scaling import Units
from dubio.native.jit import inner, native_in_place

_MOST_MONOMIALS, _CENTRES, _FEW_COLUMNS = 130, 48, 6
_BLOCK = 64  # rows that go through the native loop together


@dataclass(frozen=True, eq=False)
class CurvedTerms(Record, kind="curved_terms"):
    """The scaled columns, then products and bumps of C mixtures of them. Those stop at the `edges` of the data, so that
    the model is linear beyond.
    """

    units: Units  # of all the features
    mixtures: Tensor  # [C, I]
    edges: Tensor  # [2, C]
    monomials: Tensor  # [M, 3]: positions among the mixtures, where C stands for 1
    centres: Tensor  # [K, C]
    sharpness: Tensor  # [K]

    def __call__(self, x: Tensor) -> Tensor:
        core = (x @ self.mixtures.T).clamp(*self.edges)
        products = torch.nn.functional.pad(core, (0, 1), value=1.0)[..., self.monomials].prod(-1)
        distances = (core[..., None, :] - self.centres).square().sum(-1)
        return torch.cat([x, products, (1 + self.sharpness * distances) ** -2], -1)

    def to_raw(self, weights: Tensor) -> Tensor:
        return weights


def curved_terms(
    shape: str, x: np.ndarray, core: np.ndarray, width: int, size: int, units: Units, *, speeds: bool
) -> Any:
    """None where there would be too many. `x` `[N, I]` is scaled, and `core` lists the columns that matter now."""
    eye = np.eye(x.shape[1])
    mixtures, moving = eye[core], core[core < size]
    if speeds and len(core) + len(moving) <= _FEW_COLUMNS:  # a hidden velocity may act nonlinearly too
        changes = eye[moving] - eye[moving + width]
        mixtures = np.vstack([mixtures, changes / np.maximum((x @ changes.T).std(0), 1e-12)[:, None]])
    values, count = x @ mixtures.T, len(mixtures)
    terms = [(*term, count) for term in combinations_with_replacement(range(count), 2)]
    terms += list(combinations_with_replacement(range(count), 3)) if shape == "cubic" and count < 10 else []
    if not 0 < len(terms) <= _MOST_MONOMIALS or (shape == "cubic" and count >= 10):
        return None
    centres, sharpness = values[:0], np.zeros(0)
    if shape == "radial":  # half of them cover the data, and half go where the data are dense
        chosen = list(np.linspace(0, len(x) - 1, _CENTRES // 2).astype(int))
        nearest = np.square(values[:, None] - values[chosen]).sum(2).min(1)
        for _ in range(_CENTRES // 2):
            chosen.append(int(nearest.argmax()))
            nearest = np.minimum(nearest, np.square(values - values[chosen[-1]]).sum(1))
        centres = values[chosen]
        sharpness = 0.25 / (np.sort(np.square(centres[:, None] - centres).sum(2), 1)[:, 5] + 0.05)
    extra = Units.identity(len(terms) + len(centres))
    every = Units(torch.cat([units.shift, extra.shift]), torch.cat([units.scale, extra.scale]))
    arrays = mixtures, np.stack([values.min(0), values.max(0)]), np.array(terms), centres, sharpness
    return CurvedTerms(every, *(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))


class _Terms(NamedTuple):
    """`CurvedTerms` as arrays, after the inputs' shift and one over their scale `[2, I]`."""

    inputs: np.ndarray
    mixtures: np.ndarray = np.zeros((0, 0))
    edges: np.ndarray = np.zeros((2, 0))
    monomials: np.ndarray = np.zeros((0, 3), np.int64)
    centres: np.ndarray = np.zeros((0, 0))
    sharpness: np.ndarray = np.zeros(0)


class NativeAutoregression:
    """The `count` functions that `Posterior.draw` gives for a `seed`, or with none the mean, for each of S `particles`.

    The posterior covers the targets that `vary`, and the others are zero.
    """

    def __init__(self, posterior: Posterior, vary: np.ndarray, count: int, particles: int, seed: int | None) -> None:
        parts = posterior._beliefs()
        curved, units, features = parts[0][0].basis, parts[0][1].x, parts[0][0].law.mean.shape[1]
        arrays = [getattr(curved, name).contiguous().numpy() for name in _Terms._fields[1:]] if curved else []
        self._terms = _Terms(torch.stack([units.shift, 1 / units.scale]).numpy(), *arrays)
        self._weights, self._sds = np.zeros((particles, len(vary), features)), np.zeros(len(vary))
        for position, (target, (belief, scaling)) in enumerate(zip(np.flatnonzero(vary), parts, strict=True)):
            law, scale = belief.law, float(scaling.y.scale)
            drawn = law.mean if seed is None else law.sample(count, torch_stream(seed, "draw", position))[0][:, 0]
            self._weights[:, target], self._sds[target] = scale * drawn.numpy(), scale * float(belief.noise) ** 0.5
        self._work = np.ones((features + len(self._terms.mixtures) + 1, _BLOCK))

    def _results(self, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        values, sds = np.empty((2, *shape, len(self._sds)))
        sds[:] = self._sds
        return values, sds

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, sds = self._results(*x.shape[:2])
        _apply(self._terms, self._weights, x, values, self._work)
        return values, sds

    def follow(self, course: Course, x: np.ndarray) -> None:
        """As `ilqr.follow`, in one native loop."""
        _follow(self._terms, self._weights, course, x, *self._results(*x.shape[1:3]), self._work)


@native_in_place
def _follow(terms: Any, weights: Any, course: Any, x: Any, changes: Any, sds: Any, work: Any) -> None:
    for t in range(len(course.plans)):
        steer(x[t], course.plans[t], course.rows[t], course.gains[t], course.bounds, course.rates[t], sds.shape[2])
        _apply(terms, weights, x[t], changes, work)
        advance(x[t], changes, sds, course.shocks[t], course.box, sds.shape[2] + course.plans.shape[2], x[t + 1])


@native_in_place
def _apply(terms: Any, weights: Any, x: Any, values: Any, work: Any) -> None:
    """Each of S draws `weights` `[S, L, 1 + P]` at its own rows `x` `[S, N, I or more]`, into `values` `[S, N, L]`."""
    inputs, features = terms.inputs.shape[1], weights.shape[2] - 1
    core, total = work[features:-1], work[-1]  # the core's last row stays 1
    for s in range(len(x)):
        for first in range(0, x.shape[1], _BLOCK):
            count = min(_BLOCK, x.shape[1] - first)
            for i in range(inputs):
                shift, factor = terms.inputs[0, i], terms.inputs[1, i]
                for b in range(count):
                    work[i, b] = (x[s, first + b, i] - shift) * factor
            for c in range(len(terms.mixtures)):
                _combine(terms.mixtures[c], 0.0, work, core[c], count)
                for b in range(count):
                    core[c, b] = min(max(core[c, b], terms.edges[0, c]), terms.edges[1, c])
            for m in range(len(terms.monomials)):
                one, two, three = core[terms.monomials[m, 0]], core[terms.monomials[m, 1]], core[terms.monomials[m, 2]]
                for b in range(count):
                    work[inputs + m, b] = one[b] * two[b] * three[b]
            for k in range(len(terms.centres)):
                bump, sharpness = work[inputs + len(terms.monomials) + k], terms.sharpness[k]
                for b in range(count):
                    bump[b] = 1.0
                for c in range(len(terms.mixtures)):
                    centre = terms.centres[k, c]
                    for b in range(count):
                        bump[b] += sharpness * (core[c, b] - centre) * (core[c, b] - centre)
                for b in range(count):
                    bump[b] = 1 / (bump[b] * bump[b])
            for output in range(values.shape[2]):
                _combine(weights[s, output, 1:], weights[s, output, 0], work, total, count)
                for b in range(count):
                    values[s, first + b, output] = total[b]


@inner
def _combine(weights: Any, constant: float, rows: Any, total: Any, count: int) -> None:
    for b in range(count):
        total[b] = constant
    for i in range(len(weights)):
        weight = weights[i]
        if weight != 0:
            for b in range(count):
                total[b] += weight * rows[i, b]
