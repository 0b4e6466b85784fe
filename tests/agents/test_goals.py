"""Limits on measured outcomes, and several objectives."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.utils.multi_objective import Hypervolume, is_non_dominated

import dubio
from dubio import agents, inference, models
from dubio.agents import Optimizer, Real, Space
from dubio.agents.optimization.pareto import hypervolume_gain, undominated
from tests.checks import check_close

SQUARE = Space({"a": Real(0, 1), "b": Real(0, 1)})
each_acquisition = pytest.mark.parametrize(
    "acquisition", [agents.UCB(), agents.Thompson(), agents.ExpectedImprovement()], ids=lambda a: a.kind
)


def campaign(optimizer, sizes, **outcomes):
    for size in sizes:
        optimizer.tell(optimizer.ask(size).assign(**outcomes))
    return optimizer


def test_the_best_is_the_best_within_the_limits_or_nothing():
    optimizer = Optimizer(SQUARE, maximize="y", limits={"waste": (None, 2)})
    optimizer.tell(pd.DataFrame({"a": [0.1, 0.2], "b": 0.5, "y": [5, 9], "waste": [3, np.nan]}))
    assert optimizer.best_observed() is None
    assert optimizer.pareto_front().empty
    optimizer.tell(pd.DataFrame({"a": [0.3], "b": 0.5, "y": 5, "waste": 2}))
    assert optimizer.best_observed() == {"a": 0.3, "b": 0.5, "y": 5, "waste": 2}


@each_acquisition
def test_it_finds_the_optimum_on_a_limit(acquisition):
    optimizer = Optimizer(SQUARE, minimize="y", limits={"heat": (None, 1e6 + 0.5)}, acquisition=acquisition)
    campaign(optimizer, [6, 2, 2, 1, 1, 1, 1], y=lambda t: -t.a - t.b, heat=lambda t: 1e6 + t.a**2 + t.b**2)
    assert optimizer.best_observed()["y"] < -0.97  # of -1, which one random setting in 250 comes this near to
    best = optimizer.best_predicted()
    check_close([best["a"] + best["b"], best["heat_mean"] - 1e6], [1, 0.5], atol=0.04)


def test_with_nothing_feasible_it_looks_for_feasibility():
    optimizer = Optimizer(SQUARE, maximize="y", limits={"purity": (1.85, 1.95)})
    outcomes = {"y": lambda t: -t.a, "purity": lambda t: t.a + t.b}
    assert campaign(optimizer, [6], **outcomes).best_observed() is None
    assert campaign(optimizer, [1] * 4, **outcomes).best_observed() is not None
    optimizer.tell(pd.DataFrame({"a": [0.9, 1, 1], "b": [0.9, 0.9, 1]}).assign(**outcomes))  # around the second point
    chances = optimizer.predict(pd.DataFrame({"a": [0.2, 0.95], "b": 0.95})).p_feasible
    assert chances[0] < 0.01 < 0.9 < chances[1]


def test_the_front_is_botorchs():
    gains = torch.randint(12, (600, 3), generator=torch.Generator().manual_seed(0)).double()
    gains = gains[gains.sum(1) < 20]
    assert undominated(gains).equal(is_non_dominated(gains, deduplicate=False))


@pytest.mark.parametrize("objectives", [2, 3])
def test_the_volume_along_rays_averages_to_botorchs_hypervolume_gain(objectives):
    front, point = torch.eye(objectives).double(), torch.full([objectives], 0.7).double()
    volume = Hypervolume(torch.full([objectives], -0.3).double())
    gains = torch.stack([hypervolume_gain(front, seed)(point) for seed in range(50)])
    exact = volume.compute(torch.cat([front, point[None]])) - volume.compute(front)
    check_close(gains.mean(), exact, atol=4 * gains.std() / 50**0.5)
    behind = hypervolume_gain(front, 0)(torch.stack([0 * point, -point]))
    assert 0 >= behind[0] > behind[1]


@each_acquisition
def test_two_objectives_spread_along_a_hollow_front_without_a_compiler(acquisition, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.cpp_extension", None)
    optimizer = Optimizer(SQUARE, maximize="gain", minimize="cost", acquisition=acquisition)
    # The front is b = 0.3. A weighted sum would only ever find its two ends.
    campaign(optimizer, [6, 3, 3, 3, 3, 3], gain=lambda t: t.a**2, cost=lambda t: 1e3 * (t.a + 5 * (t.b - 0.3) ** 2))
    front = optimizer.pareto_front()
    near = front[(front.b - 0.3).abs() < 0.05]
    assert len(near) >= 8
    places = np.array([0, *sorted(near.a), 1])
    assert (np.diff(places) * np.diff(places**2)).max() < 0.1  # the box between neighbours, which is 1 for the ends
    with pytest.raises(dubio.InputError, match="use pareto_front"):
        optimizer.best_observed()


def test_objectives_and_limits_work_on_draws_and_resume_exactly(tmp_path):
    options = {"model": models.NeuralNetwork(hidden=(8,)), "method": inference.Ensemble(steps=60), "random_every": 5}
    optimizer = Optimizer(SQUARE, maximize=["u", "v"], limits={"u": (0.2, None), "w": (None, 1)}, **options)
    campaign(optimizer, [6], u=lambda t: t.a, v=lambda t: (1 - t.a).where(t.b > 0.2), w=lambda t: t.b)
    optimizer.ask()
    optimizer.save(tmp_path / "optimizer")
    batch = dubio.load(tmp_path / "optimizer").ask(2)
    assert batch.equals(optimizer.ask(2))
    assert batch.notna().all(axis=None)
    assert [name for name in batch if "p_" in name] == ["u_p_improve", "v_p_improve", "p_feasible"]


@pytest.mark.parametrize(
    ("goals", "message"),
    [
        ({}, "name the outcome"),
        ({"maximize": "y", "minimize": "y"}, "each outcome once"),
        ({"maximize": "a"}, "'a' has the name of an outcome"),
        ({"maximize": "y", "limits": {"w": 3}}, r"limits \(low, high\) of 'w'"),
        ({"maximize": "y", "limits": {"w": (3, 1)}}, "a low below a high"),
    ],
)
def test_bad_goals_are_refused(goals, message):
    with pytest.raises(dubio.InputError, match=message):
        Optimizer(SQUARE, **goals)
