"""A GPyTorch model of your own: a deep kernel (Wilson et al., 2016), which can follow a jump."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import gpytorch
import numpy as np
import torch

import dubio
from dubio import models


class DeepKernelGP(gpytorch.models.ExactGP):
    """Plain GPyTorch, which knows nothing of dubio."""

    def __init__(self, x, y, hidden):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        layers = torch.nn.Linear(x.shape[1], hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, 2)
        self.features = torch.nn.Sequential(*layers)
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())

    def forward(self, x):
        features = self.features(x)
        return gpytorch.distributions.MultivariateNormal(self.mean(features), self.kernel(features))


@dataclass(frozen=True, kw_only=True)
class DeepKernel(models.GPyTorchModel):
    hidden: int = 8

    def module(self, x, y):
        return DeepKernelGP(x, y, self.hidden)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 60)
    y = 3 * (x > 5) + 0.1 * rng.normal(size=60)

    posterior = dubio.fit(DeepKernel(restarts=1), x, y)
    with tempfile.TemporaryDirectory() as folder:
        posterior.save(Path(folder) / "jump.dubio")
        posterior = dubio.load(Path(folder) / "jump.dubio", code=DeepKernel)

    print("either side of the jump", posterior.predict([4.0, 6.0]).mean.tolist())
    print("log evidence", posterior.log_evidence, "against", dubio.fit(models.GaussianProcess(), x, y).log_evidence)
