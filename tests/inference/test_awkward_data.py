"""Inputs that trip other libraries, for each of the three kinds of regression model."""

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch

import dubio
from dubio import inference, models
from tests.checks import check_close

MODELS = [
    models.LinearRegression(),
    models.GaussianProcess(),
    models.GaussianProcess(kernel=gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())),
    models.NeuralNetwork(),
]
each_model = pytest.mark.parametrize("model", MODELS, ids=["linear", "gp", "gp_own_kernel", "network"])
RNG = np.random.default_rng(1)
X = RNG.uniform(-2, 2, 30)
Y = np.sin(2 * X) + 0.1 * RNG.normal(size=30)
NEW = np.array([-1.0, 0.3, 2.5])


def predict(model, x, y, new, **options):
    method = inference.Ensemble(steps=400) if isinstance(model, models.NeuralNetwork) else None
    return dubio.fit(model, x, y, method, **options).predict(new)


@each_model
@pytest.mark.parametrize(
    ("x_scale", "x_shift", "y_scale", "y_shift"),
    [(1000, 2000, 1, 0), (86400, 1.7e9, 1, 0), (1, 0, 1e-9, 0), (1, 0, 1e6, 0), (1, 0, 1, 1e9)],
)
def test_results_follow_a_change_of_units(model, x_scale, x_shift, y_scale, y_shift):
    plain = predict(model, X, Y, NEW)
    moved = predict(model, x_scale * X + x_shift, y_scale * Y + y_shift, x_scale * NEW + x_shift)
    for before, after in zip((plain.mean, *plain.interval(0.9)), (moved.mean, *moved.interval(0.9)), strict=True):
        check_close((after - y_shift) / y_scale, before, atol=1e-5)
    check_close(moved.log_prob(moved.mean) + np.log(y_scale), plain.log_prob(plain.mean), atol=1e-5)


@each_model
def test_repeated_inputs_reveal_the_noise(model):
    assert 0.5 < predict(model, [0, 0, 1, 1], [4, 6, 9, 11], [0.5]).aleatoric_variance.sqrt() < 3.5


@each_model
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([[1], [2], [3]], [7, 7, 7]),
        ([[1], [2], [3]], [0, 0, 0]),
        ([[0.1, 1], [0.1, 2], [0.1, 3], [0.1, 4]], [1, 3, 2, 4]),
        ([[2.0]], [5.0]),
        (RNG.normal(size=(4, 12)), [1, 2, 3, 5]),
        (np.arange(20.0)[:, None], 3 * np.arange(20.0)),
    ],
    ids=["constant", "zeros", "constant_column", "one_row", "wide", "noise_free"],
)
def test_degenerate_data_give_a_finite_fit(model, x, y):
    p = predict(model, x, y, np.concatenate([x, np.add(x, 0.5)]))
    assert torch.stack([p.mean, p.variance, *p.interval(0.9), p.log_prob(p.mean)]).isfinite().all()
    assert (p.variance > 0).all()
    assert (p.mean[: len(y)] - torch.tensor(y)).abs().le(4 * p.variance[: len(y)].sqrt() + 1e-9).all()


@each_model
def test_one_row_gives_wide_intervals(model):
    low, high = predict(model, [2.0], [5.0], [2.0, 3.0]).interval(0.9)
    assert (high - low > 2.5).all()


@each_model
def test_types_and_shapes_do_not_change_the_numbers(model):
    x, y, new = np.array([1, 2, 4, 5, 7, 9]), np.array([3, 1, 4, 1, 5, 9]), [3, 6]
    expected = predict(model, x.astype(float), y.astype(float), new).mean
    for form in (np.float32, np.int16, list, torch.tensor, pd.Series, lambda a: pd.Series(a, dtype="Int64")):
        assert torch.equal(predict(model, form(x), form(y), new).mean, expected)
    assert torch.equal(predict(model, x[:, None], y[:, None], new).mean, expected[:, None])


@each_model
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([1, 2, 3], [1, np.nan, np.nan], r"y has 2 missing values \(rows 1, 2\)"),
        ([[1, 1], [2, np.inf], [3, 3]], [1, 2, 3], r"x has 1 infinite value \(row 1\)"),
        ([1, None, 3], [1, 2, 3], r"x has 1 missing value \(row 1\)"),
        (np.ma.masked_equal([1, -9, 3], -9), [1, 2, 3], r"x has 1 missing value \(row 1\)"),
        (pd.DataFrame({"a": pd.array([1, None], "Int64")}), [1, 2], r"x has 1 missing value \(row 1\)"),
        ([1, 2, 3], [1, 2], "x has 3 rows but y has 2"),
        ([], [], "no rows"),
        ([[1, 2], [3]], [1, 2], "x must be a rectangular array"),
        (pd.DataFrame({"a": [1, 2], "b": ["3", "v"]}), [1, 2], "column 'b' of x, row 1: 'v' is not a number"),
        ([1j, 2], [1, 2], "real numbers"),
    ],
)
def test_bad_data_are_refused_with_their_place(model, x, y, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.fit(model, x, y)


@each_model
def test_each_target_uses_its_own_rows_when_blanks_are_dropped(model):
    x, y = X[:6], np.stack([Y[:6], 3 * X[:6] + Y[6:12]], 1)
    y[[1, 4], 1] = np.nan
    both, kept = predict(model, x, y, NEW, missing="drop"), [0, 2, 3, 5]
    for column, alone in enumerate([predict(model, x, y[:, 0], NEW), predict(model, x[kept], y[kept, 1], NEW)]):
        check_close(both.mean[:, column], alone.mean)
        check_close(both.variance[:, column], alone.variance)


@each_model
def test_a_variance_is_the_same_alone_and_in_a_batch_and_never_negative(model):
    x = np.linspace(0, 1, 60)
    posterior = dubio.fit(model, x, x**2)
    together = posterior.predict(x).epistemic_variance
    assert (together >= 0).all()
    check_close(torch.cat([posterior.predict([value]).epistemic_variance for value in x]), together, 1e-6, 1e-11)


def test_columns_match_by_name_and_the_data_are_copied():
    table = pd.DataFrame({"a": X, "b": X**2})
    posterior = dubio.fit(models.GaussianProcess(), table, Y)
    query = table.copy()
    expected = posterior.predict(query).mean
    table.iloc[:] = 0
    assert torch.equal(posterior.predict(query[["b", "a"]].assign(note="text")).mean, expected)
    with pytest.raises(dubio.InputError, match="lacks the columns 'b'"):
        posterior.predict(query[["a"]])
    with pytest.raises(dubio.InputError, match="a flat x is one column"):
        posterior.predict([1.0, 2.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: dubio.fit(models.NeuralNetwork(), X, Y, inference.Exact()),
            "Exact cannot fit NeuralNetwork; use .*Ensemble",
        ),
        (lambda: dubio.fit(models.GaussianProcess, X, Y), r"call it: GaussianProcess\(\)"),
        (lambda: dubio.fit(print, X, Y), "models.PyroProgram"),
        (lambda: dubio.fit(models.LinearRegression(), X, Y, seed=-1), "seed"),
        (lambda: dubio.sample(print, method=inference.Exact()), "NUTS"),
        (lambda: models.LinearRegression(noise_variance=-1), "noise_variance cannot be -1"),
        (lambda: inference.NUTS(chains=True), "chains cannot be True"),
        (lambda: models.GaussianProcess(kernel="rbf"), "a GPyTorch kernel"),
        (lambda: dubio.fit(models.GaussianProcess(), np.arange(40_000), np.arange(40_000)), "limit is 15,000 rows"),
    ],
)
def test_bad_settings_fail_at_once_and_say_what_to_do(call, message):
    with pytest.raises(dubio.InputError, match=message):
        call()


def test_targets_match_by_name_and_a_shuffled_index_is_pointed_out():
    targets = pd.DataFrame({"p": Y, "q": -Y})
    predictive = dubio.fit(models.LinearRegression(), X, targets).predict(X)
    assert torch.equal(predictive.log_prob(targets[["q", "p"]]), predictive.log_prob(targets))
    with pytest.warns(UserWarning, match="paired by position"):
        dubio.fit(models.LinearRegression(), pd.Series(X), pd.Series(Y)[::-1])
    with pytest.warns(UserWarning, match="paired by position"):
        dubio.fit(models.LinearRegression(), X, Y).condition(pd.Series(X), pd.Series(Y)[::-1])
