"""The Gaussian processes that the contract test runs."""

from gpytorch import kernels

from dubio import inference, models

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
QUICKER = {
    ("gp", "nuts"): inference.NUTS(chains=2, warmup=100, draws=250),
    ("gp", "mala"): inference.MALA(chains=2, warmup=300, draws=300, thin=6),
}
