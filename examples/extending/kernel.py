"""A kernel of your own: the powered exponential, whose roughness is learned."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import dubio
from dubio import inference, models


@dataclass(frozen=True, kw_only=True)
class PoweredExponential(models.kernels.Kernel):
    """`variance * exp(-r^p)`, where r is the distance in lengthscales and `p = 2 smoothness / (1 + smoothness)`."""

    # Each `float | None` is learned if it is left as None. Its name says what its units are.
    variance: float | None = None
    lengthscale: float | tuple[float, ...] | None = None  # it takes a tuple, so each column has its own
    smoothness: float | None = None

    def covariance(self, a, b):
        r = torch.cdist(a / self.lengthscale, b / self.lengthscale, compute_mode="donot_use_mm_for_euclid_dist")
        power = 2 * self.smoothness / (1 + self.smoothness)
        return self.variance * torch.exp(-(r.clamp_min(1e-100) ** power))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    days = np.arange(100.0)
    level = 0.3 * days + rng.normal(size=100).cumsum()

    kernel = PoweredExponential() + models.kernels.Linear()
    posterior = dubio.fit(models.GaussianProcess(kernel=kernel), days, level)
    with tempfile.TemporaryDirectory() as folder:
        posterior.save(Path(folder) / "level.dubio")
        posterior = dubio.load(Path(folder) / "level.dubio", code=PoweredExponential)

    print("smoothness", float(posterior.hyperparameters["poweredexponential.smoothness"]))
    print("leave-one-out log likelihood", inference.cross_validate(posterior).log_likelihood)
