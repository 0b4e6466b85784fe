"""Whether a filter's one-step errors are as large as it says: the test of normalised innovations squared (NIS)."""

import math

import numpy as np

BLOCK = 50  # steps; a filter that loses track for a while can still look right on average
_SURPRISE = math.log(1e7)  # a right model is accused less often than once in this many tests
# Linearising always costs a little, which a long series would detect. Mean squares within these limits pass.
_LEAST, _MOST, _MOST_IN_BLOCK = 0.2, 2.0, 4.0


def _is_surprising(mean: float, count: float, tests: int = 1) -> bool:
    """By Chernoff's bound on either tail of the mean of `count` squared standard normals."""
    return count / 2 * (mean - 1 - math.log(mean + 1e-300)) > _SURPRISE + math.log(tests)


def inconsistency(squares: np.ndarray, counts: np.ndarray, first_step: int = 0, *, is_live: bool = False) -> str | None:
    """What is wrong, given the sums and the numbers `[blocks, M]` of each sensor's squared residuals.

    A live filter asks about each block in turn without end, so it is told only of one that is far too large.
    """
    if (squares <= _MOST * counts).all() and (squares.sum(0) >= _LEAST * counts.sum(0)).all():
        return None
    with np.errstate(all="ignore"):
        totals, in_blocks = counts.sum(0), np.nan_to_num(squares / counts)
        means = (squares.sum(0) / totals).tolist()
    for sensor, (mean, count) in enumerate(zip(means, totals.tolist(), strict=True)):
        block, which = int(in_blocks[:, sensor].argmax()), f" of sensor {sensor}" * (len(means) > 1)
        worst = float(in_blocks[block, sensor])
        is_local = worst > _MOST_IN_BLOCK and _is_surprising(worst, counts[block, sensor], len(counts))
        if is_local and (is_live or worst > 4 * mean or mean <= _MOST):
            mean, which = worst, f"{which} in the {BLOCK} steps from {first_step + BLOCK * block}"
        if is_local or (not is_live and mean > _MOST and _is_surprising(mean, count)):
            return (
                f"the one-step errors{which} are {math.sqrt(mean):.3g} times as large as the filter expects, so its "
                "covariances are too small. Look for outliers, noise that is set too low, an angle that is missing "
                "from observation_angles, or a model too curved for this filter, which particle_filter can follow"
            )
        if not is_live and mean < _LEAST and _is_surprising(mean, count):
            return (
                f"the one-step errors{which} are only {math.sqrt(mean):.2g} times as large as the filter expects, so "
                "its covariances are too large; inference.maximum_likelihood can learn the noise"
            )
    return None


def block_sums(values: np.ndarray) -> np.ndarray:
    """`[blocks, M]` from `[T, M]`."""
    return np.add.reduceat(values, np.arange(0, len(values), BLOCK), dtype=np.float64)
