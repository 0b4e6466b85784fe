"""`models.Structural` with its defaults beside statsforecast's AutoETS, over rolling origins, and on flights."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from statsmodels.datasets import danish_data, elec_equip, elnino, interest_inflation, macrodata, sunspots

from benchmarks.harness import Ledger, arguments, cases, show, sized, state
from dubio import inference, models

LEVEL, ORIGINS = 0.9, sized(8, 1)
HORIZONS = {1: 10, 4: 8, 12: 12}  # by the period of the season
Forecaster = Callable[[np.ndarray, int, int], tuple[np.ndarray, ...]]  # the mean, and the interval's two ends


def all_series(folder: Path) -> Iterator[tuple[str, np.ndarray, int]]:
    """Each one's name, values and period."""
    yield "flights", pd.read_csv(folder / "tables" / "flights.csv")["passengers"].to_numpy(float), 12
    weekly = pd.read_csv(folder / "series" / "co2.csv", index_col=0, parse_dates=True)["co2"]
    yield "co2", weekly.resample("MS").mean().interpolate().to_numpy(), 12  # AutoETS takes no gaps
    yield "nile", pd.read_csv(folder / "series" / "nile.csv")["volume"].to_numpy(float), 1
    yield "sunspots", sunspots.load_pandas().data["SUNACTIVITY"].to_numpy(), 1
    yield "elnino", elnino.load_pandas().data.iloc[:, 1:].to_numpy().ravel(), 12
    yield "elec_equip", elec_equip.load_pandas().data.iloc[:, 0].to_numpy(), 12
    for source in (macrodata, interest_inflation, danish_data):
        for name, column in source.load_pandas().data.drop(columns=["year", "quarter"], errors="ignore").items():
            yield f"{source.__name__.rpartition('.')[2]}.{name}", column.to_numpy(float), 4


def origins(steps: int, horizon: int) -> np.ndarray:
    """Spread evenly over the second half of the series."""
    return np.linspace(steps // 2, steps - horizon, ORIGINS).astype(int)


def structural(past: np.ndarray, period: int, horizon: int) -> tuple[np.ndarray, ...]:
    ahead = inference.maximum_likelihood(models.Structural(seasons=[period] * (period > 1)), past).forecast(horizon)
    return tuple(values.numpy() for values in (ahead.mean, *ahead.interval(LEVEL)))


def auto_ets(past: np.ndarray, period: int, horizon: int) -> tuple[np.ndarray, ...]:
    from statsforecast.models import AutoETS

    found = AutoETS(season_length=period).fit(past).predict(horizon, level=[percent := round(100 * LEVEL)])
    return tuple(np.asarray(found[key]) for key in ("mean", f"lo-{percent}", f"hi-{percent}"))


def scores(truth: np.ndarray, mean: np.ndarray, low: np.ndarray, high: np.ndarray) -> list[float]:
    """The interval score of Gneiting and Raftery (2007), the mean square error and the coverage."""
    missed = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
    return [np.mean(high - low + 2 / (1 - LEVEL) * missed), np.mean((truth - mean) ** 2), np.mean(missed == 0)]


def rolling(forecaster: Forecaster, y: np.ndarray, period: int) -> list[float]:
    horizon = HORIZONS[period]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [scores(y[at : at + horizon], *forecaster(y[:at], period, horizon)) for at in origins(len(y), horizon)]
    return np.mean(found, 0).tolist()


def main() -> None:
    options = arguments(__doc__)
    ledger, table, totals = Ledger(options.resume), [], []
    for name, y, period in cases(all_series(options.data)):
        if name == "flights":
            _, error, covered = scores(y[-24:], *structural(y[:-24], period, 24))
            fitted = "Fitted to all but the last 24 months of flights, its forecast of those has an RMSE of"
            state(f"{fitted} {error**0.5:.1f}, and its 90% intervals cover {24 * covered:.0f}.", "forecasting:flights")
        if not options.only or name in options.only:
            ours, peer = (
                ledger.get(f"{side.__name__}, {name}", partial(rolling, side, y, period))
                for side in (structural, auto_ets)
            )
            totals.append([np.log(ours[0] / peer[0]), np.log(ours[1] / peer[1]) / 2, ours[2], peer[2]])
            table.append([name, f"{ours[0]:.4g}", f"{peer[0]:.4g}"])
    table += [["median", "", ""], ["mean", "", ""]]
    for row, (score, error, *covered) in zip(table, [*totals, np.median(totals, 0), np.mean(totals, 0)], strict=True):
        row += [f"{np.exp(score):.2f}", f"{np.exp(error):.2f}", *(f"{share:.0%}" for share in covered)]
    headings = ["series", "interval score", "AutoETS's", "ratio", "ratio of RMSE", "covered", "by AutoETS"]
    show(headings, table, "forecasting:origins")


if __name__ == "__main__":
    main()
