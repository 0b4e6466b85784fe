"""`dubio compile`: a tiny job of each kind, since Numba compiles a loop only once it has seen its arguments' types."""

import math
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import dubio
from dubio import agents, inference, models
from dubio.compiler.primitives.routine import link_all
from dubio.core.errors import InputError, nearest
from dubio.core.progress import note
from dubio.native import cache
from dubio.native.markov import MOST_UNROLLED

_X = np.random.default_rng(0).normal(size=(80, 2))
_Y = np.sin(_X[:, 0]) + np.random.default_rng(1).normal(0, 0.1, len(_X))


def _program(y: torch.Tensor) -> None:
    mean, sd = pyro.sample("mean", dist.Normal(0.0, 1.0)), pyro.sample("sd", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, sd), obs=y)


def _samplers() -> None:
    for method in (inference.NUTS, inference.MetropolisHastings, inference.MALA, inference.Gibbs, inference.SGLD):
        trace = dubio.sample(_program, args=(torch.tensor(_Y),), method=method(warmup=150, draws=100))
    trace.summary(), trace.predictive(), trace.loo()
    link_all()


def _approximations() -> None:
    for method in (
        inference.SVI(),
        inference.SVI(guide="flow", steps=200),
        inference.Pathfinder(),
        inference.Laplace(),
    ):
        dubio.sample(_program, args=(torch.tensor(_Y),), method=method)


def _fitted(model: Any, method: Any = None, y: Any = _Y) -> None:
    dubio.fit(model, _X, y, method).predict(_X[:3])


def _regressions() -> None:
    for model in (models.LinearRegression(), models.LinearRegression(prior_variance=math.inf), models.Auto(effort=1)):
        _fitted(model)
    for process in (models.GaussianProcess(), models.SparseGP(inducing=8), models.RandomFeatureGP()):
        _fitted(process)
    _fitted(models.LogisticRegression(), y=_Y > 0)
    optimizer = agents.Optimizer(agents.Space({"x": agents.Real(0, 1)}), maximize="y")
    for _ in range(4):
        batch = optimizer.ask(3)
        optimizer.tell(batch.assign(y=np.sin(5 * batch.x)))


def _networks() -> None:
    for method in (inference.Ensemble(steps=20), inference.Dropout(steps=20), inference.Laplace()):
        _fitted(models.NeuralNetwork(hidden=(8,)), method)


def _filters() -> None:
    noise: dict[str, Any] = {"transition_cov": 1, "observation_cov": 1, "initial_mean": [0], "initial_cov": 1}
    linear = models.LinearGaussian(transition=1, observation=1, **noise)
    inference.kalman_smoother(inference.maximum_likelihood(linear, _Y).model, _Y).draw(2)
    inference.kalman_filter(linear, _Y).forecast(2)
    curved = models.StateSpace(transition=torch.sin, observation=torch.tanh, **noise)
    for find in (inference.extended_kalman_smoother, inference.unscented_kalman_smoother, inference.particle_filter):
        find(curved, _Y)


def _hidden_markov() -> None:
    def fitted(emissions: Any, y: Any, states: int = 2) -> Any:
        start = models.HiddenMarkov(transitions=np.full((states, states), 1 / states), emissions=emissions)
        return inference.maximum_likelihood(start, y, starts=2).model

    fitted([[0.8, 0.2], [0.3, 0.7]], _Y > 0)
    fitted(dist.MultivariateNormal(torch.eye(2), torch.eye(2)), _X)
    for states in range(2, MOST_UNROLLED + 2):
        model = fitted(dist.Normal(torch.linspace(-1, 1, states), 1.0), _Y, states)
        model.log_prob(_Y)
    inference.viterbi(model, _Y), inference.hmm_filter(model, _Y).draw()


def _planners() -> None:
    for mdp in (models.MDP.from_env("FrozenLake-v1", 1), models.MDP.from_env("FrozenLake8x8-v1", 0.99)):
        mdp.simulate(policy := agents.solve(mdp).policy, 2)
        agents.value_iteration(mdp), agents.policy_evaluation(mdp, policy, "iterative")
    agents.point_based(models.POMDP.tiger(), backups=300)
    agents.incremental_pruning(models.POMDP.tiger(), 3)


def _agents() -> None:
    for tabular in (agents.QLearning(), agents.RMax(), agents.EpsilonGreedyModel(), agents.PosteriorSampling()):
        agents.train(tabular, "FrozenLake-v1", 100)
    for agent in (agents.DQN(warmup=20), agents.A2C(), agents.ActorCritic()):
        agents.evaluate(agents.train(agent, "CartPole-v1", 60).policy, "CartPole-v1", 1)
    for continuous in (agents.SAC(warmup=20), agents.TD3(warmup=20), agents.MPC(random_steps=50)):
        agents.train(continuous, "Pendulum-v1", 55)


PARTS: dict[str, Callable[[], None]] = {
    job.__name__.strip("_").replace("_", "-"): job
    for job in (_samplers, _approximations, _regressions, _networks, _filters, _hidden_markov, _planners, _agents)
}


def compile_parts(names: Sequence[str]) -> Path:
    """Those that are named, or all. Returns the cache's folder."""
    for name in set(names) - PARTS.keys():
        raise InputError(f"there is no part called {name!r}; {nearest(name, PARTS)}")
    try:
        (folder := cache.folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; set DUBIO_CACHE to another folder") from error
    for name in names or PARTS:
        began = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):  # such short fits do not converge
            PARTS[name]()
        note(f"compiled {name} in {time.perf_counter() - began:.0f} s")
    return folder
