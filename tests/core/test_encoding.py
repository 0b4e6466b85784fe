import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import dubio
from dubio import agents, inference, models
from tests.checks import check_close

RNG = np.random.default_rng(0)
DAYS = RNG.integers(0, 400, 60)
TABLE = pd.DataFrame(
    {
        "temp": RNG.uniform(20, 80, 60),
        "solvent": RNG.choice(["water", "ethanol", "NA"], 60),
        "dry": RNG.random(60) < 0.5,
        "day": pd.Timestamp("2023-01-01") + pd.to_timedelta(DAYS, "D"),
    }
)
BY_HAND = np.column_stack([TABLE.temp, pd.get_dummies(TABLE.solvent), TABLE.dry, 19358 + DAYS]).astype(float)
Y = BY_HAND @ [0.1, 0, 2, -1, 3, 0.01] + 0.1 * RNG.normal(size=60)


@pytest.fixture(scope="module")
def posterior():
    return dubio.fit(models.LinearRegression(), TABLE, Y)


@pytest.mark.parametrize("model", [models.LinearRegression(), models.GaussianProcess()])
def test_a_table_gives_what_its_encoding_by_hand_gives(model, tmp_path):
    dubio.fit(model, TABLE[:50], Y[:50]).save(tmp_path / "model")
    ours, plain = dubio.load(tmp_path / "model"), dubio.fit(model, BY_HAND[:50], Y[:50])
    new, numbers = TABLE[50:].iloc[:, ::-1].assign(note="x"), BY_HAND[50:]
    assert ours.columns == ("temp", "solvent=NA", "solvent=ethanol", "solvent=water", "dry", "day")
    assert torch.equal(ours.predict(new).variance, plain.predict(numbers).variance)
    assert torch.equal(ours.draw(3)(new), plain.draw(3)(numbers))
    assert torch.equal(agents.select(ours, new, 3), agents.select(plain, numbers, 3))
    check_close(ours.condition(new, Y[50:]).predict(new).mean, plain.condition(numbers, Y[50:]).predict(numbers).mean)


@pytest.mark.parametrize(
    "respell",
    [
        lambda t: t.astype({"solvent": "category", "dry": "boolean"}),
        lambda t: t.astype(object),
        lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
        lambda t: t.assign(day=t.day.dt.strftime("%d/%m/%Y"), dry=t.dry.map(str), solvent=" " + t.solvent),
        lambda t: t.assign(day=t.day.dt.date),
        lambda t: t.assign(day=t.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        lambda t: t.assign(day=t.day.astype("datetime64[s]"), solvent=t.solvent.str.upper()).rename(columns=str.title),
    ],
)
def test_the_way_a_column_is_stored_changes_nothing(posterior, respell):
    expected = posterior.predict(TABLE).mean
    assert torch.equal(posterior.predict(respell(TABLE)).mean, expected)
    check_close(dubio.fit(models.LinearRegression(), respell(TABLE), Y).predict(TABLE).mean, expected)


def test_rows_of_cells_and_a_series_work_too(posterior):
    assert torch.equal(posterior.predict(TABLE.to_numpy().tolist()).mean, posterior.predict(TABLE).mean)
    assert len(posterior.predict(TABLE[:0]).mean) == 0
    groups = dubio.fit(models.LinearRegression(), pd.Series([3, 5] * 20, dtype="category"), [1.0, 2.0] * 20)
    for form in (list, np.array, torch.tensor):
        check_close(groups.predict(form([5.0, 3.0])).mean, [2, 1], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(solvent=["water", "oil"]), "column 'solvent' of x, row 1: the category 'oil'.*'ethanol'"),
        (lambda t: t.assign(solvent=["water", None]), r"column 'solvent' of x has 1 missing value \(row 1\)"),
        (lambda t: t.assign(day=[pd.NaT, t.day[1]]), r"column 'day' of x has 1 missing value \(row 0\)"),
        (lambda t: t.assign(day=[45000, 45001]), "column 'day' of x, row 0: '45000' is not a date"),
        (lambda t: t.assign(temp=["20", "hot"]), "column 'temp' of x, row 1: 'hot' is not a number"),
        (lambda t: t.assign(dry=[1, 2]), "neither true nor false"),
        (lambda t: t.drop(columns="dry"), "lacks the columns 'dry'"),
    ],
)
def test_what_the_model_has_not_seen_is_named(posterior, change, message):
    with pytest.raises(dubio.InputError, match=message):
        posterior.predict(change(TABLE[:2]))


def test_names_that_differ_only_in_case_never_stand_in_for_each_other():
    posterior = dubio.fit(models.LinearRegression(), pd.DataFrame({"T": TABLE.temp, "t": DAYS}), Y)
    with pytest.raises(dubio.InputError, match="lacks the columns 'T'"):
        posterior.predict(pd.DataFrame({"t": [1.0]}))


def test_a_flat_prior_gives_least_squares_with_a_reference_category():
    posterior = dubio.fit(models.LinearRegression(prior_variance=np.inf), TABLE[["temp", "solvent"]], Y)
    assert posterior.columns == ("temp", "solvent=ethanol", "solvent=water")
    check_close(posterior.weights.mean, np.linalg.lstsq(np.c_[np.ones(60), BY_HAND[:, [0, 2, 3]]], Y)[0], rtol=1e-3)


def test_a_posterior_pickles_as_scikit_learn_needs():
    posterior = dubio.fit(models.GaussianProcess(), TABLE, Y)
    assert torch.equal(pickle.loads(pickle.dumps(posterior)).predict(TABLE).variance, posterior.predict(TABLE).variance)


def test_a_target_among_the_inputs_is_pointed_out():
    with pytest.warns(UserWarning, match="holds the target 'temp' itself"):
        dubio.fit(models.LinearRegression(), TABLE, TABLE.temp)


def test_a_column_of_row_names_is_refused_before_it_fills_memory():
    with pytest.raises(dubio.InputError, match="2,000 different labels"):
        dubio.fit(models.LinearRegression(), pd.DataFrame({"id": [f"s{i}" for i in range(2000)]}), range(2000))


def test_far_rows_and_unheard_of_combinations_are_outside_but_ordinary_rows_are_not():
    height = RNG.normal(size=2200)
    table = pd.DataFrame({"height": height, "span": height + 0.1 * RNG.normal(size=2200), "age": RNG.random(2200)})
    posterior = dubio.fit(models.LinearRegression(), table[:200], table.age[:200] + height[:200] ** 2)
    assert posterior.outside(table[200:]).sum() <= 4
    assert posterior.outside([[0, 0, 2], [1.5, -1.5, 0.5], [1.5, 1.5, 0.5]]).tolist() == [True, True, False]


def test_each_of_two_count_targets_gets_its_own_predictions():
    def counts(x, y=None):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 3.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    y = np.tile([2.0, 30.0], (40, 1))
    predictive = dubio.fit(models.PyroProgram(counts), np.zeros(40), y, inference.MAP()).predict([0.0])
    check_close(predictive.mean, [[2, 30]], atol=0.05)
    check_close(predictive.quantile(0.5), [[2, 30]])


def test_a_number_is_not_taken_for_a_band_with_the_same_digits():
    posterior = dubio.fit(models.LinearRegression(), pd.DataFrame({"band": ["1-2", "3-5", "more"] * 2}), range(6))
    with pytest.raises(dubio.InputError, match="12"):
        posterior.predict(pd.DataFrame({"band": ["12"]}))
