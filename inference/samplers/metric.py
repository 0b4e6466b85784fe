"""Mass-matrix adaptation: a linear change of coordinates in which the posterior looks like a standard normal.

For a Gaussian with covariance S, the gradients of the log density have covariance S^-1. So the S that solves
`S Cov(gradients) S = Cov(draws)` is exact after only a few draws, even before the chain has converged. This minimises
a Fisher divergence, and is nutpie's method (Seyboldt and others), in its diagonal and low-rank forms. Unlike nutpie,
we take the eigenvalues from draws that were held out from finding the eigenvectors.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from dubio.inference.programs.pathfinder.multi_path import FEW_DIMENSIONS
from dubio.inference.programs.pathfinder.single_path import ProductGaussian
from dubio.native.jit import inner

Mass = Literal["diagonal", "dense", "low_rank"]
_LOW_RANK_CUTOFF = 1.25  # a direction stays in a low-rank metric if its sd is off by more than this factor


class Metric(NamedTuple):
    """The map `A = diag(scale) (I + directions^T diag(stretch) directions)`; `A A^T` is the inverse mass matrix."""

    scale: np.ndarray  # [D]
    directions: np.ndarray  # [R, D], orthonormal
    stretch: np.ndarray  # [R]

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Metric":
        return cls(scale, np.zeros((0, len(scale))), np.zeros(0))

    @classmethod
    def initial(cls, gradient: np.ndarray, gaussian: ProductGaussian | None, mass: Mass) -> "Metric":
        """From Pathfinder's Gaussian if there is one, and otherwise from the gradient at the start."""
        if gaussian is None:
            return cls.diagonal(np.clip(np.abs(gradient), 1e-2, 1e30) ** -0.5)
        if mass == "diagonal" or len(gaussian.us) < len(gradient) or len(gradient) > FEW_DIMENSIONS:
            return cls.diagonal(gaussian.scale)
        root = gaussian.offsets(np.eye(len(gradient)))
        scale, directions, stretch = cls.from_covariance(root.T @ root)
        keep = np.abs(np.log1p(stretch)) > np.log(_LOW_RANK_CUTOFF)
        return cls(scale, directions[keep], stretch[keep])

    @classmethod
    def from_covariance(cls, covariance: np.ndarray) -> "Metric":
        scale = np.sqrt(covariance.diagonal())
        values, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
        return cls(scale, np.ascontiguousarray(vectors.T), np.sqrt(values.clip(1e-16)) - 1)


@inner
def _apply_low_rank(metric: Any, vector: Any) -> None:
    directions = metric.directions
    for k in range(len(directions)):
        along = 0.0
        for i in range(len(vector)):
            along += directions[k, i] * vector[i]
        along *= metric.stretch[k]
        for i in range(len(vector)):
            vector[i] += along * directions[k, i]


@inner
def move(metric: Any, point: Any, velocity: Any, time: float, scratch: Any) -> None:
    """`point += time * A velocity`."""
    for i in range(len(scratch)):
        scratch[i] = velocity[i]
    _apply_low_rank(metric, scratch)
    for i in range(len(scratch)):
        point[i] += time * metric.scale[i] * scratch[i]


@inner
def whiten_gradient(metric: Any, gradient: Any, result: Any) -> None:
    """`result = A^T gradient`."""
    for i in range(len(result)):
        result[i] = metric.scale[i] * gradient[i]
    _apply_low_rank(metric, result)


def _optimal_scales(draws: np.ndarray, gradients: np.ndarray, default: np.ndarray | float) -> np.ndarray:
    """The best sd for each centred column alone. One whose gradient never changes has only its draws to go by."""
    of_draws, of_gradients = np.einsum("ij,ij->j", draws, draws), np.einsum("ij,ij->j", gradients, gradients)
    with np.errstate(all="ignore"):
        ratio = np.where(of_gradients > 0, (of_draws / of_gradients) ** 0.25, np.sqrt(of_draws / len(draws)))
    return np.where((ratio > 1e-100) & (ratio < 1e100), ratio, default)


def estimate_metric(draws: np.ndarray, gradients: np.ndarray, mass: Mass, previous: Metric) -> Metric:
    """A metric from a window of `draws` and their `gradients`, both `[N, D]`."""
    if len(np.unique(draws[:, 0])) < 4:
        return previous
    draws, gradients = draws - draws.mean(0), gradients - gradients.mean(0)
    scale = _optimal_scales(draws, gradients, previous.scale)
    if mass == "diagonal" or len(scale) == 1:
        return Metric.diagonal(scale)
    draws, gradients = draws / scale, gradients * scale
    # Directions come from one part of the window and their lengths from the rest, so that spurious ones get length 1.
    split = 3 * len(draws) // 5
    try:
        directions = _principal_directions(draws[:split], gradients[:split])
    except np.linalg.LinAlgError:
        return Metric.diagonal(scale)
    held_out = [(part[split:] - part[split:].mean(0)) @ directions.T for part in (draws, gradients)]
    lengths = _optimal_scales(held_out[0], held_out[1], 1.0)
    keep = np.abs(np.log(lengths)) > (0 if mass == "dense" else np.log(_LOW_RANK_CUTOFF))
    return Metric(scale, np.ascontiguousarray(directions[keep]), lengths[keep] - 1)


def _principal_directions(draws: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """The eigenvectors `[R, D]` of the covariance that best explains both, within the space that they span."""
    count, size = draws.shape
    draws, gradients = draws - draws.mean(0), gradients - gradients.mean(0)
    basis = np.linalg.qr(np.concatenate([draws, gradients]).T)[0] if size > 2 * count else None
    if basis is not None:
        draws, gradients = draws @ basis, gradients @ basis
    of_draws, of_gradients = draws.T @ draws, gradients.T @ gradients
    # Directions that few draws leave undetermined are pulled towards length 1.
    ridge = (1e-12 if count > 1.5 * size else 1e-3) * np.sqrt(np.trace(of_draws) * np.trace(of_gradients)) / size
    identity = ridge * np.eye(len(of_draws))
    lower = np.linalg.cholesky(of_gradients + identity)
    values, vectors = np.linalg.eigh(lower.T @ (of_draws + identity) @ lower)
    root = np.linalg.solve(lower.T, vectors * np.maximum(values, 0) ** 0.25)
    directions = np.linalg.eigh(root @ root.T)[1]
    return (directions if basis is None else basis @ directions).T
