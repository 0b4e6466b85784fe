"""Finds a sensor's spikes in recorded steps by their innovations, as additive outliers (Chang, Tiao and Chen, 1988).

A spike and a true jump both miss their prediction. After a jump the plant goes on from the new reading; after a spike
it goes on from the prediction.
"""

from dataclasses import replace

import numpy as np
import torch

from dubio.agents.model_based.experience import Experience
from dubio.agents.model_based.history import Episodes
from dubio.agents.model_based.observer import GATE

_FEWEST_ROWS, _MOST_ROWS, _MOST_INPUTS, _LONGEST = 60, 3000, 60, 6
_ROUNDS = 4
_EXPLAINED = 0.4  # the most that may be left of the next step's miss, once a spike is taken out
_MOST_SUSPECTS = 0.3  # of the readings: a column that misses so often is one that the regression cannot follow


def without_spikes(experience: Experience) -> Experience:
    """With each spike replaced by what the readings around it imply."""
    data = Episodes.of(experience)
    (rows, size), width = data.states.shape, data.states.shape[1] + data.actions.shape[1]
    history = min(_LONGEST, _MOST_INPUTS // width - 1, rows // (10 * width) - 1, int(np.median(data.ages)))
    columns = np.flatnonzero(~data.setpoints & ~np.isin(data.states, (0, 1)).all(0))
    if history < 0 or data.usable.sum() < _FEWEST_ROWS or not len(columns):
        return experience
    following = data.states + data.changes
    for _ in range(2):  # the second regression is free of the spikes that the first found
        spikes = _spikes(data, history, columns)
        if not spikes.any():
            break
        following, linked = following - spikes, data.previous >= 0
        states = data.states - spikes[data.previous] * linked[:, None]
        data = replace(data, states=states, changes=following - states)
        experience = experience._replace(states=torch.from_numpy(states), next_states=torch.from_numpy(following))
    return experience


def _autoregression(data: Episodes, history: int, columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """Residuals `[N, C]`, their sds, and slopes `[history + 1, C, C]` from each earlier reading to the next.

    A spike is first met as a target, where it shows. The steps that read it afterwards are left out with that one.
    """
    x, y = data.rows(history, np.median(data.actions, 0)), (data.states + data.changes)[:, columns]
    x = np.c_[(x - x.mean(0)) / (scales := x.std(0) + 1e-12 * np.abs(x).max(0) + 1e-300), np.ones(len(x))]
    kept = usable = data.usable & (data.ages >= history)
    for _ in range(_ROUNDS):
        some = np.flatnonzero(kept)[-_MOST_ROWS:]
        weights = np.linalg.solve(x[some].T @ x[some] + 1e-8 * np.eye(x.shape[1]), x[some].T @ y[some])
        residuals = y - x @ weights
        sds = np.maximum(np.quantile(np.abs(residuals[some]), 0.68, 0), 1e-3 * y.std(0))
        suspect = (np.abs(residuals) > 4 * sds).any(1) & (data.ages >= history)
        for _ in range(history + 1):
            suspect = suspect | (suspect[data.previous] & (data.previous >= 0))
        if (usable & ~suspect).sum() < 3 * x.shape[1]:
            break
        kept = usable & ~suspect
    return residuals, sds, (weights[:-1] / scales[:, None]).reshape(history + 1, -1, len(columns))[:, columns]


def _spikes(data: Episodes, history: int, columns: np.ndarray) -> np.ndarray:
    """`[N, D]`: what each step's second reading is off by."""
    spikes = np.zeros(data.states.shape)
    if (data.usable & (data.ages >= history)).sum() < _FEWEST_ROWS // 2:
        return spikes
    residuals, sds, slopes = _autoregression(data, history, columns)
    suspects = (np.abs(residuals) > GATE * sds) & ~data.ended[:, None]
    lasts = []
    for row, c in zip(*np.nonzero(suspects & (suspects.mean(0) < _MOST_SUSPECTS)), strict=True):
        if abs(miss := residuals[row, c]) < GATE * sds[c]:  # an earlier spike has explained it
            continue
        later = [row]
        while len(later) < history + 2 and (step := data.following[later[-1]]) >= 0 and not data.ended[step]:
            later.append(step)
        if len(later) == 1:
            lasts.append((row, c))
            continue
        pattern = np.vstack([np.eye(len(columns))[c], -slopes[: len(later) - 1, c]])
        believed, left = residuals[later[1], c], residuals[later[1], c] - miss * pattern[1, c]
        if abs(believed) > 2 * sds[c] and abs(left) < max(_EXPLAINED * abs(believed), min(abs(believed) / 1.5, 3 * sds[c])):
            near = pattern[:2, c]
            spikes[row, columns[c]] = size = near @ residuals[later[:2], c] / (near @ near)
            residuals[later] -= size * pattern
    for row, c in lasts:  # nothing follows to tell, but the sensor is known to spike
        spikes[row, columns[c]] = residuals[row, c] * spikes[:, columns[c]].any()
    return spikes
