"""Auto beside CatBoost, LightGBM and NGBoost on eight ordinary tables, with five splits of each.

`--only` names tables, or `design` or `others` for four at once; `--splits` and `--methods` narrow a run further.
`--beside FILE` shows the other methods' results from an earlier run's `--resume` file, which it only reads. So this
measures dubio afresh, on two splits of two tables, against stored peers:

    python -m benchmarks.tables --data DIR --methods dubio --only titanic taxis --splits 0 4 --beside tables.json

CRPS is twice the mean pinball loss at 30 evenly spaced quantiles. Two classes get the negative log probability in its
place, and otherwise count as 0 and 1, so that the RMSE is the root Brier score. Their coverage is that of the
randomised interval, which holds exactly 90% of the predicted probability.
"""

import argparse
import time
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

import dubio
from benchmarks.harness import Ledger, arguments, cases, one_thread, show
from benchmarks.table_forecasts import LEVELS, PEERS, Forecast, Task, crps
from dubio import models

SPLITS, MISS = 5, 0.1
SCORES = {"loss": "CRPS or log loss", "interval": "interval score", "rmse": "RMSE"}


@dataclass(frozen=True)
class Table:
    target: str
    leaks: tuple[str, ...] = ()
    classifies: bool = False
    group: str | None = None
    time: str | None = None


DESIGN = {
    "titanic": Table("survived", ("alive",), classifies=True),
    "planets": Table("orbital_period"),
    "taxis": Table("tip", ("total",), time="pickup"),
    "flights": Table("passengers", time="date"),
}
OTHERS = {
    "mpg": Table("mpg"),
    "ChickWeight": Table("weight", group="Chick"),
    "NMES1988": Table("visits"),
    "lending_club": Table("Class", classifies=True),
}
TABLES, SETS = DESIGN | OTHERS, {"design": DESIGN, "others": OTHERS}
PUBLISHED = {"design": ("tables:design", "tables:design_ranks"), "others": ("tables:others", "tables:others_ranks")}


def load(folder: Path, name: str, split: int) -> tuple[Task, pd.Series]:
    """What a method is given, and the test rows' targets. Rolling origins each forecast a tenth of the rows."""
    table = TABLES[name]
    x = pd.read_csv(folder / "tables" / f"{name}.csv", parse_dates=["pickup", "dropoff"] if name == "taxis" else None)
    if name == "flights":
        x["date"] = pd.to_datetime(x.year.astype(str) + x.month, format="%Y%B")
    x = x.drop(columns=list(table.leaks)).dropna(subset=table.target)
    x = (x.sort_values(table.time, kind="stable") if table.time else x).reset_index(drop=True)
    y = x.pop(table.target)
    if table.time:
        splits = TimeSeriesSplit(SPLITS, test_size=len(x) // 10).split(x)
    elif table.group:
        splits = GroupKFold(SPLITS, shuffle=True, random_state=0).split(x, groups=x[table.group])
    else:
        splits = KFold(SPLITS, shuffle=True, random_state=0).split(x)
    train, test = list(splits)[split]
    held_out_by = {
        key: x[column].iloc[train] for key, column in [("groups", table.group), ("times", table.time)] if column
    }
    return Task(x.iloc[train], y.iloc[train], x.iloc[test], table.classifies, held_out_by, split), y.iloc[test]


def auto(task: Task) -> Forecast | np.ndarray:
    model = models.Auto(task="classification" if task.classifies else "regression")
    predictive = dubio.fit(model, task.x, task.y, seed=task.seed, **task.held_out_by).predict(task.new)
    if task.classifies:
        return predictive.probs[:, predictive.classes.index(task.y.max())].numpy()
    quantiles = np.stack([predictive.quantile(float(level)).numpy() for level in LEVELS], 1)
    return Forecast(predictive.mean.numpy(), quantiles, *(end.numpy() for end in predictive.interval(1 - MISS)))


METHODS = {"dubio": auto} | PEERS


def interval_score(low: np.ndarray, high: np.ndarray, y: np.ndarray) -> np.ndarray:
    return high - low + 2 / MISS * (np.maximum(low - y, 0) + np.maximum(y - high, 0))


def number_scores(found: Forecast, y: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "loss": crps(found.quantiles, y),
        "interval": interval_score(found.low, found.high, y),
        "coverage": (found.low <= y) & (y <= found.high),
        "squared error": (found.mean - y) ** 2,
    }


def class_scores(chance: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    """`chance` is the probability that `y` is 1."""
    given = np.where(y, chance, 1 - chance).clip(1e-15)
    return {
        "loss": -np.log(given),
        "interval": interval_score(1.0 * (chance > 1 - MISS / 2), 1.0 * (chance > MISS / 2), y),
        "coverage": (given.clip(MISS / 2, 1 - MISS / 2) - MISS / 2) / given,
        "squared error": (chance - y) ** 2,
    }


def measure(folder: Path, name: str, split: int, method: str) -> dict[str, float]:
    task, y = load(folder, name, split)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        began = time.process_time()
        found = METHODS[method](task)
        seconds = time.process_time() - began
    if task.classifies:
        scores = class_scores(found, (y == task.y.max()).to_numpy(float))
    else:
        scores = number_scores(found, y.to_numpy(float))
    warned = any(issubclass(warning.category, dubio.ConvergenceWarning) for warning in caught)
    return {key: float(each.mean()) for key, each in scores.items()} | {"seconds": seconds, "warned": warned}


def report(title: str, results: pd.DataFrame) -> None:
    """Means over splits, then ranks of those means. The RMSE is over all splits' rows together."""
    means = results.groupby(["table", "method"], sort=False).mean()
    means["rmse"] = means["squared error"] ** 0.5
    ranks = means[list(SCORES)].groupby("table").rank()
    best_peer = means.rmse.drop("dubio", level="method", errors="ignore").groupby("table").min()
    rows = [
        [
            *(table, method),
            *(f"{float(f'{found[score]:.4g}'):,g}" for score in SCORES),
            f"{found.rmse / best_peer.get(table, np.nan):.2f}",
            *(f"{100 * found.coverage:.1f}", f"{found.seconds:.1f}"),
        ]
        for (table, method), found in means.iterrows()
    ]
    scores, ranked = PUBLISHED[title]
    show(["table", "method", *SCORES.values(), "over the best peer's", "90% coverage", "seconds"], rows, scores)
    show(
        ["mean rank", *SCORES.values()], list(ranks.groupby("method", sort=False).mean().round(2).itertuples()), ranked
    )
    print("Fits that warned:", results.groupby("table", sort=False).warned.sum().to_dict())


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS), help="those to measure")
    parser.add_argument("--splits", nargs="+", type=int, choices=range(SPLITS), default=cases(range(SPLITS)))
    parser.add_argument("--beside", type=Path, help="an earlier run's --resume file, for the methods not measured")
    options = arguments(__doc__, parents=[parser])
    ledger, earlier = Ledger(options.resume), Ledger(options.beside)
    chosen = [name for word in options.only or SETS for name in cases(SETS.get(word, [word]))]
    one_thread()

    def runs(name: str, method: str) -> list[dict]:
        keys = {split: f"tables, {method}, {name}, {split}" for split in options.splits}
        if method in options.methods:
            found = [ledger.get(key, partial(measure, options.data, name, at, method)) for at, key in keys.items()]
        else:
            found = [earlier.find(key) for key in keys.values()]
        # A mean over fewer splits than the others' would not compare with theirs.
        return [{"table": name, "method": method} | each for each in found] if all(found) else []

    if unknown := set(chosen) - set(TABLES):
        parser.error(f"--only takes {', '.join([*SETS, *TABLES])}, not {', '.join(unknown)}")
    for title, tables in SETS.items():
        results = [run for name in tables if name in chosen for method in METHODS for run in runs(name, method)]
        if results:
            report(title, pd.DataFrame(results))


if __name__ == "__main__":
    main()
