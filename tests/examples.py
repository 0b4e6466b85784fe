"""One example of each model, and small data for it. The contract test runs every method that fits each."""

import gpytorch
import numpy as np
import pyro
import pyro.distributions as dist
import torch

from dubio import inference, models


def line(x, y=None):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(x.shape[1]), 2.0).to_event(1))
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
    sd = pyro.sample("sd", dist.LogNormal(-1.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(intercept + x @ weights, sd), obs=y)


kernels = gpytorch.kernels
MODELS = {
    "linear": models.LinearRegression(),
    "logistic": models.LogisticRegression(),
    "multinomial": models.LogisticRegression(classes=3),
    "gp": models.GaussianProcess(),
    "gp_own_kernel": models.GaussianProcess(kernel=kernels.ScaleKernel(kernels.RBFKernel()) + kernels.LinearKernel()),
    "network": models.NeuralNetwork(hidden=(16,)),
    "network_heteroscedastic": models.NeuralNetwork(hidden=(16,), heteroscedastic=True),
    "network_classifier": models.NeuralNetwork(hidden=(16,), task="classification"),
    "program": models.PyroProgram(line),
}
QUICKER = {"ensemble": inference.Ensemble(steps=300), "gibbs": inference.Gibbs(chains=2, warmup=200, draws=3000)}


def data_for(name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 2))
    y = 0.5 + x[:, 0] - 0.5 * np.sin(2 * x[:, 1]) + 0.4 * rng.normal(size=len(x))
    if MODELS[name]._classifies:
        y = np.digitize(y + rng.normal(size=len(x)), [-0.2, 1.2] if name == "multinomial" else [0.5])
    return x, y


QUERY = np.array([[0.0, 0.0], [1.0, -0.5], [-1.5, 0.7], [0.3, 2.5], [5.0, -4.0]])
