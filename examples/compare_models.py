"""Compares a Pyro program of your own with built-in models, over a grid and five seeds."""

import pyro
import pyro.distributions as dist
import torch

from dubio import experiments, inference, models


def measurements():
    dose = 10 * torch.rand(60)
    return dose, 3 * dose / (2 + dose) + 0.1 * torch.randn(60)


def saturating(x, y=None):
    top, half = pyro.sample("top", dist.LogNormal(0.0, 1.0)), pyro.sample("half", dist.LogNormal(0.0, 1.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(top * x / (half + x), noise), obs=y)


if __name__ == "__main__":
    polynomial = models.LinearRegression(features=models.PolynomialFeatures())
    task = {
        "name": "dose",
        "kind": "regression",
        "data": {"kind": "python", "function": measurements},
        "arm": [
            {"name": "saturating", "model": models.PyroProgram(saturating), "method": inference.NUTS(draws=2000)},
            {"name": "gp", "model": models.GaussianProcess()},
            {"name": "polynomial", "model": polynomial, "grid": {"model.features.degree": [1, 2, 3]}},
        ],
    }
    results = experiments.run({"seeds": range(5), "task": [task]}, "runs/dose")
    print(results.table.query("metric == 'log_likelihood'").groupby("arm").value.agg(["mean", "sem"]))
