"""On a GPU, every Gaussian process gives what it gives on the CPU."""

import gpytorch
import numpy as np
import pytest
import torch

import dubio
from dubio import inference
from dubio.models import GaussianProcess, LocalGP, RandomFeatureGP, SparseGP
from dubio.models import kernels as k
from tests.inference.gp.cases import POINTS, surface

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
stock = gpytorch.kernels
X, Y = surface(250)
CASES = {
    "default": (GaussianProcess(), None),
    "composed": (GaussianProcess(kernel=k.RBF() * k.Periodic(period=3.14, columns=[1]) + k.Linear()), None),
    "row_noise": (GaussianProcess(noise_variance=np.linspace(0.01, 0.1, 250)), None),
    "gpytorch": (GaussianProcess(kernel=stock.ScaleKernel(stock.RBFKernel()), mean=gpytorch.means.LinearMean(2)), None),
    "only_gpytorch": (GaussianProcess(kernel=stock.ScaleKernel(stock.PiecewisePolynomialKernel())), None),
    "sparse": (SparseGP(inducing=30, placement="clustered"), None),
    "fitc": (SparseGP(inducing=30, placement="clustered", approximation="fitc"), None),
    "minibatches": (SparseGP(inducing=30), inference.SVI(batch_size=100)),
    "sparse_gpytorch": (
        SparseGP(kernel=stock.ScaleKernel(stock.RBFKernel()), inducing=30, placement="clustered"),
        None,
    ),
    "features": (RandomFeatureGP(features=200), None),
    "local": (LocalGP(neighbours=30), None),
    "local_composed": (LocalGP(kernel=k.RBF() + k.Linear(), neighbours=30), None),
}


def same(a, b, tolerance=2e-3):
    assert a.device.type == "cpu"
    torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_the_cpu_and_its_file_opens_there(name, tmp_path):
    model, method = CASES[name]
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    gpu, cpu = (dubio.fit(model, X, Y, method, device=device) for device in ("cuda", "cpu"))
    assert torch.cuda.max_memory_allocated() > held
    updated = [posterior.condition([[1, 1]], [1], noise_variance=0.1) for posterior in (gpu, cpu)]
    for one, other in ((gpu, cpu), updated):
        same(one.predict(POINTS).mean, other.predict(POINTS).mean)
        same(one.predict(POINTS).variance, other.predict(POINTS).variance)
    gpu.save(tmp_path / "gp")
    loaded = dubio.load(tmp_path / "gp", model=model)
    same(loaded.predict(POINTS).mean, gpu.predict(POINTS).mean, 1e-6)
    if not isinstance(model, LocalGP):
        same(gpu.draw(3)(POINTS), loaded.draw(3)(POINTS))
        same(inference.ExactDraws(gpu, 3)(POINTS), inference.ExactDraws(loaded, 3)(POINTS))
        assert torch.autograd.gradcheck(gpu.draw(2), torch.tensor(POINTS[:2], requires_grad=True), eps=1e-5, atol=1e-3)


def test_selection_sampling_and_classification():
    gpu, cpu = (dubio.fit(GaussianProcess(), X, Y, device=device) for device in ("cuda", "cpu"))
    assert gpu.log_evidence == pytest.approx(cpu.log_evidence, rel=1e-6)
    same(inference.cross_validate(gpu, 5).predictive.mean, inference.cross_validate(cpu, 5).predictive.mean)
    sampled = dubio.fit(
        GaussianProcess(), X, Y, inference.NUTS(chains=2, warmup=100, draws=250), device="cuda"
    ).predict(POINTS)
    assert ((sampled.mean - cpu.predict(POINTS).mean).abs() < sampled.epistemic_variance.sqrt() / 2).all()
    model, labels = SparseGP(inducing=20, task="classification"), np.digitize(Y, [-0.4, 0.4])
    same(*(dubio.fit(model, X, labels, device=device).predict(POINTS).probs for device in ("cuda", "cpu")))


def test_it_takes_more_rows_than_the_cpu_and_refuses_what_cannot_fit():
    x, y = surface(16_000)
    assert (
        abs(dubio.fit(GaussianProcess(), x, y, device="cuda").hyperparameters["noise_variance"] / 0.01 - 1)
        < 4 * (2 / 16_000) ** 0.5
    )
    with pytest.raises(dubio.InputError, match="SparseGP"):
        dubio.fit(GaussianProcess(), *surface(300_000), device="cuda")
