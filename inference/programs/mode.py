"""Finds a density's mode and its curvature there."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dubio.core.errors import listing
from dubio.inference.lbfgs import minimise
from dubio.inference.programs.pathfinder.multi_path import highest_path
from dubio.inference.programs.target import Target

Function = Callable[[np.ndarray], np.ndarray]  # from a point to the value and the gradient there
DENSE_UP_TO = 3000
_PROBE = 1e-4  # of each coordinate's sd
_ROUNDS = 5
_FLAT = 1e-10  # an eigenvalue of the curvature, scaled to a unit diagonal, that rounding could produce


class Mode(NamedTuple):
    """Minus the Hessian is `H = diag(1 / sd) vectors diag(values) vectors^T diag(1 / sd)`."""

    point: np.ndarray
    sd: np.ndarray  # of each coordinate, given the others
    values: np.ndarray
    vectors: np.ndarray | None  # None in many dimensions, where only the diagonal is estimated
    unconverged: list[str]  # the coordinates along which the density still rises

    def root(self) -> np.ndarray:
        """A factor of the inverse of H. Directions of no curvature count as those of average curvature."""
        assert self.vectors is not None
        return (
            self.sd[:, None] * self.vectors / np.sqrt(np.where(np.abs(self.values) > _FLAT, np.abs(self.values), 1.0))
        )

    def flat(self) -> np.ndarray:
        """Which coordinates take part in a direction along which the density does not fall."""
        if self.vectors is None:
            return np.zeros(len(self.point), bool)
        return np.square(self.vectors[:, ~(self.values > _FLAT)]).sum(1) > 0.1 / len(self.point)

    def problems(self) -> list[str]:
        if not self.unconverged:
            return []
        return [
            f"the search for the mode did not settle in {listing(self.unconverged)}; the density may have no maximum, "
            "as when a hierarchical scale can shrink to zero"
        ]


def _gradient_change(target: Function, point: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Minus the Hessian times `step`."""
    return np.nan_to_num((target(point - step)[1:] - target(point + step)[1:]) / 2, nan=0.0, posinf=0.0, neginf=0.0)


@np.errstate(all="ignore")  # down a funnel's neck the differences overflow
def _curvature(target: Function, point: np.ndarray, sd: np.ndarray, dense: bool, rng: np.random.Generator) -> Mode:
    """By differences of the gradient, with steps in proportion to `sd`, the last estimate of each scale."""
    size, steps = len(point), np.maximum(_PROBE * sd, 1e-12 * np.abs(point))
    if dense:
        rows = np.stack([_gradient_change(target, point, step) for step in np.diag(steps)]) / steps[:, None]
        hessian = (rows + rows.T) / 2
        diagonal = np.abs(hessian.diagonal())
    else:
        probes = rng.choice([-1.0, 1.0], (8, size)) * steps
        diagonal = np.sqrt(np.mean([(_gradient_change(target, point, probe) / steps) ** 2 for probe in probes], 0))
    sd = np.where(diagonal > 0, diagonal.clip(1e-200, 1e200), sd**-2.0) ** -0.5
    values, vectors = (
        np.linalg.eigh(np.nan_to_num(hessian * np.outer(sd, sd)).clip(-1e100, 1e100))
        if dense
        else (np.ones(size), None)
    )
    return Mode(point, sd, values, vectors, [])


def find_mode(target: Target, rng: np.random.Generator, *, starts: int, dense_up_to: int = 300) -> Mode:
    """The best of several runs of L-BFGS, refined."""
    path, names = highest_path(target, rng, starts), target.density.coordinate_names()
    return refine_mode(target, path.end, path.gaussian.scale, names, target.size <= dense_up_to, rng)


def refine_mode(
    target: Function,
    point: np.ndarray,
    sd: np.ndarray,
    names: Sequence[str],
    dense: bool,
    rng: np.random.Generator,
    iterations: int = 1000,
    enough: float = 1e-7,
) -> Mode:
    """Runs of L-BFGS, each preconditioned by the Hessian where it starts, until one gains less than `enough`."""

    def ascend(origin: np.ndarray, root: np.ndarray) -> tuple[float, np.ndarray]:
        def unwhitened(offset: np.ndarray) -> np.ndarray:
            return origin + (root @ offset if root.ndim == 2 else root * offset)

        def loss(offset: np.ndarray) -> tuple[float, np.ndarray]:
            result = target(unwhitened(offset))
            return -result[0], -(result[1:] @ root if root.ndim == 2 else result[1:] * root)

        tolerance = max(1e-14, 1e-7 * enough)
        found = minimise(
            loss, np.zeros(len(origin)), iterations=iterations, tolerance=tolerance, description="finding the mode"
        )
        return found.value, unwhitened(found.point)

    loss = -target(point)[0]
    for _ in range(_ROUNDS):
        mode = _curvature(target, point, sd, dense, rng)
        sd, root, previous = mode.sd, mode.root() if dense else mode.sd, loss
        loss, point = ascend(point, root)
        if not previous > loss + enough:
            break
    mode = _curvature(target, point, sd, dense, rng)
    # What a further Newton step would gain in each coordinate. A huge sd makes even a faint gradient count.
    rising = ~(np.square(target(point)[1:] * mode.sd) < 1e-2)
    return mode._replace(unconverged=np.array(names)[rising].tolist())
