"""The states of a structural model, and the linear Gaussian arrays that its parameters fill."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dubio.core.distributions.covariances import lyapunov
from dubio.models.state_space.linear_gaussian import LinearGaussian

_ALL_HARMONICS_UP_TO = 13  # a longer season gets as many as the data support
_MOST_HARMONICS = 30
_LAGS = 3


def frequencies(seasons: Sequence[float], harmonics: Sequence[int]) -> list[list[float]]:
    """Each season's harmonics in cycles a step. One that a shorter season has too is left to that."""
    taken: set[float] = set()
    found: list[list[float]] = [[] for _ in seasons]
    for place in np.argsort(seasons):
        for cycles in np.arange(1, harmonics[place] + 1) / seasons[place]:
            if round(cycles, 9) not in taken:
                taken.add(round(cycles, 9))
                found[place].append(float(cycles))
    return found


def supported_harmonics(seasons: Sequence[float], y: np.ndarray) -> tuple[int, ...]:
    """For each long season in turn, the number that is best by Hannan and Quinn's criterion.

    The changes of y are regressed on their own lags and on waves, which is quick beside fitting each model.
    """
    counts = [int(period // 2) if period <= _ALL_HARMONICS_UP_TO else 1 for period in seasons]
    recent = y[-int(max(5000, 3 * max(seasons, default=0))) :]
    times = np.flatnonzero(~np.isnan(recent))
    if max(seasons, default=0) <= _ALL_HARMONICS_UP_TO or len(times) < 16:
        return tuple(counts)
    changes, later = np.diff(recent[times]), times[1:]
    lags = [np.ones(len(changes)), *(np.r_[np.zeros(lag), changes[:-lag]] for lag in range(1, _LAGS + 1))]

    def waves(cycles: Sequence[float]) -> list[np.ndarray]:
        return [np.diff(wave(math.tau * f * times)) for f in cycles for wave in (np.cos, np.sin)]

    for place in (place for place in np.argsort(seasons) if seasons[place] > _ALL_HARMONICS_UP_TO):
        others = [f for at, each in enumerate(frequencies(seasons, counts)) if at != place for f in each]
        most = min(int(seasons[place] // 2), _MOST_HARMONICS, max(len(later) // 6, 1))
        own = [k for k in range(1, most + 1) if not np.isclose(others, k / seasons[place], 1e-9, 0).any()]
        fixed = lags + waves(others)
        columns = np.stack([*fixed, *waves([k / seasons[place] for k in own]), changes], 1)
        if not own or columns.shape[1] >= len(columns):
            continue
        # The last column of the triangular factor says how much each further column explains.
        unexplained = np.square(np.asarray(np.linalg.qr(columns, mode="r"))[::-1, -1]).cumsum()[::-1][
            len(fixed) + 2 :: 2
        ]
        penalty = 4 * math.log(math.log(len(changes))) * np.arange(len(own))
        counts[place] = own[np.argmin(len(changes) * np.log(unexplained + 1e-300) + penalty)]
    return tuple(counts)


class Components:
    """The states are the level, the slope, the autoregression, the seasons and the regressors' coefficients.

    The variances are the noise's and then those of each part that there is, in that order. The coefficients are the
    damping, if there is one, and then the autoregression's. Both enter the arrays linearly.
    """

    def __init__(self, slope: bool | str, order: int, seasons: list[list[float]], regressors: int) -> None:
        sizes = {"level": 1, "slope": int(bool(slope)), "autoregression": order}
        sizes |= {f"season {at}": sum(1 if f == 0.5 else 2 for f in each) for at, each in enumerate(seasons)}
        ends = np.cumsum([*sizes.values(), regressors]).tolist()
        self.size = size = ends[-1]
        self.places = {name: slice(end - n, end) for (name, n), end in zip(sizes.items(), ends, strict=False)}
        self.regressors, self.autoregression = slice(size - regressors, size), self.places["autoregression"]
        self.transition, self.observation, first = np.eye(size), np.zeros(size), self.autoregression.start
        self.observation[0], entries = 1.0, []
        if slope:
            self.transition[0, 1] = 1.0
            entries += [(1, 1)] * (slope == "damped")
        if order:
            self.transition[self.autoregression, self.autoregression] = np.eye(order, k=-1)
            self.observation[first] = 1.0
            entries += [(first, first + lag) for lag in range(order)]
        # Each coefficient's entry of the transition, and each variance's share in each state's.
        self.entries = np.zeros((len(entries), size, size))
        for at, entry in enumerate(entries):
            self.transition[entry], self.entries[at][entry] = 0.0, 1.0
        self.moving = self.autoregression.stop if entries else 0
        shocked = [np.eye(1, size, at)[0] for at in [0, *[1] * bool(slope), *[first] * bool(order)]]
        state = self.autoregression.stop
        for cycles in seasons:
            shocked.append(np.zeros(size))
            for f in cycles:
                cosine, sine, block = (
                    math.cos(math.tau * f),
                    math.sin(math.tau * f),
                    slice(state, state + 1 + (f < 0.5)),
                )
                self.transition[block, block] = [[cosine, sine], [-sine, cosine]] if f < 0.5 else -1.0
                self.observation[state], shocked[-1][block], state = 1.0, 1.0, block.stop
        self.shares = np.stack([np.zeros(size), *shocked])

    def filled(self, variances: Any, coefficients: Any, lift: Any = np.asarray) -> tuple[Any, Any]:
        """The transition and the variance of each state's shock, as arrays, or as tensors if `lift` makes those."""
        transition = lift(self.transition)
        if len(self.entries):
            transition = transition + (coefficients @ lift(self.entries.reshape(len(self.entries), -1))).reshape(
                self.size, self.size
            )
        return transition, variances @ lift(self.shares)

    def prior(self, y: np.ndarray, x: np.ndarray | None, longest: float) -> tuple[np.ndarray, np.ndarray]:
        """The first state's mean and variances. They are wide in the series' own units, but proper.

        An exact diffuse start would solve for a long season from the first few steps, and lose all its digits. Nor
        could models with different states be compared.
        """
        seen = y[~np.isnan(y)]
        change = math.sqrt(np.square(np.diff(seen)).sum() / max(len(seen) - 1, 1)) or 1e-8 * abs(seen[0]) or 1.0
        spread = max(seen[: max(int(2 * longest), 20)].std(), change)
        mean, sds = np.zeros(self.size), np.full(self.size, 2 * spread)
        mean[0], sds[0], sds[self.places["slope"]], sds[self.autoregression] = seen[0], 100 * spread, change, 0.0
        if x is not None:
            sds[self.regressors] = 100 * spread / np.where(x.std(0) > 0, x.std(0), 1.0)
        return mean, sds**2

    def sensing(self, x: np.ndarray | None) -> np.ndarray:
        """The observation matrix: `[1, N]`, or `[T, 1, N]` with regressors `x`."""
        if x is None:
            return self.observation[None]
        rows = np.tile(self.observation, (len(x), 1, 1))
        rows[:, 0, self.regressors] = x
        return rows

    def linear(
        self, variances: np.ndarray, coefficients: np.ndarray, prior: tuple[np.ndarray, np.ndarray], x: Any
    ) -> LinearGaussian:
        (transition, shocks), start, block = (
            self.filled(variances, coefficients),
            np.diag(prior[1]),
            self.autoregression,
        )
        if block.stop > block.start:
            start[block, block] = lyapunov(transition[block, block], np.diag(shocks[block]))
        return LinearGaussian(
            transition=transition,
            observation=self.sensing(x),
            transition_cov=shocks,
            observation_cov=variances[0],
            initial_mean=prior[0],
            initial_cov=start,
        )
