"""An inference method of your own, with the belief that it gives."""

from dataclasses import dataclass

import torch

import dubio
from dubio import inference, models


@dataclass(frozen=True, kw_only=True)
class BayesianBootstrap(inference.Method):
    """Least squares under Dirichlet weights on the rows (Rubin, 1981)."""

    members: int = 500


@dataclass(frozen=True)
class Lines(inference.Belief):
    weights: torch.Tensor  # [members, 1 + D, 1], the intercept first
    noise: torch.Tensor

    def predict(self, x):
        return inference.GaussianMixture(self.weights[:, :1] + x @ self.weights[:, 1:], 0.0, self.noise)

    def draw(self, count, generator):
        weights = self.weights[torch.randint(len(self.weights), (count,), generator=generator)]
        return lambda x: (weights[:, :1] + x @ weights[:, 1:], self.noise)


@inference.fits(BayesianBootstrap, models.LinearRegression)
def bootstrap(method, model, data, seed, start):
    design = torch.cat([torch.ones_like(data.y), data.x], 1)
    generator = torch.Generator().manual_seed(seed)
    roots = data.y.new_empty(method.members, len(design), 1).exponential_(generator=generator).sqrt()
    weights = torch.linalg.pinv(roots * design) @ (roots * data.y)
    return Lines(weights, (data.y - design @ weights.mean(0)).square().mean())


if __name__ == "__main__":
    inference.check_method(BayesianBootstrap())

    x, y = [0, 1, 2, 3, 4, 5], [1.1, 2.9, 5.2, 6.8, 9.3, 10.9]
    dubio.fit(models.LinearRegression(), x, y, BayesianBootstrap()).save("bootstrap.dubio")
    print("at x = 6:", dubio.load("bootstrap.dubio", code=BayesianBootstrap).predict([6.0]))
