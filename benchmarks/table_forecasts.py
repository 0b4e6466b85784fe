"""The peers of the benchmark on ordinary tables, as a careful user would run them.

Each holds out a fifth of the training rows, by group or time where the table has them. That fifth stops its boosting,
and chooses between the target and its logarithm, or among NGBoost's families. It is then fitted again to all rows.
CatBoost and LightGBM get their quantiles from MAPIE's CV+ on signed residuals, with five folds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold
from sklearn.preprocessing import OneHotEncoder

from benchmarks.harness import sized

LEVELS = (np.arange(30) + 0.5) / 30  # the second is 5%, and the last but one 95%
MOST_TREES, PATIENCE = sized(2000, 20), 50


@dataclass(frozen=True)
class Task:
    x: pd.DataFrame
    y: pd.Series
    new: pd.DataFrame
    classifies: bool  # a method then returns the probability of the last class in sorted order
    held_out_by: dict[str, pd.Series]  # "groups" or "times", in which case the rows are in that order
    seed: int

    @property
    def targets(self) -> np.ndarray:
        return (self.y == self.y.max()).to_numpy(int) if self.classifies else self.y.to_numpy(float)

    @property
    def folds(self) -> Any:
        if "times" in self.held_out_by:
            return KFold(5)
        kind = GroupKFold if self.held_out_by else StratifiedKFold if self.classifies else KFold
        return kind(5, shuffle=True, random_state=self.seed)

    @property
    def validation(self) -> tuple[np.ndarray, np.ndarray]:
        return list(self.folds.split(self.x, self.y, self.held_out_by.get("groups")))[-1]


class Forecast(NamedTuple):
    mean: np.ndarray
    quantiles: np.ndarray  # [rows, LEVELS]
    low: np.ndarray
    high: np.ndarray


def crps(quantiles: np.ndarray, y: np.ndarray) -> np.ndarray:
    errors = y[:, None] - quantiles
    return 2 * np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean(1)


def _forecast(mean: np.ndarray, quantiles: np.ndarray, task: Task) -> Forecast:
    if task.y.min() >= 0:
        mean, quantiles = mean.clip(0), quantiles.clip(0)
    return Forecast(mean, quantiles, quantiles[:, 1], quantiles[:, -2])


def _inputs(task: Task) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The training rows and the new ones, with labels as categories, and dates as days and calendar parts."""
    columns = {}
    for name, cells in pd.concat([task.x, task.new]).items():
        if cells.dtype.kind == "M":
            columns[name] = (cells - pd.Timestamp(0)) / pd.Timedelta(days=1)
            columns |= {f"{name}_{part}": getattr(cells.dt, part) for part in ("month", "day", "dayofweek", "hour")}
        else:
            columns[name] = cells.astype(float) if cells.dtype.kind in "iufb" else cells.fillna("").astype("category")
    both = pd.DataFrame(columns)
    return both.iloc[: len(task.x)], both.iloc[len(task.x) :]


def _catboost(task: Task, x: pd.DataFrame, y: np.ndarray) -> tuple[Any, Any]:
    """A model that stopped early, and an unfitted one of as many trees."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    build = partial(
        CatBoostClassifier if task.classifies else CatBoostRegressor,
        cat_features=tuple(x.select_dtypes("category")),
        learning_rate=0.05,
        random_seed=task.seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    train, held = task.validation
    stopped = build(iterations=MOST_TREES, early_stopping_rounds=PATIENCE)
    stopped.fit(x.iloc[train], y[train], eval_set=(x.iloc[held], y[held]))
    return stopped, build(iterations=stopped.tree_count_)


def _lightgbm(task: Task, x: pd.DataFrame, y: np.ndarray) -> tuple[Any, Any]:
    from lightgbm import LGBMClassifier, LGBMRegressor

    build = partial(
        LGBMClassifier if task.classifies else LGBMRegressor,
        learning_rate=0.03,
        min_child_samples=min(20, len(x) // 25),  # the default leaves a hundred rows only four leaves
        subsample=0.8,
        subsample_freq=1,
        colsample_bytree=0.8,
        random_state=task.seed,
        n_jobs=1,
        verbose=-1,
    )
    train, held = task.validation
    stopped = build(n_estimators=MOST_TREES, early_stopping_round=PATIENCE)
    stopped.fit(x.iloc[train], y[train], eval_set=[(x.iloc[held], y[held])])
    return stopped, build(n_estimators=stopped.best_iteration_)


def _conformal(tuned: Callable[..., tuple[Any, Any]], task: Task) -> Forecast | np.ndarray:
    from mapie.conformity_scores import AbsoluteConformityScore
    from mapie.regression import CrossConformalRegressor

    (x, new), y, held = _inputs(task), task.targets, task.validation[1]
    if task.classifies:
        return tuned(task, x, y)[1].fit(x, y).predict_proba(new)[:, 1]

    def attempt(forward: Callable, back: Callable) -> tuple[float, Any, Callable, Callable]:
        stopped, model = tuned(task, x, forward(y))
        centres = stopped.predict(x.iloc[held])
        quantiles = back(centres[:, None] + np.quantile(forward(y[held]) - centres, LEVELS))
        return crps(quantiles, y[held]).mean(), model, forward, back

    links = [(np.asarray, np.asarray)] + [(np.log, np.exp)] * bool(y.min() > 0)
    _, model, forward, back = min((attempt(*link) for link in links), key=lambda found: found[0])
    confidences = list(1 - 2 * LEVELS[LEVELS < 0.5])
    mapie = CrossConformalRegressor(model, confidences, AbsoluteConformityScore(sym=False), cv=task.folds)
    centres, intervals = mapie.fit_conformalize(x, forward(y), task.held_out_by.get("groups")).predict_interval(new)
    quantiles = back(np.sort(intervals.reshape(len(new), -1), 1))
    return _forecast(quantiles.mean(1) if back is np.exp else centres, quantiles, task)


def _ngboost(task: Task) -> Forecast | np.ndarray:
    from ngboost import NGBClassifier, NGBRegressor, distns

    x, new = _inputs(task)
    indicators = OneHotEncoder(min_frequency=10, max_categories=30, handle_unknown="ignore", sparse_output=False)
    labels = make_column_selector(dtype_include="category")
    encoder = make_column_transformer((indicators, labels), remainder="passthrough").fit(x)
    x, new, y, (train, held) = encoder.transform(x), encoder.transform(new), task.targets, task.validation

    def quantiles(found: Any) -> np.ndarray:
        return np.stack([found.dist.ppf(level) for level in LEVELS], 1)

    def attempt(family: Any) -> tuple[float, Any]:
        kind = NGBClassifier if task.classifies else NGBRegressor
        build = partial(kind, Dist=family, learning_rate=0.02, random_state=task.seed, verbose=False)
        stopped = build(n_estimators=MOST_TREES)
        stopped.fit(x[train], y[train], x[held], y[held], early_stopping_rounds=PATIENCE)
        trees = stopped.best_val_loss_itr + 1
        loss = 0 if task.classifies else crps(quantiles(stopped.pred_dist(x[held], trees)), y[held]).mean()
        return loss, build(n_estimators=trees)

    if task.classifies:
        return attempt(distns.Bernoulli)[1].fit(x, y).predict_proba(new)[:, 1]
    counts = y.min() == 0 and not (y % 1).any()
    families = [distns.Normal] + [distns.LogNormal] * bool(y.min() > 0) + [distns.NegativeBinomial] * bool(counts)
    found = min(map(attempt, families), key=lambda found: found[0])[1].fit(x, y).pred_dist(new)
    return _forecast(found.dist.mean(), quantiles(found), task)


PEERS = {"CatBoost": partial(_conformal, _catboost), "LightGBM": partial(_conformal, _lightgbm), "NGBoost": _ngboost}
