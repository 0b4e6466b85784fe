"""A kernel of your own: an oscillation that slowly forgets its phase."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import dubio
from dubio import inference, models


@dataclass(frozen=True, kw_only=True)
class DampedCosine(models.kernels.Kernel):
    """One component of a spectral mixture (Wilson and Adams, 2013), on the first column."""

    # Each `float | None` is learned if it is left as None. Its name says what its units are.
    variance: float | None = None
    lengthscale: float | None = None
    period: float | None = None

    def covariance(self, a, b):
        lag = a[:, :1] - b[:, 0]
        decay = torch.exp(-0.5 * (lag / self.lengthscale) ** 2)
        return self.variance * decay * torch.cos(2 * torch.pi * lag / self.period)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    days = rng.uniform(0, 100, 80)
    level = 0.1 * days + 3 * np.sin(2 * np.pi * days / 14 + np.sin(days / 20)) + 0.3 * rng.normal(size=80)

    kernel = DampedCosine() + models.kernels.Linear()
    posterior = dubio.fit(models.GaussianProcess(kernel=kernel), days, level)
    with tempfile.TemporaryDirectory() as folder:
        posterior.save(Path(folder) / "level.dubio")
        posterior = dubio.load(Path(folder) / "level.dubio", code=DampedCosine)

    print("period in days", float(posterior.hyperparameters["dampedcosine.period"]))
    print("leave-one-out log likelihood", inference.cross_validate(posterior).log_likelihood)
