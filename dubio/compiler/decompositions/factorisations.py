"""QR, singular value and general eigenvalue decompositions, and least squares.

LAPACK's results are held fixed, and their first-order change is added: `f(a) + f'(a) (a - stop_gradient(a))`. That has
the same value, and the right derivative (Giles, 2008; Townsend, 2016; Boeddeker et al., 2017).
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubio.compiler import graph
from dubio.compiler.decompositions.complex_numbers import inverse, joined

if TYPE_CHECKING:
    from dubio.compiler.tracing import Tracer


def _change(tracer: "Tracer", a: Tensor) -> Tensor:
    """Zero, with the derivative of `a`."""
    zeros = torch.zeros(a.shape, dtype=a.dtype)
    tracer.emit("change", lambda x: [x - graph.pointwise("stop_gradient", x)], [a], [zeros])
    return zeros


def _by_lapack(tracer: "Tracer", routine: str, a: Tensor, found: list[Tensor], *options: int) -> list[Tensor]:
    """The routine's results, which it writes one after another for each matrix. torch has `found` the same."""
    batch = tuple(a.shape[:-2])
    with torch._C._DisableTorchDispatch():
        packed = torch.cat([part.reshape(*batch, -1) for part in found], -1)
    shape, sizes = tuple(packed.shape), (a.shape[:-2].numel(), *a.shape[-2:], *options)
    tracer.emit((routine, options), lambda x: [graph.procedure(routine, [x], shape, *sizes)], [a], [packed])
    pieces = packed.split([part.shape[len(batch) :].numel() for part in found], -1)
    return [piece.reshape(part.shape) for piece, part in zip(pieces, found, strict=True)]


def _inverse_gaps(values: Tensor) -> Tensor:
    """Equal values do no harm where the result does not depend on their vectors."""
    gaps = values[..., None, :] - values[..., None]
    return torch.where(gaps.abs() == 0, 0, 1 / gaps)


def _qr(tracer: "Tracer", a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """Householder reflections, with LAPACK's signs."""
    rows, kept = a.shape[-2], a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    places, reflections = torch.arange(rows)[:, None], []
    for j in range(min(rows - 1, a.shape[-1])):
        head, tail = a[..., j : j + 1, j : j + 1], a[..., j : j + 1] * (places > j)
        below = tail.square().sum(-2, keepdim=True)
        size = torch.where(below == 0, 1, head.square() + below).sqrt()
        vector = tail + (head + torch.where(head < 0, -size, size)) * (places == j)
        scaled = vector * torch.where(below == 0, 0, 1 / (size * (size + head.abs())))
        reflections.append((vector, scaled))
        a = a - scaled * (vector.mT @ a)
    q = torch.eye(rows, kept, dtype=a.dtype).expand(*a.shape[:-2], -1, -1)
    for vector, scaled in reversed(reflections):
        q = q - scaled * (vector.mT @ q)
    return a.new_empty(0) if mode == "r" else q.contiguous(), a[..., :kept, :].triu()


def _fixed_svd(tracer: "Tracer", a: Tensor, full: bool = False) -> list[Tensor]:
    with torch._C._DisableTorchDispatch():
        u, s, vh = torch.linalg.svd(a, full)
    ut, s, v = _by_lapack(tracer, "svd", a, [u.mT, s, vh.mT], int(full))
    return [ut.mT, s, v.mT]


def _svd(tracer: "Tracer", a: Tensor, full_matrices: bool = False, compute_uv: bool = True, **_: Any) -> Any:
    (all_u, s, all_vh), da = _fixed_svd(tracer, a, full_matrices and compute_uv), _change(tracer, a)
    rank, row = s.shape[-1], s[..., None, :]
    u, v = all_u[..., :rank], all_vh.mT[..., :rank]
    values = s + (u * (da @ v)).sum(-2)
    if not compute_uv:
        return a.new_empty(0), values, a.new_empty(0)

    def moved(vectors: Tensor, pushed: Tensor, complete: Tensor) -> Tensor:
        inner = vectors.mT @ pushed
        result = vectors + vectors @ (_inverse_gaps(s.square()) * (inner * row + (inner * row).mT))
        if vectors.shape[-2] > rank:
            result = result + (pushed - vectors @ inner) * torch.where(row == 0, 0, 1 / row)
        return torch.cat([result, complete[..., rank:]], -1)

    return moved(u, da @ v, all_u), values, moved(v, da.mT @ u, all_vh.mT).mT


def _pseudo_inverse(tracer: "Tracer", a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    """At a constant rank (Golub and Pereyra, 1973)."""
    a = a.tril() + a.tril(-1).mT if hermitian else a
    (u, s, vh), da = _fixed_svd(tracer, a), _change(tracer, a)
    atol = torch.as_tensor(0.0 if atol is None else atol, dtype=a.dtype)
    rtol = (
        torch.where(atol > 0, 0, a.new_tensor(torch.finfo(a.dtype).eps * max(a.shape[-2:]))) if rtol is None else rtol
    )
    kept = s > torch.maximum(atol, rtol * s[..., 0])[..., None]
    u, v = u * kept[..., None, :], vh.mT * kept[..., None, :]
    p = v * torch.where(kept, 1 / s, 0)[..., None, :] @ u.mT
    left, right = p @ (p.mT @ da.mT), da.mT @ (p.mT @ p)
    return p - p @ da @ p + left - left @ u @ u.mT + right - v @ (v.mT @ right)


def _least_squares(tracer: "Tracer", a: Tensor, b: Tensor, rcond: float | None = None, **options: Any) -> Any:
    with torch._C._DisableTorchDispatch():
        by_products = [part.contiguous() for part in torch.linalg.lstsq(a, b, rcond, **options)[1:]]
    tracer.emit("by-products", lambda: [], [], [part for part in by_products if part.numel()])
    solver = _pseudo_inverse(tracer, a, rtol=rcond)
    return (solver @ b[..., None])[..., 0] if b.ndim == 1 or b.shape == a.shape[:-1] else solver @ b, *by_products


def _eig(tracer: "Tracer", a: Tensor) -> tuple[Tensor, Tensor]:
    with torch._C._DisableTorchDispatch():
        found = [side for part in torch.linalg.eig(a) for side in (part.real, part.imag)]
    sides = _by_lapack(tracer, "eig", a, found)
    values, vectors = joined(*sides[:2]), joined(*sides[2:])
    inner = inverse(vectors) @ _change(tracer, a).to(vectors.dtype) @ vectors
    turn = vectors @ (_inverse_gaps(values) * inner)
    stretch = (vectors.conj() * turn).sum(-2, keepdim=True).real  # each keeps a length of 1
    return values + inner.diagonal(0, -2, -1), vectors + turn - vectors * stretch


OPERATIONS: dict[str, Callable[..., Any]] = {
    "linalg_qr": _qr,
    "_linalg_svd": _svd,
    "linalg_pinv": _pseudo_inverse,
    "linalg_lstsq": _least_squares,
    "linalg_eig": _eig,
    **dict.fromkeys(("linalg_eigvals", "_linalg_eigvals"), lambda tracer, a: _eig(tracer, a)[0]),
}
