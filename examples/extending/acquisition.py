"""Two acquisitions of one's own, and one of BoTorch's, beside the built-in expected improvement.

In a config they are `acquisition = { kind = "acquisition:ProbabilityOfImprovement", margin = 0.05 }` and
`acquisition = { kind = "botorch.acquisition:qUpperConfidenceBound", beta = 2.0 }`.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from botorch.acquisition import qUpperConfidenceBound

import dubio
from dubio import agents


@dataclass(frozen=True)
class ProbabilityOfImprovement(agents.Acquisition):
    """Kushner (1964). A formula of the mean and the sd is all that `score` needs."""

    margin: float = 0.1  # in sds of the results

    def score(self, mean, sd, context):
        return torch.special.ndtr((mean - context.best_observed - self.margin) / sd)


@dataclass(frozen=True)
class BestOfDraws(agents.Acquisition):
    """Optimistic Thompson sampling. `build` gives any function from points [N, 1, D] to values [N]."""

    draws: int = 4

    def build(self, context):
        functions = context.draw(self.draws)
        return lambda points: functions(points[:, 0]).amax(0)


if __name__ == "__main__":
    space = agents.Space({"x": agents.Real(-1, 1), "y": agents.Real(-1, 1)})
    acquisitions = {
        "expected improvement": agents.ExpectedImprovement(),
        "probability of improvement": ProbabilityOfImprovement(),
        "BoTorch's qUCB": agents.FromBoTorch(qUpperConfidenceBound, {"beta": 2.0}),
        "best of draws": BestOfDraws(),
    }
    for name, acquisition in acquisitions.items():
        optimizer = agents.minimize(lambda x, y: (x - 0.3) ** 2 + y**2, space, 14, acquisition=acquisition)
        print(f"{name}: {optimizer.best_observed()['value']:.4f}")

    with tempfile.TemporaryDirectory() as folder:
        optimizer.save(Path(folder, "campaign.dubio"))
        resumed = dubio.load(Path(folder, "campaign.dubio"), code=BestOfDraws)
    print(resumed.ask(2))
