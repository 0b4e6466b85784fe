"""Hand-written inner loops, compiled by Numba, and their way of calling compiled functions."""

import pickle
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import config, serialize, types
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.extending import intrinsic

from dubio._version import __version__
from dubio.core.progress import note
from dubio.native import cache, indexing, linking, lowering, records, target
from dubio.native.fingerprint import fingerprint, source_hash
from dubio.native.target import Loop, start_runtime

# Numba would take `_nrt` and `forceinline` from whichever caller came first.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": True, "forceinline": False}
_OPTIONS |= {"fastmath": {"contract", "reassoc", "nsz"}}
_INNER = _OPTIONS | {"_nrt": False, "no_cpython_wrapper": True}
_COMPILER = [__file__, *(module.__file__ for module in (target, lowering, indexing, records, linking))]


class CheckedCache(NullCache):
    """Numba's own cache raises on a damaged file, and misses changes to callees and constants in other files."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _key(self, signature: Any, codegen: Any) -> str:
        versions = (__version__, sys.version, numba.__version__, np.__version__, *map(source_hash, _COMPILER))
        machine = (codegen.magic_tuple(), config.OPT, config.BOUNDSCHECK)  # the first names the processor
        return repr((versions, machine, fingerprint(self._function, signature)))

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (entry := cache.fetch(self._key(signature, context.codegen()))) is None:
            note("compiling dubio's native loops; this happens once on each machine")
            return None
        start_runtime()
        return CompileResult._rebuild(context, *pickle.loads(entry))

    def save_overload(self, signature: Any, result: Any) -> None:
        cache.keep(self._key(signature, result.codegen), serialize.dumps(result._reduce()))


class _Callee(Loop):
    def get_call_template(self, args: Any, keywords: Any) -> Any:
        """Numba would compile it again for each constant that it is called with."""
        return super().get_call_template(tuple(map(types.unliteral, args)), keywords)


class _Entry(Loop):
    """A function that Python calls. Native callers get a twin, which is compiled with them and never loaded."""

    def __init__(self, function: Callable[..., Any], locals: Any, options: dict[str, Any]) -> None:
        super().__init__(function, locals, options)
        self._cache = CheckedCache(function)
        self._twin = _Callee(function, locals, options | {"no_cpython_wrapper": True})

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self._twin)


def native(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, release the GIL, and cache on disk. Sums may be reordered; NaN keeps its meaning."""
    return _Entry(function, None, _OPTIONS | options)


def native_as_written(function: Callable[..., Any]) -> Any:
    """`native` with every operation rounded in the order written, for code that tracks its own rounding errors."""
    return native(function, fastmath=False)


def native_in_place(function: Callable[..., Any]) -> Any:
    """`native` for a function that is handed all its arrays. It cannot allocate, which makes its slices free."""
    return native(function, _nrt=False)


def inner(function: Callable[..., Any]) -> Any:
    """For a function that only native functions call. It cannot allocate, which makes its slices free."""
    return _Callee(function, None, _INNER)


def inlined(function: Callable[..., Any]) -> Any:
    """`inner`, copied into each caller. Loops are otherwise not, which is slower only if they are very short."""
    return _Callee(function, None, _INNER | {"forceinline": True})


@intrinsic
def call(_: Any, handle: Any, inputs: Any, outputs: Any) -> Any:
    """Call a compiled function on two contiguous float64 arrays. `handle` comes from `Executable.handle`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = ir.DoubleType().as_pointer()
        address, work, data = (builder.extract_value(args[0], position) for position in range(3))
        arrays = [context.make_array(signature.args[i])(context, builder, args[i]).data for i in (1, 2)]
        entry = builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [pointer] * 4).as_pointer())
        builder.call(entry, [*arrays, builder.inttoptr(work, pointer), builder.inttoptr(data, pointer)])
        return context.get_dummy_value()

    return types.void(handle, inputs, outputs), generate


@intrinsic
def is_set(_: Any, flag: Any) -> Any:
    """Whether another thread has set the first element of an integer array. An ordinary read could be hoisted."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load_atomic(context.make_array(flag)(context, builder, args[0]).data, "monotonic", 8)
        return builder.icmp_signed("!=", value, value.type(0))

    return types.boolean(flag), generate


@native_in_place
def call_on_rows(handle: Any, inputs: Any, outputs: Any) -> None:
    for row in range(len(inputs)):
        call(handle, inputs[row], outputs[row])


@inner
def copy(source: Any, target: Any) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@inner
def add_multiple(target: Any, weight: float, source: Any) -> None:
    for i in range(len(target)):
        target[i] += weight * source[i]


@inner
def dot(a: Any, b: Any) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total
