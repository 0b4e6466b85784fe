"""A Gaussian process at its rows, given a Gaussian site for each: exactly, or through inducing points."""

import numpy as np
import torch
from torch import Tensor

from dubio.inference.gp.cholesky import jittered_cholesky, whitened
from dubio.inference.gp.hyperparameters.evidence import add_gradient
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch
from dubio.inference.gp.kernels.prior_process import block_rows
from dubio.inference.gp.posteriors.basis import inducing_factor, symmetric_product
from dubio.inference.gp.sparse.elbo import NaturalParameters
from dubio.inference.likelihoods.variational import Marginals, Regression, Sites

_WEAK = 1e-4  # a site's precision times the prior variance, below which the short formula for a variance loses digits


def exact_regression(search: HyperparameterSearch, x: Tensor, point: np.ndarray) -> Regression:
    """By the factor of `B = I + S K S`, for the sites' root precisions S (Rasmussen and Williams, 2006, 3.4.3)."""
    from scipy.linalg import lapack

    search.set_point(point)
    process, hyperprior = search.current()[0], search.log_hyperprior()
    traced_mean, traced = process.mean(x), process.covariance(x, x)
    prior_mean, covariance = traced_mean.detach(), traced.detach()

    def marginals(sites: Sites) -> Marginals:
        root = sites.precision.sqrt()
        factor, _ = jittered_cholesky((covariance * root).mul_(root[:, None]), 1.0)
        log_determinant = 2 * factor.diagonal().log().sum()
        inverse = torch.from_numpy(lapack.dtrtri(factor.numpy(), lower=1, overwrite_c=1)[0])
        solution = root * (inverse.T @ (inverse @ (root * (sites.y - prior_mean))))
        shift, explained = covariance @ solution, 1 - inverse.square().sum(0)
        variance = explained / sites.precision
        if (weak := sites.precision * covariance.diagonal() < _WEAK).any():
            variance[weak] = covariance.diagonal()[weak] - (inverse @ (covariance[weak] * root).T).square().sum(0)

        def gradient() -> np.ndarray:
            search.set_point(point)
            scaled = inverse * root
            weights = symmetric_product(scaled.T, scaled.T).addr_(solution, solution, beta=-0.5, alpha=0.5)
            add_gradient(hyperprior + traced_mean @ solution + (traced * weights).sum())
            return search.gradient()

        divergence = (solution @ shift + log_determinant - explained.sum()) / 2
        return Marginals(prior_mean + shift, variance.clamp_min(0), float(divergence) - hyperprior.item(), gradient)

    return marginals


def mode_regression(search: HyperparameterSearch, x: Tensor, point: np.ndarray) -> Regression:
    """With no variance, so that steps on the sites are Newton's (Rasmussen and Williams, 2006, algorithm 3.1)."""
    regression, prior_mean = exact_regression(search, x, point), search.current()[0].mean(x).detach()

    def marginals(sites: Sites) -> Marginals:
        found = regression(sites)
        penalty = (sites.precision * (sites.y - found.mean)) @ (found.mean - prior_mean) / 2
        return found._replace(variance=torch.zeros_like(prior_mean), penalty=float(penalty))

    return marginals


def sparse_regression(search: HyperparameterSearch, x: Tensor, points: Tensor, point: np.ndarray) -> Regression:
    """With whitened values at the inducing `points` (Hensman et al., 2015). Rows are taken a block at a time."""
    search.set_point(point)
    process, hyperprior = search.current()[0], search.log_hyperprior()
    factor, size = inducing_factor(process.covariance(points, points)), block_rows(len(points))

    def basis_at(rows: Tensor) -> Tensor:
        return whitened(factor, process.covariance(points, rows))

    with torch.no_grad():
        prior_mean, prior_variance, kept = process.mean(x), process.variance(x), basis_at(x[:size])

    def blocks() -> list[slice]:
        return [slice(begin, begin + size) for begin in range(0, len(x), size)]

    @torch.no_grad()
    def marginals(sites: Sites) -> Marginals:
        outer, inner = points.new_zeros(len(points), len(points)), points.new_zeros(len(points))
        for rows in blocks():
            basis = basis_at(x[rows]) if rows.start else kept
            outer += symmetric_product(weighted := basis * sites.precision[rows], basis)
            inner += weighted @ (sites.y - prior_mean)[rows]
        q, mean, variance = (
            NaturalParameters(outer[None], inner[None]).gaussian(),
            prior_mean.clone(),
            prior_variance.clone(),
        )
        change = q.covariance[0] - torch.eye(len(points), dtype=x.dtype)
        for rows in blocks():
            basis = basis_at(x[rows]) if rows.start else kept
            mean[rows] += q.mean[0] @ basis
            variance[rows] += ((change @ basis) * basis).sum(0)

        @torch.enable_grad()
        def gradient() -> np.ndarray:
            search.set_point(point)
            add_gradient(hyperprior)
            for rows in blocks():
                basis, precision = basis_at(x[rows]), sites.precision[rows]
                slope = precision * (sites.y - mean)[rows]
                by_basis = torch.outer(q.mean[0], slope) - (change @ basis.detach()) * precision
                own = process.mean(x[rows]) @ slope - process.variance(x[rows]) @ precision / 2
                add_gradient(own + (basis * by_basis).sum())
            return search.gradient()

        return Marginals(mean, variance.clamp_min(0), q.divergence - hyperprior.item(), gradient)

    return marginals
