"""Operations that are rewritten in torch, as others that have rules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubio.compiler.decompositions import complex_numbers, dense, factorisations, fourier, indexing, sparse, windows
from dubio.compiler.graph import Unsupported

if TYPE_CHECKING:
    from dubio.compiler.tracing import Tracer

_REAL = dense.OPERATIONS | windows.OPERATIONS | complex_numbers.FROM_REAL


def decomposition_for(name: str, args: Sequence[Any], kwargs: Any, tracer: "Tracer") -> Callable[..., Any] | None:
    values = [leaf for leaf in (*args, *kwargs.values()) for leaf in (leaf if isinstance(leaf, list) else [leaf])]
    if name in fourier.NAMES:
        return partial(fourier.transform, tracer, name)
    if any(isinstance(value, Tensor) and value.layout != torch.strided for value in values):
        return sparse.OPERATIONS.get(name, partial(_refuse, name, "sparse"))
    if any(map(complex_numbers.is_complex, values)):
        return complex_numbers.OPERATIONS.get(name, partial(_refuse, name, "complex"))
    if name in factorisations.OPERATIONS:
        return partial(factorisations.OPERATIONS[name], tracer)
    return _REAL.get(name) or indexing.rewriting(tracer, name, args, kwargs)


def _refuse(name: str, kind: str, *args: Any, **kwargs: Any) -> None:
    raise Unsupported(f"the operation {name} is not supported on {kind} tensors")
