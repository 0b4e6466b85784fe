"""One example of each model, and small data for it. The contract test runs every method that fits each."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from dubio import inference, models
from tests import gp_examples, linear_examples, network_examples


def line(x, y=None):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(x.shape[1]), 2.0).to_event(1))
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
    sd = pyro.sample("sd", dist.LogNormal(-1.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(intercept + x @ weights, sd), obs=y)


MODELS = linear_examples.MODELS | gp_examples.MODELS | network_examples.MODELS | {"program": models.PyroProgram(line)}
# Settings that replace a method's defaults, for one pair or for every model.
QUICKER = network_examples.QUICKER
QUICKER |= {
    "gibbs": inference.Gibbs(chains=2, warmup=200, draws=12_000),
    ("linear", "gibbs"): inference.Gibbs(chains=2, warmup=200, draws=3000),
    "sgld": inference.SGLD(draws=2500),
    ("gp", "nuts"): inference.NUTS(chains=2, warmup=100, draws=1000),
    ("gp", "mala"): inference.MALA(chains=2, warmup=100, draws=800, thin=8),
}


def data_for(name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 2))
    y = 0.5 + x[:, 0] - 0.5 * np.sin(2 * x[:, 1]) + 0.4 * rng.normal(size=len(x))
    if MODELS[name].classifies:
        y = np.digitize(y + rng.normal(size=len(x)), [-0.2, 1.2] if name == "multinomial" else [0.5])
    return x, y


QUERY = np.array([[0.0, 0.0], [1.0, -0.5], [-1.5, 0.7], [0.3, 2.5], [5.0, -4.0]])
