"""Checks a Gaussian approximation by the posterior's density and gradient at its draws.

The Pareto k diagnostic is that of Yao et al. (2018). Here it warns only if the importance ESS is low as well.
"""

import numpy as np

from dubio.core.errors import listing
from dubio.inference.diagnostics.psis import MAX_PARETO_K, pareto_smoothed
from dubio.inference.programs.approximation import Approximation
from dubio.inference.programs.target import Target

_MIN_DRAWS, _MAX_DRAWS, _ROW_BUDGET = 100, 1000, 1e8
_MAX_SD_RATIO = 1.5
_MIN_RELATIVE_ESS = 0.05


def check_gaussian(
    target: Target, gaussian: Approximation, points: np.ndarray
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The statistic "pareto_k", and a problem if the approximation is too narrow or misses much of the posterior."""
    # On very long data fewer draws are checked, so that this stays a small part of the work.
    points = points[: int(np.clip(_ROW_BUDGET / (target.density.sites.rows + 1), _MIN_DRAWS, _MAX_DRAWS))]
    if len(points) < _MIN_DRAWS:
        return {}, []
    results = target.at_rows(points)
    defined = np.isfinite(results).all(1)
    if defined.mean() < 0.9:
        return {}, ["the Gaussian covers values at which the program is undefined; constrain those sites"]
    points, results = points[defined], results[defined]
    log_ratios = results[:, 0] + gaussian.squared_distances(points) / 2
    shape, ratios, problems = pareto_smoothed(log_ratios)[1], np.exp(log_ratios - log_ratios.max()), []
    sd_ratios = _sd_ratios(gaussian, points, results[:, 1:])
    if sd_ratios.max() > _MAX_SD_RATIO:
        names = np.array(target.density.coordinate_names())[sd_ratios > _MAX_SD_RATIO].tolist()
        problems.append(
            f"its sds for {listing(names, 4)} are up to {sd_ratios.max():.1f} times too small, because it leaves out "
            'correlations; use guide="full_rank", or NUTS'
        )
    elif shape > MAX_PARETO_K and ratios.mean() ** 2 < _MIN_RELATIVE_ESS * np.square(ratios).mean():
        problems.append(
            f"the Gaussian misses much of the posterior (Pareto k is {shape:.2f}), so its intervals are unreliable; "
            "use NUTS"
        )
    return {"pareto_k": np.array(shape)}, problems


def _sd_ratios(gaussian: Approximation, points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """The sds implied by regressing the gradients on the draws, over the guide's own. Full guides are not checked."""
    size = points.shape[1]
    if not gaussian.sd.any() or len(points) < 5 * size:
        return np.ones(size)
    sd = gaussian.marginal_sd
    hessian = np.linalg.lstsq((points - points.mean(0)) / sd, (gradients - gradients.mean(0)) * sd)[0]
    values, vectors = np.linalg.eigh(-(hessian + hessian.T) / 2)
    # A curvature below the regression's own error cannot be told from that error.
    error = np.linalg.norm(hessian - hessian.T, 2) / 2
    return np.sqrt(np.square(vectors) @ (1 / np.maximum(values, max(error, 1e-12))))
