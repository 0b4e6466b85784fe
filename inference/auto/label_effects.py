"""A column with many labels as one number for each: its random effect (Henderson, 1975), found by backfitting."""

import math

import torch
from torch import Tensor

_ROUNDS = 3


def ridge_residuals(design: Tensor, targets: Tensor) -> Tensor:
    """What is left of `targets` `[N, C]` after a lightly penalised regression on standardised columns `[N, F]`."""
    centred, design = targets - targets.mean(0), design - design.mean(0)
    gram = design.T @ design + torch.eye(design.shape[1], dtype=design.dtype) * (1e-3 + design.shape[1] / len(design))
    return centred - design @ torch.linalg.solve(gram, design.T @ centred)


def label_effects(codes: list[Tensor], design: Tensor, targets: Tensor, folds: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each column of `codes` `[N]`, its labels' effects `[labels, C]`, and each row's `[N, C]` without its fold.

    The second is what the members train on: an effect that held a row's own target would be trusted too much. A target
    on which the labels have no clear effect is left out of the last axis.
    """
    fitted = [torch.zeros_like(targets) for _ in codes]
    found: list[tuple[Tensor, Tensor]] = []
    for _ in range(_ROUNDS):
        residuals, found = ridge_residuals(design, targets - sum(fitted)), []
        for position, code in enumerate(codes):
            partial = residuals + fitted[position]
            counts, sums = _totals(code, partial, size := int(code.max()) + 1)
            prior_rows = _noise_over_effect_variance(counts, sums, partial)
            effects = sums / (counts + prior_rows)
            fitted[position] = effects[code]
            residuals = partial - fitted[position]
            own_counts, own_sums = _totals(cell := (folds * size + code), partial, int(cell.max()) + 1)
            held_out = (sums[code] - own_sums[cell]) / (counts[code] - own_counts[cell] + prior_rows)
            found.append((effects[:, prior_rows.isfinite()], held_out[:, prior_rows.isfinite()]))
    return found


def _totals(code: Tensor, values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    return code.bincount(minlength=size)[:, None], values.new_zeros(size, values.shape[1]).index_add(0, code, values)


def _noise_over_effect_variance(counts: Tensor, sums: Tensor, values: Tensor) -> Tensor:
    """By one-way analysis of variance; infinite where the F ratio is within two standard errors of 1."""
    rows, labels = len(values), int((counts > 0).sum())
    if not 1 < labels < rows:
        return torch.full_like(sums[0], math.inf)
    explained = (sums.square() / counts.clamp_min(1)).sum(0)
    between = (explained - sums.sum(0).square() / rows) / (labels - 1)
    within = ((values.square().sum(0) - explained) / (rows - labels)).clamp_min(1e-12)
    clear = between / within > 1 + 2 * math.sqrt(2 / (labels - 1) + 2 / (rows - labels))
    typical_count = (rows - float(counts.square().sum()) / rows) / (labels - 1)
    return (typical_count * within / (between - within)).where(clear, math.inf)
