"""A model of your own: settings, and a Pyro program."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch

import dubio
from dubio import agents, inference, models


@dataclass(frozen=True, kw_only=True)
class Saturation(models.Model):
    """Michaelis-Menten kinetics in the first column, with heavy-tailed noise."""

    degrees_of_freedom: float = 5.0

    def program(self, x, y=None):
        top = pyro.sample("top", dist.LogNormal(0.0, 2.0))
        half = pyro.sample("half", dist.LogNormal(0.0, 2.0))
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
        dose = x[:, 0].abs()
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.StudentT(self.degrees_of_freedom, top * dose / (half + dose), noise), obs=y)


if __name__ == "__main__":
    torch.manual_seed(0)
    doses = torch.linspace(0.1, 5, 30)
    rates = 3 * doses / (1 + doses) + 0.1 * torch.randn(30)
    inference.check_model(Saturation(), doses, rates)

    dubio.fit(Saturation(), doses, rates).save("saturation.dubio")
    posterior = dubio.load("saturation.dubio", code=Saturation)
    print("rate at a dose of 20:", posterior.predict([20.0]))
    print("the most telling dose:", agents.select(posterior, [0.01, 2.0, 20.0], n=1))
