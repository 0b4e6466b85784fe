"""The Kalman filter's native loop over a chunk of steps. `square_root.py` explains the representation."""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.inference.state_space.square_root import (
    careful_dot,
    copy_rows,
    cross,
    decorrelate,
    diffuse_update,
    predict,
    unchanged,
    update,
    write_symmetric,
)
from dubio.native.jit import inner, native_in_place
from dubio.native.quads import dot, load, quad, store

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class KalmanChunk(NamedTuple):
    """The model over T steps. Slot t leads into step t, and a constant array has one slot. N+ is N padded."""

    transition: np.ndarray  # [T, N, N+], transposed
    noise: np.ndarray  # [T, N, N+], an upper root of the transition's covariance
    drift: np.ndarray  # [T, N+]
    observation: np.ndarray  # [T, M, N+]
    covariance: np.ndarray  # [T, M, M]
    correlated: bool
    y: np.ndarray  # [T, M], less the offset


class FilterOutputs(NamedTuple):
    """Arrays to fill. An empty one is not wanted."""

    mean: np.ndarray = np.empty((0, 0))  # [T, N]
    covariance: np.ndarray = np.empty((0, 0, 0))  # [T, N, N]
    residuals: np.ndarray = np.empty((0, 0))  # [T, M], which starts as NaN
    gain: np.ndarray = np.empty((0, 0, 0))  # [T, N, M], which starts as zeros


class SmootherTape(NamedTuple):
    """The J sources before step t are `shifts[t] + z @ roots[s][:, N+:] + u @ dropped[s]`, with `s = slots[t]`.

    There z is the sources after the step, and u is standard normal whatever is observed later.
    """

    slots: np.ndarray  # [T]; steps in a steady state share one
    shifts: np.ndarray  # [T, J+]
    roots: np.ndarray  # [T, J, N+ + J+]
    dropped: np.ndarray  # [T, J, J+]


class _FilterWorkspace(NamedTuple):
    identity: np.ndarray
    dropped: np.ndarray
    before: np.ndarray
    scratch: np.ndarray
    moved: np.ndarray
    covariance: np.ndarray
    seen: np.ndarray
    sensors: np.ndarray
    ldl: np.ndarray
    gains: np.ndarray
    inverse_sds: np.ndarray  # 0 for a reading that a flat source absorbs, and infinite for one that is certain
    readings: np.ndarray


def forward(
    chunk: KalmanChunk, mean: np.ndarray, root: np.ndarray, proper: int, outputs: FilterOutputs, tape: SmootherTape
) -> tuple[int, int, float, bool]:
    """Advance `mean` `[1, W]` and `root` `[J, W]` in place.

    Returns the steps done, the proper sources, the log likelihood, and whether the next step is impossible. It also
    stops once the rows that the flat sources needed have become zero, so that the caller can drop them.
    """
    (sources, width), (states, top), sensors = root.shape, chunk.transition.shape[1:], chunk.y.shape[1]
    work = _FilterWorkspace(
        identity=np.eye(sources, width, top),
        dropped=np.zeros((sources, width)),
        before=np.zeros((sources, top)),
        scratch=np.zeros(sources),
        moved=np.zeros((1, width)),
        covariance=np.zeros((states, top)),
        seen=np.zeros(sensors, np.int64),
        sensors=np.zeros((sensors, top)),
        ldl=np.zeros((sensors, sensors)),
        gains=np.zeros((sensors, width)),
        inverse_sds=np.zeros(sensors),
        readings=np.zeros(sensors),
    )
    return _filter_steps(chunk, mean, root, proper, outputs, tape, work)


@native_in_place
def _filter_steps(
    chunk: KalmanChunk,
    mean: Any,
    root: Any,
    proper: int,
    outputs: FilterOutputs,
    tape: SmootherTape,
    work: _FilterWorkspace,
) -> tuple[int, int, float, bool]:
    (sources, width), (states, top) = root.shape, chunk.transition.shape[1:]
    same_sensors = len(chunk.observation) == len(chunk.covariance) == 1
    constant = same_sensors and len(chunk.transition) == len(chunk.noise) == 1
    y, seen, sensors = chunk.y, work.seen, work.sensors
    ldl, gains, readings = work.ldl, work.gains, work.readings
    count, slot, steady, normaliser, log_likelihood = -1, -1, False, 0.0, 0.0
    for t in range(len(y)):
        transition, last = chunk.transition[min(t, len(chunk.transition) - 1)], states < sources == proper
        earlier, count, alike = count, 0, True
        for sensor in range(y.shape[1]):
            if not math.isnan(y[t, sensor]):
                alike &= seen[count] == sensor
                seen[count] = sensor
                count += 1
        alike &= count == earlier

        if not (alike and same_sensors):
            observation = chunk.observation[min(t, len(chunk.observation) - 1)]
            covariance = chunk.covariance[min(t, len(chunk.covariance) - 1)]
            if chunk.correlated:
                decorrelate(observation, covariance, seen, count, sensors, ldl)
            else:
                for a in range(count):
                    ldl[a, a] = covariance[seen[a], seen[a]]
                    for k in range(0, top, 4):
                        store(sensors, a, k, load(observation, seen[a], k))

        # Covariances do not depend on the readings, so once they repeat, only the mean needs work.
        if not (steady and alike):
            copy_rows(root, 0, work.before)
            noise = chunk.noise[min(t, len(chunk.noise) - 1)]
            predict(root, proper, transition, noise, work.identity, work.dropped, work.scratch)
            normaliser, steady = 0.0, constant and proper == sources
            for a in range(count):
                effect = diffuse_update(root, proper, sensors, a, ldl[a, a], gains) if proper < sources else 0.0
                if effect != 0:
                    proper, work.inverse_sds[a] = proper + 1, 0.0
                    normaliser += _HALF_LOG_TAU + math.log(abs(effect))
                else:
                    variance = update(root, proper, sensors, a, ldl[a, a], gains)
                    work.inverse_sds[a] = 1 / math.sqrt(variance)
                    normaliser += _HALF_LOG_TAU + 0.5 * math.log(variance) if variance > 0 else 0.0
            steady = steady and unchanged(root, work.before, states)
            if len(outputs.covariance):
                _covariance(root, proper, work.covariance)
            if len(tape.slots):
                slot += 1
                copy_rows(root, 0, tape.roots[slot])
                copy_rows(work.dropped, top, tape.dropped[slot])

        for k in range(0, top, 4):
            moved = load(chunk.drift, min(t, len(chunk.drift) - 1), k)
            for i in range(states):
                moved = moved + quad(mean[0, i]) * load(transition, i, k)
            store(work.moved, 0, k, moved)
        copy_rows(work.moved, 0, mean)
        log_likelihood -= normaliser
        for a in range(count):
            reading = y[t, seen[a]]
            for b in range(a if chunk.correlated else 0):
                reading -= ldl[a, b] * readings[b]
            readings[a], error = reading, reading - dot(sensors, a, mean, 0, top)
            if work.inverse_sds[a] == math.inf:
                size = abs(y[t, seen[a]])
                for i in range(states):
                    size += abs(sensors[a, i] * mean[0, i])
                if abs(error) > 1e-8 * size:
                    return t, proper, log_likelihood, True
            elif work.inverse_sds[a] > 0:
                log_likelihood -= 0.5 * (error * work.inverse_sds[a]) ** 2
                if len(outputs.residuals):
                    outputs.residuals[t, seen[a]] = error * work.inverse_sds[a]
            for k in range(0, width, 4):
                store(mean, 0, k, load(mean, 0, k) + quad(error) * load(gains, a, k))

        for i in range(states if len(outputs.mean) else 0):
            outputs.mean[t, i] = mean[0, i]
        if len(outputs.covariance):
            write_symmetric(work.covariance, outputs.covariance[t])
        if len(outputs.gain):
            _joint_gain(work, outputs.gain[t])
        if len(tape.slots):
            tape.slots[t] = slot
            for k in range(top, width, 4):
                store(tape.shifts, t, k - top, load(mean, 0, k))
        if last:
            return t + 1, proper, log_likelihood, False
    return len(y), proper, log_likelihood, False


@inner
def _covariance(root: Any, proper: int, result: Any) -> None:
    cross(root, root, proper, 0, result, False)
    for i in range(len(result) if proper < len(root) else 0):
        for j in range(i + 1):
            flat = careful_dot(root[proper:, i], root[proper:, j], len(root) - proper)
            if flat != 0:
                result[i, j] = math.inf * flat


@inner
def _joint_gain(work: _FilterWorkspace, result: Any) -> None:
    """K for all the sensors at once: column b is where the updates take a zero mean if only sensor b reads 1."""
    states, sensors = result.shape
    for b in range(sensors):
        for a in range(sensors):
            error = 1.0 if a == b else 0.0
            for c in range(a):
                error -= work.ldl[a, c] * work.readings[c]
            work.readings[a] = error
            for i in range(states):
                error -= work.sensors[a, i] * result[i, b]
            for i in range(states):
                result[i, b] += work.gains[a, i] * error
