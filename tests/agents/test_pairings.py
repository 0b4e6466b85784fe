"""Every kind of model under every decision maker, on tasks that it must really solve."""

import gymnasium
import numpy as np
import pandas as pd
import pytest

import dubio
from dubio import agents, inference, models
from tests.agents.worlds import Corridor, Ledge
from tests.examples import line

each_model = pytest.mark.parametrize(
    ("model", "method"),
    [
        (models.LinearRegression(), None),
        (models.GaussianProcess(), None),
        (models.NeuralNetwork(hidden=(16,)), inference.Ensemble(steps=600)),
        (models.PyroProgram(line), inference.Laplace(draws=50)),
    ],
    ids=["linear", "gp", "network", "program"],
)


@each_model
def test_uncertainty_sampling_asks_where_there_are_no_data(model, method):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 40)
    posterior = dubio.fit(model, x, x + 0.2 * np.sin(3 * x) + 0.05 * rng.normal(size=40), method)
    assert sorted(agents.select(posterior, [0.0, 6.0, -0.4, -5.0, 0.5], 2, "uncertainty").tolist()) == [1, 3]


@each_model
@pytest.mark.parametrize("acquisition", [agents.UCB(), agents.Thompson(), agents.ExpectedImprovement()], ids=repr)
def test_the_optimizer_finds_the_best_corner(model, method, acquisition):
    space, rng = agents.Space({"a": agents.Real(0, 1), "b": agents.Real(-1, 1)}), np.random.default_rng(0)
    optimizer = agents.Optimizer(space, minimize="loss", model=model, method=method, acquisition=acquisition)
    for size in (6, 2, 2, 1, 1):
        batch = optimizer.ask(size)
        optimizer.tell(batch.assign(loss=batch.b - 2 * batch.a + 0.05 * rng.normal(size=size)))
    results = optimizer.results
    # One random setting in 800 would be this close to the minimum of -3.
    assert (results.b - 2 * results.a).min() < -2.9
    assert not pd.DataFrame.duplicated(results[["a", "b"]]).any()


@pytest.mark.parametrize("model", [models.SparseGP(inducing=8), models.RandomFeatureGP(features=64), models.LocalGP()])
def test_the_scalable_processes_choose_labels_and_batches(model):
    x = np.linspace(0, 1, 9)
    assert agents.select(dubio.fit(model, x, np.sin(3 * x)), [0.5, 2.0, 0.1]) == 1
    optimizer = agents.Optimizer(agents.Space({"x": agents.Real(0, 1)}), maximize="y", model=model)
    optimizer.tell(pd.DataFrame({"x": x, "y": -((x - 0.3) ** 2)}))
    first, second = optimizer.ask(2).x
    assert abs(first - 0.3) < 0.05
    assert abs(first - second) >= 0.01


@each_model
def test_mpc_learns_to_run_along_a_corridor(model, method):
    agent = agents.MPC(
        model=model,
        method=method,
        planner=agents.CrossEntropy(horizon=3, iterations=3),
        random_steps=40,
        refit_every=10,
    )
    env = gymnasium.wrappers.TimeLimit(Corridor(), 5)
    # Full speed earns 0 + 1 + 2 + 3 + 4, and only later steps are paid for it. Random actions earn 0.
    assert agents.evaluate(agents.train(agent, env, steps=55).policy, env, 2).mean() > 8.5


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (models.SparseGP(inducing=16), None),
        (models.RandomFeatureGP(features=64), None),
        (models.NeuralNetwork(hidden=(16,)), inference.Dropout(steps=600)),
        (models.NeuralNetwork(hidden=(16,)), inference.Laplace()),
    ],
    ids=["sparse", "random features", "dropout", "laplace"],
)
def test_mpc_learns_from_other_posteriors_where_an_episode_ends_and_what_that_pays(model, method):
    planner = agents.CrossEntropy(horizon=6, iterations=2)
    agent = agents.MPC(model=model, method=method, planner=planner, terminal_value="none", random_steps=300)
    policy = agents.train(agent, Ledge(goal=0.2, pit=-0.2), steps=300).policy
    assert agents.evaluate(policy, Ledge(goal=0.2, pit=-0.2), 2).tolist() == [1, 1]
