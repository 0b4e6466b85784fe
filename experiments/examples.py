"""Pyro programs that the shipped configs name."""

import pyro
import pyro.distributions as dist
from torch import Tensor


def eight_schools(sigma: Tensor, y: Tensor | None = None) -> None:
    """Each school's coaching effect `theta` comes from one population, and is measured as `y` with error `sigma`."""
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(sigma)):
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * offset, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)
