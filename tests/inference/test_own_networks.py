"""Users' own torch modules."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import dubio
from dubio import agents, inference
from dubio.inference.networks import validation
from dubio.inference.networks.trainer import deterministic_cudnn
from dubio.models import NeuralNetwork
from tests.checks import check_close, double

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4))
Y = X[:, 0] - X[:, 3] + 0.1 * RNG.normal(size=60)


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def layered():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRU(1, 4, batch_first=True), nn.Linear(4, 1)

    def forward(self, x):
        return self.out(self.cell(x[..., None])[0][:, -1])[:, 0]


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.isfinite().all() else x.nan_to_num())


@pytest.mark.parametrize(
    "build", [layered, Recurrent, lambda: Branching(4, 1)], ids=["layered", "recurrent", "branching"]
)
def test_the_first_member_starts_as_the_module_itself_and_the_others_elsewhere(build):
    module = build()
    network = NeuralNetwork(module=module)._architecture((4, 1))
    outputs = network.bound(network.initial(3, 0))(double(X)[None])[..., 0]
    check_close(outputs[0], module.double().eval()(double(X)).detach().flatten())
    assert torch.pdist(outputs).min() > 0.01


@pytest.mark.parametrize(
    "method",
    [
        inference.Ensemble(steps=100, members=3),
        inference.SVI(steps=100),
        inference.SGLD(chains=1, warmup=10, draws=25),
        inference.SWAG(steps=100, learning_rate=0.01),
        inference.Dropout(steps=150, rate=0.05),
    ],
    ids=lambda method: method.kind,
)
def test_each_method_fits_a_module_and_leaves_it_as_it_was(method):
    module = layered()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    posterior = dubio.fit(NeuralNetwork(module=module), X, Y, method)
    predictive = posterior.predict(X)
    assert (predictive.mean.numpy() - Y).std() < 0.3 * Y.std()
    assert (predictive.epistemic_variance > 0).all()
    check_close(posterior.predict(X[5:6]).variance, predictive.variance[5:6])
    assert torch.autograd.gradcheck(posterior.draw(2), double(X[:1]).requires_grad_())
    assert module.training
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())


def test_laplace_on_a_frozen_body_is_bayesian_regression_on_its_features(monkeypatch):
    monkeypatch.setattr(validation, "default_steps", lambda rows: 5)  # the variance does not depend on the mode
    body = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).requires_grad_(False)
    x, y = ((values - values.mean(0)) / values.std(0) for values in (X, Y))
    model = NeuralNetwork(module=nn.Sequential(body, nn.Linear(3, 1)), prior_scale=1.0, noise_variance=0.5)
    features = np.c_[body.double()(double(x)).numpy() / np.sqrt(3), np.ones(len(x))]
    covariance = np.linalg.inv(features.T @ features / 0.5 + np.eye(4))
    predictive = dubio.fit(model, x, y, inference.Laplace()).predict(x)
    check_close(predictive.epistemic_variance, (features @ covariance * features).sum(1), rtol=1e-3)


def test_a_convolutional_network_reads_digits_and_needs_its_module_to_be_opened(tmp_path):
    def model(activation):
        layers = nn.Conv2d(1, 6, 3), activation, nn.Flatten(), nn.Linear(216, 10)
        return NeuralNetwork(module=nn.Sequential(*layers), input_shape=(1, 8, 8), task="classification")

    (x, y), path = load_digits(return_X_y=True), tmp_path / "digits.dubio"
    posterior = dubio.fit(model(nn.ReLU()), x[::2], y[::2], inference.Ensemble(members=2, steps=150, batch_size=32))
    probs = posterior.predict(x[1::2]).probs
    assert (probs.argmax(1).numpy() == y[1::2]).mean() > 0.9
    assert len(posterior._parts[0].scaling.x.scale.unique()) == 1
    posterior.save(path)
    assert torch.equal(dubio.load(path, model=model(nn.ReLU())).predict(x[1::2]).probs, probs)
    for other, message in ((None, "pass it in"), (model(nn.Tanh()), "not the one"), (NeuralNetwork(), "not the one")):
        with pytest.raises(dubio.InputError, match=message):
            dubio.load(path, model=other)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"module": nn.Linear(3, 1)}, r"batch of shape \(3, 4\)"),
        (lambda: {"module": nn.Linear(4, 1), "heteroscedastic": True}, "gives 1 outputs for a row, but needs 2"),
        (lambda: {"module": nn.Linear(4, 1), "input_shape": (1, 3)}, "holds 3 values, but x has 4"),
        (lambda: {"module": nn.Linear(4, 1), "hidden": (3,)}, "not both"),
        (lambda: {"module": nn.Linear}, "should be a torch.nn.Module"),
        (lambda: {"module": nn.Tanh()}, "no trainable parameters"),
        (lambda: {"module": nn.LazyLinear(1)}, "lazy layers"),
        (lambda: {"module": nn.Sequential(nn.Linear(4, 1), nn.Softmax(0))}, "depends on the other rows"),
        (lambda: {"module": nn.Sequential(nn.Linear(4, 2), nn.Softmax(1)), "task": "classification"}, "softmax"),
        (lambda: {"input_shape": (2, 2)}, "module of your own"),
    ],
)
def test_a_module_that_does_not_fit_is_named(settings, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.fit(NeuralNetwork(**settings()), X, Y > 0)


@pytest.mark.parametrize("precisions", [("ieee", "tf32"), ("tf32", "ieee")], ids=str)
def test_torchs_precision_flags_do_not_stop_a_fit_and_are_left_as_they_were(precisions, monkeypatch, request):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    for operation, precision in zip((cudnn.conv, cudnn.rnn), precisions, strict=True):
        request.addfinalizer(partial(setattr, operation, "fp32_precision", operation.fp32_precision))
        operation.fp32_precision = precision

    def flags():
        return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.benchmark, cudnn.deterministic

    before = flags()
    dubio.fit(NeuralNetwork(module=nn.Linear(4, 1)), X, Y, inference.SGLD(chains=1, warmup=3, draws=5))
    agents.train(agents.DQN(encoder=nn.Linear(4, 3), warmup=5), gymnasium.make("CartPole-v1"), 20)
    with deterministic_cudnn(torch.device("cuda")):
        assert flags() == ("ieee", "ieee", False, True)
    assert flags() == before
