"""The square-root Kalman filter's steps, in array form (Morf and Kailath, 1975). No covariance is subtracted from.

The state is `mean + z @ root`: each row of `root` is the effect of one independent noise source `z[j]`. Sources are
standard normal, except that those from row `proper` on have a flat prior, which is what a diffuse start means. Each
step only rotates the sources, so the covariance `root.T @ root` cannot lose its definiteness. Readings are taken one
at a time (Koopman and Durbin, 2000).

Columns from `top` on, if there are any, describe the previous step's sources as though they were further states. They
undergo the same rotations, and so record all that a smoother needs.
"""

import math
from typing import Any

from dubio.native.jit import inlined, inner
from dubio.native.quads import dot, load, quad, store, total

NEGLIGIBLE = 1e-290  # squares below this are about to underflow
_CANCELLED = 1e-11  # a sum this far below its terms is taken to be exactly zero


@inner
def unless_cancelled(value: float, size: float) -> float:
    return value if abs(value) > _CANCELLED * size else 0.0


@inner
def careful_dot(left: Any, right: Any, length: int) -> float:
    """For deciding what has been determined, which rounding error must not do."""
    value, size = 0.0, 0.0
    for i in range(length):
        value += left[i] * right[i]
        size += abs(left[i] * right[i])
    return unless_cancelled(value, size)


@inner
def predict(root: Any, proper: int, transition: Any, noise: Any, identity: Any, dropped: Any, scratch: Any) -> None:
    """`P = F S F' + Q`. `transition` is F', `noise` is an upper root of Q, and `identity` has ones at `[j, top + j]`.

    Householder reflections fold the moved sources into those of the noise. What is left in `dropped` no longer
    touches the state.
    """
    (sources, width), (states, top) = root.shape, transition.shape
    for j in range(sources):
        for k in range(0, top, 4):
            moved = quad(0.0)
            for i in range(states):
                moved = moved + quad(root[j, i]) * load(transition, i, k)
            store(dropped, j, k, moved)
        for k in range(top, width, 4):
            store(dropped, j, k, load(identity, j, k))
    for j in range(proper, sources):
        for i in range(states):
            dropped[j, i] = careful_dot(root[j], transition[:, i], states)
        for k in range(0, width, 4):
            store(root, j, k, load(dropped, j, k))
            store(dropped, j, k, quad(0.0))
    for j in range(proper):
        for k in range(0, width, 4):
            store(root, j, k, load(noise, j, k) if j < states and k < top else quad(0.0))
    for i in range(states):
        squares = 0.0
        for j in range(proper):
            scratch[j] = dropped[j, i]
            squares += scratch[j] * scratch[j]
        if squares < NEGLIGIBLE:
            continue
        norm = math.sqrt(squares + noise[i, i] ** 2)
        pivot, shrink = quad(noise[i, i] + norm), quad(1 / (norm * (noise[i, i] + norm)))
        for k in range(i - i % 4, width, 4):
            along = pivot * load(root, i, k)
            for j in range(proper):
                along = along + quad(scratch[j]) * load(dropped, j, k)
            along = along * shrink
            store(root, i, k, along * pivot - load(root, i, k))
            for j in range(proper):
                store(dropped, j, k, load(dropped, j, k) - along * quad(scratch[j]))


@inner
def update(root: Any, proper: int, sensors: Any, sensor: int, noise: float, gains: Any) -> float:
    """Condition on one reading by Givens rotations. Writes its gain, and returns its predictive variance."""
    width, top = root.shape[1], sensors.shape[1]
    for k in range(0, width, 4):
        store(gains, sensor, k, quad(0.0))
    variance, sd, inverse, rounding = noise, math.sqrt(noise), 0.0, NEGLIGIBLE
    # A perfect sensor would take the rounding error in a known combination of states for something to learn from.
    for j in range(proper if noise == 0 else 0):
        for k in range(0, top, 4):
            terms = load(root, j, k) * load(sensors, sensor, k)
            rounding += 1e-24 * total(terms * terms)
    for j in range(proper - 1, -1, -1):
        effect = dot(root, j, sensors, sensor, top)
        if effect * effect < rounding:
            continue
        variance += effect * effect
        before, sd = sd, math.sqrt(variance)
        inverse = 1 / sd
        cosine, sine = quad(before * inverse), quad(effect * inverse)
        for k in range(0, width, 4):
            gain, source = load(gains, sensor, k), load(root, j, k)
            store(gains, sensor, k, cosine * gain + sine * source)
            store(root, j, k, cosine * source - sine * gain)
    if noise == 0:
        # It also leaves states that it determines with no variance at all, not with rounding error.
        for i in range(top):
            for j in range(proper):
                root[j, i] = root[j, i] if abs(root[j, i]) > 1e-14 * abs(gains[sensor, i]) else 0.0
    for k in range(0, width, 4):
        store(gains, sensor, k, load(gains, sensor, k) * quad(inverse))
    return variance


@inner
def diffuse_update(root: Any, proper: int, sensors: Any, sensor: int, noise: float, gains: Any) -> float:
    """Spend a reading on determining a flat source, whose row then holds the reading's noise.

    Returns that source's effect on the reading. If no flat source has one, it returns 0 and conditions on nothing.
    """
    (sources, width), top = root.shape, sensors.shape[1]
    effect = careful_dot(root[proper], sensors[sensor], top)
    for j in range(proper + 1, sources):
        other = careful_dot(root[j], sensors[sensor], top)
        if other * other < NEGLIGIBLE:
            continue
        both = math.hypot(effect, other)
        cosine, sine, effect = effect / both, other / both, both
        for i in range(width):
            first, second = root[proper, i], root[j, i]
            root[proper, i] = cosine * first + sine * second
            root[j, i] = unless_cancelled(cosine * second - sine * first, abs(sine * first))
    if effect * effect < NEGLIGIBLE:
        return 0.0
    for i in range(width):
        gains[sensor, i] = root[proper, i] / effect
        root[proper, i] = math.sqrt(noise) * gains[sensor, i]
    for j in range(proper):
        share = dot(root, j, sensors, sensor, top)
        for i in range(width):
            root[j, i] = unless_cancelled(root[j, i] - share * gains[sensor, i], 1e-4 * abs(root[j, i]))
    return effect


@inner
def decorrelate(observation: Any, covariance: Any, seen: Any, count: int, sensors: Any, ldl: Any) -> None:
    """Make the sensors in `seen[:count]` independent, by `R = L D L'`. `ldl` gets L, with D on its diagonal."""
    for a in range(count):
        for i in range(observation.shape[1]):
            sensors[a, i] = observation[seen[a], i]
        variance = covariance[seen[a], seen[a]]
        for b in range(a):
            shared = covariance[seen[a], seen[b]]
            for c in range(b):
                shared -= ldl[a, c] * ldl[b, c] * ldl[c, c]
            ldl[a, b] = shared / ldl[b, b] if ldl[b, b] > 0 else 0.0
            variance -= ldl[a, b] * shared
            for i in range(observation.shape[1]):
                sensors[a, i] = unless_cancelled(sensors[a, i] - ldl[a, b] * sensors[b, i], 1e-4 * abs(sensors[a, i]))
        ldl[a, a] = variance if variance > 1e-14 * covariance[seen[a], seen[a]] else 0.0


@inner
def unchanged(now: Any, before: Any, columns: int) -> bool:
    """Whether two matrices differ by no more than rounding, column by column."""
    for i in range(columns):
        size, change = 0.0, 0.0
        for j in range(len(now)):
            size += now[j, i] ** 2
            change += (now[j, i] - before[j, i]) ** 2
        if not change <= 2e-30 * size:
            return False
    return True


@inlined
def copy_rows(source: Any, start: int, target: Any) -> None:
    """`target[:] = source[:, start : start + width]`."""
    for j in range(len(target)):
        for k in range(0, target.shape[1], 4):
            store(target, j, k, load(source, j, start + k))


@inner
def cross(left: Any, right: Any, rows: int, start: int, result: Any, add: bool) -> None:
    """`left.T @ right`, over the first `rows` and the columns from `start` on, written or added to `result`."""
    for i in range(len(result)):
        for k in range(0, result.shape[1], 4):
            running = load(result, i, k) if add else quad(0.0)
            for j in range(rows):
                running = running + quad(left[j, start + i]) * load(right, j, start + k)
            store(result, i, k, running)


@inner
def write_symmetric(source: Any, target: Any) -> None:
    for i in range(len(target)):
        for j in range(i + 1):
            target[i, j] = target[j, i] = source[i, j]
