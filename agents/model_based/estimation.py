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
_LOUDER, _SCATTER_RATE = 3.0, 0.1  # how far a sensor's variance must exceed training's; and its average's rate
_MISS, _MISS_RATE = 2.5, 0.05  # in training's sds, a miss that should be rare; and the rate of their average
_SETTLING, _SETTLED = 10, 0.01  # an observer's gain is taken to stay after these steps, or so small a change
_EXACT = 1e-3  # of a column's spread: the least noise that is assumed
_PATIENCE, _STEADY_GAIN = 8, 0.1  # with no history: the steps that a load must have lasted, and the least gain
_HASTE = 3  # those steps, while a limit is broken


def remembered(simulator: WorldSimulator, memory: Memory | None, state: np.ndarray, *, loads: bool = False) -> Memory:
    """The memory once `state` has been seen. A model with no history estimates a disturbance only if it seeks `loads`.

    A reading far from its prediction is passed over. If the next is far off too, both are believed, unless
    they are wild.
    """
    structure, size = simulator.world.structure, simulator.size
    if structure is None:
        return Memory.at(state, 0, np.zeros(simulator.width - size))
    if memory is None or (memory.age == 0 and np.any(memory.withheld)):
        return _begun(simulator, structure, memory, state)
    if not structure.history:
        plain = memory.observed(state, simulator.width)
        return _with_steady_load(simulator, structure, memory, plain) if loads else plain
    if structure.observer and memory.covariance is None:
        memory = memory._replace(covariance=structure.observer.initial_covariance())
    innovation, sds, covariance = _innovation(simulator, structure, memory, state)
    wild = np.abs(innovation) > _wild(simulator, structure)
    memory = _with_noise_level(memory, innovation * ~wild, sds, _noise(simulator, structure, memory.row))
    loud = np.where(memory.scatter > _LOUDER * sds**2, memory.scatter, 0)  # the variance of a sensor that has worsened
    sds = np.maximum(sds, np.sqrt(loud))
    leeway = 1 if structure.observer or _is_real(memory, structure) else _UNSETTLED
    far = wild | (np.abs(innovation) > GATE * leeway * np.maximum(sds, memory.surprise))
    restored = np.zeros(size)
    if (upset := far & (memory.withheld != 0) & ~wild).any():
        row = memory.row.copy()
        restored = memory.withheld * (np.abs(memory.withheld) < _wild(simulator, structure))
        row[:size] += restored
        if memory.age == 1:  # then it was the episode's first reading that was off
            row.reshape(-1, simulator.width)[1:, np.flatnonzero(upset)] = row[:size][upset]
        memory = memory._replace(row=row, surprise=np.maximum(memory.surprise, np.abs(restored)))
        innovation, _, covariance = _innovation(simulator, structure, memory, state)
        far = wild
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
        unforeseen = np.maximum(np.square(innovation) - np.square(GATE * sds), np.square(restored * upset))
        unforeseen += np.square(alarms * biases * _RATES * sds).sum(0)
        observer = structure.observer.louder(loud)
        return _corrected(observer, simulator.width, after, covariance, innovation, unforeseen)
    # The gain that training chose is the least. An alarm adds to the disturbance's variance, in units of the noise's.
    doubt = memory.doubt + np.square(alarms * biases).sum(0)
    usual = [kalman_gains(each, structure.history).take(memory.age, mode="clip") for each in structure.drifts.tolist()]
    gain = np.maximum(usual, doubt / (doubt + 1))
    return after._replace(disturbance=memory.disturbance + gain * innovation, doubt=doubt / (doubt + 1))


def _wild(simulator: WorldSimulator, structure: Structure) -> np.ndarray:
    """`[D]`: a miss so large that only a failed sensor explains it."""
    return WILD * np.maximum(np.ptp(simulator.world.seen.numpy(), axis=0), structure.spread)


def _begun(simulator: WorldSimulator, structure: Structure, last: Memory | None, state: np.ndarray) -> Memory:
    """The first reading. While it is wild and keeps still, the middle of the range stands in for it."""
    middle = simulator.world.seen.mean(0).numpy()
    wild = (np.abs(state - middle) > _wild(simulator, structure)) & ~structure.setpoints
    wild &= bool(structure.history and not simulator.known) and (
        last is None or np.isclose(state - middle, last.withheld, 1e-12, 0)
    )
    memory = Memory.at(np.where(wild, middle, state), structure.history, structure.rest)
    return memory._replace(withheld=(state - middle) * wild, run=(last.run + 1 if last else 1) * bool(wild.any()))


def at_rest(simulator: WorldSimulator, state: np.ndarray, action: np.ndarray) -> Memory:
    """Of a plant that has stood at `state` under `action`. If the model would have it move, a load holds it there."""
    structure, history = simulator.world.structure, simulator.world.history
    memory = Memory.at(state, history, action)._replace(age=max(history, 2))
    if structure is None or not history:
        return memory
    change = (simulator.known or simulator.steps).mean(memory.row[None])[0, : simulator.size] * ~structure.setpoints
    return memory._replace(disturbance=-change * (np.abs(change) > _noise(simulator, structure, memory.row)))


def _with_noise_level(memory: Memory, innovation: np.ndarray, sds: np.ndarray, usual: np.ndarray) -> Memory:
    """Tracks a sensor's variance by the changes of its innovations, which a load hardly moves, and its misses."""
    level = np.maximum(memory.scatter, sds**2)
    square = np.minimum(np.square(innovation - memory.innovation) / 2, _CLIP**2 * level)
    missed = np.abs(innovation) > _MISS * np.maximum(usual, sds)
    return memory._replace(
        innovation=innovation,
        scatter=memory.scatter + _SCATTER_RATE * (square - memory.scatter),
        misses=memory.misses + _MISS_RATE * (missed - memory.misses),
    )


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
    last = np.zeros(count)
    for t in range(min(horizon, _SETTLING)):
        root = np.linalg.cholesky(observer.innovations(covariance := observer.predicted(covariance, transition)))
        gain, covariance = observer.corrected(covariance, np.ones(count, bool))
        found[t][places] = (np.vstack([gain, np.eye(count) - gain[:count]]) @ root).T
        found[t:] = found[t]
        if np.abs(last / (last := root.diagonal()) - 1).max() < _SETTLED:
            break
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
    slack = GATE * sds + structure.spread * np.abs(mean / structure.spread).max() / 2
    if (regular and not active) or (before.run and (np.abs(residual - mean) > slack).any()):
        return memory._replace(disturbance=np.zeros(size), biases=0.0, run=0)
    gain = max(1 / steps, _STEADY_GAIN)
    mean, motion = mean + gain * (residual - mean), motion + max(gain, 0.3) * (change - motion)
    shown = np.abs(mean) > np.maximum(GATE * sds / min(steps, 2 / _STEADY_GAIN) ** 0.5, 2 * np.abs(motion))
    # The whole plant must rest: each column of a swinging one turns round now and then, where the model may be poor.
    spread = np.where(structure.spread > 0, structure.spread, np.inf)
    shown &= np.abs(mean) / spread > 2 * ((np.abs(motion) - 2 * sds) * moves / spread).max()
    limits = getattr(simulator.agent, "limits", None)
    broken = bool(limits and (margins_of(limits, torch.tensor(memory.row[None, :size])) < 0).any())
    found = active or (steps >= (_HASTE if broken else _PATIENCE) and shown.any())
    return memory._replace(disturbance=mean * found, biases=np.stack([mean, motion]), run=steps)
