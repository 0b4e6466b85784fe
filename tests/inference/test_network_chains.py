"""NUTS and MALA on the weights of small networks."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import dubio
from dubio.inference import MALA, NUTS
from dubio.models import NeuralNetwork
from tests.checks import check_close, double
from tests.network_examples import CHAINS

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4))
Y = X[:, 0] - X[:, 3] + 0.1 * RNG.normal(size=60)


@pytest.mark.parametrize("method", CHAINS, ids=lambda method: method.kind)
def test_a_chain_fits_a_module_and_leaves_it_as_it_was(method):
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 1))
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


@pytest.mark.parametrize("method", [NUTS(), MALA()], ids=lambda method: method.kind)
def test_a_network_with_no_hidden_layer_is_bayesian_regression(method):
    x, y = ((values - values.mean(0)) / values.std(0) for values in (X, Y))
    features = np.c_[x / np.sqrt(4), np.ones(len(x))]
    covariance = np.linalg.inv(features.T @ features / 0.5 + np.eye(5))
    mean, variance = features @ covariance @ features.T @ y / 0.5, (features @ covariance * features).sum(1)
    posterior = dubio.fit(NeuralNetwork(hidden=(), prior_scale=1.0, noise_variance=0.5), x, y, method)
    predictive = posterior.predict(x[:3])
    kept = len(posterior._parts[0].belief.members)  # so few of the 4,000 draws are as good as independent
    check_close((predictive.mean.numpy() - mean[:3]) / np.sqrt(variance[:3]), 0, atol=4 / kept**0.5)
    check_close(predictive.epistemic_variance.sqrt(), np.sqrt(variance[:3]), rtol=4 / (2 * kept) ** 0.5)


def test_chains_that_have_not_mixed_warn():
    with pytest.warns(dubio.ConvergenceWarning, match="disagree about the predictions"):
        dubio.fit(NeuralNetwork(hidden=(6,)), X, Y, MALA(warmup=0, draws=50, thin=1))
