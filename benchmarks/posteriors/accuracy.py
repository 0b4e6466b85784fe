"""How far draws are from a reference posterior, by ArviZ's estimates of Monte Carlo error."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import norm

from benchmarks.posteriors.data import Data

Draws = Mapping[str, np.ndarray]  # each site's [chains, draws, ...]


def limit(comparisons: int, level: float = 0.05) -> float:
    """The size that any of so many standard normal errors exceeds with a chance of at most `level`."""
    return float(norm.isf(level / 2 / comparisons))


def element(draws: Draws, label: str) -> np.ndarray:
    """The draws `[chains, draws]` of a label such as "beta[1]"."""
    site, _, index = label.rstrip("]").partition("[")
    return draws[site].reshape(*draws[site].shape[:2], -1)[..., int(index or 0)]


def smallest_ess(draws: Draws) -> float:
    """The smallest bulk ESS of any element of any site."""
    import arviz

    tables = (values.reshape(*values.shape[:2], -1) for values in draws.values())
    return float(np.min([arviz.ess(table[..., column]) for table in tables for column in range(table.shape[2])]))


def errors(draws: Draws, reference: Data) -> dict[str, float]:
    """The largest errors of a mean and of an sd, in combined standard errors, and the smallest bulk ESS."""
    import arviz

    means, sds, sizes = [], [], []
    for label, truth in reference.items():
        values = element(draws, label)
        squares, sd = (values - values.mean()) ** 2, values.std(ddof=1)
        mcse_mean, mcse_sd = arviz.mcse(values), arviz.mcse(squares) / (2 * sd)  # by the delta method
        # The reference gives no error for its sd. That follows from the kurtosis and the reference's own ESS.
        reference_mcse_sd = truth["mcse_mean"] * squares.std() / (2 * sd**2)
        means.append(abs(values.mean() - truth["mean"]) / np.hypot(mcse_mean, truth["mcse_mean"]))
        sds.append(abs(sd - truth["sd"]) / np.hypot(mcse_sd, reference_mcse_sd))
        sizes.append(arviz.ess(values))
    return {"mean": float(np.max(means)), "sd": float(np.max(sds)), "ess": float(np.min(sizes))}
