import itertools
import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import dubio
from dubio import agents, inference, models
from dubio.agents.active.information import GaussianOutput, lazy_greedy, outputs_of
from dubio.core.distributions.predictive import ClassPredictive
from tests.checks import check_close, double
from tests.examples import line


def from_matrix(covariance, noise):
    return [GaussianOutput(lambda a, b: covariance[a][:, b], covariance.diagonal(), noise)]


def information(covariance, noise, rows):
    rows = list(rows)
    return 0.5 * torch.logdet(torch.eye(len(rows)) + covariance[rows][:, rows] / noise[rows])


def dense_greedy(covariance, noise, n):
    """The plain twin: the whole covariance, updated after each pick."""
    picks = []
    for _ in range(n):
        ratios = covariance.diagonal() / noise
        ratios[picks] = -1
        picks.append(pick := int(ratios.argmax()))
        covariance = covariance - covariance[pick].outer(covariance[pick]) / (covariance[pick, pick] + noise[pick])
    return picks


def fitted(model, inputs=2, method=None):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(25, inputs))
    return dubio.fit(model, x, np.sin(2 * x).sum(1) + 0.2 * rng.normal(size=25), method)


@pytest.mark.parametrize("seed", range(5))
def test_greedy_gains_shrink_add_up_to_the_information_and_are_near_the_best(seed):
    rng = np.random.default_rng(seed)
    root, noise = torch.from_numpy(rng.normal(size=(10, 5))), torch.from_numpy(rng.uniform(0.1, 3, 10))
    covariance = root @ root.T
    picks, gains = lazy_greedy(from_matrix(covariance, noise), 10, 4)
    assert picks.tolist() == dense_greedy(covariance, noise, 4)
    assert (gains.diff() <= 0).all()
    assert gains.min() >= 0
    check_close(gains.sum(), information(covariance, noise, picks.tolist()))
    best = max(information(covariance, noise, rows) for rows in itertools.combinations(range(10), 4))
    assert (1 - 1 / math.e) * best <= gains.sum() <= best + 1e-12
    (output,), total = from_matrix(covariance, noise), 0
    for row in picks.flip(0)[:, None]:
        total += output.gains(row)
        output.add(row)
    check_close(total, [gains.sum()])


@pytest.mark.parametrize("model", [models.GaussianProcess(), models.LinearRegression()], ids=["gp", "linear"])
def test_lazy_updates_pick_what_the_full_covariance_picks(model):
    posterior, candidates = fitted(model), torch.from_numpy(np.random.default_rng(1).uniform(-3, 3, (900, 2)))
    part = posterior._parts[0]
    x = part.scaling.x.to_model(candidates)
    expected = dense_greedy(part.belief.joint(x)[1], part.belief.predict(x).aleatoric_variance[:, 0], 30)
    assert agents.select(posterior, candidates, 30).tolist() == expected


def test_a_hundred_of_a_hundred_thousand_never_needs_more_than_a_thin_block():
    candidates = torch.from_numpy(np.random.default_rng(1).uniform(-3, 3, (100_000, 2)))
    (output,), blocks = outputs_of(*fitted(models.GaussianProcess())._beliefs()[0], candidates, 0), []
    covariance = output._covariance
    output._covariance = lambda a, b: blocks.append((len(a), len(b))) or covariance(a, b)
    assert len(lazy_greedy([output], 100_000, 100)[0].unique()) == 100
    assert max(a * b for a, b in blocks) < 1e6
    assert sum(a for a, _ in blocks) < 0.3 * 100 * 100_000


def test_with_constant_noise_all_three_rules_agree_and_ignore_the_labels():
    posterior, candidates = fitted(models.GaussianProcess()), np.random.default_rng(1).normal(size=(60, 2))
    batch = agents.select(posterior, candidates, 5, "information_gain")
    for pick, label in zip(batch, [9, -9, 0, 3, 100], strict=True):
        for rule in ("uncertainty", "heteroscedastic"):
            assert agents.select(posterior, candidates, 1, rule) == pick
        posterior = posterior.condition(candidates[pick][None], [label])


def test_of_two_equally_uncertain_points_the_quieter_is_taken():
    def louder_to_the_right(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * x[:, 0], x[:, 0].exp()).to_event(1), obs=y)

    posterior = dubio.fit(models.PyroProgram(louder_to_the_right), [0.5, 1], [0.4, 1.2], inference.Laplace(draws=100))
    assert agents.select(posterior, [2.1, -2.0], rule="uncertainty") == 0
    assert agents.select(posterior, [2.1, -2.0], rule="heteroscedastic") == agents.select(posterior, [2.1, -2.0]) == 1


def test_a_batch_from_draws_does_not_buy_the_same_information_twice():
    posterior, candidates = fitted(models.PyroProgram(line), 2, inference.Laplace()), [[9, 0], [9.1, 0], [0, 5]]
    assert agents.select(posterior, candidates, 2, "uncertainty").tolist() == [1, 0]
    assert agents.select(posterior, candidates, 2).tolist() == [1, 2]


def test_entropy_asks_near_the_boundary_and_bald_where_the_members_disagree():
    x = np.linspace(-3, 3, 60)
    posterior = dubio.fit(models.LogisticRegression(), np.c_[x, np.cos(9 * x)], x + np.sin(20 * x) > 0)
    candidates = [[-2, 0], [0.05, 0], [2.5, 0], [-0.8, 0], [1.5, 9]]
    assert agents.select(posterior, candidates[:4], 2).tolist() == [1, 3]
    assert agents.select(posterior, candidates, rule="entropy") == 1
    assert agents.select(posterior, candidates, rule="bald") == 4
    crowd = [[1.5, 9]] * 20 + [[-1.5, -8.5]] * 20
    assert len(agents.select(posterior, crowd, 12, "bald").div(20, rounding_mode="floor").unique()) == 2
    members = double([[[1, 0], [0.5, 0.5]], [[0, 1], [0.5, 0.5]]])
    check_close(ClassPredictive.from_members(members).mutual_information, [math.log(2), 0])


@pytest.mark.parametrize("site", ["bernoulli", "categorical"])
def test_a_program_whose_site_is_a_label_takes_the_rules_for_classes(site):
    def program(x, y=None):
        logits = x @ pyro.sample("weights", dist.Normal(torch.zeros(2), 3.0).to_event(1))
        both = torch.stack([0 * logits, logits], -1)
        law = dist.Bernoulli(logits=logits) if site == "bernoulli" else dist.Categorical(logits=both)
        pyro.sample("y", law.to_event(1), obs=y)

    x = np.c_[np.linspace(-3, 3, 40), np.zeros(40)]
    y, model, method = x[:, 0] + np.sin(20 * x[:, 0]) > 0, models.PyroProgram(program), inference.Laplace(draws=50)
    posterior, candidates = dubio.fit(model, x, y, method), [[2, 0], [0, 0], [1, 2]]
    assert agents.select(posterior, candidates, rule="entropy") == 1
    assert agents.select(posterior, candidates, rule="bald") == 2
    if site == "categorical":
        assert agents.learn_actively(model, x, y, 11, method=method, test=(x, y)).curve.accuracy.min() > 0.8


@pytest.mark.parametrize("rule", [None, "uncertainty", "heteroscedastic"])
def test_picks_from_a_point_estimate_are_called_arbitrary(rule):
    with pytest.warns(dubio.ConvergenceWarning, match="arbitrary"):
        agents.select(fitted(models.LinearRegression(), 1, inference.MAP(starts=1)), [0, 9], rule=rule)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 3}, "cannot select 3 of 2"),
        ({"rule": "entropy"}, "is for classifiers"),
        ({"rule": "best"}, "rule cannot be 'best'"),
    ],
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(dubio.InputError, match=message):
        agents.select(fitted(models.LinearRegression(), 1), [0, 1], **options)


def test_the_loop_asks_for_each_label_once_and_beats_random_picks():
    rng, asked = np.random.default_rng(0), []
    x, grid = np.r_[rng.normal(0, 0.3, 280), rng.uniform(-4, 4, 20)], np.linspace(-3.5, 3.5, 50)

    def oracle(rows):
        asked.extend(rows)
        return np.sin(2 * x[rows])

    options = {"initial": 5, "batch": 4, "test": (grid, np.sin(2 * grid))}
    run = agents.learn_actively(models.GaussianProcess(), x, oracle, 20, **options)
    chance = agents.learn_actively(models.GaussianProcess(), x, np.sin(2 * x), 20, rule="random", **options)
    assert run.labelled.tolist() == asked
    assert len(set(asked)) == 20
    assert run.curve.labels.tolist() == [5, 9, 13, 17, 20]
    assert run.curve.iloc[0].equals(chance.curve.iloc[0])
    assert run.curve.rmse.iloc[-1] < chance.curve.rmse.iloc[-1] / 3


def test_the_loop_waits_for_a_second_class_and_keeps_names():
    table = pd.DataFrame({"size": np.linspace(0, 1, 40)}, index=range(100, 140))
    labels = pd.Series(np.where(table["size"] > 0.8, "large", "small"), table.index)
    run = agents.learn_actively(
        models.LogisticRegression(), table, labels, 24, initial=1, batch=4, test=(table, labels)
    )
    assert run.curve.labels[0] > 1
    assert run.curve.accuracy.iloc[-1] >= 0.95
    assert run.posterior.predict(table.assign(other=1)).classes == ("large", "small")


def test_the_test_sets_targets_are_matched_by_name():
    x = np.linspace(0, 1, 20)
    y = pd.DataFrame({"up": x, "down": -x})
    assert agents.learn_actively(models.LinearRegression(), x, y, 10, test=(x, y[["down", "up"]])).curve.rmse[0] < 0.01


def test_the_loop_takes_a_table_with_text_and_goes_for_the_category_that_it_has_not_seen():
    table = pd.DataFrame({"dose": np.linspace(0, 1, 60), "lot": ["u", "v"] * 30})
    at_random = agents.learn_actively(models.LinearRegression(), table, table.dose, 8, initial=8).labelled.tolist()
    table.loc[rare := max(set(range(60)) - set(at_random)), "lot"] = "rare"
    y = table.dose + table.lot.map({"u": 0, "v": 1, "rare": 3})
    run = agents.learn_actively(models.LinearRegression(), table, y, 9, initial=8, test=(table[["lot", "dose"]], y))
    assert run.labelled[-1] == rare
    assert run.curve.rmse[1] < run.curve.rmse[0] / 10
    check_close(run.posterior.predict(table[["lot", "dose"]]).mean, y, atol=0.01)
