"""Simulation-based calibration of NUTS on five kinds of model, and of three samplers that are broken on purpose."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch

import dubio
from benchmarks.harness import Ledger, arguments, show, sized
from dubio.inference import NUTS, simulation_based_calibration

X = torch.linspace(-1, 1, 20)


def robust_regression() -> None:
    line = pyro.sample("line", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.5))
    with pyro.plate("rows", 20):
        pyro.sample("y", dist.StudentT(4.0, line[0] + line[1] * X, noise))


def hierarchical_counts() -> None:
    mean, spread = pyro.sample("mean", dist.Normal(1.0, 0.5)), pyro.sample("spread", dist.HalfNormal(0.5))
    with pyro.plate("groups", 5):
        effects = mean + spread * pyro.sample("effect", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 20):
        pyro.sample("y", dist.Poisson(effects[torch.arange(20) % 5].exp()))


def mixture() -> None:
    share = pyro.sample("share", dist.Beta(3.0, 3.0))
    means = pyro.sample("means", dist.Normal(torch.tensor([-2.0, 2.0]), 0.7).to_event(1))
    with pyro.plate("rows", 20):
        pyro.sample("y", dist.Normal(means[pyro.sample("z", dist.Bernoulli(share)).long()], 1.0))


def gaussian_process() -> None:
    length, noise = pyro.sample("length", dist.LogNormal(-0.5, 0.5)), pyro.sample("noise", dist.LogNormal(-1.0, 0.5))
    covariance = torch.exp(-(((X - X[:, None]) / length) ** 2) / 2) + noise**2 * torch.eye(20)
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(20), covariance))


def state_space() -> None:
    memory, noise = pyro.sample("memory", dist.Uniform(-0.9, 0.9)), pyro.sample("noise", dist.LogNormal(0.0, 0.3))
    shocks = pyro.sample("shocks", dist.Normal(0.0, 1.0).expand([20]).to_event(1))
    states = dubio.scan(lambda state, shock: (memory * state + shock,) * 2, torch.tensor(0.0), shocks)[1]
    pyro.sample("y", dist.Normal(states, noise).to_event(1))


@dataclass(frozen=True, kw_only=True)
class Distorted(NUTS):
    """Its draws are `width` times as wide as they should be, and `shift` sds too high."""

    width: float = 1.0
    shift: float = 0.0

    def _run(self, *args: Any) -> Any:
        result = super()._run(*args)
        line = result.sites["line"]
        mean, sd = line.mean((0, 1)), line.std((0, 1))
        return replace(result, sites=result.sites | {"line": mean + self.width * (line - mean) + self.shift * sd})


MODELS = (robust_regression, hierarchical_counts, mixture, gaussian_process, state_space)
CASES = {model.__name__: (model, NUTS()) for model in MODELS} | {
    name: (robust_regression, Distorted(**fault))
    for name, fault in (
        ("30% too narrow", {"width": 0.7}),
        ("twice too wide", {"width": 2.0}),
        ("half an sd high", {"shift": 0.5}),
    )
}


def measure(name: str) -> list[Any]:
    program, method = CASES[name]
    found = simulation_based_calibration(program, method=method, observed=["y"], simulations=sized(200, 20))
    verdict = "passed" if found.passed else "failed"
    return [name, len(found.ranks), f"{min(found.p_values.values()):.2g}", found.warned, verdict]


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger = Ledger(options.resume)
    chosen = options.only or sized(CASES, ("robust_regression", "twice too wide"))
    rows = [ledger.get(f"rank calibration/{name}", partial(measure, name)) for name in chosen]
    show(["model, or fault", "quantities", "smallest p", "fits that warned", "verdict"], rows, "rank_calibration:runs")


if __name__ == "__main__":
    main()
