"""The coverage of a Gaussian process's forecasts from many origins, with a smooth trend and with one that wanders."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from statsmodels.datasets import macrodata

import dubio
from benchmarks.harness import Ledger, arguments, cases, show, sized
from dubio.experiments.config.parsing import read_config
from dubio.models import GaussianProcess
from dubio.models import kernels as k

ECONOMY = cases(("realgdp", "realcons", "realinv", "realgovt", "realdpi", "cpi", "m1", "pop"))
ORIGINS = sized(11, 1)


def scores(model: GaussianProcess, x: np.ndarray, y: np.ndarray) -> list[list[float]]:
    """From origins at 30% to 80% of the series, on its next fifth: 90% coverage and width, and log likelihood."""
    found = []
    for past in np.rint(np.linspace(sized(0.3, 0.08), 0.8, ORIGINS) * len(x)).astype(int):
        with warnings.catch_warnings(action="ignore", category=dubio.ConvergenceWarning):
            posterior = dubio.fit(model, x[:past], y[:past], missing="drop")
        ahead = [row for row in range(past, min(past + round(len(x) / 5), len(x))) if not np.isnan(y[row])]
        predictive = posterior.predict(x[ahead])
        low, high = (end.numpy() for end in predictive.interval(0.9))
        covered = (low <= y[ahead]) & (y[ahead] <= high)
        found.append([covered.mean(), (high - low).mean(), float(predictive.log_prob(y[ahead]).mean())])
    return found


def co2(wanders: bool) -> list[list[float]]:
    """The shipped model, or with the trend and swings of Rasmussen and Williams (2006, section 5.4.3) for its trend."""
    task, arms = read_config("co2").tasks[0][:2]
    model = next(iter(arms)).model
    if not wanders:
        rise = k.RBF(lengthscale_prior=(50, 1), variance_prior=(2500, 2))
        swings = k.RationalQuadratic(lengthscale_prior=(1, 1), variance_prior=(0.5, 2))
        model = replace(model, kernel=k.Sum((rise, swings, *model.kernel.terms[3:])))
    x, y = (part.numpy() for part in task.data._with_blanks)
    return scores(model, x, y.ravel())


def economy(wanders: bool) -> list[list[float]]:
    """The logarithms of eight quarterly series of the United States, from 1959 to 2009."""
    table = macrodata.load_pandas().data
    trend = k.Polynomial(k.Linear(), degree=2) + k.Matern(nu=1.5, lengthscale=100) + k.Exponential(lengthscale=100)
    model = GaussianProcess(kernel=(trend if wanders else k.RBF()) + k.RationalQuadratic(), restarts=1)
    years = (table.year + (table.quarter - 1) / 4).to_numpy()
    return [own for name in ECONOMY for own in scores(model, years, np.log(table[name].to_numpy()))]


def main() -> None:
    options, table = arguments(__doc__, needs_data=False), []
    ledger = Ledger(options.resume)
    for name in options.only or ("co2", "economy"):
        for trend in ("smooth", "wandering"):
            measure = partial({"co2": co2, "economy": economy}[name], trend == "wandering")
            runs = np.array(ledger.get(f"GP forecast, {name}, {trend}", measure))
            (coverage, width, score), worst = runs.mean(0), runs[:, 0].min()
            table.append([name, trend, len(runs), f"{coverage:.0%}", f"{worst:.0%}", f"{width:.2f}", f"{score:.2f}"])
    show(
        ["series", "trend", "forecasts", "90% coverage", "at the worst origin", "width", "log likelihood"],
        table,
        "gp_forecast:coverage",
    )


if __name__ == "__main__":
    main()
