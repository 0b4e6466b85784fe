"""A user's own module, whose name must not collide with dubio's."""

import pyro
import pyro.distributions as dist
import torch


def measurements():
    x = torch.linspace(0, 5, 40)
    return x, 3 * x / (1 + x) + 0.1 * torch.randn(40)


def saturating(x, y=None):
    top, half = pyro.sample("top", dist.LogNormal(0.0, 1.0)), pyro.sample("half", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(top * x / (half + x), 0.1), obs=y)
