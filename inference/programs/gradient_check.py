"""Whether a density's gradient is its slope. Where it is not, a sampler's other symptoms only mislead."""

import numpy as np

from dubio.core.randomness import thinned
from dubio.inference.programs.target import Target

_POINTS, _STEPS = 12, np.logspace(-2, -7, 6)


def gradient_problems(target: Target, points: np.ndarray) -> list[str]:
    """At and near some of a method's `points` `[..., D]`, by central differences of every size."""
    if not (target.gradients and target.compiled) or target.density.raw or target.batch:
        return []
    rng, flat = np.random.default_rng(0), points.reshape(-1, target.size)
    scale, wrong = flat.std(0) + 1e-6, []
    for point in flat[thinned(len(flat), _POINTS).numpy()]:
        point, direction = point + 1e-6 * scale * rng.normal(size=target.size), scale * rng.normal(size=target.size)
        result, offsets = target(point), _STEPS[:, None] * direction
        with np.errstate(all="ignore"):
            slopes = (target.at_rows(point + offsets)[:, 0] - target.at_rows(point - offsets)[:, 0]) / (2 * _STEPS)
            parts = result[1:] * direction
            is_right = (np.abs(slopes - parts.sum()) <= 0.02 * np.abs(parts).sum() + 1e-6).any()
        wrong += [not is_right] * bool(np.isfinite(slopes).all())
    problem = (
        "the gradient of its density is undefined or wrong at its draws, as that of eigh is where values repeat, "
        "or that of a NaN in the unused side of torch.where; rewrite that step, or use MetropolisHastings"
    )
    return [problem] * (sum(wrong) > _POINTS // 4)
