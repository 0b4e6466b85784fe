"""The Kalman filter's steps in covariance form, and their adjoints, for the gradient of the likelihood.

The moments are one matrix `[P | X]`: the covariance, padded to `top` columns, and then one or more means. Only the
first mean sees the data and the drift. The adjoint `[dP | dX]` holds the r and (r r' - N) / 2 of the disturbance
smoother (Koopman and Shephard, 1992). Zeros in the transition cost nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.native.jit import inlined, inner
from dubio.native.quads import load, quad, store, total

_LOG_TAU = math.log(math.tau)
_DECAYED = 1e-100  # what has decayed this far is set to zero, because subnormal numbers are slow


class SlottedArrays(NamedTuple):
    """A model's arrays, or the derivatives in them. Each has one slot, or one for each step."""

    transition: np.ndarray
    transition_cov: np.ndarray
    drift: np.ndarray
    observation: np.ndarray
    observation_cov: np.ndarray
    observation_offset: np.ndarray
    y: np.ndarray


class Tape(NamedTuple):
    """What the adjoint needs of a block of steps, each of which has a fixed number of rows in every array."""

    rows: np.ndarray  # for each reading [H P | H X - y | F | I], after elimination by F = L D L'
    inverses: np.ndarray  # of D; 0 for a reading that is certain
    filtered: np.ndarray  # the leading rows of the moments before the move, for the transition's gradient
    predicted: np.ndarray  # the moments after it, if the observation matrix needs a gradient


class Workspace(NamedTuple):
    places: np.ndarray  # [2, N²]: the rows and the columns of the transition's entries that are not zero
    entries: np.ndarray
    moved: np.ndarray
    turned: np.ndarray
    seen: np.ndarray
    largest: np.ndarray  # each sensor's predictive variance so far
    shrinkage: np.ndarray  # [1]: the most that such a variance has fallen, as a ratio
    bars: np.ndarray  # a row for each reading, and a spare one


@inlined
def _add(target: Any, i: int, weight: float, source: Any, j: int, width: int) -> None:
    for k in range(0, width, 4):
        store(target, i, k, load(target, i, k) + quad(weight) * load(source, j, k))


@inlined
def _dot(left: Any, i: int, right: Any, j: int, start: int, stop: int) -> float:
    running = quad(0.0)
    for k in range(start, stop, 4):
        running = running + load(left, i, k) * load(right, j, k)
    return total(running)


@inlined
def _clear(target: Any, first: int, rows: int) -> None:
    for i in range(first, first + rows):
        for k in range(0, target.shape[1], 4):
            store(target, i, k, quad(0.0))


@inlined
def copy_rows(source: Any, first: int, target: Any, place: int, rows: int) -> None:
    for i in range(rows):
        for k in range(0, source.shape[1], 4):
            store(target, place + i, k, load(source, first + i, k))


@inlined
def _nonzeros(transition: Any, slot: int, work: Workspace) -> int:
    count = 0
    for j in range(transition.shape[2]):
        for i in range(transition.shape[1]):
            if transition[slot, i, j] != 0:
                work.places[0, count], work.places[1, count], work.entries[count] = i, j, transition[slot, i, j]
                count += 1
    return count


@inlined
def _move(moments: Any, count: int, back: int, work: Workspace) -> None:
    """`[F P F' | F X]`, or with F' for F if `back` is 1. It leaves `P F'` in `work.turned`."""
    (states, width), top, places = moments.shape, work.turned.shape[1], work.places
    _clear(work.moved, 0, states)
    for n in range(count):
        _add(work.moved, places[back, n], work.entries[n], moments, places[1 - back, n], width)
    for i in range(states):
        for j in range(states):
            work.turned[j, i] = work.moved[i, j]
        for k in range(0, width, 4):
            store(moments, i, k, quad(0.0) if k < top else load(work.moved, i, k))
    for n in range(count):
        _add(moments, places[back, n], work.entries[n], work.turned, places[1 - back, n], top)


@inlined
def _present(y: Any, t: int, seen: Any) -> int:
    count = 0
    for sensor in range(y.shape[1]):
        if not math.isnan(y[t, sensor]):
            seen[count] = sensor
            count += 1
    return count


@inner
def forward(model: SlottedArrays, moments: Any, start: int, stop: int, tape: Tape, work: Workspace, sums: Any) -> float:
    """Filter these steps, and return their log likelihood. `sums` gains the products of the means' whitened errors."""
    (states, width), top, sensors = moments.shape, work.turned.shape[1], model.y.shape[1]
    rows, seen, length = tape.rows, work.seen, len(tape.inverses) // sensors
    moving, sensing = len(tape.filtered) // length, len(tape.predicted) // length
    entries, log_likelihood = -1, 0.0
    for t in range(start, stop):
        if t > 0:
            if entries < 0 or len(model.transition) > 1:
                entries = _nonzeros(model.transition, min(t, len(model.transition)) - 1, work)
            copy_rows(moments, 0, tape.filtered, (t - start) * moving, moving)
            _move(moments, entries, 0, work)
            noise, drift = min(t, len(model.transition_cov)) - 1, min(t, len(model.drift)) - 1
            for i in range(states):
                moments[i, top] += model.drift[drift, i]
                for j in range(i + 1):
                    moments[i, j] = moments[j, i] = moments[i, j] + model.transition_cov[noise, i, j]
                for k in range(0 if t % 32 else width):
                    moments[i, k] = 0.0 if abs(moments[i, k]) < _DECAYED else moments[i, k]
        copy_rows(moments, 0, tape.predicted, (t - start) * sensing, sensing)

        count, base = _present(model.y, t, seen), (t - start) * sensors
        slot, noise = min(t, len(model.observation) - 1), min(t, len(model.observation_cov) - 1)
        _clear(rows, base, count)
        for a in range(count):
            for i in range(states):
                if model.observation[slot, seen[a], i] != 0:
                    _add(rows, base + a, model.observation[slot, seen[a], i], moments, i, width)
            offset = model.observation_offset[min(t, len(model.observation_offset) - 1), seen[a]]
            rows[base + a, top] -= model.y[t, seen[a]] - offset
            for b in range(a, count):
                covariance = model.observation_cov[noise, seen[a], seen[b]]
                for i in range(states):
                    covariance += rows[base + a, i] * model.observation[slot, seen[b], i]
                rows[base + a, width + b] = covariance
            rows[base + a, width + sensors + a] = 1.0
            work.largest[seen[a]] = max(work.largest[seen[a]], rows[base + a, width + a])
        for a in range(count):
            variance, error = rows[base + a, width + a], rows[base + a, top]
            work.shrinkage[0] = max(work.shrinkage[0], work.largest[seen[a]] / abs(variance))
            if model.observation_cov[noise, seen[a], seen[a]] == 0 and abs(variance) <= 1e-14 * work.largest[seen[a]]:
                if abs(error) > 1e-8 * (abs(model.y[t, seen[a]]) + math.sqrt(work.largest[seen[a]])):
                    return -math.inf
                tape.inverses[base + a] = 0.0
                continue
            tape.inverses[base + a] = inverse = 1 / variance
            log_likelihood -= 0.5 * (_LOG_TAU + math.log(variance) + error * error * inverse)
            for b in range(a + 1, count):
                _add(rows, base + b, -inverse * rows[base + a, width + b], rows, base + a, rows.shape[1])
            for i in range(states):
                _add(moments, i, -inverse * rows[base + a, i], rows, base + a, width)
            for c in range(len(sums)):
                weight = inverse * rows[base + a, top + c]
                for k in range(0, width - top, 4):
                    store(sums, c, k, load(sums, c, k) + quad(weight) * load(rows, base + a, top + k))
    return log_likelihood


@inner
def backward(
    model: SlottedArrays, score: SlottedArrays, adjoint: Any, start: int, stop: int, tape: Tape, work: Workspace
) -> None:
    """Take the `adjoint` of the moments back through the steps on the tape, and add their derivatives to `score`."""
    (states, width), top = adjoint.shape, work.turned.shape[1]
    moving, entries = len(tape.filtered) * model.y.shape[1] // len(tape.inverses), -1
    for t in range(stop - 1, start - 1, -1):
        _undo_update(model, score, adjoint, t, t - start, tape, work)
        noise, drift = max(min(t, len(model.transition_cov)) - 1, 0), min(t, len(model.drift)) - 1
        for i in range(states):
            for j in range(i + 1):
                adjoint[i, j] = adjoint[j, i] = 0.5 * (adjoint[i, j] + adjoint[j, i])
        if t == 0:
            return
        for i in range(states):
            score.drift[drift, i] += adjoint[i, top]
            for j in range(states):
                score.transition_cov[noise, i, j] += adjoint[i, j]
            for k in range(0 if t % 32 else width):
                adjoint[i, k] = 0.0 if abs(adjoint[i, k]) < _DECAYED else adjoint[i, k]
        slot, base = min(t, len(model.transition)) - 1, (t - start) * moving
        if entries < 0 or len(model.transition) > 1:
            entries = _nonzeros(model.transition, slot, work)
        for i in range(moving):
            for j in range(moving):
                score.transition[slot, i, j] += _dot(adjoint, i, tape.filtered, base + j, top, width)
        _move(adjoint, entries, 1, work)
        for i in range(moving):
            for j in range(moving):
                score.transition[slot, i, j] += 2 * _dot(work.turned, i, tape.filtered, base + j, 0, top)


@inlined
def _undo_update(
    model: SlottedArrays, score: SlottedArrays, adjoint: Any, t: int, place: int, tape: Tape, work: Workspace
) -> None:
    (states, width), top, sensors = adjoint.shape, work.turned.shape[1], model.y.shape[1]
    rows, seen, bars, base = tape.rows, work.seen, work.bars, place * sensors
    count, slot, noise = _present(model.y, t, seen), min(t, len(model.observation) - 1), len(model.observation_cov) - 1
    # Back substitution turns the rows into [K' | U | . | F^-1], where U = F^-1 (H X - y).
    for a in range(count - 1, -1, -1):
        for b in range(a + 1, count):
            bars[0, b] = rows[base + a, width + b]
        for b in range(a + 1, count):
            _add(rows, base + a, -bars[0, b], rows, base + b, rows.shape[1])
        for k in range(0, rows.shape[1], 4):
            store(rows, base + a, k, load(rows, base + a, k) * quad(tape.inverses[base + a]))
    _clear(bars, 0, count)
    for a in range(count):
        for i in range(states):
            _add(bars, a, rows[base + a, i], adjoint, i, width)
    for a in range(count):  # the adjoint of F, which is that of the readings' covariance
        for b in range(count):
            spread = _dot(rows, base + a, rows, base + b, top, width) - rows[base + a, width + sensors + b]
            spread += _dot(bars, a, rows, base + b, top, width) + _dot(bars, b, rows, base + a, top, width)
            bars[a, width + b] = 0.5 * spread + _dot(bars, a, rows, base + b, 0, top)
            score.observation_cov[min(t, noise), seen[a], seen[b]] += bars[a, width + b]
    for a in range(count):  # that of H [P | X]
        for i in range(states):
            bars[sensors, i] = 0.0
            for b in range(count):
                bars[sensors, i] += bars[a, width + b] * model.observation[slot, seen[b], i]
            bars[a, i] = bars[sensors, i] - 2 * bars[a, i] - _dot(rows, base + a, adjoint, i, top, width)
        for k in range(top, width, 4):
            store(bars, a, k, quad(0.0) - load(bars, a, k) - load(rows, base + a, k))
        score.y[t, seen[a]] = -bars[a, top]
        score.observation_offset[min(t, len(model.observation_offset) - 1), seen[a]] += bars[a, top]
        for i in range(states if len(tape.predicted) else 0):
            own = _dot(bars, a, tape.predicted, place * states + i, 0, width)
            score.observation[slot, seen[a], i] += own + _dot(bars, sensors, tape.predicted, place * states + i, 0, top)
    for a in range(count):
        for i in range(states):
            if model.observation[slot, seen[a], i] != 0:
                _add(adjoint, i, model.observation[slot, seen[a], i], bars, a, width)
