"""A task of your own: how do models fare beyond the range that they were fitted on?"""

import tempfile
from dataclasses import dataclass
from typing import ClassVar

import torch

import dubio
from dubio import experiments, models


@dataclass(frozen=True)
class Extrapolation(experiments.Task):
    """Fits the rows with the smallest values of one input, and predicts the others."""

    data: experiments.Dataset
    column: int = 0
    share: float = 0.7

    rank_by: ClassVar = {"log_likelihood": "maximize"}

    @dataclass(frozen=True)
    class Arm(experiments.Arm):
        model: models.Model

    def run(self, arm, trial):
        x, y = self.data.arrays
        near, far = x[:, self.column].argsort(stable=True).tensor_split([round(self.share * len(x))])
        posterior = dubio.fit(arm.model, x[near], y[near], seed=trial.arm_seed)
        predictive = posterior.predict(x[far])
        trial.log("log_likelihood", predictive.log_prob(y[far]).mean())
        errors = (predictive.mean - y[far]).abs()
        trial.log("error", [part.mean() for part in errors.tensor_split(4)])  # a curve, from near to far
        trial.save(posterior)


@dataclass(frozen=True)
class Kinetics(experiments.Dataset):
    """A data set of your own: rates of reaction against dose."""

    rows: int = 60

    def load(self):
        doses = 5 * torch.rand(self.rows)
        return doses, 3 * doses / (1 + doses) + 0.1 * torch.randn(self.rows)


if __name__ == "__main__":
    arms = [{"name": "linear", "model": models.LinearRegression()}, {"name": "gp", "model": models.GaussianProcess()}]
    task = {"name": "doses", "kind": Extrapolation, "data": Kinetics(), "arm": arms}
    with tempfile.TemporaryDirectory() as folder:
        results = experiments.run({"task": [task]}, folder)
        print(results.table.query("metric == 'log_likelihood'"))
        print(dubio.load(results.folder / "trials/doses/gp/seed-0/model.dubio").predict([10.0]))
