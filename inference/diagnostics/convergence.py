"""Rank-normalised R-hat and effective sample sizes (Vehtari et al., 2021), and the energy check (Betancourt, 2016).

They are written here because they run after every fit, where ArviZ would take longer than the sampling.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from dubio.native.jit import copy, inner, native_in_place

_BLOCK = 2**17  # values handled at a time
_TAIL_PROBABILITY = 0.05


class Diagnostics(NamedTuple):
    """One entry for each column. A constant column has NaN."""

    mcse_mean: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray


def diagnose(draws: np.ndarray) -> Diagnostics:
    """`draws` is `[chains, draws, columns]`."""
    chains, length, columns = draws.shape
    results = np.full((columns, 4), np.nan)
    half = length // 2
    if half >= 2 and columns:
        width, scores = max(1, _BLOCK // (chains * length)), _normal_scores(2 * half * chains)

        def diagnose_block(start: int) -> None:
            block = np.moveaxis(draws[..., start : start + width], -1, 0)
            halves = np.stack([block[..., :half], block[..., -half:]], 2).reshape(len(block), -1)
            halves = np.ascontiguousarray(halves, np.float64)
            room = np.empty((2, halves.shape[1])), np.empty(halves.shape[1], np.int64)
            _diagnose(halves, _orders(halves), scores, 2 * chains, room, results[start : start + width])

        if columns <= width:
            diagnose_block(0)
        else:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(diagnose_block, range(0, columns, width)))
    return Diagnostics(*results.T)


def energy_fraction(energy: np.ndarray) -> np.ndarray:
    """For each chain of `energy` `[chains, draws]`, how well fresh momenta explore its energy levels (BFMI)."""
    return np.square(np.diff(energy)).mean(1) / energy.var(1, ddof=1)


def _orders(rows: np.ndarray) -> np.ndarray:
    """`argsort` of each row, three times sooner: positions ride in the values' lowest bits through a plain sort."""
    mask = (1 << rows.shape[1].bit_length()) - 1
    keys = (rows.view(np.int64) & ~mask) | np.arange(rows.shape[1])
    keys.view(np.float64).sort()
    keys &= mask
    # Values that differ only in those bits, or are not finite, can come out of order.
    _check_orders(rows, keys, are_sorted := np.ones(len(rows), np.bool_))
    for row in np.flatnonzero(~are_sorted):
        keys[row] = np.argsort(rows[row])
    return keys


@native_in_place
def _check_orders(rows: Any, orders: Any, found: Any) -> None:
    """Clear `found` for each row that its order does not sort."""
    for row in range(len(rows)):
        values, order = rows[row], orders[row]
        for i in range(len(values)):
            if not (abs(values[i]) < np.inf and order[i] < len(values)):
                found[row] = False
        # The keys of zeros are subnormal, and a sort that flushed them would repeat a position.
        for i in range(1, len(values) * found[row]):
            if order[i] == order[i - 1] or values[order[i]] < values[order[i - 1]]:
                found[row] = False


@lru_cache(maxsize=4)
def _normal_scores(count: int) -> np.ndarray:
    """For the ranks 1, 1.5, 2, ..., count."""
    ranks = torch.arange(2, 2 * count + 1, dtype=torch.float64) / 2
    return torch.special.ndtri((ranks - 3 / 8) / (count + 1 / 4)).numpy()


@inner
def _rank_normalise(values: Any, order: Any, scores: Any, result: Any) -> None:
    first = 0
    while first < len(order):
        last = first
        while last + 1 < len(order) and values[order[last + 1]] == values[order[first]]:
            last += 1
        for position in range(first, last + 1):
            result[order[position]] = scores[first + last]
        first = last + 1


@inner
def _centre(values: Any, chains: int) -> tuple[float, float]:
    """Centre each chain in place. Returns the variance within the chains, and the variance between their means."""
    length = len(values) // chains
    within = total = squares = 0.0
    origin = values[0]
    for chain in range(chains):
        row, mean = values[chain * length : (chain + 1) * length], 0.0
        for i in range(length):
            mean += row[i]
        mean /= length
        for i in range(length):
            row[i] -= mean
            within += row[i] * row[i]
        total += mean - origin
        squares += (mean - origin) ** 2
    return within / (chains * (length - 1)), max(squares - total**2 / chains, 0.0) / (chains - 1)


@inner
def _autocovariance(centred: Any, chains: int, lag: int) -> float:
    length, total = len(centred) // chains, 0.0
    for chain in range(chains):
        row = centred[chain * length : (chain + 1) * length]
        later = row[lag:]
        for i in range(length - lag):
            total += row[i] * later[i]
    return total / len(centred)


@inner
def _ess_and_r_hat(values: Any, chains: int) -> tuple[float, float]:
    """The effective size by Geyer's (1992) initial monotone sequence, and R-hat. Overwrites `values`."""
    length = len(values) // chains
    within, between = _centre(values, chains)
    variance = within * (length - 1) / length + between
    if not variance > 0:
        return float(len(values)), 1.0
    tau, previous, lag, even = -1.0, np.inf, 0, 1.0
    while True:
        pair = even + 1 - (within - _autocovariance(values, chains, lag + 1)) / variance
        if not pair > 0 or lag + 4 >= length:
            break
        previous = min(previous, pair)
        tau += 2 * previous
        lag += 2
        even = 1 - (within - _autocovariance(values, chains, lag)) / variance
    tau = max(tau + max(even, 0.0), 1 / math.log10(len(values)))
    return len(values) / tau, math.sqrt(variance / within)


@native_in_place
def _diagnose(columns: Any, orders: Any, scores: Any, chains: int, room: Any, results: Any) -> None:
    count, work, distance, by_distance = columns.shape[1], room[0][0], room[0][1], room[1]
    for column in range(len(columns)):
        values, order = columns[column], orders[column]
        if not values[order[0]] < values[order[-1]]:
            continue
        copy(values, work)
        variance = _centre(work, 1)[0]  # as one chain
        copy(values, work)
        size = _ess_and_r_hat(work, chains)[0]
        _rank_normalise(values, order, scores, work)
        bulk, r_hat = _ess_and_r_hat(work, chains)
        tail = np.inf
        for level in (_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY):
            threshold = values[order[int(level * (count - 1))]]
            for i in range(count):
                work[i] = values[i] <= threshold
            tail = min(tail, _ess_and_r_hat(work, chains)[0])
        # Distances from the median reveal chains that differ in spread. Their order is a merge of the two sides.
        below, above = count // 2 - 1, count // 2
        median = (values[order[below]] + values[order[above]]) / 2
        for i in range(count):
            distance[i] = abs(values[i] - median)
        for i in range(count):
            if above == count or (below >= 0 and distance[order[below]] <= distance[order[above]]):
                by_distance[i], below = order[below], below - 1
            else:
                by_distance[i], above = order[above], above + 1
        _rank_normalise(distance, by_distance, scores, work)
        within, between = _centre(work, chains)
        folded = math.sqrt(1 - chains / count + between / within) if within + between > 0 else 1.0
        results[column, 0], results[column, 1] = math.sqrt(variance / size), bulk
        results[column, 2], results[column, 3] = tail, max(r_hat, folded)
