"""Finds a random point from which an optimiser or a chain can move."""

from collections.abc import Callable

import numpy as np

# The narrow ones suit coefficients of raw columns, and the wide ones positive sites that must be tiny or huge.
RADII = [2.0] * 10 + [0.5, 0.1, 5.0, 10.0, 20.0, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9, 1e-13, 2.0, 2.0, 2.0, 20.0] * 12
STEEP = -1e8  # a log density below this may be far up the wall of an exponential
_WALL_RATIO = 100.0


def random_start(
    evaluate: Callable[[np.ndarray], np.ndarray], draw: Callable[[float], np.ndarray], factor: float = 1.0
) -> tuple[np.ndarray, bool]:
    """The first of `draw(radius)` at which all of `evaluate` is finite, or else the last one, and which it is.

    Newton's method descends the wall of an exponential by one unit of the exponent a step. So the radius shrinks for
    as long as that gains orders of magnitude. `factor` multiplies every radius.
    """
    for radius in factor * np.array(RADII):
        if np.isfinite(result := evaluate(point := draw(radius))).all():
            break
    else:
        return draw(RADII[0]), False
    misses = 0
    while result[0] < STEEP and misses < 2:
        found = evaluate(nearer := draw(radius := radius / 4))
        if np.isfinite(found).all() and found[0] > result[0] / _WALL_RATIO:
            point, result, misses = nearer, found, 0
        else:
            misses += 1
    return point, True
