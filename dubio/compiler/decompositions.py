"""Operations that are rewritten in torch, as others that have rules: convolutions, sparse products and complex numbers.

A complex tensor is traced as the pairs of real numbers that it is stored as.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from dubio.compiler import functions as f
from dubio.compiler.graph import Unsupported

Emit = Callable[..., None]  # `Tracer.emit`


def decomposition_for(name: str, args: Sequence[Any], kwargs: Any, emit: Emit) -> Callable[..., Any] | None:
    tensors = [leaf for leaf in (*args, *kwargs.values()) for leaf in (leaf if isinstance(leaf, list) else [leaf])]
    if name in ("_fft_r2c", "_fft_c2r", "_fft_c2c"):
        return lambda *given: _transform(emit, name, *given)
    if any(isinstance(tensor, Tensor) and tensor.layout != torch.strided for tensor in tensors):
        return _SPARSE.get(name, _refusal(name, "sparse"))
    if any(isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()) for value in tensors):
        return _COMPLEX.get(name, _refusal(name, "complex"))
    return _REAL.get(name)


def _refusal(name: str, kind: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise Unsupported(f"the operation {name} is not supported on {kind} tensors")

    return refuse


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> Tensor:
    """Each window of `x` times the weights."""
    if transposed:
        raise Unsupported("transposed convolutions are not supported")
    rank = x.ndim - 2
    stride, padding, dilation = (list(sizes) * (rank // len(sizes)) for sizes in (stride, padding, dilation))
    windows = functional.pad(x, [side for size in padding[::-1] for side in (size, size)]) if any(padding) else x
    for axis, size in enumerate(weight.shape[2:]):
        windows = windows.unfold(2 + axis, dilation[axis] * (size - 1) + 1, stride[axis])[..., :: dilation[axis]]
    places = windows.shape[2 : 2 + rank]
    columns = windows.movedim(1, 1 + rank).reshape(len(x), math.prod(places), groups, -1).permute(0, 2, 3, 1)
    result = (weight.reshape(groups, len(weight) // groups, -1) @ columns).reshape(len(x), -1, *places)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    axis, found = dim or 0, (x.flatten() if dim is None else x).sort(dim or 0)
    middle = [part.narrow(axis, (part.shape[axis] - 1) // 2, 1) for part in found]
    return middle[0].reshape(()) if dim is None else tuple(part if keepdim else part.squeeze(axis) for part in middle)


def _sparse_product(a: Tensor, b: Tensor) -> Tensor:
    if a.layout == torch.strided:
        return _sparse_product(b.t(), a.t()).t()
    entries = a.to_sparse_coo().coalesce()
    (rows, columns), values = entries.indices(), entries.values()
    return b.new_zeros(len(a), *b.shape[1:]).index_add(0, rows, values.reshape(-1, *[1] * (b.ndim - 1)) * b[columns])


def _sparse_addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _sparse_product(a, b) * alpha
    return product + bias * beta if beta else product


def _parts(value: Any) -> tuple[Any, Any]:
    if not isinstance(value, Tensor):
        return value.real, value.imag
    if not value.is_complex():
        return value, 0.0
    real, imaginary = torch.view_as_real(value.conj() if value.is_conj() else value).unbind(-1)
    return real, -imaginary if value.is_conj() else imaginary


def _joined(real: Tensor, imaginary: Any) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, torch.as_tensor(imaginary)), -1))


def _times(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = _parts(a), _parts(b)
    return _joined(p * r - q * s, p * s + q * r)


def _divided(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = _parts(a), _parts(b)
    return _joined((p * r + q * s) / (r * r + s * s), (q * r - p * s) / (r * r + s * s))


def _plus(a: Any, b: Any, alpha: float = 1) -> Tensor:
    return _joined(*(own + alpha * other for own, other in zip(_parts(a), _parts(b), strict=True)))


def _by_parts(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a linear operation on its first argument, which may be a list."""

    def apply(first: Any, *args: Any, **kwargs: Any) -> Tensor:
        parts = [torch.view_as_real(_joined(*_parts(tensor))) for tensor in tree_leaves(first)]
        sides = [[pairs[..., side] for pairs in parts] for side in (0, 1)]
        return _joined(*(operation(side if isinstance(first, list) else side[0], *args, **kwargs) for side in sides))

    return apply


def _dft(emit: Emit, x: Tensor) -> Tensor:
    """Along the last axis. Any length becomes a convolution at a power of two (Bluestein, 1970)."""
    n = x.shape[-1]
    if n & (n - 1) == 0:
        pairs = torch.view_as_real(_joined(*_parts(x)))
        with torch._C._DisableTorchDispatch():
            result = torch.fft.fft(torch.view_as_complex(pairs)).contiguous()
        emit("fft", lambda node: [f.fft(node)], [pairs], [torch.view_as_real(result)])
        return result
    size, steps = 1 << (2 * n - 2).bit_length(), torch.arange(n)
    chirp = torch.exp(-1j * math.pi * (steps * steps % (2 * n)).double() / n)
    kernel = (
        torch.fft.fft(torch.cat([chirp, chirp.new_zeros(size - 2 * n + 1), chirp[1:].flip(0)]).conj_physical()) / size
    )
    spectrum = _times(_dft(emit, _COMPLEX["constant_pad_nd"](_times(x, chirp), [0, size - n])), kernel)
    return _times(_inverse_dft(emit, spectrum)[..., :n], chirp)


def _inverse_dft(emit: Emit, x: Tensor) -> Tensor:
    """Not divided by the length. Swapping real and imaginary parts turns one transform into the other."""
    return _joined(*_parts(_dft(emit, _joined(*map(torch.as_tensor, _parts(x)[::-1]))))[::-1])


def _transform(emit: Emit, name: str, x: Tensor, dims: Sequence[int], normalization: int, option: int) -> Tensor:
    """`option` is whether to keep one side (r2c), the length of the result (c2r), or whether to go forwards (c2c)."""
    if len(dims) > 1:
        raise Unsupported("Fourier transforms along several axes at once are not supported")
    x = x.movedim(dims[0], -1)
    n = option if name == "_fft_c2r" else x.shape[-1]
    if name == "_fft_c2r":  # the other side of the spectrum is the conjugate of this one, so each pair counts twice
        weights = torch.where(2 * torch.arange(n // 2 + 1) % n == 0, 1.0, 2.0).double()
        spectrum = _COMPLEX["constant_pad_nd"](_times(x[..., : len(weights)], weights), [0, n - len(weights)])
        result = _parts(_inverse_dft(emit, spectrum))[0] / n ** (normalization / 2)
    else:
        result = _inverse_dft(emit, x) if name == "_fft_c2c" and not option else _dft(emit, x)
        result = _times(
            result[..., : n // 2 + 1] if name == "_fft_r2c" and option else result, n ** (-normalization / 2)
        )
    return result.movedim(-1, dims[0])


_REAL: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "median": _median,
    "complex": _joined,
    "polar": lambda size, angle: _joined(size * angle.cos(), size * angle.sin()),
}
_SPARSE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "mv"), _sparse_product),
    **dict.fromkeys(("addmm", "addmv", "_sparse_addmm"), _sparse_addmm),
}
_COMPLEX: dict[str, Callable[..., Any]] = {
    "mul": _times,
    "div": _divided,
    "add": _plus,
    "sub": lambda a, b, alpha=1: _plus(a, b, -alpha),
    "abs": lambda x: torch.hypot(*_parts(x)),
    "exp": lambda x: _REAL["polar"](_parts(x)[0].exp(), _parts(x)[1]),
    **{
        name: _by_parts(getattr(torch.ops.aten, name))
        for name in ("neg", "clone", "cat", "flip", "roll", "sum", "constant_pad_nd")
    },
}
