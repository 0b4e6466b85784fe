"""Dynamics that are linear in their weights: ARX, with or without curved terms (Ljung, 1999).

A long autoregression approaches the Kalman predictor, so it averages a sensor's noise away and does not take it for
motion. Its prior has a variance for each column and for each column's past, from the evidence (MacKay, 1992).
"""

from typing import Any

import numpy as np
import torch
from scipy.linalg import lapack

from dubio.agents.model_based.curved_terms import curved_terms
from dubio.agents.model_based.history import Episodes
from dubio.core.layout import Layout
from dubio.core.posterior import Part, Posterior
from dubio.core.scaling import Scaling, Units
from dubio.inference import Exact
from dubio.inference.linear.belief import GaussianWeights, RegressionBelief
from dubio.models import LinearRegression

SHAPES = ("linear", "quadratic", "cubic", "radial")
_DEGREES_OF_FREEDOM, _REWEIGHTINGS, _EVIDENCE_STEPS = 3.0, 6, 2
_LEAST_NOISE, _WINSOR = 1e-10, 5.0  # a variance of standardised changes; and in sds, where a residual is wild


def _prior_groups(varies: np.ndarray, width: int, size: int, curved: int) -> tuple[np.ndarray, np.ndarray]:
    """A map `[P, R]` from independent coefficients to weights, and the group whose variance each coefficient shares.

    Past states enter by their differences from the present, so that shrinking them leaves the steady state alone.
    """
    inputs = len(varies)
    mapping, groups = np.eye(1 + inputs + curved), np.zeros(1 + inputs + curved, int)
    for column in range(inputs):
        lag, place = divmod(column, width)
        groups[1 + column] = 1 + place + width * (min(lag, 2) if place < size else min(lag, 1))
        if lag and place < size:
            mapping[1 + place, 1 + column] = -1
    groups[1 + inputs :] = 1 + 3 * width
    kept = np.concatenate([[True], varies, np.ones(curved, bool)])
    return mapping[:, kept], np.unique(groups[kept], return_inverse=True)[1]


def _robust_fit(x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The mean, a root of the covariance and the noise variance. Student-t weights keep rare upsets from bending it."""
    weights, precisions, noise = np.ones(len(y)), np.full(groups.max() + 1, 0.1), 0.01
    for _ in range(_REWEIGHTINGS):
        gram, moment = (weighted := x.T * weights) @ x, weighted @ y
        for _ in range(_EVIDENCE_STEPS):
            prior = np.maximum(precisions[groups], 1e-11 * gram.diagonal() / noise)
            root = lapack.dtrtri(np.linalg.cholesky(gram / noise + np.diag(prior)), lower=1)[0].T
            mean = root @ (root.T @ moment) / noise
            determined = np.maximum(1 - prior * np.square(root).sum(1), 0)
            precisions = (np.bincount(groups, determined) + 1e-3) / (np.bincount(groups, mean**2) + 1e-11)
            squares = np.square(y - x @ mean)
            noise = weights @ squares / max(len(y) - determined.sum(), 1) + _LEAST_NOISE
        weights = (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM + squares / noise)
    spread = np.minimum(squares, _WINSOR**2 * noise).sum() / max(len(y) - determined.sum(), 1)
    return mean, root, max(spread, noise)


def fit_autoregression(
    data: Episodes, rows: np.ndarray, chosen: np.ndarray, shape: str, drifts: np.ndarray, setpoints: bool
) -> Posterior | None:
    """The changes of the columns that move, from the `chosen` `rows`. None if the shape does not suit them.

    Residuals that the disturbance filter leaves are linear in the weights, so the filter is applied to both sides.
    `setpoints` says whether the columns that keep still may act on the plant.
    """
    size, width = data.states.shape[1], data.states.shape[1] + data.actions.shape[1]
    history = rows.shape[1] // width - 1
    units = row_units(rows[chosen], width)
    x, varies = units.to_model(torch.from_numpy(rows)), np.ptp(rows[chosen, :width], axis=0) > 0
    varies[:size] &= setpoints | ~data.setpoints
    curved = None
    if shape != "linear":
        curved = curved_terms(shape, x.numpy()[chosen], np.flatnonzero(varies), width, size, units, speeds=history > 0)
        if curved is None:
            return None
        x = curved(x)
    mapping, groups = _prior_groups(np.tile(varies, history + 1), width, size, x.shape[1] - rows.shape[1])
    changes = data.changes[:, ~data.setpoints]
    scales = np.sqrt(np.square(changes[chosen]).mean(0)) + 1e-300
    both = np.hstack([changes / scales, mapping[0] + x.numpy() @ mapping[1:]])
    filtered, laws = {}, []
    for target, drift in enumerate(drifts[~data.setpoints].tolist()):
        gains = data.gains(drift, history)
        if drift not in filtered:
            filtered[drift] = ((both - data.disturbances(both, drift, history)) * np.sqrt(1 - gains)[:, None])[chosen]
        mean, root, noise = _robust_fit(filtered[drift][:, len(scales) :], filtered[drift][:, target], groups)
        laws.append((mapping @ mean, mapping @ root, noise / (1 - np.median(gains))))
    return linear_posterior(laws, units, scales, curved)


def row_units(rows: np.ndarray, width: int) -> Units:
    """The same for each step of a history."""
    now, steps = Units.of(torch.from_numpy(rows[:, :width])), rows.shape[1] // width
    return Units(now.shift.repeat(steps), now.scale.repeat(steps))


def linear_posterior(laws: list[tuple[Any, ...]], units: Units, scales: np.ndarray, curved: Any) -> Posterior:
    """From each target's mean weights, the root of their covariance, and its noise's variance."""
    parts = []
    for (mean, root, noise), scale in zip(laws, scales, strict=True):
        law = GaussianWeights(torch.from_numpy(mean)[None], torch.from_numpy(root)[None])
        belief = RegressionBelief(law, True, units.shift.new_tensor([noise]), basis=curved)
        parts.append(Part(belief, Scaling(units, Units(units.shift.new_zeros(1), units.shift.new_tensor([scale])))))
    return Posterior(LinearRegression(), Exact(), tuple(parts), Layout(len(units.shift), None, None, False, None))
