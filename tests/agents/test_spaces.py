import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dubio
from dubio.agents import Category, Integer, LinearConstraint, Mixture, Optimizer, Pool, Real, Space


def campaign(space, sizes, function, **options):
    optimizer = Optimizer(space, maximize="y", **options)
    for size in sizes:
        batch = optimizer.ask(size)
        optimizer.tell(batch.assign(y=function(batch)))
    return optimizer.results


@pytest.mark.parametrize(
    ("factor", "levels"),
    [
        (Real(0, 0.3, step=0.1), [0, 0.1, 0.2, 0.3]),
        (Real(-0.25, 0.9, step=0.5), [-0.25, 0.25, 0.75]),
        (Real(1e-7, 3e-7, step=1e-7, log=True), [1e-7, 2e-7, 3e-7]),
        (Integer(5, 21, step=5), [5, 10, 15, 20]),
    ],
)
def test_steps_are_short_decimals_and_are_recognised_after_rounding_errors(factor, levels):
    space = Space({"x": factor})
    assert sorted(Optimizer(space, maximize="y").ask(len(levels)).x) == levels
    optimizer = Optimizer(space, maximize="y")
    optimizer.tell(pd.DataFrame({"x": np.float32(levels), "y": 1}))
    with pytest.raises(dubio.SpaceExhausted):
        optimizer.ask()


def test_the_start_covers_every_range_evenly():
    space = Space({"a": Real(0, 1), "b": Real(1e-6, 1, log=True), "c": Integer(1, 4), "d": Category(list("wxyz"))})
    design = Optimizer(space, maximize="y").ask(16)
    assert sorted((16 * design.a).astype(int)) == sorted((-16 * np.log10(design.b) / 6).astype(int)) == [*range(16)]
    assert set(design.c.value_counts()) == set(design.d.value_counts()) == {4}


@pytest.mark.parametrize(("count", "step"), [(3, 0.05), (6, 0.01), (4, None)])
def test_a_mixture_holds_from_the_first_design_on(count, step):
    names, peak = list("abcdef"[:count]), np.array([0.6, 0.4, 0, 0, 0, 0][:count])
    space = Space(dict.fromkeys(names, Real(0, 1, step=step)), constraints=[Mixture(names)])
    results = campaign(space, [10, 2] + [1] * 2 * count, lambda table: -((table[names] - peak) ** 2).sum(axis=1))
    shares = results[names].to_numpy()
    assert np.abs(shares.sum(1) - 1).max() < 1e-11
    assert shares.min() >= 0
    assert step is None or (shares == shares.round(2)).all()
    assert not results.duplicated(names).any()
    assert results.y.max() > -0.02 > results.y[:10].median()


def test_a_constrained_start_is_not_piled_on_the_boundary():
    space = Space(dict.fromkeys("ab", Real(0, 1)), constraints=[LinearConstraint({"a": 1, "b": 1}, at_most=1)])
    design = Optimizer(space, maximize="y").ask(256)
    assert (design.a + design.b).max() <= 1
    assert stats.kstest((design.a + design.b) ** 2, "uniform").pvalue > 0.05


def test_an_optimum_on_a_constraint_is_reached_across_logs_steps_and_categories():
    factors = {"kind": Category(["u", "v"]), "a": Real(0.1, 10, log=True), "b": Integer(0, 9), "c": Real(0, 5)}
    rules = [LinearConstraint({"a": 1, "b": 2}, at_most=9.5), LinearConstraint({"b": 1, "c": -1}, at_least=1)]
    results = campaign(
        Space(factors, constraints=rules), [10, 1, 1, 1, 1, 2], lambda t: t.c + t.a / 10 + (t.kind == "v")
    )
    assert ((results.a + 2 * results.b <= 9.5) & (results.b - results.c >= 1)).all()
    assert results.y.max() > 4  # of 4.15


@pytest.mark.parametrize("seed", range(12))
def test_random_constraints_on_steps_agree_with_brute_force(seed):
    rng = np.random.default_rng(seed)
    weights, grid = rng.integers(-3, 6, (2, 4)), np.array(list(itertools.product(range(7), repeat=4)))
    totals = weights @ grid[rng.integers(len(grid))]
    rules = [
        LinearConstraint(dict(zip("abcd", weights[0], strict=True)), equals=totals[0]),
        LinearConstraint(dict(zip("abcd", weights[1], strict=True)), at_most=totals[1]),
    ]
    valid = {tuple(row) for row in grid if row @ weights[0] == totals[0] and row @ weights[1] <= totals[1]}
    space = Space(dict.fromkeys("abcd", Integer(0, 6)), constraints=rules)
    assert set(space._listed) == valid
    found = set(space._sobol(64, 0))
    assert found <= valid
    assert len(found) >= min(len(valid), 20) / 2


def test_a_run_that_breaks_a_constraint_is_not_the_best_but_a_rounded_one_is():
    space = Space(dict.fromkeys("abc", Real(0, 1)), constraints=[Mixture(["a", "b", "c"])])
    optimizer = Optimizer(space, maximize="y")
    optimizer.tell(pd.DataFrame({"a": [0.9, 0.33], "b": 0.33, "c": 0.33, "y": 5}))
    assert optimizer.best_observed()["a"] == 0.33


def test_constraints_that_leave_one_setting_do_not_repeat_it():
    space = Space(dict.fromkeys("ab", Real(0, 0.5)), constraints=[Mixture(["a", "b"])])
    optimizer = Optimizer(space, maximize="y", initial=2)
    optimizer.tell(pd.DataFrame({"a": 0.5, "b": 0.5, "y": [1, 2]}))
    with pytest.raises(dubio.SpaceExhausted):
        optimizer.ask()


PAIR = {"a": Real(0, 1, step=0.3), "b": Real(0, 1, step=0.3), "c": Category(["u"])}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Space(PAIR, constraints=[Mixture(["a", "b"])]), "no setting obeys"),
        (lambda: Space(PAIR, constraints=[Mixture(["a", "bb"])]), "unknown factor 'bb'; did you mean 'b'"),
        (lambda: Space(PAIR, constraints=[Mixture(["a", "c"])]), "which is a category"),
        (lambda: Space(PAIR, constraints=Mixture(["a", "b"])), "must be a list"),
        (lambda: Space(PAIR, constraints=["a + b < 1"]), "must be a list"),
        (lambda: Mixture(["a", "a"]), "two or more different"),
        (lambda: LinearConstraint({"a": 1}), "give at_least"),
        (lambda: LinearConstraint({"a": 1}, at_least=2, at_most=1), "above at_most"),
        (lambda: Real(0, 1, step=2), "longer than the range"),
        (lambda: Pool(pd.DataFrame({"x": [0, np.inf]})), "column 'x' cannot be a factor"),
        (lambda: Pool(pd.DataFrame({"id": [f"run {i}" for i in range(1001)]})), "only labels the rows"),
    ],
)
def test_a_bad_space_is_refused_with_its_cause(build, message):
    with pytest.raises(dubio.InputError, match=message):
        build()


def test_a_set_of_categories_has_the_same_order_in_every_process():
    assert Category(set("abcdefgh")).values == tuple("abcdefgh")
