"""Primitives that are lowered to a call of a Numba function, on row-major arrays."""

import ctypes
from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch
from numba import types
from numba.extending import get_cython_function_address

from dubio.compiler.graph import PRIMITIVES, Node, Primitive
from dubio.native.jit import CheckedCache
from dubio.native.target import Callback

_ROUTINES: dict[Callable[..., None], tuple[str, ...]] = {}  # what each kernel uses


def define_routine(
    kernel: Callable[..., None], vjp: Any, uses: tuple[str, ...] = (), *, stepwise: bool = False
) -> None:
    """The primitive that has the kernel's name. `graph.procedure` makes its nodes.

    The kernel takes a pointer to the result, one to each argument, and then the node's sizes. It may call the
    functions "blas.NAME", "lapack.NAME" and "torch.NAME" that it `uses`, as the external functions "dubio_NAME".
    """

    def linked(node: Node) -> Callback:
        return link(kernel, 1 + len(node.args), len(node.detail), uses)

    def evaluate(node: Node, *values: Any) -> np.ndarray:
        arrays = [np.empty(node.shape), *(np.array(value, np.float64, order="C") for value in values)]
        linked(node).ctypes(*(array.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for array in arrays), *node.detail)
        return arrays[0]

    def procedure(writer: Any, node: Node) -> None:
        linked(node)
        sizes = [writer.code.literal(size, 1, "i64") for size in node.detail]
        writer.code.procedure(f"dubio_{kernel.__name__}", *map(writer.pointer, (node, *node.args)), *sizes)

    _ROUTINES[kernel] = uses
    PRIMITIVES[kernel.__name__] = Primitive(evaluate, vjp, procedure=procedure, stepwise=stepwise)


def link_all() -> None:
    """Compile every kernel ahead of its use. Its sizes are the parameters that it declares as `int`."""
    for kernel, uses in _ROUTINES.items():
        are_sizes = [parameter.annotation is int for parameter in signature(kernel).parameters.values()]
        link(kernel, are_sizes.count(False), are_sizes.count(True), uses)


def _address(library: str, name: str) -> int:
    """LAPACKs differ in the signs of eigenvectors, so "torch" names torch's own, or SciPy's if that is hidden."""
    if library == "torch" and (found := getattr(ctypes.CDLL(torch._C.__file__), f"{name}_", None)):
        return ctypes.cast(found, ctypes.c_void_p).value or 0
    return get_cython_function_address(f"scipy.linalg.cython_{library.replace('torch', 'lapack')}", name)


@cache
def link(kernel: Callable[..., None], arrays: int, sizes: int, uses: tuple[str, ...] = ()) -> Callback:
    """Compile the kernel, and make it available to generated code as `dubio_NAME`."""
    for library, _, name in (use.partition(".") for use in uses):
        llvm.add_symbol(f"dubio_{name}", _address(library, name))
    arguments = (*[types.CPointer(types.float64)] * arrays, *[types.int64] * sizes)
    routine = Callback(kernel, arguments)
    routine._cache = CheckedCache(kernel)
    routine.compile()
    llvm.add_symbol(f"dubio_{kernel.__name__}", routine.address)
    return routine
