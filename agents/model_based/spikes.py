"""Finds a sensor's spikes in recorded steps by their innovations, as additive outliers (Chang, Tiao and Chen, 1988).

A spike and a true jump both miss their prediction. After a jump the plant goes on from the new reading; after a spike
it goes on from the prediction.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import toeplitz

from dubio.agents.model_based.experience import Experience
from dubio.agents.model_based.history import Episodes
from dubio.agents.model_based.observer import GATE

_FEWEST_ROWS, _MOST_ROWS, _MOST_INPUTS, _LONGEST = 60, 3000, 60, 6
_ROUNDS, _LONGEST_BURST = 4, 4
_EXPLAINED = 0.25  # the most that may be left of the next step's miss, once a spike is taken out
# A curved plant makes the regression miss too, but in runs, and seldom with a spike's echo.
_CALM, _LEAST_SHARE = 3.5, 0.4  # in sds, of the steps before a spike; and of a column's sudden misses


def without_spikes(experience: Experience) -> Experience:
    """With each spike replaced by what the readings around it imply."""
    data = Episodes.of(experience)
    rows, width = len(data.states), data.states.shape[1] + data.actions.shape[1]
    history = min(_LONGEST, _MOST_INPUTS // width - 1, rows // (10 * width) - 1, int(np.median(data.ages)))
    columns = np.flatnonzero(~data.setpoints & ~np.isin(data.states, (0, 1)).all(0))
    if history < 0 or data.usable.sum() < _FEWEST_ROWS or not len(columns):
        return experience
    following = experience.next_states.numpy()
    for _ in range(2):  # the second regression is free of the spikes that the first found
        spikes = _spikes(data, history, columns)
        if not spikes.any():
            break
        following, linked = following - spikes, data.previous >= 0
        states = np.where(linked[:, None], following[data.previous], data.states)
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


def _burst(misses: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """The sizes of the fewest spikes in a row whose echoes are the later `misses`, or none. Both are in sds."""
    echoes = np.tril(toeplitz(pattern))
    for count in range(1, min(_LONGEST_BURST + 1, max(2, len(misses) - 1))):
        sizes = np.linalg.solve(echoes[:count, :count], misses[:count])
        if abs(sizes[-1]) > GATE and _is_echo(
            np.abs(misses[count:]), np.abs(misses - echoes[:, :count] @ sizes)[count:]
        ):
            return np.linalg.lstsq(echoes[: count + 1, :count], misses[: count + 1])[0]
    return np.zeros(0)


def _is_echo(believed: np.ndarray, left: np.ndarray) -> bool:
    """From the later misses if the readings are `believed`, and what is `left` of them if not."""
    if believed[0] > GATE and left[0] < _EXPLAINED * believed[0]:
        return True
    gain = np.log1p(believed**2 / 4).sum() - np.log1p(left**2 / 4).sum()  # a second spike nearby counts for little
    return bool(gain > 1 and left[0] < 3 and np.median(left) < 2)


def _spikes(data: Episodes, history: int, columns: np.ndarray) -> np.ndarray:
    """`[N, D]`: what each step's second reading is off by."""
    spikes = np.zeros(data.states.shape)
    if (data.usable & (data.ages >= history)).sum() < _FEWEST_ROWS // 2:
        return spikes
    residuals, sds, slopes = _autoregression(data, history, columns)
    onsets, lasts = np.zeros(len(columns)), []
    for row, c in zip(*np.nonzero((np.abs(residuals) > GATE * sds) & ~data.ended[:, None]), strict=True):
        before, later = _chain(data.previous, row, 3)[1:], _chain(data.following, row, history + 2)
        if abs(residuals[row, c]) < GATE * sds[c]:  # an earlier spike has explained it
            continue
        if (np.abs(residuals[before]) > np.maximum(_CALM * sds, abs(residuals[row, c]) / sds[c] / 10 * sds)).any():
            continue
        if len(later := [step for step in later if not data.ended[step]]) == 1:
            lasts.append((row, c))
            continue
        onsets[c] += 1
        pattern = np.vstack([np.eye(len(columns))[c], -slopes[: len(later) - 1, c]])
        for lag, size in enumerate(sds[c] * _burst(residuals[later, c] / sds[c], pattern[:, c])):
            spikes[later[lag], columns[c]] += size
            residuals[later[lag:]] -= size * pattern[: len(later) - lag]
    spikes[:, columns] *= (spikes[:, columns] != 0).sum(0) > _LEAST_SHARE * onsets
    for row, c in lasts:  # nothing follows to tell, but the sensor is known to spike
        spikes[row, columns[c]] = residuals[row, c] * spikes[:, columns[c]].any()
    return spikes


def _chain(links: np.ndarray, row: int, length: int) -> list[int]:
    rows = [row]
    while len(rows) < length and links[rows[-1]] >= 0:
        rows.append(links[rows[-1]])
    return rows
