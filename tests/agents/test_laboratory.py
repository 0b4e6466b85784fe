"""Bounds, targets, descriptors, earlier campaigns, shared settings, cardinality and costs; alone and together."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from botorch.acquisition import LogExpectedImprovement, qKnowledgeGradient, qLogNoisyExpectedImprovement
from scipy import stats

import dubio
from dubio import agents, models
from dubio.agents import Cardinality, Category, Cost, Integer, Mixture, Optimizer, Pool, Real, Space
from tests.agents.test_reading import SQUARE, runs, told
from tests.checks import check_close

LINE = Space({"x": Real(0, 1)})
X = np.linspace(0, 1, 12)


def test_bounded_figures_are_those_of_the_clipped_measurement():
    table = pd.DataFrame({"x": X, "y": (130 * X - 15 + 8 * np.sin(40 * X)).clip(0, 100)})
    free, bounded = (told(LINE, table, model=models.LinearRegression(), bounds=b) for b in (None, {"y": (0, 100)}))
    wide, found = free.predict(table), bounded.predict(table)
    assert wide.y_lower.min() < 0 < 100 < wide.y_upper.max()
    check_close(found[["y_lower", "y_upper"]], wide[["y_lower", "y_upper"]].clip(0, 100))
    sd, z = (wide.y_upper - wide.y_lower) / 3.29, stats.norm.ppf((np.arange(2000) + 0.5) / 2000)[:, None]
    check_close(found.y_mean, (wide.y_mean.to_numpy() + sd.to_numpy() * z).clip(0, 100).mean(0), atol=0.03 * sd.max())
    assert (found.y_p_improve == 0).all()  # 100 has been reached
    assert told(LINE, table[3:7], bounds={"y": (0, 100)}).predict(table).iloc[:, 1:4].stack().between(0, 100).all()
    with pytest.raises(dubio.InputError, match=r"far outside its bounds, 0 to 100 \(rows 1\)"):
        bounded.tell(table[:2].assign(y=[101, 150]))


def test_a_target_is_matched_and_the_best_is_the_nearest():
    optimizer = Optimizer(LINE, match={"ph": 7.0})
    for _ in range(10):
        optimizer.tell(optimizer.ask().assign(ph=lambda t: 2 + 10 * t.x**2))
    assert abs(optimizer.best_observed()["ph"] - 7) == (optimizer.results.ph - 7).abs().min() < 0.05
    assert abs(optimizer.best_predicted()["x"] - 0.5**0.5) < 0.005
    noisy = Optimizer(LINE, match={"y": 0.5}, model=models.LinearRegression())
    noisy.tell(table := pd.DataFrame({"x": X, "y": X + 0.1 * np.sin(40 * X)}))
    found, miss = noisy.predict(table), (table.y - 0.5).abs().min()
    sd = (found.y_upper - found.y_lower) / (2 * stats.norm.ppf(0.95))
    check_close(
        found.y_p_improve, np.diff(stats.norm.cdf([[0.5 - miss], [0.5 + miss]], found.y_mean, sd), axis=0)[0], atol=1e-9
    )


def molecules(count=40, columns=300):
    """Hundreds of descriptors that echo two properties, among some that are of no use."""
    rng = np.random.default_rng(0)
    properties = rng.normal(size=(count, 2))
    table = pd.DataFrame(properties @ rng.normal(size=(2, columns)) + 0.1 * rng.normal(size=(count, columns)))
    table = table.assign(name="text", same=1.0, blank=np.nan).set_axis([f"m{i}" for i in range(count)])
    table.iloc[0, 0] = np.nan
    return table, pd.Series(properties[:, 0], table.index)


@pytest.mark.parametrize("model", [None, models.LinearRegression()], ids=["default", "linear"])
def test_descriptors_predict_values_that_were_never_tried_also_after_saving(model, tmp_path):
    table, merit = molecules()
    frame = pd.DataFrame({"ligand": table.index, "y": merit.to_numpy()})
    space = Space({"ligand": Category(table.index.tolist(), descriptors=table[::-1])})
    for offer in (space, Pool(frame[["ligand"]], descriptors={"ligand": table})):
        told(offer, frame[:20], model=model).save(tmp_path / "file")
        optimizer = dubio.load(tmp_path / "file")
        assert np.corrcoef(optimizer.predict(frame[20:]).y_mean, merit[20:])[0, 1] > 0.9
        assert optimizer.ask().ligand[0] in merit[20:].nlargest(4)


def wavy(table):
    return np.sin(9 * table.a) * np.cos(7 * table.b) + table.a


@pytest.mark.parametrize("model", [None, models.LinearRegression()], ids=["default", "linear"])
def test_an_earlier_campaign_informs_as_far_as_it_is_relevant_and_never_counts(model, tmp_path):
    earlier, own, others = runs(60, "ab", 1).assign(y=wavy), runs(16, "ab", 2), runs(50, "ab", 3)
    for slope in (2, -1):
        optimizer = Optimizer(SQUARE, maximize="y", model=model)
        optimizer.tell(earlier.assign(y=earlier.y + 100), campaign="2025")
        assert optimizer.results.empty
        assert optimizer.best_observed() is None
        optimizer.tell(own.assign(y=slope * wavy(own)))
        optimizer.save(tmp_path / "file")
        predicted = dubio.load(tmp_path / "file").predict(others).y_mean
        assert predicted.equals(optimizer.predict(others).y_mean)
        assert (predicted - slope * wavy(others)).std() < 0.5 * abs(slope) * wavy(others).std()
        assert optimizer.best_observed()["y"] < 10


def test_a_campaign_opens_where_an_earlier_one_did_well_and_ignores_one_without_signal():
    earlier = runs(60, "ab", 1).assign(y=wavy)
    informed, misled, alone = (Optimizer(SQUARE, maximize="y") for _ in range(3))
    informed.tell(earlier, campaign="related")
    misled.tell(earlier.assign(y=np.tile([1.0, -1, 0.3, -0.4], 15)), campaign="unrelated")
    assert (wavy(informed.ask(3)) > wavy(runs(500, "ab")).quantile(0.8)).all()
    assert misled.ask(3).equals(alone.ask(3))


def test_a_shared_value_is_one_for_each_batch_and_is_chosen_well():
    optimizer, batches = Optimizer(SQUARE, maximize="y"), []
    for size in (2, 2, 2, 2, 2, 2):
        batches.append(optimizer.ask(size, shared=["a"]))
        optimizer.tell(batches[-1].assign(y=lambda t: -((t.a - 0.7) ** 2) - 0.3 * (t.b - 0.4) ** 2))
    assert all(batch.a.nunique() == 1 and batch.b.is_unique for batch in batches)
    assert np.diff(np.sort([batch.a[0] for batch in batches[:3]])).min() > 0.15
    assert abs(optimizer.best_observed()["a"] - 0.7) < 0.1


def test_a_pool_shares_only_a_value_with_enough_untried_rows():
    pool = pd.DataFrame({"temp": [20] * 8 + [60] * 4, "x": [*range(8), *range(4)]})
    optimizer = told(Pool(pool), pool.iloc[[0, 2, 4, 6, 8, 9]].assign(y=lambda t: t.temp + t.x))
    with pytest.raises(dubio.SpaceExhausted, match="at most 4 of the untried settings share one value of temp"):
        optimizer.ask(5, shared=["temp"])
    assert optimizer.ask(3, shared="temp").temp.tolist() == [20] * 3


def test_a_cardinality_lists_exactly_the_settings_that_obey_it():
    rules = [
        Cardinality([*"abc"], at_most=2),
        Cardinality([*"cd"], at_most=1),
        agents.LinearConstraint({"a": 1, "d": 1}, at_least=1),
    ]
    space = Space(dict.fromkeys("abcd", Integer(-1, 2)), constraints=rules)
    grid = itertools.product(range(-1, 3), repeat=4)
    valid = {(a, b, c, d) for a, b, c, d in grid if not a * b * c and not c * d and a + d >= 1}
    assert set(space._listed) == valid >= set(space._sobol(200, 0))


def test_it_finds_the_best_few_factors():
    names = [*"abcdef"]
    space = Space(dict.fromkeys(names, Real(0, 1)), constraints=[Cardinality(names, at_most=2)])
    optimizer = agents.minimize(lambda p: -p["b"] - 2 * p["e"] - 0.2 * sum(p.values()), space, 18)
    assert ((optimizer.results[names] != 0).sum(axis=1) <= 2).all()
    assert [optimizer.best_observed()[name] for name in names] == [0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize(
    "cost",
    [
        lambda t: np.exp(3 * t.x),
        lambda x: np.exp(3 * x),
        lambda setting: float(np.exp(3 * setting["x"])) if setting["x"] else 1,
    ],
    ids=["table", "keywords", "dictionary"],
)
def test_a_suggestion_has_the_most_expected_gain_for_the_money(cost):
    table, grid = pd.DataFrame({"x": [0.3, 0.4, 0.5, 0.6], "y": [1, 0, 0, 1.0]}), np.linspace(0, 1, 501)
    model = models.GaussianProcess(
        kernel=models.kernels.Matern(lengthscale=0.2, variance=1.0), noise_variance=1e-6, mean=0.5
    )
    predictive = dubio.fit(model, table.x.to_numpy(), table.y.to_numpy()).predict(grid)
    sd = predictive.epistemic_variance.sqrt().numpy()
    z = (predictive.mean.numpy() - 1) / sd
    worth = sd * (z * stats.norm.cdf(z) + stats.norm.pdf(z)) / np.exp(3 * grid)
    for acquisition in (None, LogExpectedImprovement):
        check_close(
            told(LINE, table, model=model, cost=cost, acquisition=acquisition).ask().x,
            [grid[worth.argmax()]],
            atol=0.01,
        )


def hours(table):
    return 1 + table.temp / 50


@pytest.mark.parametrize(
    "options",
    [{}, {"model": models.LinearRegression(), "acquisition": qLogNoisyExpectedImprovement}],
    ids=["default", "own"],
)
def test_everything_at_once_obeys_every_rule_and_resumes_exactly(options, tmp_path):
    table, merit = molecules(6, 20)
    factors = dict.fromkeys("abcd", Real(0, 1)) | {"temp": Real(20, 100, step=5)}
    factors["ligand"] = Category(table.index.tolist(), descriptors=table)
    space = Space(factors, constraints=[Mixture([*"abcd"]), Cardinality([*"abcd"], at_most=2)])
    outcomes = {
        "y": lambda t: (50 + 30 * t.a + 8 * t.ligand.map(merit)).where(t.temp < 90),
        "ph": lambda t: 4 + t.temp / 20 + t.b,
        "waste": lambda t: t.c,
    }
    goals = {"maximize": "y", "match": {"ph": 7}, "limits": {"waste": (None, 0.5)}, "bounds": {"y": (0, 100)}}
    optimizer = Optimizer(space, cost=hours, initial=12, **goals, **options)
    optimizer.tell(
        Optimizer(space, maximize="y", seed=1).ask(25).assign(**outcomes).drop(columns="waste"), campaign="old"
    )
    for _ in range(3):
        optimizer.tell(optimizer.ask(4, shared=["temp"]).assign(**outcomes))
    optimizer.add_pending(optimizer.results[:1].assign(temp=55))
    optimizer.save(tmp_path / "file")
    with pytest.raises(dubio.InputError, match=r"code=Cost\("):
        dubio.load(tmp_path / "file")
    copy, batch = pickle.loads(pickle.dumps(dubio.load(tmp_path / "file", code=Cost(hours)))), optimizer.ask()
    assert batch.equals(copy.ask())
    assert batch.notna().all(axis=None)
    settings = pd.concat([optimizer.results, batch])[[*"abcd"]]
    check_close(settings.sum(axis=1), np.ones(13))
    assert ((settings != 0).sum(axis=1) <= 2).all()


def test_a_shared_part_of_a_mixture_leaves_the_rest_to_the_others():
    space = Space(dict.fromkeys("abc", Real(0, 1)), constraints=[Mixture([*"abc"])])
    optimizer = Optimizer(space, maximize="y", initial=6)
    for size in (3, 3, 2):
        optimizer.tell(batch := optimizer.ask(size, shared=["a"]).assign(y=lambda t: t.a * t.b * t.c))
        assert (batch.a.nunique(), batch.b.nunique()) == (1, size)
        check_close(batch.a + batch.b + batch.c, np.ones(size))


def matching(acquisition):
    optimizer = Optimizer(LINE, match={"y": 0.5}, acquisition=acquisition)
    optimizer.tell(pd.DataFrame({"x": X, "y": X}))
    return optimizer


SOLVENTS = Space({"x": Real(0, 1), "solvent": Category(["w", "e"])})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Optimizer(LINE, maximize="y", match={"y": 1}), "each outcome once"),
        (lambda: Optimizer(LINE, match={"y": 101}, bounds={"y": (0, 100)}), "outside its bounds"),
        (lambda: matching(qKnowledgeGradient).ask(), "looks ahead.*a value to match"),
        (lambda: Optimizer(LINE, maximize="y", bounds={"z": (0, 1)}), "'z', which is no outcome"),
        (lambda: Optimizer(LINE, maximize="y", cost=lambda x: x - 0.5), r"the cost is -0\.\d+ at \{'x'"),
        (lambda: Optimizer(SOLVENTS, maximize="y", cost=Cost(prices={"solvent": {"w": 1}})), "no price for 'e'"),
        (lambda: Optimizer(SOLVENTS, maximize="y").ask(2, shared=["solvnt"]), "did you mean 'solvent'"),
        (lambda: Optimizer(LINE, maximize="y").ask(2, shared=["x"]), "every factor shared"),
        (lambda: Category(["w", "e"], descriptors=pd.DataFrame({"p": [1]}, ["w"])), "no row for e"),
        (lambda: Category(["w", "e"], descriptors=pd.DataFrame({"p": 1}, ["w", "e"])), "no column of numbers"),
        (lambda: Space(dict.fromkeys("ab", Real(1, 2)), constraints=[Cardinality([*"ab"], at_most=1)]), "cannot be 0"),
        (
            lambda: Space(
                dict.fromkeys("abc", Real(0, 0.4)), constraints=[Mixture([*"abc"]), Cardinality([*"abc"], at_most=2)]
            ),
            "no setting obeys",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(build, message):
    with pytest.raises(dubio.InputError, match=message):
        build()


def test_a_pools_start_gives_the_values_of_a_category_their_turns():
    table = pd.MultiIndex.from_product([list("abcdefgh"), np.linspace(0, 1, 50)], names=["ligand", "x"]).to_frame()
    for seed in range(3):
        assert Optimizer(Pool(table), maximize="y", seed=seed).ask(6).ligand.is_unique


@pytest.mark.parametrize("unit", [1e-4, -0.01, 0.2, 5, 3000])
def test_an_earlier_campaign_in_other_units_helps_as_one_in_the_same_does(unit):
    earlier, own, others = runs(60, "ab", 1), runs(10, "ab", 2).assign(y=wavy), runs(50, "ab", 3)
    optimizer = Optimizer(SQUARE, minimize="y")
    optimizer.tell(earlier.assign(y=unit * wavy(earlier)), campaign="2025")
    optimizer.tell(own)
    predicted, truth = optimizer.predict(others), wavy(others)
    assert (predicted.y_mean - truth).std() < 0.3 * truth.std()
    assert (predicted.y_upper - predicted.y_lower).mean() < 2 * truth.std()


def test_a_best_result_far_beyond_the_rest_is_named_or_left_out():
    table = runs(25, "ab").assign(y=lambda t: 90 - 60 * t.a - 20 * t.b)
    with pytest.warns(UserWarning, match="y in row 7 of the results is far better than all the others"):
        told(SQUARE, table.assign(y=table.y.mask(table.index == 7, 297))).importance()
    slipped = told(SQUARE, table.assign(y=table.y.mask(table.index == 7, 2970)))
    assert slipped.predict(pd.DataFrame({"a": [0.0], "b": [0.0]})).y_p_improve[0] > 0.5


def test_once_nothing_in_a_pool_can_improve_the_next_best_rows_come_first():
    pool = pd.DataFrame({"x": np.linspace(0, 1, 41)}).assign(y=lambda t: -((t.x - 0.1) ** 2))
    # Runs are dense near the peak, so the rows that are least certain are the worst.
    optimizer = told(Pool(pool[["x"]]), pool.iloc[[0, 2, 3, 4, 5, 6, 8, 10, 12, 16, 22, 40]])
    assert set(optimizer.ask(4).x) == set(pool.x[[1, 7, 9, 11]])


@pytest.mark.parametrize("shared", [None, "cure"])
def test_a_factor_that_was_run_only_at_its_ends_gets_a_centre_point_before_any_stop(shared):
    space = Space({"cure": Real(40, 120, step=20), "a": Real(0, 1), "two_levels": Integer(0, 1)})
    table = runs(40, "a").assign(cure=[40, 120] * 20, two_levels=[0, 0, 1, 1] * 10)
    optimizer = told(space, table.assign(y=-10 * (table.a - 0.5) ** 2))
    assert not optimizer.stopping_hint(gain=50)
    assert optimizer.stopping_hint(gain=50).reason.endswith("no run has had cure between 40 and 120")
    with pytest.warns(UserWarning, match="no run has had cure between 40 and 120"):
        optimizer.predict(table.assign(cure=80))
    assert 60 <= optimizer.ask(2, shared=shared).cure[0] <= 100


@pytest.mark.parametrize("goals", [{"minimize": "y"}, {"maximize": "z", "limits": {"y": (None, 1)}}])
def test_an_outcome_over_six_decades_is_predicted_in_proportion(goals):
    def impurity(table):
        return 10 ** (-1 + 8 * (table.a - 0.4) ** 2 + 8 * (table.b - 0.4) ** 2)

    optimizer, others = Optimizer(SQUARE, **goals), runs(50, "ab", 3)
    optimizer.tell(runs(30, "ab").assign(y=impurity, z=lambda t: t.a))
    assert np.log10(optimizer.predict(others).y_mean / impurity(others)).abs().quantile(0.9) < 0.3
    assert impurity(optimizer.ask())[0] < 1.5
