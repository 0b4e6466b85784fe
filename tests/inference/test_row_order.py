"""Rows are paired by position. Wherever two labelled inputs disagree about their order, that is pointed out."""

import warnings

import numpy as np
import pandas as pd
import pytest

import dubio
from dubio import agents, inference, models

X = pd.DataFrame({"a": np.linspace(0, 1, 12)}, index=range(100, 112))
Y = np.sin(5 * X.a).rename("y")
NOISE = pd.Series(np.linspace(0.01, 0.1, 12), index=X.index)
PROBS = pd.DataFrame({0: X.a, 1: 1 - X.a})
DRIVEN = models.LinearGaussian(
    transition=1.0, observation=1.0, transition_cov=1.0, observation_cov=1.0, initial_cov=1.0, control=1.0
)


def fitted(model, y=Y):
    return dubio.fit(model, X, y)


def line():
    return fitted(models.LinearRegression())


def classes():
    return fitted(models.SparseGP(task="classification", inducing=4), Y > 0).predict(X)


CALLS = {
    "noise": lambda order: fitted(models.GaussianProcess(noise_variance=order(NOISE))),
    "noise against y": lambda order: dubio.fit(models.GaussianProcess(noise_variance=order(NOISE)), X.to_numpy(), Y),
    "new noise": lambda order: fitted(models.GaussianProcess()).condition(X, Y, noise_variance=order(NOISE)),
    "kernels": lambda order: inference.compare_kernels(
        [models.kernels.Matern()], X, Y, model=models.GaussianProcess(noise_variance=order(NOISE))
    ),
    "score": lambda order: inference.score(line().predict(X), order(Y)),
    "reliability": lambda order: inference.reliability(line().predict(X), order(Y)),
    "log_prob": lambda order: line().predict(X).log_prob(order(Y)),
    "cdf": lambda order: line().predict(X).cdf(order(Y)),
    "classes": lambda order: inference.score(classes(), order(Y > 0)),
    "probabilities": lambda order: inference.score(PROBS, order(Y > 0).astype(int)),
    "test set": lambda order: agents.learn_actively(models.LinearRegression(), X, Y, 5, initial=5, test=(X, order(Y))),
    "controls": lambda order: inference.kalman_filter(DRIVEN, Y, order(NOISE)),
}


@pytest.mark.parametrize("call", CALLS)
def test_another_order_is_pointed_out_and_the_same_order_is_not(call):
    with pytest.warns(UserWarning, match="same index in different orders"):
        CALLS[call](lambda values: values[::-1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*same index")
        CALLS[call](lambda values: values)
