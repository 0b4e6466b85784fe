"""The Gaussian processes that the contract test runs."""

from gpytorch import kernels

from dubio import inference, models

own = models.kernels
MODELS = {
    "gp": models.GaussianProcess(),
    "gp_own_kernel": models.GaussianProcess(kernel=kernels.ScaleKernel(kernels.RBFKernel()) + kernels.LinearKernel()),
    "sparse_gp": models.SparseGP(inducing=12),
    "sparse_gp_classifier": models.SparseGP(inducing=12, task="classification"),
    "random_feature_gp": models.RandomFeatureGP(kernel=own.Periodic(columns=[1]) + own.Linear(), features=128),
    "local_gp": models.LocalGP(neighbours=20),
}
QUICKER = {(name, "nuts"): inference.NUTS(chains=2, warmup=100, draws=250) for name in ("gp", "gp_own_kernel")}
