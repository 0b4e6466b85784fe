"""Operations on real arrays that are a line or two of others, and that torch does not decompose itself."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor


def _order_statistic(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = [part.narrow(dim, k - 1, 1) for part in torch.atleast_1d(x).sort(dim=dim, stable=True)]
    return tuple(part if keepdim and x.ndim else part.squeeze(dim) for part in found)


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.flatten(), 0)[0]
    return _order_statistic(x, (torch.atleast_1d(x).shape[dim] + 1) // 2, dim, keepdim)


def _with_mean(spread: Any, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return spread(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def _pairwise_distances(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """`axes` holds where each factor gains axes, and then those to sum over."""
    factors = [reduce(torch.unsqueeze, sorted(new), x) for x, new in zip((a, b, c), axes, strict=False)]
    return (factors[0] * factors[1] * factors[2]).sum(axes[3])


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


def _addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _is_negative(x: Any) -> Tensor:
    """By the sign bit, which a zero has too."""
    x = torch.as_tensor(x)
    return (x < 0) | (1 / x < 0)


def _skipping_nan(choose: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    return torch.where(choose(a, b) | b.isnan(), a, b)


def _allclose(a: Tensor, b: Tensor, *options: Any, **named: Any) -> bool:
    return bool(torch.ops.aten.isclose(a, b, *options, **named).all())


OPERATIONS: dict[str, Callable[..., Any]] = {
    "kthvalue": _order_statistic,
    "median": _median,
    "var_mean": partial(_with_mean, torch.var),
    "std_mean": partial(_with_mean, torch.std),
    "_pdist_forward": _pairwise_distances,
    "_trilinear": _trilinear,
    "triangular_solve": _triangular_solve,
    "addbmm": _addbmm,
    "signbit": _is_negative,
    "copysign": lambda x, sign: torch.where(_is_negative(sign), -x.abs(), x.abs()),
    "angle": lambda x: (x < 0).to(x.dtype) * math.pi,
    "fmax": partial(_skipping_nan, torch.ge),
    "fmin": partial(_skipping_nan, torch.le),
    "allclose": _allclose,
    "special_spherical_bessel_j0": lambda x: torch.sinc(x / math.pi),
}
