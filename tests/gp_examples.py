"""The Gaussian processes that the contract test runs."""

from gpytorch import kernels

from dubio import models

MODELS = {
    "gp": models.GaussianProcess(),
    "gp_own_kernel": models.GaussianProcess(kernel=kernels.ScaleKernel(kernels.RBFKernel()) + kernels.LinearKernel()),
}
QUICKER = {}
