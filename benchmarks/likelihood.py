"""Maximum likelihood beside statsmodels, and how the time of a gradient grows with the length of the series."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from statsmodels.tsa.api import UnobservedComponents
from statsmodels.tsa.statespace.mlemodel import MLEModel

from benchmarks.harness import Ledger, arguments, at_best_threads, best_time, cases, show, using_threads
from dubio import inference, models

Case = tuple[Callable[[], Any], list[Any]]  # dubio's fit, and statsmodels' models of the same thing
GUESS = {"transition": [[0.5, 0.1], [0.0, 0.5]], "control": [[0.1], [0.1]], "transition_cov": [1.0, 1.0]}


def either_start(y: Any, *args: Any, **options: Any) -> list[Any]:
    return [UnobservedComponents(y, *args, use_exact_diffuse=exact, **options) for exact in (True, False)]


def nile(folder: Path, *, as_function: bool = False) -> Case:
    y = pd.read_csv(folder / "series" / "nile.csv")["volume"].to_numpy(float)

    def level(q: float, r: float) -> models.LinearGaussian:
        return models.LinearGaussian(transition=1, observation=1, transition_cov=q, observation_cov=r)

    if as_function:
        options = {"learn": {"q": 1, "r": 1}, "bounds": dict.fromkeys("qr", (0, math.inf))}
        return partial(inference.maximum_likelihood, level, y, **options), either_start(y, "local level")
    model = models.LinearGaussian(transition=1, observation=1)
    return partial(inference.maximum_likelihood, model, y), either_start(y, "local level")


def co2(folder: Path) -> pd.Series:
    return pd.read_csv(folder / "series" / "co2.csv", index_col=0, parse_dates=True).iloc[:, -1]


def co2_matrices(folder: Path) -> Case:
    y, season = co2(folder).resample("MS").mean().to_numpy(), np.r_[-np.ones((1, 11)), np.eye(10, 11)]
    model = models.LinearGaussian(
        transition=block_diag([[1, 1], [0, 1]], season),
        observation=[1, 0, 1, *[0] * 10],
        transition_cov=[1, 1, 1, *[0] * 10],
        observation_cov=1,
    )
    return partial(inference.maximum_likelihood, model, y), either_start(y, "local linear trend", seasonal=12)


def co2_monthly(folder: Path, **settings: Any) -> Case:
    y = co2(folder).resample("MS").mean()
    peers = either_start(y.to_numpy(), "local linear trend", freq_seasonal=[{"period": 12}])
    return partial(inference.maximum_likelihood, models.Structural(seasons=[12], **settings), y), peers


def co2_weekly(folder: Path) -> Case:
    y, period = co2(folder), 365.25 / 7
    peers = either_start(y.to_numpy(), "local linear trend", freq_seasonal=[{"period": period, "harmonics": 4}])
    model = models.Structural(seasons=[period], harmonics=[4], slope=True, autoregressive=0, log=False)
    return partial(inference.maximum_likelihood, model, y), peers


class Controlled(MLEModel):
    start_params = np.array([*np.ravel(GUESS["transition"]), *np.ravel(GUESS["control"]), 1.0, 1.0, 1.0])

    def __init__(self, y: np.ndarray, controls: np.ndarray) -> None:
        super().__init__(y, k_states=2, initialization="known", constant=np.zeros(2), stationary_cov=np.eye(2))
        self["design"], self["selection"], self.controls = np.eye(1, 2), np.eye(2), controls

    def transform_params(self, free: np.ndarray) -> np.ndarray:
        return np.r_[free[:6], free[6:] ** 2]

    def untransform_params(self, params: np.ndarray) -> np.ndarray:
        return np.r_[params[:6], params[6:] ** 0.5]

    def update(self, params: np.ndarray, **options: Any) -> None:
        params = super().update(params, **options)
        self["transition"], self["state_intercept"] = params[:4].reshape(2, 2), np.outer(params[4:6], self.controls)
        self["state_cov"], self["obs_cov", 0, 0] = np.diag(params[6:8]), params[8]


def controlled(steps: int) -> tuple[np.ndarray, np.ndarray]:
    rng, transition = np.random.default_rng(0), np.array([[0.9, 0.2], [-0.2, 0.7]])
    controls = rng.normal(size=steps)
    states = np.outer(np.roll(controls, 1), [0.1, 0.5]) + rng.normal(0, [0.2, 0.3], (steps, 2))
    for t in range(1, steps):
        states[t] += transition @ states[t - 1]
    return states[:, 0] + rng.normal(0, 0.3, steps), controls


def nine_parameters(_: Path) -> Case:
    y, controls = controlled(500)
    model = models.LinearGaussian(observation=[1, 0], observation_cov=1, initial_cov=1, **GUESS)
    fit = partial(inference.maximum_likelihood, model, y, controls, learn=[*GUESS, "observation_cov"])
    return fit, [Controlled(y, controls)]


CASES = {
    "nile": ("The Nile, a local level", nile),
    "nile_function": ("The same, as a function that builds the model", partial(nile, as_function=True)),
    "co2_matrices": ("Monthly CO2, a trend and a season as 13 by 13 matrices", co2_matrices),
    "co2_monthly": (
        "Monthly CO2, `Structural` with the same parts as the peer",
        partial(co2_monthly, slope=True, autoregressive=0, log=False),
    ),
    "co2_monthly_auto": ("Monthly CO2, `Structural` with its defaults", co2_monthly),
    "co2_weekly": ("Weekly CO2, `Structural` with four harmonics", co2_weekly),
    "nine_parameters": ("2 states, 1 control, 500 readings, 9 parameters", nine_parameters),
}


def compare(ours: Callable[[], Any], peers: list[Any]) -> list[float]:
    """The two times and the two log likelihoods. The peer has its faster start, and computes no standard errors."""
    with warnings.catch_warnings(), using_threads(1):
        warnings.simplefilter("ignore")
        fits = [partial(peer.fit, disp=False, return_params=True) for peer in peers]
        times = best_time(ours, 0.5), min(at_best_threads(fit, 0.3) for fit in fits)
        return [*times, float(ours().log_likelihood), peers[0].loglike(fits[0]())]


def growth() -> list[list[float]]:
    y, rows = np.random.default_rng(0).normal(size=(2, 10**6)), []
    y = 0.3 * y[0].cumsum() + y[1]
    for steps in cases((10**4, 10**5, 10**6)):
        fit = partial(inference.maximum_likelihood, models.LinearGaussian(transition=1, observation=1), y[:steps])
        rows.append([steps, best_time(fit, 0)])
    return rows


def main() -> None:
    options = arguments(__doc__)
    ledger, table, chosen = Ledger(options.resume), [], options.only or [*cases(CASES), "growth"]
    for name in filter(chosen.__contains__, CASES):
        ours, peer, *reached = ledger.get(name, lambda name=name: compare(*CASES[name][1](options.data)))
        times = f"{1000 * ours:,.1f}", f"{1000 * peer:,.1f}", f"{peer / ours:.1f}"
        title = CASES[name][0]  # a structural model has another prior than the peer's, and so another likelihood
        table.append([title, *times, *("" if "`Structural`" in title else f"{value:.3f}" for value in reached)])
    headings = ["case", "dubio, ms", "statsmodels, ms", "ratio", "log likelihood", "statsmodels'"]
    show(headings, table, "likelihood:fits")
    if "growth" in chosen:
        rows = [[f"{steps:,}", f"{time:.2g}"] for steps, time in ledger.get("growth", growth)]
        show(["steps of a local level", "a whole fit, s"], rows, "likelihood:growth")


if __name__ == "__main__":
    main()
