"""A user's acquisition, and BoTorch's, work wherever a built-in one does."""

import pickle
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.multi_objective import qNoisyExpectedHypervolumeImprovement
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from scipy import stats
from scipy.spatial.distance import pdist

import dubio
from dubio import agents, inference, models
from dubio.agents import Acquisition, Category, FromBoTorch, Optimizer, Real, Space
from dubio.core.settings import from_table, to_table
from tests.checks import check_close, double


@dataclass(frozen=True)
class Bound(Acquisition):
    width: float = 2.0

    def score(self, mean, sd, context):
        return mean + self.width * sd


@dataclass(frozen=True)
class InSciPy(Acquisition):
    """Expected improvement that torch cannot differentiate."""

    def build(self, context):
        def values(points):
            posterior = context.model.posterior(points)
            mean, sd = posterior.mean.numpy(), np.sqrt(posterior.variance.numpy() + 1e-12)
            z = (mean - float(context.best_observed)) / sd
            return sd * (z * stats.norm.cdf(z) + stats.norm.pdf(z))

        return values


class OwnBound(acq.AnalyticAcquisitionFunction):
    def __init__(self, model, width=2.0):
        super().__init__(model)
        self.width = width

    def forward(self, X):
        posterior = self.model.posterior(X)
        return (posterior.mean + self.width * (posterior.variance + 1e-12).sqrt()).flatten()


SQUARE = Space({"a": Real(0, 1), "b": Real(0, 1)})
NETWORK = {"model": models.NeuralNetwork(hidden=(16,)), "method": inference.Ensemble(steps=200)}
EACH = {
    "formula": Bound(),
    "scipy": InSciPy(),
    "analytic": acq.LogExpectedImprovement,
    "monte carlo": partial(acq.qUpperConfidenceBound, beta=2.0),
    "subclass": FromBoTorch(OwnBound),
}
each = pytest.mark.parametrize("acquisition", EACH.values(), ids=EACH)


def bowl(table):
    return (table.a - 0.3) ** 2 + (table.b - 0.6) ** 2


def campaign(optimizer, sizes, **outcomes):
    for size in sizes:
        optimizer.tell(optimizer.ask(size).assign(**outcomes))
    assert not optimizer.results.drop(columns=list(outcomes)).duplicated().any()
    return optimizer


def test_a_formula_and_botorchs_class_pick_what_the_built_in_bound_picks():
    rivals = agents.UCB(), Bound(), FromBoTorch(acq.UpperConfidenceBound, {"beta": 4.0}), OwnBound
    pool = agents.Pool(pd.DataFrame(np.random.default_rng(0).random((300, 2)), columns=["a", "b"]))
    runs = [campaign(Optimizer(pool, minimize="y", acquisition=a), [6, 1, 1, 1], y=bowl).results for a in rivals]
    assert all(run.equals(runs[0]) for run in runs)


@each
def test_it_minimises_in_batches_across_categories_constraints_and_failures(acquisition):
    space = Space(
        {**SQUARE.factors, "kind": Category(["u", "v"])},
        constraints=[agents.LinearConstraint({"a": 1, "b": 1}, at_most=1.2)],
    )
    optimizer = Optimizer(space, minimize="y", acquisition=acquisition)
    campaign(optimizer, [10, 3, 3, 1, 1], y=lambda t: (1e9 + bowl(t) + (t.kind == "u") / 2).where(t.a < 0.8))
    assert optimizer.best_observed()["y"] - 1e9 < 0.01  # as one random setting in 40 is
    assert (optimizer.results.a + optimizer.results.b).max() <= 1.2
    assert pickle.loads(pickle.dumps(optimizer)).ask(2).equals(optimizer.ask(2))


@each
def test_it_finds_the_optimum_on_a_limit(acquisition):
    optimizer = Optimizer(SQUARE, maximize="y", limits={"heat": (None, 0.5)}, acquisition=acquisition)
    campaign(optimizer, [6, 2, 2, 2, 1, 1], y=lambda t: t.a + t.b, heat=lambda t: t.a**2 + t.b**2)
    assert optimizer.best_observed()["y"] > 0.95  # of 1, as one random setting in 100 is


@each
def test_it_spreads_two_objectives_along_their_front(acquisition):
    optimizer = Optimizer(SQUARE, maximize="gain", minimize="cost", acquisition=acquisition)
    campaign(optimizer, [6, 3, 3, 3], gain=lambda t: t.a**2, cost=lambda t: t.a + 5 * (t.b - 0.3) ** 2)
    near = optimizer.results[(optimizer.results.b - 0.3).abs() < 0.1]
    assert np.diff([0, *sorted(near.a), 1]).max() < 0.5


@each
@pytest.mark.parametrize("options", [NETWORK, {"model": models.LocalGP()}], ids=["network", "local"])
def test_it_works_on_models_with_no_joint_gaussian(acquisition, options):
    optimizer = Optimizer(SQUARE, minimize="y", acquisition=acquisition, **options)
    campaign(optimizer, [8, 2, 2, 1], y=lambda t: t.b - 2 * t.a)
    assert optimizer.best_observed()["y"] < -1.9  # of -2, as one random setting in 400 is


@pytest.mark.parametrize("acquisition", [Bound(1e3), acq.PosteriorStandardDeviation], ids=["own", "botorch"])
def test_a_batch_spreads_out_though_the_acquisition_ignores_pending_runs(acquisition):
    optimizer = campaign(Optimizer(SQUARE, minimize="y", acquisition=acquisition), [6], y=bowl)
    assert pdist(optimizer.ask(4)[["a", "b"]]).min() > 0.1


def test_draws_that_believe_pending_runs_have_the_conditional_covariance():
    x = np.linspace(0, 1, 12)
    model = agents.to_botorch(dubio.fit(NETWORK["model"], x, np.sin(5 * x), NETWORK["method"]), draws=40)
    points = double([[1.5], [-0.4], [1.3], [2.0]])
    before, after = (each.posterior(points).values[..., 0] for each in (model, model.believing(points[:2])))
    noise = (model.posterior(points, observation_noise=True).variance - model.posterior(points).variance)[:2, 0]
    prior = before.T.cov(correction=0)
    check_close(after.mean(0), before.mean(0))
    expected = prior - prior[:, :2] @ torch.linalg.solve(prior[:2, :2] + noise.diag(), prior[:2])
    check_close(after.T.cov(correction=0), expected, 1e-4, 1e-9)


@pytest.mark.parametrize(
    "function",
    [
        acq.ProbabilityOfImprovement,
        acq.qLogNoisyExpectedImprovement,
        acq.qSimpleRegret,
        acq.qKnowledgeGradient,
        acq.qMaxValueEntropy,
        acq.qLowerBoundMaxValueEntropy,
        PathwiseThompsonSampling,
        qJointEntropySearch,
        qPredictiveEntropySearch,
    ],
    ids=lambda cls: cls.__name__,
)
def test_botorchs_acquisitions_get_their_arguments_and_find_a_peak(function):
    space, rng = Space({"a": Real(0, 1, step=0.02)}), np.random.default_rng(0)
    optimizer = Optimizer(space, maximize="y", acquisition=function, initial=6)
    campaign(optimizer, [6, 2, 1, 1], y=lambda t: -((t.a - 0.3) ** 2) + 0.005 * rng.normal(size=len(t)))
    # Without noise the peak would be known, and there would be nothing for these to learn about it.
    assert (optimizer.results.a[6:] - 0.3).abs().median() < 0.2


def test_a_subclass_that_replaces_one_hook_is_not_bypassed_by_the_other():
    @dataclass(frozen=True)
    class Worst(agents.UCB):
        def score(self, mean, sd, context):
            return -mean

    @dataclass(frozen=True)
    class Left(agents.UCB):
        def build(self, context):
            return lambda points: -points[:, 0, 0]

    for acquisition in Worst(), Left():
        optimizer = Optimizer(Space({"a": Real(0, 1)}), maximize="y", acquisition=acquisition)
        optimizer.tell(pd.DataFrame({"a": [0.1, 0.4, 0.6, 0.9], "y": [1, 4, 6, 9]}))
        assert optimizer.ask(2).a.max() < 0.1


@pytest.mark.parametrize(
    ("acquisition", "code"),
    [(Bound(0.5), Bound), (FromBoTorch(acq.qUpperConfidenceBound, {"beta": 0.5}), None), [FromBoTorch(OwnBound)] * 2],
    ids=["own", "botorch", "subclass"],
)
def test_it_resumes_from_a_file_with_its_code_passed_in(acquisition, code, tmp_path):
    optimizer = agents.minimize(lambda a, b: a - b, SQUARE, 7, acquisition=acquisition)
    optimizer.save(tmp_path / "file")
    assert dubio.load(tmp_path / "file", code=code).ask(2).equals(optimizer.ask(2))
    if code:
        with pytest.raises(dubio.InputError, match="pass"):
            dubio.load(tmp_path / "file")


def test_a_config_names_botorchs_class_and_reads_back():
    def resolve(value, annotation):
        module, _, name = str(value).partition(":")
        return getattr(import_module(module), name) if annotation is type else value

    table = {"kind": "botorch.acquisition:qUpperConfidenceBound", "beta": 2.0}
    found = from_table(table, Acquisition, "here", resolve)
    assert (
        found == FromBoTorch(acq.qUpperConfidenceBound, {"beta": 2.0}) == from_table(to_table(found), Acquisition, "")
    )


def test_only_botorchs_acquisitions_are_found_by_name():
    with pytest.raises(dubio.InputError, match=r"not in botorch\.acquisition"):
        FromBoTorch("json:JSONDecoder")
    with pytest.raises(dubio.InputError, match="neither"):
        FromBoTorch("botorch.acquisition.analytic:Tensor")


@pytest.mark.parametrize(
    ("acquisition", "message"),
    [
        (acq.qUpperConfidenceBound, "needs the option 'beta'"),
        (partial(acq.qUpperConfidenceBound, bet=1), "did you mean 'beta'"),
        (partial(acq.PosteriorMean, maximize=False), "gets maximize from the Optimizer"),
        (qNoisyExpectedHypervolumeImprovement, "scores several outputs"),
        (acq.qMultiStepLookahead, "jointly with its fantasies"),
        (Bound, r"call it: Bound\(\)"),
        (dict, "neither"),
    ],
)
def test_what_cannot_be_built_is_refused_before_any_run(acquisition, message):
    with pytest.raises(dubio.InputError, match=message):
        Optimizer(SQUARE, maximize="y", acquisition=acquisition)


def test_a_missing_or_faulty_hook_is_named():
    def ask(**hooks):
        optimizer = Optimizer(SQUARE, minimize="y", acquisition=type("Mine", (Acquisition,), hooks)())
        campaign(optimizer, [6, 1], y=bowl)

    with pytest.raises(dubio.InputError, match=r"must define score\(self, mean, sd, context\) or build"):
        ask()
    with pytest.raises(dubio.InputError, match="Mine should give one value for each"):
        ask(score=lambda self, mean, sd, context: mean.sum())
    with pytest.raises(dubio.InputError, match=r"Mine\.build should give a function"):
        ask(build=lambda self, context: None)
    with pytest.warns(UserWarning, match="NaN at every candidate"):
        ask(score=lambda self, mean, sd, context: (-sd).log())
