"""The Gaussian processes that the contract test runs."""

from gpytorch import kernels

from dubio import models

own = models.kernels
MODELS = {
    "gp": models.GaussianProcess(),
    "sparse_gp_own_kernel": models.SparseGP(
        kernel=kernels.ScaleKernel(kernels.RBFKernel()) + kernels.LinearKernel(), inducing=12
    ),
    "sparse_gp": models.SparseGP(inducing=12),
    "sparse_gp_classifier": models.SparseGP(inducing=12, task="classification"),
    "random_feature_gp": models.RandomFeatureGP(kernel=own.Periodic(columns=[1]) + own.Linear(), features=128),
    "local_gp": models.LocalGP(neighbours=20),
}
