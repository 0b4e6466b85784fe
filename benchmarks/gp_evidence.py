"""The Gaussian process evidence with its gradient (8 inputs, Matern 5/2), beside GPyTorch and scikit-learn."""

from functools import partial

import gpytorch
import numpy as np
import torch
from scipy.linalg import lapack
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from benchmarks.harness import Ledger, arguments, at_best_threads, cases, show
from dubio.core.devices import CPU
from dubio.core.scaling import Scaling
from dubio.inference.gp.hyperparameters.evidence import FusedEvidence
from dubio.inference.gp.hyperparameters.kernel_search import KernelSearch
from dubio.inference.gp.observations import TrainingRows
from dubio.models import GaussianProcess

INPUTS, LENGTHSCALE, NOISE = 8, 2.0, 0.1


class Plain(gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=INPUTS))

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def measure(rows: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, INPUTS))
    y = np.sin(x).sum(1) + 0.3 * rng.normal(size=rows)
    search = KernelSearch(
        GaussianProcess(), Scaling.identity(INPUTS), TrainingRows(torch.tensor(x), torch.tensor(y)), CPU
    )
    fused = partial(FusedEvidence(search.current()[0].expression, x), np.log([*[LENGTHSCALE] * INPUTS, 1.0]), NOISE, y)

    model = Plain(torch.tensor(x), torch.tensor(y)).double()
    values = {"kernel.base_kernel.lengthscale": LENGTHSCALE, "kernel.outputscale": 1.0, "likelihood.noise": NOISE}
    model.initialize(**values)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def with_gpytorch(exact: bool) -> float:
        with gpytorch.settings.fast_computations(*[not exact] * 3):
            value = evidence(model(*model.train_inputs), model.train_targets)
            torch.autograd.grad(value, list(model.parameters()))
        return rows * value.item()

    kernel = 1.0 * kernels.Matern([LENGTHSCALE] * INPUTS, nu=2.5) + kernels.WhiteKernel(NOISE)
    regressor = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)
    with_sklearn = partial(regressor.log_marginal_likelihood, kernel.theta, eval_gradient=True)
    np.testing.assert_allclose([with_gpytorch(True), with_sklearn()[0]], fused()[0], rtol=1e-6)

    matrix = np.asfortranarray(kernel(x))
    sides = {
        "dubio": fused,
        "GPyTorch": partial(with_gpytorch, True),
        "its estimate": partial(with_gpytorch, False),
        "scikit-learn": with_sklearn,
        "LAPACK alone": lambda: lapack.dpotri(lapack.dpotrf(matrix, clean=0)[0], overwrite_c=1),
    }
    return {name: at_best_threads(side) for name, side in sides.items()}


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}" if seconds >= 0.01 else f"{1000 * seconds:#.2g}"


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, table = Ledger(options.resume), []
    for rows in map(int, options.only or cases((50, 300, 1000, 4000))):
        times = ledger.get(f"evidence, {rows} rows", partial(measure, rows))
        peers = min(times["GPyTorch"], times["scikit-learn"]), times["its estimate"]
        ratios = [f"{peer / times['dubio']:.1f}" for peer in peers] + [f"{times['dubio'] / times['LAPACK alone']:.2f}"]
        table.append([f"{rows:,}", *map(milliseconds, times.values()), *ratios])
    headings = ["over the faster exact peer", "over the estimate", "times LAPACK's"]
    show(["rows", *times, *headings], table, "gp_evidence:times")


if __name__ == "__main__":
    main()
