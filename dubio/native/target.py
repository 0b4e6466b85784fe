"""A Numba target for dubio's loops, which compiles them several times sooner. Users' own Numba code is unaffected.

It relies on private parts of Numba, as do `lowering.py`, `indexing.py` and `linking.py`. `tests/native/test_target.py`
fails if one of their overrides stops taking effect.
"""

import gc
import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from numba.core import target_extension, typed_passes, types, typing, untyped_passes
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import register_pass
from numba.core.cpu import CPUContext
from numba.core.dispatcher import Dispatcher
from numba.core.registry import CPUTarget, cpu_target
from numba.core.runtime import rtsys

from dubio.native.linking import Codegen
from dubio.native.lowering import DirectLower

_NAME = "dubio"
# They fuse array expressions, inline comprehensions and release memory.
_FOR_ALLOCATING = (untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites, typed_passes.IRLegalization)


class _Hardware(target_extension.CPU):
    pass


class _Typing(typing.Context):
    def __init__(self) -> None:
        super().__init__()
        self._resolved: dict[Any, Any] = {}

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        """Remembers the answer for operators, where Numba would search NumPy's loops again at each `+`."""
        key = getattr(function, "typing_key", function)
        if keywords or getattr(key, "__module__", None) != "_operator":
            return super().resolve_function_type(function, args, keywords)
        if (signature := self._resolved.get((key, *args))) is None:
            signature = super().resolve_function_type(function, args, keywords)
            # An overload is compiled with its caller's options, so it must be looked up for each.
            if signature is not None and self.resolve_value_type(key)._impl_keys.get(signature.args) is key:
                self._resolved[key, *args] = signature
        return signature


class _Context(CPUContext):
    """Shares the implementations of Numba's own context, and none of the code that it has compiled."""

    def __init__(self, typing_context: Any) -> None:
        shared = cpu_target.target_context
        self.__dict__.update(vars(shared), typing_context=typing_context, target_name=_NAME, target=_Hardware)
        self._internal_codegen = Codegen(shared.codegen())
        self.cached_internal_func: dict[Any, Any] = {}

    def load_additional_registries(self) -> None:
        start_runtime()
        super().load_additional_registries()


class _Target(CPUTarget):
    @cached_property
    def _toplevel_typing_context(self) -> Any:
        return _Typing()

    @cached_property
    def _toplevel_target_context(self) -> Any:
        return _Context(self.typing_context)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name, lowering_class = "dubio_lowering", DirectLower


class _Pipeline(Compiler):
    def define_pipelines(self) -> list[Any]:
        [pipeline], function = super().define_pipelines(), self.state.func_id
        is_plain = not (
            self.state.flags.nrt or function.is_generator or any(map(inspect.iscode, function.code.co_consts))
        )
        needless = (typed_passes.AnnotateTypes, *(_FOR_ALLOCATING if is_plain else ()))
        pipeline.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, purpose)
            for step, purpose in pipeline.passes
            if step not in needless
        ]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        was_collecting = gc.isenabled()
        gc.disable()  # each full collection walks all of torch's objects
        try:
            with target_extension.target_override(_NAME):
                return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class Loop(Dispatcher):
    """What `numba.njit` returns, for this target."""

    targetdescr = _Target(_NAME)

    def __init__(self, function: Callable[..., Any], locals: Any = None, targetoptions: Any = None) -> None:
        super().__init__(function, locals, {"nopython": True, **(targetoptions or {})}, _Pipeline)


class Callback(CFunc):
    """What `numba.cfunc` returns, for this target. It has no result."""

    _targetdescr = Loop.targetdescr

    def __init__(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        super().__init__(function, (arguments, types.void), {}, {"error_model": "numpy"}, _Pipeline)


def start_runtime() -> None:
    """Numba's allocator is shared with users' code, so its own context must be the one to build it."""
    rtsys.initialize(cpu_target.target_context)


target_extension.target_registry[_NAME] = _Hardware
target_extension.dispatcher_registry[_Hardware] = Loop
target_extension.jit_registry[_Hardware] = lambda **options: lambda function: Loop(function, None, options)
