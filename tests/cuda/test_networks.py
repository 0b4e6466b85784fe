"""Networks on a GPU. It trains by the torch twin, so it meets the CPU's results only over a few steps."""

import numpy as np
import pyro
import pytest
import torch
from torch import nn

import dubio
from dubio import inference, models

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

RNG = np.random.default_rng(0)
X = RNG.uniform(-3, 3, (1300, 1))
Y = np.sin(2 * X[:, 0]) + 0.1 * RNG.normal(size=1300)
METHODS = [
    inference.Ensemble(),
    inference.Ensemble(bootstrap=True, steps=1200),
    inference.MAP(),
    inference.Laplace(),
    inference.Laplace(structure="diagonal"),
    inference.SVI(steps=1200),
    inference.SGLD(warmup=100, draws=200),
    inference.SWAG(steps=1200),
    inference.Dropout(rate=0.01, steps=1200),
]
SETTINGS = [{}, {"heteroscedastic": True}, {"task": "classification"}]


def on_gpu(*arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    posterior = dubio.fit(*arguments, device="cuda")
    assert torch.cuda.max_memory_allocated() > before
    assert posterior._parts[0].belief.members.device.type == "cpu"
    return posterior


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_short_run_agrees_with_the_cpu(settings):
    y = Y > 0 if "task" in settings else Y
    arguments = models.NeuralNetwork(hidden=(16, 16), **settings), X, y, inference.Ensemble(steps=30)
    found, expected = (fit(*arguments).draw(5)(X) for fit in (on_gpu, dubio.fit))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.kind)
def test_each_method_learns_a_curve_and_saves_it(method, tmp_path):
    posterior = on_gpu(models.NeuralNetwork(), X[:300], Y[:300], method)
    predictive = posterior.predict(X[300:])
    assert predictive.mean.dtype == torch.float64
    assert np.abs(predictive.mean.numpy() - np.sin(2 * X[300:, 0])).mean() < 0.1
    assert abs(((predictive.cdf(Y[300:]) - 0.5).abs() < 0.45).double().mean() - 0.9) < 4 * 0.02
    posterior.save(tmp_path / "network.dubio")
    assert torch.equal(dubio.load(tmp_path / "network.dubio").predict(X[300:]).variance, predictive.variance)


@pytest.mark.parametrize("settings", SETTINGS[1:], ids=str)
def test_the_other_likelihoods_run_under_the_methods_that_need_curvature(settings):
    y = Y > 0 if "task" in settings else Y
    for method in inference.Laplace(), inference.SGLD(warmup=10, draws=20):
        assert on_gpu(models.NeuralNetwork(**settings), X, y, method).predict(X).log_prob(y).mean() > -0.7


@pytest.mark.parametrize("method", [inference.Ensemble(steps=200), inference.Laplace()], ids=lambda method: method.kind)
def test_a_convolutional_module_gives_the_same_posterior_twice(method):
    rng = np.random.default_rng(1)
    labels, images = rng.integers(2, size=600), rng.normal(size=(600, 6, 6))
    images[labels == 1, 2] += 2
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2)).cuda()
    model, x = (
        models.NeuralNetwork(module=module, input_shape=(1, 6, 6), task="classification"),
        images.reshape(600, 36),
    )
    first, second = (on_gpu(model, x[:400], labels[:400], method).predict(x[400:]).probs for _ in range(2))
    assert torch.equal(first, second)
    assert (first.argmax(1).numpy() == labels[400:]).mean() > 0.9


def test_the_exact_samplers_say_that_they_stay_on_the_cpu():
    with pytest.raises(dubio.InputError, match="only on the CPU"):
        dubio.fit(models.NeuralNetwork(hidden=(4,)), X, Y, inference.NUTS(), device="cuda")


def test_a_programs_dense_layers_learn_a_line_on_the_gpu(monkeypatch):
    monkeypatch.setattr("dubio.inference.approximations.dense_layers._WORTH_MOVING", 1)
    net, x = nn.Linear(1, 1).double(), torch.linspace(-1, 1, 20).double()[:, None]

    def program():
        pyro.sample("y", pyro.distributions.Normal(pyro.module("net", net)(x), 0.1).to_event(2), obs=5 * x + 3)

    found = dubio.sample(program, method=inference.MAP(), device="cuda").params
    np.testing.assert_allclose([found["net$$$weight"].item(), found["net$$$bias"].item()], [5, 3], rtol=1e-5)
