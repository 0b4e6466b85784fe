"""Whether a fit's one-step errors are the white noise that its model says they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_STRONG = 0.4  # an autocorrelation that spoils forecasts, and is not only detectable
_SPIKE = 12.0  # times a change that is already among the largest tenth
_WILD = 6.0  # standard deviations


@dataclass(frozen=True)
class ResidualCheck:
    """Tests of the standardised one-step errors.

    Args:
        p_value: Of Ljung and Box's (1978) test that they are not correlated.
        lag: Where their autocorrelation is largest.
        autocorrelation: Its value there.
        outliers: The steps at which they are beyond 6 robust standard deviations.
        problems: What is wrong enough to matter, in words.
    """

    p_value: float
    lag: int
    autocorrelation: float
    outliers: tuple[int, ...]
    problems: tuple[str, ...]


def check_residuals(residuals: np.ndarray, longest: float, learned: int) -> ResidualCheck:
    """`residuals` `[T]` has NaN for gaps. `longest` is the longest season, and `learned` counts the parameters."""
    from scipy.special import chdtrc

    present = ~np.isnan(residuals)
    if (count := int(present.sum())) < 12 or not (scale := 1.4826 * np.median(np.abs(residuals[present]))) > 0:
        return ResidualCheck(1.0, 1, 0.0, (), ())
    scale = max(scale, 0.5)
    errors = np.where(present, residuals.clip(-4 * scale, 4 * scale), 0.0)  # one spike must not hide a pattern
    errors[present] -= errors[present].mean()
    products, pairs = (_lagged_products(values, min(count // 3, 400)) for values in (errors, present))
    correlations = products[1:] / np.maximum(pairs[1:], 1) / (products[0] / count or 1.0)
    scores = correlations * np.sqrt(np.maximum(pairs[1:], 0))
    lags = min(max(10, int(2 * longest)), 48, count // 4)
    p_value = float(chdtrc(max(lags - learned + 1, 1), np.square(scores[:lags]).sum()))
    # A season shows at every multiple of its period, and the first is the one to name.
    lag = int(np.argmax(scores >= 0.9 * scores.max()) if scores.max() > 0.7 * -scores.min() else scores.argmin()) + 1
    outliers, problems = np.flatnonzero(np.abs(np.nan_to_num(residuals)) > _WILD * scale).tolist(), []
    if abs(found := float(correlations[lag - 1])) > _STRONG and abs(scores[lag - 1]) > math.sqrt(2 * math.log(1e6)):
        advice = f"if it is a season, add {lag} to seasons" if found > 0 and lag > 2 else "raise autoregressive"
        problems.append(f"the one-step errors have a correlation of {found:.2f} at lag {lag}; {advice}")
    return ResidualCheck(p_value, lag, found, tuple(outliers), tuple(problems))


def spikes(y: np.ndarray, x: np.ndarray | None, seasons: Sequence[float], may_be_log: bool) -> np.ndarray:
    """The steps at which y is so far from its neighbours that a fit would take it for the size of all the noise.

    A season or a regressor that could explain a reading spares it, and so does being ordinary on the log scale.
    """
    from scipy.ndimage import median_filter

    if len(steps := np.flatnonzero(~np.isnan(y))) < 20:
        return steps[:0]
    seen, far, excess = y[steps], np.ones(len(steps), bool), np.zeros(len(y))
    for values in (np.log(seen), seen) if may_be_log and seen.min() > 0 else (seen,):
        excess[steps] = np.abs(values - median_filter(values, 5, mode="mirror"))
        usual = max(np.quantile(sizes, 0.9, method="lower") for sizes in (excess[steps], np.abs(np.diff(values))))
        far &= (excess[steps] > _SPIKE * usual) & (usual > 0)
    if x is not None and far.any():
        rows = x.reshape(len(y), -1)[steps]
        low, high = np.quantile(rows, [0.1, 0.9], axis=0)
        far &= ((2 * low - high <= rows) & (rows <= 2 * high - low)).all(1)

    def recurs(step: int) -> bool:
        others = [step + sign * round(period) + slip for period in seasons for sign in (1, -1) for slip in (-1, 0, 1)]
        return any(excess[other] > 0.2 * excess[step] for other in others if 0 <= other < len(y))

    return np.array([step for step in steps[far] if not recurs(step)], int)


def _lagged_products(values: np.ndarray, lags: int) -> np.ndarray:
    size = 2 ** (len(values) + lags).bit_length()
    return np.fft.irfft(np.abs(np.fft.rfft(values.astype(float), size)) ** 2, size)[: lags + 1]
