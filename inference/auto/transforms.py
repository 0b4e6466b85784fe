"""Chooses the target's warp: the one under which a Gaussian process on a few rows has the most evidence."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dubio.core.posterior import Posterior
from dubio.inference.auto.limits import ClippedWarp
from dubio.inference.auto.support import Support
from dubio.inference.warping import Warp

_WIDTHS = 4.0, 1.0, 0.25, 0.06  # in distances from the anchor to the median
_SOFTNESS = 0.05, 0.2, 1.0  # in distances between two limits
_FEW_VALUES = 12  # a target with no more is a scale of scores, which a warp could only put spikes on
_NOISE_RATIOS = torch.logspace(-6, 3, 46, dtype=torch.float64)

# From some rows, their transformed targets and an earlier fit, to a Gaussian process.
Fit = Callable[[Tensor, Tensor, Posterior | None], Posterior]


def to_model(warp: Warp, y: Tensor) -> Tensor:
    """Of targets that were observed, and so may lie on a limit."""
    return warp.to_model(warp.inside(y) if isinstance(warp, ClippedWarp) else y)


def _candidates(y: Tensor, support: Support, step: float) -> list[Warp]:
    """The first changes nothing but the units."""
    limited, v = support.limited(y)
    found = [limited(Warp.affine(v))]
    if len(y.unique()) <= _FEW_VALUES and not support.whole:
        return found
    distances = (v - v.median()).abs()
    heavy_tailed = distances.max() > 10 * distances[distances > 0].median() if distances.any() else False
    anchors = [v.min(), v.max(), *[v.median()] * bool(heavy_tailed)]
    for anchor in anchors if len(y.unique()) > _FEW_VALUES else anchors[: len(y.unique()) > 2]:
        distances = (v - anchor).abs()
        widths = (v.new_tensor(_WIDTHS) * distances[distances > 0].median()).clamp_min(2 * step).unique()
        found += [limited(Warp.around(v, anchor, width)) for width in widths]
    if (gap := v.min() - support.least) > 0 and gap.isfinite():  # a plain logarithm
        found.append(limited(Warp.around(v, v.new_tensor(support.least), gap.clamp_min(2 * step) / 2)))
    if math.isfinite(span := support.most - support.least) and not support.whole:
        found += [limited(Warp.affine(v)) for limited, v in (support.limited(y, share * span) for share in _SOFTNESS)]
    return found


def _evidences(process: Posterior, x: Tensor, y: Tensor, warps: list[Warp]) -> Tensor:
    """Of `y` under each warp, with the lengthscales of `process` and the best variances of signal and noise."""
    belief, scaling = process._beliefs()[0]
    values, vectors = torch.linalg.eigh(belief.process.gram(scaling.x.to_model(x)))
    totals = (values / values.mean()).clamp_min(0) + _NOISE_RATIOS[:, None]
    z = torch.cat([to_model(warp, y) for warp in warps], 1)
    misfits = totals.reciprocal() @ (vectors.T @ (z - z.mean(0))).square() / len(x)
    each = -0.5 * (len(x) * misfits.log() + totals.log().sum(1, keepdim=True))
    jacobians = [warp.derivative(own).log().sum() for warp, own in zip(warps, z.T, strict=True)]
    return (each.amax(0) - torch.stack(jacobians)).nan_to_num(-math.inf, -math.inf)


def _significant_gain(rows: int) -> float:
    """In log evidence: more than chance, and enough for each row to be worth a transform."""
    return 3 + 0.03 * rows


def chosen_warp(
    x: Tensor, y: Tensor, support: Support, step: float, few: Tensor, more: Tensor, fit: Fit
) -> tuple[Warp, Posterior | None]:
    """The warp, judged on the rows `few` and confirmed on `more`; and the process that was fitted under it."""
    if len(warps := _candidates(y, support, step)) == 1:
        return warps[0], None
    distances = (y - y.median()).abs()
    if distances.max() > 100 * distances[distances > 0].median():  # a sample without it would show no need
        few, more = (torch.cat([rows, distances.argmax(0)]).unique() for rows in (few, more))
    plain = fit(few, to_model(warps[0], y), None)
    before = _evidences(plain, x[few], y[few], warps)
    # These lengthscales suit the untransformed target, so a small gain may grow under its own.
    if before.max() < before[0] + _significant_gain(len(few)) / 3:
        return warps[0], plain
    warped = fit(few, to_model(warps[int(before.argmax())], y), plain)
    after = _evidences(warped, x[few], y[few], warps)
    best, gain = warps[int(after.argmax())], float(after.max() - max(before[0], after[0]))
    # A process on too few rows misses a part of the function, and takes its tails for those of the noise.
    if len(more) > len(few) and 1 < gain / _significant_gain(len(few)) < 3:
        few, gain = (
            more,
            float(_evidences(warped, x[more], y[more], [best]) - _evidences(plain, x[more], y[more], warps[:1])),
        )
    return (best, warped) if gain > _significant_gain(len(few)) else (warps[0], plain)
