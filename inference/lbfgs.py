"""SciPy's L-BFGS-B (Byrd et al., 1995), for functions that may be undefined in places."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dubio.core.progress import progress


class Minimum(NamedTuple):
    point: np.ndarray
    value: float
    finished: bool  # false if it ran out of iterations


def minimise(
    function: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    bounds: Sequence[tuple[float, float]] | None = None,
    *,
    iterations: int = 500,
    tolerance: float = 1e-14,
    description: str = "optimising",
) -> Minimum:
    """`function` gives a value and a gradient. It stops when a step gains less than `tolerance` of the value."""
    from scipy.optimize import minimize

    best = Minimum(start, np.inf, False)

    def guarded(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        bar.update()
        value, gradient = function(point)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            # L-BFGS gives up at an infinity, but backs away from a wall that rises from its best point.
            offset, height = point - best.point, 1 + abs(best.value)
            return best.value + height, 2 * height * offset / max(offset @ offset, 1e-300)
        if value <= best.value:
            best = Minimum(point.copy(), value, False)
        return value, gradient

    with progress(description, None, "evaluation") as bar, np.errstate(all="ignore"):
        options = {"maxiter": iterations, "maxcor": 20, "maxls": 30, "ftol": tolerance, "gtol": 1e-7}
        outcome = minimize(guarded, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return best._replace(finished=outcome.get("status") != 1)
