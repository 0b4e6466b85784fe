"""Running units for states and for values, so that one setting serves any environment's units."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from dubio.agents.control.checkpoints import Resumable
from dubio.core.scaling import far_values
from dubio.native.jit import inner, native_in_place

LIMIT = 10.0  # a normalised input is cut off this many standard deviations from its mean
_PIXELS = ((0, 255), (0, 1))  # the bounds of an image
_CONSTANT = 1e-13  # a spread below this share of the level is rounding error
_FLAT = 1e-9  # the least spread of the rewards, as a share of their mean
_LONGEST = 1000  # steps, for the units of undiscounted values
_FLATTENING = 2.0  # the most by which far readings may multiply a column's spread
_KNEE = 4.0  # in sds: in a column that has far readings, inputs beyond this grow as a logarithm
_FEWEST_STATES = 32  # that differ, among which any can be called far
_MOST_STATES, _MOST_NUMBERS = 512, 2**20  # in the sample that shows the bulk of each column
_GOLDEN = (math.sqrt(5) - 1) / 2


@inner
def normalise_frame(frame: Any, units: Any, result: Any) -> None:
    shift, gain = units[0], units[1]
    for i in range(len(frame)):
        result[i] = min(max((frame[i] - shift[i]) * gain[i], -LIMIT), LIMIT)
    for i in range(len(frame) if len(units) > 2 else 0):
        if units[2, i] and abs(result[i]) > _KNEE:
            excess = abs((frame[i] - shift[i]) * gain[i]) - _KNEE
            result[i] = math.copysign(min(_KNEE + math.log1p(2 * excess) / 2, LIMIT), result[i])


@native_in_place
def _normalise(frames: Any, units: Any, result: Any) -> None:
    for start in range(0, len(frames), units.shape[1]):
        normalise_frame(frames[start : start + units.shape[1]], units, result[start:])


def normalised(frames: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Flat float64 `frames`, one or several, as float32 inputs.

    `units` `[2 or 3, D]` holds a shift, a gain, and perhaps which columns have their far readings drawn in.
    """
    result = np.empty(len(frames), np.float32)
    _normalise(frames, units, result)
    return result


@native_in_place
def _welford(frame: Any, count: int, learned: Any, means: Any, squares: Any, bulk: Any, units: Any) -> bool:
    """The units follow the running moments as far as the `bulk`'s mean and spread allow. Says if any could not."""
    any_far = False
    for i in learned:
        error = frame[i] - means[i]
        means[i] += error / count
        squares[i] += error * (frame[i] - means[i])
        sd, most = math.sqrt(max(squares[i], 0.0) / count), _FLATTENING * bulk[1, i]
        is_far = not sd <= most
        sd, any_far = most if is_far else sd, any_far or is_far
        units[0, i] = min(max(means[i], bulk[0, i] - bulk[1, i]), bulk[0, i] + bulk[1, i])
        units[1, i], units[2, i] = 1 / sd if sd > _CONSTANT * abs(units[0, i]) else 0.0, is_far
    return any_far


def _bulk(sample: np.ndarray) -> np.ndarray:
    """`[2, D]`: the mean and spread of each column but for its far values. A rare signal's spread is left infinite."""
    near = ~far_values(torch.from_numpy(sample)).numpy()
    varies = (near & (sample != np.median(sample, 0))).sum(0) >= _FEWEST_STATES
    sample = np.where(near, sample, 0.0)
    return np.array([sample.mean(0, where=near), np.where(varies, sample.std(0, where=near), np.inf)])


def _fixed_units(space: Any) -> np.ndarray:
    """`[2, D]`: one-hot columns stay as they are, images go to [0, 1], and NaN marks the rest."""
    if isinstance(space, spaces.Tuple | spaces.Dict):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return np.concatenate([_fixed_units(part) for part in parts], 1)
    units = [0.0, 1.0]
    if isinstance(space, spaces.Box):
        bounds = (space.low.max(), space.high.min())
        is_image = len(space.shape) > 1 and bounds == (space.low.min(), space.high.max()) and bounds in _PIXELS
        units = [bounds[0], 1 / (bounds[1] - bounds[0])] if is_image else [math.nan, math.nan]
    return np.array(units)[:, None].repeat(spaces.flatdim(space), 1)


class Normaliser(Resumable):
    """Each column's mean and spread over all states so far. A column that has never varied is ignored.

    Rare spikes would flatten all other readings, so both are held near those of the bulk of a sample of the states.
    """

    def __init__(self, space: spaces.Space) -> None:
        fixed = _fixed_units(space)
        self._learned, size = np.flatnonzero(np.isnan(fixed[0])), fixed.shape[1]
        self._table, self._any_far = np.vstack([np.nan_to_num(fixed), np.zeros(size)]), False
        self._means, self._squares, self._count = np.zeros(size), np.zeros(size), 0
        rows = np.clip(_MOST_NUMBERS // (len(self._learned) or 1), 2 * _FEWEST_STATES, _MOST_STATES)
        self._sample, self._offered, self._due = np.zeros((rows, len(self._learned))), 0, _FEWEST_STATES
        self._bulk = np.array([np.zeros(size), np.full(size, np.inf)])
        self.keep("_table", "_any_far", "_means", "_squares", "_count", "_sample", "_offered", "_due", "_bulk")

    @property
    def units(self) -> np.ndarray:
        """`[2, D]`: the shift and the gain."""
        return self._table[:2]

    @property
    def tamed_units(self) -> np.ndarray:
        """With a third row if any column has far readings, as `normalised` takes them."""
        return self._table if self._any_far else self._table[:2]

    def observe(self, frame: np.ndarray) -> None:
        if len(self._learned):
            self._offer(frame)
        self._count += 1
        moments = self._means, self._squares, self._bulk
        self._any_far = _welford(frame, self._count, self._learned, *moments, self._table)

    def _offer(self, frame: np.ndarray) -> None:
        """Reservoir sampling. The golden ratio stands in for random numbers, and keeps step with no episode."""
        seen, room = self._offered, len(self._sample)
        if (slot := seen if seen < room else int(seen * _GOLDEN % 1 * seen)) < room:
            self._sample[slot] = frame[self._learned]
        self._offered += 1
        if self._offered >= self._due:
            self._bulk[:, self._learned], self._due = _bulk(self._sample[: self._offered]), int(1.1 * self._offered)

    def restore(self, snapshot: dict[str, Any]) -> None:
        if "units" in snapshot:  # an older file, with the plain moments alone
            self._table[:2], self._means[:] = snapshot["units"], snapshot["units"][0]
        super().restore(self.snapshot() | snapshot)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Float64 frames `[..., D]` as float32 inputs of the same shape."""
        return normalised(frames.ravel(), self.tamed_units).reshape(frames.shape)


class ValueScale:
    """Networks learn `(value - level) / unit`, which changes no solution of Bellman's equation.

    `level` is the one constant that meets the equation on average over the steps so far. `unit` is the spread of a
    discounted sum of that constant's errors. So neither the scale of the rewards matters, nor, in episodes that do not
    terminate, their offset.
    """

    def __init__(self, discount: float) -> None:
        self._discount, self._moments = discount, (0, 0.0, 0.0, 0.0, 0.0)
        self._lowest, self._highest = math.inf, -math.inf  # of the rewards
        self.bonus = 0.0  # the size of anything that the agent adds to the rewards
        self.level, self.unit, self.step_unit = 0.0, 1.0, 1.0  # the last is the spread of one step's error

    def observe(self, reward: float, terminated: bool) -> None:
        count, mean, ends, squares, products = self._moments
        count, error = count + 1, reward - mean
        self._lowest, self._highest = min(self._lowest, reward), max(self._highest, reward)
        mean, ends = mean + error / count, ends + (terminated - ends) / count
        self._set((count, mean, ends, squares + error * (reward - mean), products + error * (terminated - ends)))

    def _set(self, moments: tuple) -> None:
        count, mean, ends, squares, products = self._moments = moments
        carried = min(self._discount * (1 - ends), 1 - 1 / _LONGEST)
        self.level = mean / (1 - carried)
        lost = self._discount * self.level  # at a termination
        variance = (squares - 2 * lost * products) / count + lost * lost * ends * (1 - ends)
        if not math.isfinite(variance):
            raise FloatingPointError("the rewards are too large to square; rescale them")
        # With no spread there is nothing to learn, and a small unit keeps the network's errors out of the values.
        self.step_unit = math.hypot(math.sqrt(max(variance, 0.0)), self.bonus, _FLAT * mean) or _FLAT
        self.unit = self.step_unit / math.sqrt(1 - carried * carried)

    def rewards(self, rewards: Any, discounts: Any) -> Any:
        """What a network's target adds to `discounts` times its next value, for these rewards in the user's units."""
        return (rewards + (discounts - 1) * self.level) / self.unit

    def possible(self) -> tuple[float, float]:
        """The range of a network's outputs that the rewards so far allow.

        The state at a time limit is bootstrapped from, but not trained on. Unless its value is cut to this range, a
        critic with no target network can feed on its own extrapolation without bound.
        """
        count, _, ends, *_ = self._moments
        if self._discount == 1 or count == 0:
            return -math.inf, math.inf
        low, high = self._lowest / (1 - self._discount), self._highest / (1 - self._discount)
        if ends:
            low, high = min(low, self._lowest), max(high, self._highest)
        return (low - self.level) / self.unit, (high - self.level) / self.unit

    def values(self, outputs: Any) -> Any:
        """A network's outputs in the user's units."""
        return self.level + self.unit * outputs

    def snapshot(self) -> dict[str, Any]:
        return {"moments": self._moments, "extremes": (self._lowest, self._highest)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._set(snapshot["moments"])
        self._lowest, self._highest = snapshot["extremes"]


class RunningRMS(Resumable):
    """The root mean square of the errors of about the last `SPAN` steps."""

    SPAN = 1000

    def __init__(self) -> None:
        self._square, self._count = 0.0, 0
        self.keep("_square", "_count")

    def after(self, mean_square: float, steps: int) -> float:
        self._count += steps
        self._square += min(steps / min(self._count, self.SPAN), 1) * (mean_square - self._square)
        return math.sqrt(self._square) or 1.0
