"""Checking and factoring covariance matrices, singular ones included, in a way that no change of units affects."""

import numpy as np

from dubio.core.errors import InputError

_EPSILON = np.finfo(np.float64).eps
_TOLERATED = 1e-6  # in correlations; this lets in matrices that were computed in single precision


def _correlations(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sd = np.sqrt(np.abs(np.diagonal(covariance, axis1=-2, axis2=-1)))
    divisor = np.where(sd > 0, sd, 1.0)
    return covariance / divisor[..., :, None] / divisor[..., None, :], sd


def checked_covariance(covariance: np.ndarray, name: str) -> np.ndarray:
    """Finite matrices `[D, D]` or `[T, D, D]`, made exactly symmetric; or an error that says what is wrong."""

    def require(sound: np.ndarray, problem: str) -> None:
        if not sound.all():
            place = f"[{np.argwhere(~sound)[0, 0]}]" if covariance.ndim == 3 else ""
            raise InputError(f"{name}{place} is not a covariance: {problem}")

    correlations, sd = _correlations(covariance)
    require(np.diagonal(covariance, axis1=-2, axis2=-1) >= 0, "it has a negative variance")
    require(np.abs(correlations - correlations.mT) <= _TOLERATED, "it is not symmetric")
    require((sd[..., None] > 0) | (covariance == 0), "a variable with no variance covaries with another")
    try:
        np.linalg.cholesky(correlations + _TOLERATED * np.eye(covariance.shape[-1]))
    except np.linalg.LinAlgError:
        require(np.linalg.eigvalsh(correlations) >= -_TOLERATED, "some combination has a negative variance")
    return covariance / 2 + covariance.mT / 2


def spectral_root(covariance: np.ndarray) -> np.ndarray:
    """`root @ root.mT == covariance`. Directions whose variance is mere rounding get a column of exact zeros."""
    correlations, sd = _correlations(covariance)
    values, vectors = np.linalg.eigh(correlations)
    kept = values > 8 * _EPSILON * values[..., -1:] * np.sqrt(covariance.shape[-1])
    return sd[..., None] * vectors * np.sqrt(np.where(kept, values, 0.0))[..., None, :]


def triangular_root(covariance: np.ndarray) -> np.ndarray:
    """A lower triangular root with no negative entry on its diagonal: Cholesky's, where that exists."""
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        root = np.asarray(np.linalg.qr(spectral_root(covariance).mT, mode="r")).mT
        return root * np.where(np.diagonal(root, axis1=-2, axis2=-1) < 0, -1.0, 1.0)[..., None, :]


def lyapunov(transition: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The solution of `P = F P F' + Q`."""
    if (size := len(transition)) > 6:  # up to here, one linear system is quicker
        from scipy.linalg import solve_discrete_lyapunov

        return solve_discrete_lyapunov(transition, noise)
    product = (transition[:, None, :, None] * transition[:, None]).reshape(size**2, -1)
    return np.linalg.solve(np.eye(size**2) - product, noise.ravel()).reshape(size, size)
