"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import numpy as np

MAX_PARETO_K = 0.7


def pareto_smoothed(log_ratios: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights that sum to 1, and the shape k of the generalised Pareto whose quantiles replace the largest."""
    ratios, order = np.exp(log_ratios - log_ratios.max()), np.argsort(log_ratios)
    count = int(np.ceil(min(len(ratios) / 5, 3 * np.sqrt(len(ratios)))))
    tail, threshold = order[-count:], ratios[order[-count - 1]]
    excess = ratios[tail] - threshold
    if not excess[int(count / 4 + 0.5) - 1] > 1e-300:
        return ratios / ratios.sum(), np.inf if ratios.min() < 0.5 else 0.0
    shape, scale = _generalised_pareto(excess)
    quantiles = scale * np.expm1(-shape * np.log1p(-(np.arange(count) + 0.5) / count)) / shape
    ratios[tail] = np.fmin(threshold + quantiles, 1.0)
    return ratios / ratios.sum(), shape


def _generalised_pareto(excess: np.ndarray) -> tuple[float, float]:
    """The shape and the scale of sorted values, by Zhang and Stephens (2009), with the shape pulled towards a half."""
    count, grid = len(excess), 30 + int(np.sqrt(len(excess)))
    rates = 1 / excess[-1] + (1 - np.sqrt(grid / (np.arange(grid) + 0.5))) / (3 * excess[int(count / 4 + 0.5) - 1])
    shapes = np.log1p(-np.outer(rates, excess)).mean(1)
    profile = count * (np.log(-rates / shapes) - shapes - 1)
    weights = np.exp(profile - profile.max())
    rate = weights @ rates / weights.sum()
    shape = np.log1p(-rate * excess).mean()
    return float((count * shape + 5) / (count + 10)), float(-shape / rate)
