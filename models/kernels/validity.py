"""Checks that a user's function is a covariance."""

from collections.abc import Callable

import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.randomness import thinned

_CHECKED_ROWS = 128
_TOLERANCE = 1e-6  # of the largest entry; the root of a squared distance made of products has only half its digits


def checked_gram(covariance: Callable[[Tensor, Tensor], Tensor], x: Tensor, owner: str) -> Tensor:
    """The covariance of some rows of `x` with themselves, or an error that names `owner`."""
    x = x[thinned(len(x), _CHECKED_ROWS)]
    gram, half = covariance(x, x), (len(x) + 1) // 2
    values = gram.detach()
    if not values.isfinite().all():
        raise InputError(f"{owner} gives values that are not finite on these rows")
    tolerance = _TOLERANCE * values.abs().max()
    if (values - values.T).abs().max() > tolerance:
        raise InputError(f"{owner} is not symmetric: it differs between (a, b) and (b, a)")
    if (covariance(x[:half], x[-1:]).detach() - values[:half, -1:]).abs().max() > tolerance:
        raise InputError(f"{owner} gives a pair of points a covariance that depends on the other points in the call")
    if (lowest := torch.linalg.eigvalsh(values)[0]) < -10 * tolerance:
        raise InputError(f"{owner} is not positive semi-definite: on these rows it has the eigenvalue {lowest:.3g}")
    return gram
