"""A Markov chain method of your own, which runs on the compiled density of any program."""

from dataclasses import dataclass

import torch

import dubio
from dubio import inference, models


@dataclass(frozen=True, kw_only=True)
class HitAndRun(inference.Sampler):
    """Slice sampling (Neal, 2003) along random directions, from a bracket of size `width` that shrinks."""

    width: float = 5.0
    thin: int = 4

    def chain(self, density, start, generator):
        point, (value, _) = start, density(start)
        while True:
            for _ in range(self.thin):
                direction = torch.randn(density.size, generator=generator)
                level = value + torch.rand((), generator=generator).log()
                low = -self.width * torch.rand((), generator=generator)
                high = low + self.width
                while True:
                    step = low + (high - low) * torch.rand((), generator=generator)
                    value, _ = density(point + step * direction)
                    if value > level:
                        break
                    low, high = (step, high) if step < 0 else (low, step)
                point = point + step * direction
            yield point


if __name__ == "__main__":
    sampler = HitAndRun(chains=2, warmup=100, draws=500)
    model = models.LinearRegression(prior_variance=4.0, noise_variance=0.04)
    inference.check_method(sampler, model)

    dubio.fit(model, [0, 1, 2, 3], [1.1, 2.9, 5.2, 6.8], sampler).save("line.dubio")
    print("at x = 4:", dubio.load("line.dubio", code=HitAndRun).predict([4.0]))
