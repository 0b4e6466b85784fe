"""SparseGP with 512 inducing points: on protein beside GPyTorch's SVGP, and on up to a million generated rows."""

import json
import resource
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import gpytorch
import numpy as np
import torch

import dubio
from benchmarks.harness import THREADS, Ledger, arguments, cases, in_process, show, sized, using_threads

INDUCING, EPOCHS = sized(512, 16), sized(30, 1)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, points: torch.Tensor) -> None:
        law = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, law, learn_inducing_locations=True))
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=points.shape[1]))

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def protein(data: Path) -> tuple[torch.Tensor, ...]:
    from benchmarks.gp_fit import uci_split

    return tuple(part[: sized(None, 2000)] for part in uci_split(data, "protein", 0))


def with_gpytorch(data: Path, rate: float) -> list[list[float]]:
    """The training time so far and the held-out log likelihood, after each epoch. It runs in float32, its quicker."""
    x, y, new, truth = protein(data)
    scale = y.std()
    x, new = (((part - x.mean(0)) / x.std(0)).float() for part in (x, new))
    y, truth = (((part - y.mean()) / scale).float() for part in (y, truth))
    torch.manual_seed(0)
    model, likelihood = Variational(x[torch.randperm(len(x))[:INDUCING]]), gpytorch.likelihoods.GaussianLikelihood()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(x))
    optimizer, spent, curve = torch.optim.Adam(bound.parameters(), rate), 0.0, []
    for _ in range(EPOCHS):
        began = time.perf_counter()
        model.train()
        for batch in torch.randperm(len(x)).split(1024):
            optimizer.zero_grad()
            (-bound(model(x[batch]), y[batch])).backward()
            optimizer.step()
        spent += time.perf_counter() - began
        with torch.no_grad():
            curve.append([spent, float(likelihood.log_marginal(truth, model.eval()(new)).mean() - scale.log())])
    return curve


def at_better_threads(data: Path, rate: float) -> list[list[float]]:
    curves = []
    for threads in THREADS:
        with using_threads(threads):
            curves.append(with_gpytorch(data, rate))
    return min(curves, key=lambda curve: curve[-1][0])


def with_dubio(data: Path, steps: int | None) -> list[float]:
    """The time of a whole fit and its held-out log likelihood: with the defaults, or cut short after `steps`."""
    x, y, new, truth = protein(data)
    dubio.fit(dubio.models.SparseGP(inducing=8), x[:50], y[:50])
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore" if steps else "error", category=dubio.ConvergenceWarning):
        method = dubio.inference.SVI(steps=steps) if steps else None
        posterior = dubio.fit(dubio.models.SparseGP(inducing=INDUCING), x, y, method)
    return [time.perf_counter() - began, float(posterior.predict(new).log_prob(truth).mean())]


def generated(rows: int) -> None:
    """Run in a process of its own, so that its peak memory is its own."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows + 10_000, 8))
    y = np.sin(2 * x[:, 0]) * x[:, 1] + np.cos(x[:, 2:].sum(1) / 2) + 0.3 * rng.normal(size=len(x))
    began = time.perf_counter()
    posterior = dubio.fit(dubio.models.SparseGP(inducing=INDUCING), x[:rows], y[:rows])
    seconds, (low, high) = time.perf_counter() - began, posterior.predict(x[rows:]).interval(0.9)
    covered = float(np.mean((low.numpy() < y[rows:]) & (y[rows:] < high.numpy())))
    print(
        json.dumps(
            {
                "seconds": seconds,
                "covered": covered,
                "GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
            }
        )
    )


def main() -> None:
    options = arguments(__doc__)
    ledger, chosen = Ledger(options.resume), options.only or ("protein", "rows")
    if "protein" in chosen:
        rates = (0.01, 0.03)
        curves = [
            ledger.get(f"protein, SVGP, rate {rate}", partial(at_better_threads, options.data, rate)) for rate in rates
        ]
        best = [max(curve, key=lambda point: point[1]) for curve in curves]
        table = [
            [f"SVGP's best epoch at rate {rate}", f"{at:.0f}", f"{score:.3f}", ""]
            for rate, (at, score) in zip(rates, best, strict=True)
        ]
        for steps in cases((40, 120, 160, None)):
            seconds, score = ledger.get(f"protein, dubio, {steps} steps", partial(with_dubio, options.data, steps))
            level = min((spent for curve in curves for spent, found in curve if found >= score), default=None)
            reached = f"{level:.0f}" if level else f"not in {EPOCHS} epochs"
            table.append(
                [f"dubio, {steps} steps" if steps else "dubio, its defaults", f"{seconds:.0f}", f"{score:.3f}", reached]
            )
        show(["", "seconds", "held-out log likelihood", "SVGP's seconds to match it"], table, "gp_sparse:protein")
    if "rows" in chosen:
        table = []
        for rows in sized((100_000, 400_000, 1_000_000), [2000]):
            found = ledger.get(f"sparse, {rows} rows", lambda rows=rows: in_process("benchmarks.gp_sparse", rows)[0])
            table.append([f"{rows:,}", f"{found['seconds']:.0f}", f"{found['GB']:.2f}", f"{found['covered']:.1%}"])
        show(["rows", "seconds", "peak GB", "90% coverage"], table, "gp_sparse:rows")


if __name__ == "__main__":
    generated(int(sys.argv[1])) if sys.argv[1:] and sys.argv[1].isdigit() else main()
