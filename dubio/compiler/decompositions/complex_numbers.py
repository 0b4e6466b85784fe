"""Complex arithmetic. A complex tensor is traced as the pairs of real numbers that it is stored as."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_LINEAR = ("neg", "clone", "sum", "mean", "cumsum")
_MOVING = ("cat", "stack", "flip", "roll", "repeat", "index", "index_select", "gather", "diag_embed", "tril", "triu")


def is_complex(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(value, complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


def parts(value: Any) -> tuple[Any, Any]:
    if not isinstance(value, Tensor):
        return value.real, value.imag
    if not value.is_complex():
        return value, torch.zeros((), dtype=value.dtype).expand_as(value)
    real, imaginary = torch.view_as_real(value.conj() if value.is_conj() else value).unbind(-1)
    return real, -imaginary if value.is_conj() else imaginary


def joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def times(a: Any, b: Any, product: Callable[[Any, Any], Tensor] = torch.mul) -> Tensor:
    (p, q), (r, s) = parts(a), parts(b)
    if not is_complex(b):
        return joined(product(p, r), product(q, r))
    return joined(product(p, r) - product(q, s), product(p, s) + product(q, r))


def _divided(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = parts(a), parts(b)
    return joined((p * r + q * s) / (r * r + s * s), (q * r - p * s) / (r * r + s * s))


def _plus(a: Any, b: Any, alpha: float = 1) -> Tensor:
    return joined(*(own + alpha * other for own, other in zip(parts(a), parts(b), strict=True)))


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return joined(size * angle.cos(), size * angle.sin())


def _angle(x: Tensor) -> Tensor:
    return torch.atan2(*parts(x)[::-1])


def _log(x: Any) -> Tensor:
    x = torch.as_tensor(x, dtype=torch.complex128)
    return joined(x.abs().log(), _angle(x))


def _power(x: Any, exponent: Any) -> Tensor:
    return times(x, x) if not isinstance(exponent, Tensor) and exponent == 2 else times(_log(x), exponent).exp()


def _product(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    product = reduce(times, x.reshape(-1).unbind() if dim is None else x.unbind(dim))
    return (product.unsqueeze(dim or 0) if keepdim else product).clone()


def _cast(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype = dtype or x.dtype
    if dtype == torch.bool:
        return (parts(x)[0] != 0) | (parts(x)[1] != 0)
    return joined(*(part.to(dtype.to_real()) for part in parts(x))) if dtype.is_complex else parts(x)[0].to(dtype)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return _cast(source, target.dtype).expand_as(target)


def inverse(a: Tensor) -> Tensor:
    """p + iq acts as the real matrix [[p, -q], [q, p]]."""
    p, q = parts(a)
    blocks = torch.linalg.inv_ex(torch.cat([torch.cat([p, -q], -1), torch.cat([q, p], -1)], -2)).inverse
    return joined(*blocks[..., : a.shape[-1]].chunk(2, -2))


def _by_parts(name: str, first: Any, *args: Any, **kwargs: Any) -> Tensor:
    """For an operation that is linear in its first argument, which may be a list."""
    sides = tree_map(lambda x: parts(x)[0], first), tree_map(lambda x: parts(x)[1], first)
    return joined(*(getattr(torch.ops.aten, name)(side, *args, **kwargs) for side in sides))


def padded(x: Tensor, sizes: list[int], value: complex = 0) -> Tensor:
    return joined(
        *(torch.constant_pad_nd(part, sizes, fill) for part, fill in zip(parts(x), parts(value), strict=True))
    )


FROM_REAL: dict[str, Callable[..., Any]] = {"complex": joined, "polar": _polar}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_by_parts, name) for name in _LINEAR + _MOVING},
    **{name: partial(times, product=getattr(torch, name)) for name in ("mul", "dot", "mv", "mm", "bmm")},
    "constant_pad_nd": padded,
    "div": _divided,
    "reciprocal": partial(_divided, 1.0),
    "add": _plus,
    "sub": lambda a, b, alpha=1: _plus(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _plus(b, a, -alpha),
    "abs": lambda x: torch.hypot(*parts(x)),
    "angle": _angle,
    "exp": lambda x: _polar(parts(x)[0].exp(), parts(x)[1]),
    "sin": lambda x: ((x * 1j).exp() - (x * -1j).exp()) * -0.5j,
    "cos": lambda x: ((x * 1j).exp() + (x * -1j).exp()) * 0.5,
    "prod": _product,
    "log": _log,
    "pow": _power,
    "sqrt": lambda x: _polar(x.abs().sqrt(), _angle(x) / 2),
    "where": lambda mask, a, b: joined(*(torch.where(mask, *pair) for pair in zip(parts(a), parts(b), strict=True))),
    "_conj_physical": lambda x: joined(parts(x)[0], -parts(x)[1]),
    "_to_copy": _cast,
    "copy": _copy,
    "linalg_inv_ex": lambda a, check_errors=False: (inverse(a), torch.zeros(a.shape[:-2], dtype=torch.int32)),
}
