"""The maximum of a log likelihood whose gradient is known, from one start or from several."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from dubio.inference.programs.callback import PythonCallback
from dubio.inference.state_space.search_loop import FINE, ROUGH, Workspace, climb

# A log likelihood and its gradient; NaN where undefined. If it has a `handle` on native code, that is called instead.
Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]

_AGREEMENT = 0.2  # between two rough searches


class Optimum(NamedTuple):
    value: float
    point: np.ndarray
    converged: bool
    work: Workspace | None = None  # from which a finer search can carry on


class _Callback(PythonCallback):
    def __init__(self, objective: Objective, size: int) -> None:
        super().__init__(size, 1 + size)
        self._objective = objective

    def __call__(self, inputs: np.ndarray) -> Any:
        value, gradient = self._objective(inputs.copy())
        return [value, *gradient.tolist()]


def maximise(
    objective: Objective, start: np.ndarray | Optimum, logarithmic: np.ndarray, tolerance: float = FINE
) -> Optimum:
    """The local maximum from `start`. The `logarithmic` coordinates are logarithms or logits, which have plateaus."""
    size, point = len(logarithmic), start.point if isinstance(start, Optimum) else start
    callback = None if getattr(objective, "handle", None) else _Callback(objective, size)
    stop = np.zeros(1, np.int64) if callback is None else callback.stop
    work = Workspace(logarithmic, stop, np.zeros((4, 1 + 2 * size)), np.zeros((3, size)), *np.zeros((3, size, size)))
    work.probes[0, :size], earlier = point, start.work if isinstance(start, Optimum) and start.converged else None
    if earlier is not None:
        work.probes[0], work.inverse[:] = earlier.probes[0], earlier.inverse
    with np.errstate(all="ignore"):
        handle = objective.handle if callback is None else callback.handle()  # type: ignore[attr-defined]
        converged = climb(handle, work, tolerance, earlier is not None)
    if callback is not None and callback.failure is not None:
        raise callback.failure
    return Optimum(float(work.probes[0, size]), work.probes[0, :size].copy(), converged, work)


def best_of(
    objective: Objective,
    starts: Iterable[np.ndarray],
    logarithmic: np.ndarray,
    least: int,
    known: Iterable[Optimum] = (),
) -> Optimum:
    """Search roughly from at `least` so many starts, and go on until two agree on the best. Then refine that one."""
    found = list(known)
    for start in starts:
        found.append(maximise(objective, start, logarithmic, ROUGH))
        found.sort(key=lambda optimum: -optimum.value)
        if len(found) >= max(least, 2) and found[0].value - found[1].value < _AGREEMENT:
            break
    return maximise(objective, found[0], logarithmic)
