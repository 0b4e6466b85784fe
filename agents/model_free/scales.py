"""Running units for states and for values, so that one setting serves any environment's units."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from dubio.agents.control.checkpoints import Resumable
from dubio.native.jit import inner, native_in_place

LIMIT = 10.0  # a normalised input is cut off this many standard deviations from its mean
_PIXELS = ((0, 255), (0, 1))  # the bounds of an image
_CONSTANT = 1e-13  # a spread below this share of the level is rounding error
_FLAT = 1e-9  # the least spread of the rewards, as a share of their mean
_LONGEST = 1000  # steps, for the units of undiscounted values


@inner
def normalise_frame(frame: Any, units: Any, result: Any) -> None:
    shift, gain = units[0], units[1]
    for i in range(len(frame)):
        result[i] = min(max((frame[i] - shift[i]) * gain[i], -LIMIT), LIMIT)


@native_in_place
def _normalise(frames: Any, units: Any, result: Any) -> None:
    for start in range(0, len(frames), units.shape[1]):
        normalise_frame(frames[start : start + units.shape[1]], units, result[start:])


def normalised(frames: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Flat float64 `frames`, one or several, as float32 inputs. `units` `[2, D]` holds a shift and a gain."""
    result = np.empty(len(frames), np.float32)
    _normalise(frames, units, result)
    return result


@native_in_place
def _welford(frame: Any, count: int, learned: Any, units: Any, squares: Any) -> None:
    for i in learned:
        error = frame[i] - units[0, i]
        units[0, i] += error / count
        squares[i] += error * (frame[i] - units[0, i])
        sd = math.sqrt(max(squares[i], 0.0) / count)
        units[1, i] = 1 / sd if sd > _CONSTANT * abs(units[0, i]) else 0.0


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
    """Each column's mean and spread over all states so far. A column that has never varied is ignored."""

    def __init__(self, space: spaces.Space) -> None:
        fixed = _fixed_units(space)
        self.units, self._learned = np.nan_to_num(fixed), np.flatnonzero(np.isnan(fixed[0]))
        self._squares, self._count = np.zeros(fixed.shape[1]), 0
        self.keep("units", "_squares", "_count")

    def observe(self, frame: np.ndarray) -> None:
        self._count += 1
        _welford(frame, self._count, self._learned, self.units, self._squares)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Float64 frames `[..., D]` as float32 inputs of the same shape."""
        return normalised(frames.ravel(), self.units).reshape(frames.shape)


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
