"""Fourier transforms of any length, from the primitive for powers of two."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dubio.compiler import functions as f
from dubio.compiler.decompositions.complex_numbers import joined, padded, parts, times

if TYPE_CHECKING:
    from dubio.compiler.tracing import Tracer

NAMES = ("_fft_r2c", "_fft_c2r", "_fft_c2c")


def _dft(tracer: "Tracer", x: Tensor) -> Tensor:
    """Along the last axis. Any length becomes a convolution at a power of two (Bluestein, 1970)."""
    n = x.shape[-1]
    if n & (n - 1) == 0:
        pairs = torch.view_as_real(joined(*parts(x)))
        with torch._C._DisableTorchDispatch():
            result = torch.fft.fft(torch.view_as_complex(pairs)).contiguous()
        tracer.emit("fft", lambda node: [f.fft(node)], [pairs], [torch.view_as_real(result)])
        return result
    size, steps = 1 << (2 * n - 2).bit_length(), torch.arange(n)
    chirp = torch.exp(-1j * math.pi * (steps * steps % (2 * n)).double() / n)
    kernel = torch.cat([chirp, chirp.new_zeros(size - 2 * n + 1), chirp[1:].flip(0)]).conj_physical()
    spectrum = times(_dft(tracer, padded(times(x, chirp), [0, size - n])), torch.fft.fft(kernel) / size)
    return times(_inverse_dft(tracer, spectrum)[..., :n], chirp)


def _inverse_dft(tracer: "Tracer", x: Tensor) -> Tensor:
    """Not divided by the length. Swapping real and imaginary parts turns one transform into the other."""
    return joined(*parts(_dft(tracer, joined(*parts(x)[::-1])))[::-1])


def transform(tracer: "Tracer", name: str, x: Tensor, dims: Sequence[int], normalization: int, option: int) -> Tensor:
    """`option` is whether to keep one side (r2c), the length of the result (c2r), or whether to go forwards (c2c)."""
    if len(dims) > 1:  # only the last of these axes is real
        if name == "_fft_c2r":
            x = transform(tracer, "_fft_c2c", x, dims[:-1], normalization, False)
            return transform(tracer, name, x, dims[-1:], normalization, option)
        x = transform(tracer, name, x, dims[-1:], normalization, option)
        return transform(tracer, "_fft_c2c", x, dims[:-1], normalization, name == "_fft_r2c" or option)
    x = x.movedim(dims[0], -1)
    n = option if name == "_fft_c2r" else x.shape[-1]
    if name == "_fft_c2r":  # the other side of the spectrum is the conjugate of this one, so each pair counts twice
        weights = torch.where(2 * torch.arange(n // 2 + 1) % n == 0, 1.0, 2.0).double()
        spectrum = padded(times(x[..., : len(weights)], weights), [0, n - len(weights)])
        result = parts(_inverse_dft(tracer, spectrum))[0] / n ** (normalization / 2)
    else:
        result = _inverse_dft(tracer, x) if name == "_fft_c2c" and not option else _dft(tracer, x)
        result = times(
            result[..., : n // 2 + 1] if name == "_fft_r2c" and option else result, n ** (-normalization / 2)
        )
    return result.movedim(-1, dims[0])
