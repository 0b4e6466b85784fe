"""Kernels with every value given, each beside an independent formula, and dense algebra to compare posteriors with."""

import numpy as np
from gpytorch import kernels as gk
from sklearn.gaussian_process import kernels as sk

from dubio import agents
from dubio.models import kernels as k


def _periodic(a, b):
    return 1.5 * np.exp(-2 * (np.sin(np.pi * (a[:, None] - b) / [2.0, 3.0]) ** 2).sum(-1) / 0.8**2)


def _first(formula):
    return lambda a, b: formula(a[:, :1], b[:, :1])


rbf, plain_rbf = k.RBF(lengthscale=[1.2, 2.0], variance=0.7), 0.7 * sk.RBF([1.2, 2.0])
linear = k.Linear(variance=0.05)
GIVEN = {
    "rbf": (rbf, plain_rbf),
    "exponential": (k.Exponential(lengthscale=2, variance=1.3), 1.3 * sk.Matern(2, nu=0.5)),
    "matern_3/2": (k.Matern(nu=1.5, lengthscale=2, variance=1), sk.Matern(2, nu=1.5)),
    "matern_5/2": (k.Matern(lengthscale=[1, 3], variance=2), 2 * sk.Matern([1, 3], nu=2.5)),
    "rational": (k.RationalQuadratic(lengthscale=1.5, alpha=0.7, variance=1), sk.RationalQuadratic(1.5, 0.7)),
    "periodic": (k.Periodic(period=[2, 3], lengthscale=0.8, variance=1.5), _periodic),
    "linear": (linear + 2, lambda a, b: 0.05 * a @ b.T + 2),
    "sum_of_products": (
        3 * rbf * k.Periodic(period=2, lengthscale=1.1, variance=1, columns=[0]) + linear * rbf,
        lambda a, b: plain_rbf(a, b) * (3 * _first(sk.ExpSineSquared(1.1, 2))(a, b) + 0.05 * a @ b.T),
    ),
    "polynomial": (k.Polynomial(linear, coefficients=[1, 0, 2]), lambda a, b: 1 + 2 * (0.05 * a @ b.T) ** 2),
    "exp": (k.Exp(rbf, variance=0.5), lambda a, b: 0.5 * np.exp(plain_rbf(a, b))),
    "exp_of_linear": (k.Exp(linear, variance=1), lambda a, b: np.exp(0.05 * a @ b.T)),
}
LEARNED = {
    "default": None,
    "isotropic": k.RBF(isotropic=True),
    "rough": sum([k.Exponential(), k.Matern(nu=1.5, columns=[1]), k.Constant()]),
    "seasonal": k.RationalQuadratic() * k.Periodic() + k.Linear(),
    "nested": k.Polynomial(k.RBF() + k.Linear(), degree=2) * k.Exp(k.Matern()),
}
FROM_GPYTORCH = {
    "scaled": gk.ScaleKernel(gk.MaternKernel(0.5, ard_num_dims=2)),
    "active_dims": gk.ScaleKernel(gk.RBFKernel(active_dims=[1]))
    + gk.ScaleKernel(gk.RQKernel() + gk.RBFKernel(active_dims=[0])),
    "product": gk.ScaleKernel(gk.PeriodicKernel(ard_num_dims=2) * gk.MaternKernel(1.5)),
    "dots": gk.LinearKernel(ard_num_dims=2) + gk.PolynomialKernel(2) * gk.ConstantKernel(),
}


def surface(rows, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 6, (rows, 2))
    return x, np.sin(x[:, 0]) + 0.5 * np.cos(2 * x[:, 1]) + noise * rng.normal(size=rows)


POINTS = np.array([[1.0, 1.0], [1.3, 1.2], [4.0, 2.5], [6.5, 6.0], [8.0, -1.0]])


def dense_posterior(formula, x, y, noise, new):
    gain = np.linalg.solve(formula(x, x) + noise * np.eye(len(x)), formula(x, new)).T
    return gain @ y, formula(new, new) - gain @ formula(x, new)


def check_finds_the_minimum(model):
    optimizer, tried = agents.Optimizer(agents.Space({"x": agents.Real(0, 1)}), minimize="loss", model=model), []
    for _ in range(12):
        table = optimizer.ask()
        tried += table["x"].tolist()
        optimizer.tell(table.assign(loss=(table["x"] - 0.3) ** 2))
    assert min(abs(x - 0.3) for x in tried) < 0.01  # random settings would do so one time in five


def check_draws(values, mean, covariance, batch=64):
    """Within 4.5 standard errors, which come from batches because draws in a batch share their frequencies."""
    offsets = np.asarray(values) - mean
    for samples, expected in ((offsets, 0), (offsets[:, :, None] * offsets[:, None], covariance)):
        batches = samples.reshape(-1, batch, *samples.shape[1:]).mean(1)
        assert (abs(batches.mean(0) - expected) < 4.5 * batches.std(0, ddof=1) / len(batches) ** 0.5 + 1e-9).all()
