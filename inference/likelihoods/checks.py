"""Whether targets suit a likelihood: before the fit, and by its residuals."""

import torch
from torch import Tensor

from dubio.core.errors import InputError, listing, warn
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import thinned
from dubio.models.likelihoods import Poisson, StudentT, likelihood_of, models_counts

_CHECKED_ROWS = 2000
_INLIERS = 0.999
_MAX_DISPERSION, _FALSE_ALARMS = 1.5, 1e-4


def require_support(model: object, data: Data) -> None:
    y = data.y[:, 0]
    faults = {"negative": y < 0, "not a whole number": y != y.round(), "too large to count exactly": y > 2**53}
    for fault, found in faults.items() if models_counts(model) else ():
        if found.any():
            rows = (torch.arange(len(y)) if data.kept is None else data.kept.nonzero()[:, 0])[found].tolist()
            raise InputError(
                f"y is {fault} in {'row' if len(rows) == 1 else 'rows'} {listing(rows)}, such as {float(y[found][0])}, "
                f"but likelihood={model.likelihood!r} is for counts 0, 1, 2, ...; for measurements use "  # type: ignore[attr-defined]
                "'gaussian' or 'student_t'"
            )


@torch.no_grad()
def warn_if_overdispersed(model: object, belief: Belief, x: Tensor, y: Tensor) -> None:
    """Pearson's test of a Poisson fit, against the variance that the statistic has when counts are small."""
    if not isinstance(likelihood_of(model), Poisson):
        return
    from scipy.stats import chi2

    rows = thinned(len(x), _CHECKED_ROWS)
    mean = belief.predict(x[rows]).mean[:, 0]  # type: ignore[union-attr]
    # A single event where next to none were expected must not decide it.
    expected = mean / (mean + 0.5)
    ratio = float(((y[rows] - mean).square() / (mean + 0.5)).sum() / expected.sum())
    freedom = float(2 * expected.sum() ** 2 / ((2 * mean**2 + mean) / (mean + 0.5) ** 2).sum())
    if ratio > _MAX_DISPERSION and chi2.sf(ratio * freedom, freedom) < _FALSE_ALARMS:
        warn(
            f"the counts vary {ratio:.3g} times as much as Poisson counts would, so intervals will be too narrow; "
            'use likelihood="negative_binomial"'
        )


@torch.no_grad()
def warn_if_outliers_gather(model: object, belief: Belief, x: Tensor, y: Tensor) -> None:
    """Noise strikes rows independently. Outliers whose nearest rows err the same way are a feature that was missed."""
    if not isinstance(likelihood_of(model), StudentT) or len(x) < 2:
        return
    from scipy.stats import binom

    x, y = x[rows := thinned(len(x), _CHECKED_ROWS)], y[rows]
    low, high = belief.predict(x).interval(_INLIERS)  # type: ignore[union-attr]
    side = (y > high[:, 0]).long() - (y < low[:, 0]).long()
    nearest = torch.cdist(x, x).fill_diagonal_(torch.inf).argmin(1)
    outliers, alike = int((side != 0).sum()), int(((side != 0) & (side[nearest] == side)).sum())
    # Two rows are often each other's nearest, so a pair counts once.
    if 2 * alike > outliers and binom.sf(alike // 2 - 1, (outliers + 1) // 2, outliers / len(x)) < _FALSE_ALARMS:
        warn(
            f"this fit takes {outliers} rows for outliers, but they lie together and err the same way, so they may be "
            'signal; compare likelihood="gaussian"'
        )
