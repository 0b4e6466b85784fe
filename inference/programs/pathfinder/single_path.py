"""One run of Pathfinder, and the Gaussian that it gives."""

import math
from typing import NamedTuple

import numpy as np

from dubio.inference.programs.pathfinder.path_loop import apply_factors, follow_path
from dubio.inference.programs.target import Target
from dubio.inference.programs.threads import check_running


def _through_factors(rows: np.ndarray, ws: np.ndarray, us: np.ndarray) -> np.ndarray:
    """Each of `rows` after `x += (w . x) u` for each pair in turn."""
    result = np.array(rows, order="C")
    apply_factors(result, np.array(ws, order="C"), np.array(us, order="C"))
    return result


class ProductGaussian(NamedTuple):
    """A Gaussian whose covariance has the root `diag(scale) (I + u_1 w_1^T) ... (I + u_R w_R^T)`."""

    mean: np.ndarray  # [D]
    scale: np.ndarray  # [D]
    us: np.ndarray  # [R, D]
    ws: np.ndarray  # [R, D]

    def offsets(self, noise: np.ndarray) -> np.ndarray:
        """From standard normal `noise` `[N, D]` to draws less the mean."""
        return _through_factors(noise, self.ws[::-1], self.us[::-1]) * self.scale

    def squared_distances(self, points: np.ndarray) -> np.ndarray:
        """Of `points` `[N, D]` from the mean, in the Gaussian's own metric."""
        inverse_us = -self.us / (1 + np.einsum("ij,ij->i", self.us, self.ws))[:, None]
        noise = _through_factors((points - self.mean) / self.scale, self.ws, inverse_us)
        return np.einsum("ij,ij->i", noise, noise)

    def log_normaliser(self) -> float:
        log_det = np.log(self.scale).sum() + np.log(np.abs(1 + (self.us * self.ws).sum(1))).sum()
        return float(log_det + len(self.mean) / 2 * math.log(2 * math.pi))


class PathSettings(NamedTuple):
    gradients: int  # the most to evaluate
    history: int  # the pairs that L-BFGS keeps
    spacing: float  # the factor by which the iteration count grows from one ELBO to the next
    # Whether to measure the whole Hessian, which takes a gradient for each dimension. The second implies the first.
    measures_if_slow: bool
    measures_at_end: bool


class Path(NamedTuple):
    end: np.ndarray
    height: float  # the log density at the end
    converged: bool  # whether the end is a mode
    elbo: float  # minus infinity if every Gaussian covered places with no density; then `gaussian` means nothing
    gaussian: ProductGaussian

    def shares_mode(self, other: "Path") -> bool:
        """Whether both converged, and to points much nearer to each other than two draws would be."""
        if not (self.converged and other.converged and abs(self.height - other.height) < 1):
            return False
        apart = self.gaussian.mean + other.end - self.end
        return bool(self.gaussian.squared_distances(apart[None])[0] < 1 + len(apart) / 4)


def single_path(
    target: Target, start: np.ndarray, noise: np.ndarray, settings: PathSettings, counter: np.ndarray
) -> Path:
    """Each ELBO is from the draws `noise` `[K, D]` and their negatives. `counter[0]` counts the gradients.

    With no draws, the Gaussian is that of the last iteration, and its ELBO means nothing.
    """
    *found, gaussian = follow_path(target.handle(), target.gradients, start, noise, settings, target.stop, counter)
    check_running(target)
    return Path._make([*found, ProductGaussian(*gaussian)])
