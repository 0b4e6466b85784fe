"""A whole exact Gaussian process fit and its held-out log likelihood, beside BoTorch's SingleTaskGP."""

import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood

import dubio
from benchmarks.harness import Ledger, arguments, show

SPLITS = 3


def uci_split(data: Path, name: str, number: int) -> tuple[torch.Tensor, ...]:
    """The training `x` and `y`, then the test ones."""
    table = torch.tensor(np.loadtxt(data / "uci" / f"{name}.csv", delimiter=",", skiprows=1))
    test = torch.zeros(len(table), dtype=torch.bool)
    test[json.loads((data / "uci" / f"{name}.splits.json").read_bytes())["test"][number]] = True
    return table[~test, :-1], table[~test, -1], table[test, :-1], table[test, -1]


def with_dubio(x: torch.Tensor, y: torch.Tensor, new: torch.Tensor, truth: torch.Tensor) -> float:
    return float(dubio.fit(dubio.models.GaussianProcess(), x, y).predict(new).log_prob(truth).mean())


def with_botorch(x: torch.Tensor, y: torch.Tensor, new: torch.Tensor, truth: torch.Tensor) -> float:
    model = SingleTaskGP(x, y[:, None], input_transform=Normalize(x.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        found = model.posterior(new, observation_noise=True)
    return float(torch.distributions.Normal(found.mean[:, 0], found.variance[:, 0].sqrt()).log_prob(truth).mean())


def measure(data: Path, name: str, number: int) -> list[float]:
    parts, results = uci_split(data, name, number), []
    for run in (with_dubio, with_botorch):
        run(*(part[:30] for part in parts))
        began = time.perf_counter()
        score = run(*parts)
        results += [time.perf_counter() - began, score]
    return results


def main() -> None:
    options, table = arguments(__doc__), []
    ledger = Ledger(options.resume)
    for name in options.only or ("concrete", "energy"):
        runs = np.array(
            [ledger.get(f"GP fit, {name}, split {n}", partial(measure, options.data, name, n)) for n in range(SPLITS)]
        )
        (ours, score, theirs, peer), gains = runs.mean(0), runs[:, 1] - runs[:, 3]
        gain = f"{gains.mean():+.3f} ± {gains.std(ddof=1) / SPLITS**0.5:.3f}"
        table.append(
            [name, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}", f"{score:.3f}", f"{peer:.3f}", gain]
        )
    show(["set", "dubio, s", "BoTorch, s", "ratio", "dubio's log likelihood", "BoTorch's", "difference"], table)


if __name__ == "__main__":
    main()
