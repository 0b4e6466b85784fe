"""The RTS smoother's and the backward sampler's native loops, along the filter's tape.

This is the Rauch-Tung-Striebel recursion, on the filter's sources instead of its states. There its gain is a block of
a rotation, so no predicted covariance is inverted, and each covariance is a sum of positive terms.
"""

from typing import Any

import numpy as np

from dubio.inference.state_space.filter_loop import SmootherTape
from dubio.inference.state_space.square_root import copy_rows, cross, unchanged, write_symmetric
from dubio.native.jit import inner, native_in_place
from dubio.native.quads import load, quad, store


@inner
def _step_back(tape: SmootherTape, t: int, sources: Any, row: int, both: Any) -> None:
    """Replace a row of `sources` by its mean a step earlier. The start of `both` gets its effect on the state."""
    root = tape.roots[tape.slots[t]]
    top = root.shape[1] - sources.shape[1]
    for k in range(0, root.shape[1], 4):
        running = quad(0.0) if k < top else load(tape.shifts, t, k - top)
        for j in range(len(root)):
            running = running + quad(sources[row, j]) * load(root, j, k)
        store(both, 0, k, running)
    for k in range(0, sources.shape[1], 4):
        store(sources, row, k, load(both, 0, top + k))


def smooth(
    tape: SmootherTape, sources: np.ndarray, source_cov: np.ndarray, mean: np.ndarray, covariance: np.ndarray
) -> None:
    """Turn the filtered `mean` `[T, N]` into the smoothed one, and fill `covariance` `[T, N, N]`.

    `sources` `[1, J+]` and `source_cov` `[J, J+]` are the moments of the last step's sources. Both are overwritten.
    """
    count, width = tape.roots.shape[1:]
    current, product = np.zeros((mean.shape[1], width - source_cov.shape[1])), np.zeros((count, width))
    _smooth(tape, sources, source_cov, mean, covariance, (current, product, source_cov.copy(), np.zeros((1, width))))


@native_in_place
def _smooth(tape: SmootherTape, sources: Any, source_cov: Any, mean: Any, covariance: Any, work: Any) -> None:
    current, product, before, both = work
    count, top, steady = len(product), current.shape[1], False
    for t in range(len(mean) - 1, -1, -1):
        _step_back(tape, t, sources, 0, both)
        for i in range(mean.shape[1]):
            mean[t, i] += both[0, i]
        if not steady:
            root, dropped = tape.roots[tape.slots[t]], tape.dropped[tape.slots[t]]
            copy_rows(source_cov, 0, before)
            cross(source_cov, root, count, 0, product, False)
            cross(root, product, count, 0, current, False)
            cross(root, product, count, top, source_cov, False)
            cross(dropped, dropped, count, 0, source_cov, True)
        write_symmetric(current, covariance[t])
        steady = t > 0 and tape.slots[t - 1] == tape.slots[t] and (steady or unchanged(source_cov, before, count))


@native_in_place
def sample(tape: SmootherTape, sources: Any, noise: Any, paths: Any, start: int, both: Any) -> None:
    """Add each draw's deviation from the filtered mean to `paths` `[S, steps, N]`, from step `start` on.

    `sources` `[S, J+]` are the draws at the tape's last step, and `noise` `[S, T, J]` is standard normal.
    `both` is scratch space, as wide as the tape's roots.
    """
    for path in range(len(paths)):
        for t in range(noise.shape[1] - 1, -1, -1):
            _step_back(tape, t, sources, path, both)
            for i in range(paths.shape[2]):
                paths[path, start + t, i] += both[0, i]
            for j in range(noise.shape[2]):
                for i in range(noise.shape[2]):
                    sources[path, i] += noise[path, t, j] * tape.dropped[tape.slots[t], j, i]
