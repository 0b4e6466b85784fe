"""A whole exact Gaussian process fit and its held-out log likelihood, beside BoTorch's SingleTaskGP."""

import json
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood

import dubio
from benchmarks.harness import THREADS, Ledger, arguments, show, sized, using_threads

SPLITS = sized(3, 2)


def uci_split(data: Path, name: str, number: int) -> tuple[torch.Tensor, ...]:
    """The training `x` and `y`, then the test ones."""
    table = torch.tensor(np.loadtxt(data / "uci" / f"{name}.csv", delimiter=",", skiprows=1))
    test = torch.zeros(len(table), dtype=torch.bool)
    test[json.loads((data / "uci" / f"{name}.splits.json").read_bytes())["test"][number]] = True
    return table[~test, :-1], table[~test, -1], table[test, :-1], table[test, -1]


def friedman_split(number: int) -> tuple[torch.Tensor, ...]:
    """Friedman's (1991) function at 600 training rows and 500 test ones, of 10 inputs of which 5 matter."""
    rng = np.random.default_rng(number)
    x = rng.uniform(size=(1100, 10))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    y += rng.normal(size=len(y))
    return tuple(map(torch.tensor, (x[:600], y[:600], x[600:], y[600:])))


def with_dubio(x: torch.Tensor, y: torch.Tensor, new: torch.Tensor, truth: torch.Tensor) -> float:
    return float(dubio.fit(dubio.models.GaussianProcess(), x, y).predict(new).log_prob(truth).mean())


def with_botorch(x: torch.Tensor, y: torch.Tensor, new: torch.Tensor, truth: torch.Tensor) -> float:
    model = SingleTaskGP(x, y[:, None], input_transform=Normalize(x.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        found = model.posterior(new, observation_noise=True)
        return float(torch.distributions.Normal(found.mean[:, 0], found.variance[:, 0].sqrt()).log_prob(truth).mean())


def measure(data: Path, name: str, number: int, threads: int) -> list[float]:
    """dubio's seconds and log likelihood, then BoTorch's."""
    parts, results = friedman_split(number) if name == "friedman" else uci_split(data, name, number), []
    parts = [part[: sized(None, 60)] for part in parts]
    for run in (with_dubio, with_botorch):
        run(*(part[:50] for part in parts))
        with using_threads(threads):
            began = time.perf_counter()
            score = run(*parts)
            results += [time.perf_counter() - began, score]
    return results


def main() -> None:
    options, table = arguments(__doc__), []
    ledger = Ledger(options.resume)
    for name in options.only or sized(("friedman", "concrete", "energy"), ["energy"]):
        runs = np.zeros((len(THREADS), SPLITS, 4))
        for (place, threads), n in product(enumerate(THREADS), range(SPLITS)):
            case = f"GP fit, {name}, split {n}, {threads} threads"
            runs[place, n] = ledger.get(case, partial(measure, options.data, name, n, threads))
        (ours, scores, theirs, peers), gains = runs.mean(1).T, runs[0, :, 1] - runs[0, :, 3]
        gain = f"{gains.mean():+.3f} ± {gains.std(ddof=1) / SPLITS**0.5:.3f}"
        seconds = [" / ".join(f"{own:.2f}" for own in side) for side in (ours, theirs)]
        table.append([name, *seconds, f"{theirs.min() / ours.max():.1f}", f"{scores[0]:.3f}", f"{peers[0]:.3f}", gain])
    times = ["dubio, s on 1 / 2 threads", "BoTorch, s", "its better over dubio's worse"]
    show(["set", *times, "dubio's log likelihood", "BoTorch's", "difference"], table, "gp_fit:fits")


if __name__ == "__main__":
    main()
