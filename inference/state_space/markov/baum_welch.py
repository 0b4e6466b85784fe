"""EM for a hidden Markov model (Baum et al., 1970), accelerated by SQUAREM (Varadhan and Roland, 2008)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dubio.inference.state_space.markov.families import Family, probability_roots, valid_roots
from dubio.native.markov import forward_backward, unrolling

Point = tuple[np.ndarray, np.ndarray]  # the square roots of the transitions over the initial; the family's values


@dataclass(frozen=True)
class Optimum:
    point: Point
    log_likelihood: float  # without the family's constant
    visits: np.ndarray  # `[S]`: the expected number of steps in each state
    gain: float  # of the last step
    steps: int
    is_first: bool = False  # whether it came from the user's own start


class BaumWelch:
    """On the family's readings, which are cut into sequences at `ends`. Only the `free` rows of the chain change."""

    def __init__(self, family: Family, ends: np.ndarray, free: np.ndarray) -> None:
        self.family, self.ends, self.free, size = family, ends, free, len(family.start)
        self._scores, self._probs = np.empty((2, size, ends[-1]))
        self._counts, self._unrolled = np.empty((size + 1, size)), unrolling(size)

    def step(self, point: Point) -> tuple[float, Point]:
        """The log likelihood at the point, and EM's next point."""
        roots, values = point
        chain = roots**2
        self.family.score(values, self._scores)
        found = forward_backward(
            chain[-1], chain[:-1], self._scores, self.ends, self._probs, self._counts, self._unrolled
        )
        if not math.isfinite(found):
            return -math.inf, point
        return found, (probability_roots(self._counts * self.free, roots), self.family.maximise(values, self._probs))

    def maximise(self, point: Point, tolerance: float, most_steps: int, bar: Any) -> Optimum:
        """It stops when what is still to be gained, judged by the rate of convergence, is below the `tolerance`."""
        tolerance, longest, length, steps = tolerance + 1e-12 * self.ends[-1], 1.0, 1.0, 1
        value, second = self.step(point)
        while True:
            reached, third = self.step(second)
            gain, steps = reached - value, steps + 1
            if reached < value - 1e-3 and steps > 2:  # a density has overflowed
                return self._optimum(point, self.step(point)[0], 0.0, steps)
            if not gain * length > tolerance and (steps > 2 or not gain < -1e-3):
                return self._optimum(second, reached, gain, steps)
            if steps >= most_steps:
                return self._optimum(second, reached, gain, steps)
            moves = [(b - a, a - 2 * b + c) for a, b, c in zip(point, second, third, strict=True)]
            length = min(_step_length(moves), longest)
            longest *= 4 if length == longest else 1
            leap = third
            if length > 1.2:
                roots, values = (a + 2 * length * r + length**2 * v for a, (r, v) in zip(point, moves, strict=True))
                leap = valid_roots(roots, third[0]), self.family.valid(values, third[1])
            (value, second), point, steps = self.step(leap), leap, steps + 1
            if leap is not third and not value >= reached:
                (value, second), point, steps, longest = self.step(third), third, steps + 1, max(1, length / 4)
            bar.update(2)

    def _optimum(self, point: Point, value: float, gain: float, steps: int) -> Optimum:
        return Optimum(point, value, self._counts.sum(0), gain, steps)


def _step_length(moves: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """The least over the blocks would be timid, and a plain sum would depend on the emissions' units."""
    ratios = [(np.vdot(r, r), np.vdot(v, v)) for r, v in moves]
    lengths = [math.sqrt(first / second) for first, second in ratios if second > 0 and first > 0]
    return max(1.0, math.prod(lengths) ** (1 / len(lengths))) if lengths else 1.0
