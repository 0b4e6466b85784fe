"""What a running episode makes of each reading: the state, a disturbance, and whether to believe it at all."""

import numpy as np
import torch

from dubio.agents.model_based.differences import jacobians
from dubio.agents.model_based.experience import WILD
from dubio.agents.model_based.history import Memory, kalman_gains
from dubio.agents.model_based.known import margins_of
from dubio.agents.model_based.observer import GATE, Observer
from dubio.agents.model_based.simulator import WorldSimulator
from dubio.agents.model_based.structure import Structure

_RATES = np.array([[0.25], [0.05]])  # of the moving averages of the innovations, which show a new load
_ALARMS = 3.8 * np.sqrt(_RATES / (2 - _RATES))  # in the innovations' sd
_CLIP, _CALMING = 3.0, 0.7  # the most sds that a reading adds to those; how fast the memory of a surprise fades
_UNSETTLED = 3.0  # how much further off an autoregression may be while its history is made up
_OUTAGE = 10  # steps for which readings that are far beyond all those of training are passed over
_SETTLING = 10  # steps ahead, after which an observer's gain is taken to stay
_EXACT = 1e-3  # of a column's spread: the least noise that is assumed
_PATIENCE, _STEADY_GAIN = 8, 0.1  # with no history: the steps that a load must have lasted, and the least gain
_HASTE = 3  # those steps, while a limit is broken


def remembered(simulator: WorldSimulator, memory: Memory | None, state: np.ndarray, *, loads: bool = False) -> Memory:
    """The memory once `state` has been seen. A model with no history estimates a disturbance only if it seeks `loads`.

    A reading far from its prediction is passed over. If the next is far off too, both are believed.
    """
    structure, size = simulator.world.structure, simulator.size
    if memory is None or structure is None:
        rest = structure.rest if structure else np.zeros(simulator.width - size)
        return Memory.at(state, simulator.world.history, rest)
    if not structure.history:
        plain = memory.observed(state, simulator.width)
        return _with_steady_load(simulator, structure, memory, plain) if loads else plain
    if structure.observer and memory.covariance is None:
        memory = memory._replace(covariance=structure.observer.initial_covariance())
    innovation, sds, covariance = _innovation(simulator, structure, memory, state)
    low, high = simulator.world.seen.numpy()
    gate = (
        GATE
        * np.maximum(sds, memory.surprise)
        * (1 if structure.observer or _is_real(memory, structure) else _UNSETTLED)
    )
    wild = np.abs(innovation) > WILD * np.maximum(high - low, structure.spread)
    far = wild | (np.abs(innovation) > gate)
    if (upset := far & (memory.withheld != 0) & ~(wild & (memory.run < _OUTAGE))).any():
        row = memory.row.copy()
        row[:size] += memory.withheld
        if memory.age == 1:  # then it was the episode's first reading that was off
            row.reshape(-1, simulator.width)[1:, np.flatnonzero(upset)] = row[:size][upset]
        memory = memory._replace(row=row, surprise=np.maximum(memory.surprise, np.abs(memory.withheld)))
        innovation, sds, covariance = _innovation(simulator, structure, memory, state)
        far[:] = False
    withheld, innovation = innovation * far, innovation * ~far
    biases = memory.biases + _RATES * ((innovation / sds).clip(-_CLIP, _CLIP) - memory.biases)
    biases *= bool(structure.observer or _is_real(memory, structure))
    alarms = np.abs(biases) > _ALARMS
    after = memory.observed(state - withheld, simulator.width)._replace(
        withheld=withheld,
        run=(memory.run + 1) * bool(withheld.any()),
        biases=biases * ~alarms.any(0),
        surprise=np.maximum(_CALMING * memory.surprise, np.abs(innovation) * (np.abs(innovation) > _CLIP * sds) / 2),
    )
    if structure.observer:
        unforeseen = np.maximum(np.square(innovation) - np.square(GATE * sds), np.square(memory.withheld * upset))
        unforeseen += np.square(alarms * biases * _RATES * sds).sum(0)
        return _corrected(structure.observer, simulator.width, after, covariance, innovation, unforeseen)
    # The gain that training chose is the least. An alarm adds to the disturbance's variance, in units of the noise's.
    doubt = memory.doubt + np.square(alarms * biases).sum(0)
    usual = [kalman_gains(each, structure.history).take(memory.age, mode="clip") for each in structure.drifts.tolist()]
    gain = np.maximum(usual, doubt / (doubt + 1))
    return after._replace(disturbance=memory.disturbance + gain * innovation, doubt=doubt / (doubt + 1))


def _is_real(memory: Memory, structure: Structure) -> bool:
    return memory.age >= structure.history


def _noise(simulator: WorldSimulator, structure: Structure, row: np.ndarray) -> np.ndarray:
    """The sd `[D]` of a reading around its prediction, without an observer."""
    if structure.held_out and not (structure.history and structure.shape):
        sds = structure.held_out.noise
    elif simulator.known:
        sds = np.zeros(simulator.size)
    else:
        sds = simulator.steps.evaluate(np.tile(row, (simulator.particles, 1, 1)))[1][:, 0, : simulator.size].mean(0)
    return np.maximum(sds, _EXACT * structure.spread)


def _transition(simulator: WorldSimulator, structure: Structure, row: np.ndarray) -> np.ndarray:
    """The Jacobian of an observer's next state."""
    assert structure.observer is not None
    places, steps = structure.observer.places(simulator.width), np.zeros(len(row))
    steps[places] = 1e-4 * structure.spread[places % simulator.width]
    slopes = jacobians(simulator.steps.mean, row[None], steps)[0]
    return structure.observer.transition(slopes[np.ix_(structure.observer.columns, places)])


def _innovation(
    simulator: WorldSimulator, structure: Structure, memory: Memory, state: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What was missed of `state`, its sd, and an observer's predicted covariance."""
    size, observer = simulator.size, structure.observer
    predicted = memory.row[:size] + (simulator.known or simulator.steps).mean(memory.row[None])[0, :size]
    innovation = np.nan_to_num(state - predicted - memory.disturbance) * ~structure.setpoints
    if observer is None or memory.covariance is None:
        return innovation, _noise(simulator, structure, memory.row), np.zeros(0)
    covariance, sds = (
        observer.predicted(memory.covariance, _transition(simulator, structure, memory.row)),
        np.ones(size),
    )
    sds[observer.columns] = np.sqrt(observer.innovations(covariance).diagonal())
    return innovation, sds, covariance


def _corrected(
    observer: Observer, width: int, memory: Memory, covariance: np.ndarray, innovation: np.ndarray, added: np.ndarray
) -> Memory:
    """Kalman's update of a `memory` that holds the readings, after a variance is `added` to all of each column's."""
    columns, row, disturbance = observer.columns, memory.row.copy(), memory.disturbance.copy()
    covariance = covariance + np.diag(np.tile(added[columns], observer.order + 2))
    gain, covariance = observer.corrected(covariance, np.asarray(memory.withheld)[columns] == 0)
    correction = gain @ innovation[columns]
    row[: len(innovation)] -= innovation
    row[observer.places(width)] += correction[: -len(columns)]
    disturbance[columns] += correction[-len(columns) :]
    return memory._replace(row=row, disturbance=disturbance, covariance=covariance)


def corrections(simulator: WorldSimulator, memory: Memory, horizon: int) -> tuple[np.ndarray, ...]:
    """What standard normal innovations `[D]` will add at each of H steps: to an observer's row `[H, D, I]`, to its
    disturbance `[H, D, D]`, and to the readings beyond their estimates `[H, D, D]`.
    """
    structure, size = simulator.world.structure, simulator.size
    assert structure is not None
    observer = structure.observer
    assert observer is not None
    columns, count, inputs = observer.columns, len(observer.columns), len(memory.row)
    covariance = observer.initial_covariance() if memory.covariance is None else memory.covariance
    transition, found = _transition(simulator, structure, memory.row), np.zeros((horizon, size, inputs + 2 * size))
    places = np.ix_(columns, np.r_[observer.places(simulator.width), inputs + columns, inputs + size + columns])
    for t in range(min(horizon, _SETTLING)):
        root = np.linalg.cholesky(observer.innovations(covariance := observer.predicted(covariance, transition)))
        gain, covariance = observer.corrected(covariance, np.ones(count, bool))
        found[t][places] = (np.vstack([gain, np.eye(count) - gain[:count]]) @ root).T
    found[_SETTLING:] = found[:_SETTLING][-1]
    return tuple(np.split(found, [inputs, inputs + size], 2))


def _with_steady_load(simulator: WorldSimulator, structure: Structure, before: Memory, memory: Memory) -> Memory:
    """A disturbance, while the model has missed step after step by the same amount and the plant has come to rest.

    Observations that are no plant's steps end the run, so that the policy is otherwise a function of the observation.
    """
    size, width, moves = simulator.size, simulator.width, ~structure.setpoints
    change, earlier = (each.row[:size] - each.row[width : width + size] for each in (memory, before))
    residual = np.nan_to_num(change - (simulator.known or simulator.steps).mean(before.row[None])[0, :size]) * moves
    sds, (mean, motion) = _noise(simulator, structure, before.row), np.zeros((2, size)) + before.biases
    active, steps = before.disturbance.any(), before.run + 1
    # A table of the policy is drawn up by equal steps. A plant's are equal only once it has come to rest.
    regular = np.allclose(change[moves], earlier[moves], 1e-6, 0) and (change[moves].any() or before.run < 1)
    if (regular and not active) or (before.run and (np.abs(residual - mean) > GATE * sds + np.abs(mean) / 2).any()):
        return memory._replace(disturbance=np.zeros(size), biases=0.0, run=0)
    gain = max(1 / steps, _STEADY_GAIN)
    mean, motion = mean + gain * (residual - mean), motion + max(gain, 0.3) * (change - motion)
    shown = np.abs(mean) > np.maximum(GATE * sds / min(steps, 2 / _STEADY_GAIN) ** 0.5, 2 * np.abs(motion))
    limits = getattr(simulator.agent, "limits", None)
    broken = bool(limits and (margins_of(limits, torch.tensor(memory.row[None, :size])) < 0).any())
    found = active or (steps >= (_HASTE if broken else _PATIENCE) and shown.any())
    return memory._replace(disturbance=mean * found, biases=np.stack([mean, motion]), run=steps)
