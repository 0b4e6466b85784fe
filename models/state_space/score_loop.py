"""The Kalman log likelihood and its exact gradient, as one native routine.

A diffuse start is handled by the augmented filter of de Jong (1991): each diffuse state adds a mean, whose errors say
what the readings know of it. A finite prior that is vague enough to lose digits is handled in the same way.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from dubio.models.state_space.score_steps import SlottedArrays, Tape, Workspace, backward, copy_rows, forward
from dubio.native.jit import inner

_TAPE_ENTRIES = 2**18  # a longer series is filtered again, a block at a time, on the way back
_VAGUE = 1e7  # the ratio of a prior's variance to that of one step


def kalman_score(
    result: Any,
    packed: Any,
    readings: Any,
    steps: int,
    states: int,
    sensors: int,
    varying: int,
    moving: int,
    sensing: int,
) -> None:
    """`result` is the log likelihood, its derivatives in `packed`, and those in the `readings` `[steps, sensors]`.
    Its last entry is the worst ratio by which a variance was cancelled, which says how many digits may be lost.

    `packed` holds the initial mean, the initial covariance, a flag for each diffuse state, and the `SlottedArrays`,
    of which those in the bits of `varying` have a slot for each step. Only the leading `moving` rows and columns of the
    transition get derivatives, and the observation matrix only if `sensing` is 1. A negative `moving` asks for none.
    """
    head = states * (states + 2)
    size = head + _end(6, steps, states, sensors, varying)
    values, out = carray(packed, size), carray(result, 2 + size + steps * sensors)
    for i in range(len(out)):
        out[i] = 0.0
    model = _views(values[head:], carray(readings, steps * sensors), steps, states, sensors, varying)
    score = _views(out[1 + head :], out[1 + size : -1], steps, states, sensors, varying)
    if _has_negative(model.transition_cov) or _has_negative(model.observation_cov):
        out[0] = math.nan
        return

    prior, kept = values[states:head].reshape((states + 1, states)), np.empty((2, states))
    extra, top = _split_prior(model, prior, kept), (states + 3) // 4 * 4
    width, across = top + (extra + 4) // 4 * 4, (2 * sensors + 3) // 4 * 4
    length = min(steps, 1 + _TAPE_ENTRIES // (width * (sensors + max(moving, 0) + sensing * states) + sensors * across))
    blocks = (steps + length - 1) // length
    tape = Tape(
        np.empty((length * sensors, width + across)),
        np.empty(length * sensors),
        np.empty((length * max(moving, 0), width)),
        np.empty((length * sensing * states, width)),
    )
    work = Workspace(
        np.empty((2, states * states), np.int64),
        np.empty(states * states),
        np.zeros((states, width)),
        np.zeros((states, top)),
        np.empty(sensors, np.int64),
        np.zeros(sensors),
        out[-1:],
        np.zeros((sensors + 1, width + across)),
    )
    moments, adjoint = np.zeros((states, width)), np.zeros((states, width))
    checkpoints, sums = np.zeros((blocks * states, width)), np.zeros((1 + extra, width - top))
    column = top
    for i in range(states):
        for j in range(states):
            checkpoints[i, j] = prior[i, j] if i != j else kept[0, i]
        checkpoints[i, top] = values[i]
        if kept[1, i] > 0:
            column += 1
            checkpoints[i, column] = 1.0
    if extra:
        copy_rows(checkpoints, 0, moments, 0, states)
        for block in range(blocks):
            forward(model, moments, block * length, min(steps, (block + 1) * length), tape, work, sums)
        out[0] = _integrate_start(sums, kept[1], checkpoints, top)
        for c in range(1, 1 + extra):
            out[-1] = max(out[-1], sums[0, c] / sums[c, c] if sums[c, c] > 0 else math.inf)
    copy_rows(checkpoints, 0, moments, 0, states)
    for block in range(blocks):
        copy_rows(moments, 0, checkpoints, block * states, states)
        out[0] += forward(model, moments, block * length, min(steps, (block + 1) * length), tape, work, sums[:0])
    if moving < 0 or not math.isfinite(out[0]):
        return
    for block in range(blocks - 1, -1, -1):
        start, stop = block * length, min(steps, (block + 1) * length)
        if block < blocks - 1:
            copy_rows(checkpoints, block * states, moments, 0, states)
            forward(model, moments, start, stop, tape, work, sums[:0])
        backward(model, score, adjoint, start, stop, tape, work)
    for i in range(states):
        out[1 + i] = (checkpoints[i, top] - values[i]) / kept[1, i] if kept[1, i] > 0 else adjoint[i, top]
        for j in range(states):
            slope = 0.0 if prior[states, i] or prior[states, j] else adjoint[i, j]
            if kept[1, i] > 0 and kept[1, j] > 0:  # the adjoint is too small here to have kept its digits
                moment = (checkpoints[i, top] - values[i]) * (checkpoints[j, top] - values[j])
                for k in range(top + 1, width):
                    moment += checkpoints[i, k] * checkpoints[j, k]
                slope = 0.5 * (moment / kept[1, i] - (i == j)) / kept[1, j]
            out[1 + states * (1 + i) + j] = slope


@inner
def _end(arrays: int, steps: int, n: int, m: int, varying: int) -> int:
    """How many numbers the first so many of the slotted `arrays` hold."""
    sizes, end = (n * n, n * n, n, m * n, m * m, m), 0
    for k in range(arrays):
        end += sizes[k] * (max(steps - (k < 3), 1) if varying >> k & 1 else 1)
    return end


@inner
def _views(flat: Any, y: Any, steps: int, n: int, m: int, varying: int) -> SlottedArrays:
    a, b, c = _end(1, steps, n, m, varying), _end(2, steps, n, m, varying), _end(3, steps, n, m, varying)
    d, e, f = _end(4, steps, n, m, varying), _end(5, steps, n, m, varying), _end(6, steps, n, m, varying)
    return SlottedArrays(
        flat[:a].reshape((a // (n * n), n, n)),
        flat[a:b].reshape(((b - a) // (n * n), n, n)),
        flat[b:c].reshape(((c - b) // n, n)),
        flat[c:d].reshape(((d - c) // (m * n), m, n)),
        flat[d:e].reshape(((e - d) // (m * m), m, m)),
        flat[e:f].reshape(((f - e) // m, m)),
        y.reshape((steps, m)),
    )


@inner
def _has_negative(covariances: Any) -> bool:
    found = False
    for slot in range(len(covariances)):
        for i in range(covariances.shape[1]):
            found |= not covariances[slot, i, i] >= 0
    return found


@inner
def _split_prior(model: SlottedArrays, prior: Any, kept: Any) -> int:
    """Write the part of each prior variance that is filtered, and the rest. Returns how many states have a rest.

    The result does not depend on the split. Leaving a diffuse state the variance of about one step keeps the first
    readings' variances above zero.
    """
    (sensors, states), noise, vague = model.observation.shape[1:], model.transition_cov, False
    fallback = 0.0
    for i in range(states):
        kept[0, i], fallback = math.inf, max(fallback, noise[0, i, i])
    for a in range(sensors):
        signal = model.observation_cov[0, a, a]
        for i in range(states):
            signal += model.observation[0, a, i] ** 2 * noise[0, i, i]
        for i in range(states):
            if model.observation[0, a, i] != 0:
                kept[0, i] = min(kept[0, i], (signal or fallback or 1.0) / model.observation[0, a, i] ** 2)
    for i in range(states):
        vague |= prior[i, i] > _VAGUE * kept[0, i]
    extra = 0
    for i in range(states):
        alone = True
        for j in range(states):
            alone &= j == i or prior[i, j] == 0
        unit = kept[0, i] if kept[0, i] < math.inf else noise[0, i, i]
        if prior[states, i] or (vague and alone and prior[i, i] > 2 * unit):
            kept[0, i], kept[1, i], extra = unit, math.inf if prior[states, i] else prior[i, i] - unit, extra + 1
        else:
            kept[0, i], kept[1, i] = prior[i, i] if prior[i, i] >= 0 else math.nan, 0.0
    return extra


@inner
def _integrate_start(sums: Any, variances: Any, start: Any, top: int) -> float:
    """Sum out the vague part of the start. Returns what that adds to the log likelihood.

    The first mean moves to its estimate, and the others become a root of that estimate's covariance. With those, the
    filter's adjoint is the gradient of the log determinant too.
    """
    states, size, gained, column = len(variances), len(sums), 0.0, 0
    for i in range(states):
        if variances[i] > 0:
            column += 1
            sums[column, column] += 1 / variances[i]
            sums[0, column] = sums[column, column]
            gained -= 0.5 * math.log(variances[i]) if variances[i] < math.inf else 0.0
    for c in range(1, size):
        pivot = sums[c, c]
        scale = 1 / math.sqrt(pivot) if pivot > 1e-12 * sums[0, c] else 0.0  # no reading tells of this direction
        gained += math.log(scale) if scale else 0.0
        for i in range(states):
            start[i, top + c] *= scale
        for k in range(c + 1, size):
            sums[k, 0] -= sums[c, k] * scale * scale * sums[c, 0]
            for j in range(c + 1, size):
                sums[k, j] -= sums[c, k] * scale * scale * sums[c, j]
            for i in range(states):
                start[i, top + k] -= sums[c, k] * scale * start[i, top + c]
        sums[c, 0] *= scale
    for i in range(states):
        shift = 0.0
        for c in range(1, size):
            shift -= sums[c, 0] * start[i, top + c]
        start[i, top] += shift
        gained -= 0.5 * shift * shift / variances[i] if variances[i] > 0 else 0.0
    return gained
