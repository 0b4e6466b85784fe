"""A user's model, method and belief under each decision maker, and under recalibration."""

import pickle
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import dubio
from dubio import agents, inference, models
from tests.checks import check_close, double


def design(x):
    return torch.cat([torch.ones_like(x[..., :1]), x], -1)


@dataclass(frozen=True)
class LineBelief(inference.Belief):
    """It has only `predict` and `draw`."""

    mean: torch.Tensor
    covariance: torch.Tensor

    def predict(self, x):
        latent = (design(x) @ self.covariance * design(x)).sum(1, keepdim=True)
        return inference.GaussianMixture((design(x) @ self.mean)[None, :, None], latent, 0.01)

    def draw(self, count, generator):
        shocks = torch.randn(count, len(self.mean), 1, generator=generator, dtype=torch.float64)
        weights = self.mean[:, None] + torch.linalg.cholesky(self.covariance) @ shocks
        return lambda x: (design(x) @ weights, double(0.01))


@dataclass(frozen=True)
class InClosedForm(inference.Method):
    pass


@dataclass(frozen=True)
class Line(models.Model):
    """It has no program. Its prior is in the user's units, and not symmetric."""

    prior_mean: float = 0.0
    prior_sd: float = 3.0

    @property
    def default_method(self):
        return InClosedForm()


@inference.fits(InClosedForm, Line)
def fit_line(method, model, data, seed, start):
    features = design(data.x)
    covariance = (features.T @ features / 0.01 + torch.eye(features.shape[1]) / model.prior_sd**2).inverse()
    return LineBelief(
        covariance @ (features.T @ data.y[:, 0] / 0.01 + model.prior_mean / model.prior_sd**2), covariance
    )


@dataclass(frozen=True)
class LineProgram(models.Model):
    default_method = inference.Laplace(draws=100)

    def program(self, x, y=None):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(x.shape[1] + 1), 3.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(design(x) @ weights, 0.1), obs=y)


@dataclass(frozen=True)
class LogisticProgram(LineProgram):
    classifies = True

    def program(self, x, y=None):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(x.shape[1] + 1), 3.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=design(x) @ weights), obs=y)


each_model = pytest.mark.parametrize("model", [Line(), LineProgram()], ids=["belief", "program"])
HERE, SQUARE = sys.modules[__name__], agents.Space(dict.fromkeys("ab", agents.Real(0, 1)))
X = np.random.default_rng(0).uniform(-1, 1, 600)


@each_model
@pytest.mark.parametrize("acquisition", [agents.UCB(), agents.Thompson(), agents.ExpectedImprovement()], ids=repr)
def test_the_optimizer_finds_the_best_corner_and_resumes(model, acquisition, tmp_path):
    optimizer = agents.Optimizer(SQUARE, minimize="y", model=model, acquisition=acquisition)
    for size in (6, 2, 1):
        optimizer.tell(optimizer.ask(size).assign(y=lambda table: table.b - 2 * table.a))
    assert optimizer.best_observed()["y"] < -1.95
    optimizer.save(tmp_path / "file")
    copies = dubio.load(tmp_path / "file", code=HERE), pickle.loads(pickle.dumps(optimizer))
    batch = optimizer.ask(2)
    assert all(copy.ask(2).equals(batch) for copy in copies)


def test_a_prior_speaks_of_the_outcome_as_it_is_when_minimising():
    optimizer = agents.Optimizer(SQUARE, minimize="y", model=Line(prior_mean=5, prior_sd=1e-4))
    optimizer.tell(runs := pd.DataFrame({"a": [0, 1], "b": 0, "y": [5, 10]}))
    check_close(optimizer.predict(runs).y_mean, [5, 10], 1e-3)


@each_model
def test_labels_are_bought_at_the_ends_of_a_line(model):
    run = agents.learn_actively(model, X, 2 * X, budget=12, batch=2, test=(X, 2 * X))
    assert np.abs(X[run.labelled[10:]]).min() > 0.95
    assert run.curve.rmse.iloc[-1] < 0.03
    for rule in ("information_gain", "uncertainty", "heteroscedastic"):
        assert agents.select(run.posterior, [0.0, 9.0, 0.5], rule=rule) == 1


@each_model
@pytest.mark.parametrize("policy", [agents.Thompson(), agents.UCB()], ids=repr)
def test_a_bandit_learns_which_arm_each_context_calls_for(model, policy, tmp_path):
    run = agents.play(agents.ContextualArms([[1], [-1]], noise_sd=0.1), 24, policy=policy, model=model)
    assert [run.bandit.choose([context]) for context in (2, -2)] == [0, 1]
    run.bandit.save(tmp_path / "file")
    assert dubio.load(tmp_path / "file", code=HERE).summary([1]).equals(run.bandit.summary([1]))


@each_model
@pytest.mark.parametrize("method", [inference.VarianceScaling(), inference.Isotonic(), inference.Conformal()], ids=repr)
def test_recalibration_finds_the_true_noise_and_still_drives_botorch(model, method, tmp_path):
    y = 2 * X + 0.5 * np.random.default_rng(1).normal(size=len(X))
    inference.calibrate(dubio.fit(model, X[:200], y[:200]), X[200:], y[200:], method).save(tmp_path / "file")
    posterior = dubio.load(tmp_path / "file", code=HERE)
    check_close(posterior.predict([0.0]).variance.sqrt(), [0.5], rtol=4 / 800**0.5)
    point = double([[0.3]]).requires_grad_()
    slope = torch.autograd.grad(agents.to_botorch(posterior).posterior(point).mean.sum(), point)[0]
    check_close(slope, [[2]], atol=4 * 0.5 / (200 / 3) ** 0.5)


def test_a_classifier_chooses_labels_and_arms_and_is_recalibrated():
    labels = np.where(np.random.default_rng(1).logistic(size=len(X)) < 6 * X, "yes", "no")
    run = agents.learn_actively(LogisticProgram(), X, labels, budget=44, batch=4, initial=40, test=(X, labels))
    assert run.curve.accuracy.iloc[-1] > 0.75
    assert agents.select(run.posterior, [-9.0, 0.0, 9.0], rule="bald") == 1
    probs = inference.calibrate(run.posterior, X, labels).predict([-0.8, 0.8]).probs
    assert min(probs.diagonal()) > 0.9
    bandit = agents.Bandit(2, model=LogisticProgram(), policy=agents.UCB(multiplier=0))
    for context in np.tile([-1.0, 1.0], 4):
        for arm in range(2):
            bandit.update(arm, int(context > 0) == arm, [context])
    assert [bandit.choose([context]) for context in (-1, 1)] == [0, 1]


def test_a_classifier_with_more_classes_than_labels_is_refused():
    @dataclass(frozen=True)
    class Three(LogisticProgram):
        def program(self, x, y=None):
            slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", len(x)):
                pyro.sample("y", dist.Categorical(logits=slope * x * torch.tensor([-1.0, 0.0, 1.0])), obs=y)

    x = [-3, -2, -1, 1, 2, 3]
    assert dubio.fit(Three(), x, list("aabbcc")).predict([2.0]).probs.shape[-1] == 3
    with pytest.raises(dubio.InputError, match="has 3 classes, but y has 2 labels"):
        dubio.fit(Three(), x, list("aaaccc"))


def test_loading_names_the_settings_that_must_be_passed_in_and_notices_others(tmp_path):
    from botorch.acquisition import qUpperConfidenceBound

    class Own(qUpperConfidenceBound):
        pass

    same, other = (agents.FromBoTorch(Own, {"beta": beta}) for beta in (3.0, 0.0))
    agents.Optimizer(SQUARE, maximize="y", acquisition=same).save(tmp_path / "file")
    with pytest.raises(dubio.InputError, match=r'code=FromBoTorch.*Own", options={"beta": 3.0}'):
        dubio.load(tmp_path / "file", code=Own)
    dubio.load(tmp_path / "file", code=[other, same])
    with pytest.warns(dubio.ConvergenceWarning, match='saved had options={"beta": 3.0}'):
        dubio.load(tmp_path / "file", code=other)
