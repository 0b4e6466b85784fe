"""Runs a torch function once and records whatever depends on its inputs.

Values are tracked by storage, not by tensor. So views need no rules, and a write in place is seen by every alias.
Where Python reads a piecewise constant value, the record holds only while a guard does. Anything else that would freeze
an input's present value raises `Unsupported`.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dubio.compiler import functions as f
from dubio.compiler import graph, rearranging
from dubio.compiler.decompositions import decomposition_for
from dubio.compiler.graph import Node, Unsupported
from dubio.compiler.record import Argument, Read, Record, Storage, stack
from dubio.compiler.rolling import GraphBuilder
from dubio.compiler.rules import rule_for

_SHAPE_ONLY = {f"{fill}_like" for fill in ("empty", "zeros", "ones", "full")} | {
    f"new_{fill}" for fill in ("empty", "empty_strided", "zeros", "ones", "full")
}
_ASSERTIONS = {"_is_all_true", "_linalg_check_errors"}  # torch uses these only to raise
_AS_NUMBER = "it turns a parameter into a Python number"
_READS = dict.fromkeys(("__bool__", "__int__", "__index__", "__float__", "item"), _AS_NUMBER)
_READS["tolist"] = "it copies a parameter's value out of torch with tolist()"
_ESCAPES = {"numpy", "__array__", "__dlpack__", "data_ptr", "tensor", "as_tensor", "asarray", "new_tensor"}
TRACER = ContextVar["Tracer | None"]("the tracer that is running", default=None)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _signature(op: Any, args: Sequence[Any]) -> Hashable:
    """All that decides how a call is translated. None if it has arguments other than dense tensors and plain values."""
    parts = [op, torch.get_default_dtype()]
    for arg in args:
        if isinstance(arg, Tensor) and arg.layout is torch.strided:
            parts += arg.shape, arg.dtype, arg.is_cpu
        elif isinstance(arg, int | float | None):
            parts += type(arg), arg
        elif type(arg) is list and all(type(item) is int for item in arg):
            parts.append(tuple(arg))
        else:
            return None
    return tuple(parts)


class _Plan(NamedTuple):
    """How a call was recorded, so that a loop's later iterations need not work it out again."""

    key: Hashable
    build: Callable[..., Sequence[Any]]
    numbers: list[Node | None]  # its operands, with None for each tensor


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.record = Record()
        self.guards: list[Argument] = []
        self.limits: dict[int, int] = {}  # for the calls that are inputs of whole numbers, one more than the largest
        self.refusal: Unsupported | None = None
        self.branches, self.is_paused = 0, False
        self._storages: dict[int, Storage] = {}
        self._plans: dict[Hashable, _Plan] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wrapper imports torch's own compiler, which takes over a second

    def varies(self, value: Any) -> bool:
        dense = (tensor for tensor in _tensors_in(value) if tensor.layout == torch.strided)
        return not self.is_paused and any(tensor.untyped_storage()._cdata in self._storages for tensor in dense)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Whatever is computed meanwhile counts as a constant."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def track(self, tensor: Tensor, contents: Argument) -> None:
        self._storages[tensor.untyped_storage()._cdata] = Storage(self.record, contents, tensor)

    def read(self, value: Any) -> Argument:
        if not isinstance(value, Tensor):
            return graph.lift(value)
        if value.is_complex() or not value.is_cpu:
            raise Unsupported(f"it uses a {value.dtype} tensor on {value.device}")
        if (storage := self._storages.get(value.untyped_storage()._cdata)) is not None:
            return storage.read(*_layout(value))
        with torch._C.DisableTorchFunction():
            return graph.constant(value.detach().numpy()) if value.ndim else graph.lift(value.item())

    def emit(
        self, key: Hashable, build: Callable[..., Sequence[Node]], arguments: Any, results: Sequence[Tensor]
    ) -> None:
        """Record that `results`, which are new contiguous tensors, are `build` of the `arguments`."""
        reads = self.record.add(key, build, list(map(self.read, arguments)), *(tuple(r.shape) for r in results))
        for result, read in zip(results, reads, strict=True):
            self.track(result, read)

    def assume(self, value: Tensor, reason: str = _AS_NUMBER) -> Tensor:
        """A constant copy, for Python to read. What follows holds only where the tensor has the same values.

        If they turn out not to be piecewise constant, the function is refused for this `reason`.
        """
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            seen = value.detach().clone()
        refusal = reason if value.is_floating_point() else None
        arguments, self.branches = [self.read(value), self.read(seen)], self.branches + 1
        self.guards += self.record.add(("assume", refusal), partial(_has_value, refusal), arguments, ())
        return seen

    def refuse(self, reason: str) -> Unsupported:
        """Remembered, in case the function catches it and carries on along another path."""
        self.refusal = self.refusal or Unsupported(reason)
        return self.refusal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._record(func, args, kwargs or {})
        except Unsupported as refusal:
            raise self.refuse(str(refusal)) from None

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, in_place, aliases, is_random = _describe(op)
        signature = None if kwargs or in_place or aliases else _signature(op, args)
        if (plan := self._plans.get(signature)) and not self.is_paused:
            return self._repeat(plan, op, args)
        # Inside a decomposition, operations such as reshape arrive whole, and might copy what they seem to view.
        if _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if is_random:  # often only to initialise a parameter, so they are refused only if they are used
            for output in _tensors_in(result := op(*args, **kwargs)):
                size = output.untyped_storage().nbytes() // output.element_size()
                self.track(output, self.record.add("random", _refuse_random, [], (size,))[0])
            return result
        if (
            aliases
            or (name == "equal" and args[0].shape != args[1].shape)
            or name in _SHAPE_ONLY
            or name in _ASSERTIONS
            or not self.varies([args, list(kwargs.values())])
        ):
            return op(*args, **kwargs)
        if name == "_local_scalar_dense":
            return op(self.assume(args[0]))
        if name == "equal":
            with self:
                return bool((args[0] == args[1]).all())
        options = {key: value for key, value in kwargs.items() if key != "out"}
        target = args[0] if in_place else kwargs.get("out")
        if decomposition := decomposition_for(name, args, options, self):
            with self:
                result = decomposition(*args, **options)
                return result if target is None else _overwritten(target, result)
        if (translation := self._translate(name, op, args, options, signature)) is None:
            return self._decompose(op, args, kwargs)
        if target is not None and not self.varies(target):
            whole = target.as_strided([target.untyped_storage().nbytes() // target.element_size()], [1], 0)
            self.track(target, self.read(whole))
        result = op(*args, **kwargs)
        outputs = [output if target is not None else output.contiguous() for output in _tensors_in(result)]
        for output, read in zip(outputs, translation(outputs), strict=False):
            if target is None:
                self.track(output, read)
            else:
                self._storages[output.untyped_storage()._cdata].write(read, *_layout(output))
        return outputs[0] if isinstance(result, Tensor) else tuple(outputs) or None

    def _repeat(self, plan: _Plan, op: Any, args: Any) -> Tensor:
        tensors, result = [arg for arg in args if isinstance(arg, Tensor)], op(*args)
        if any(tensor.untyped_storage()._cdata in self._storages for tensor in tensors):
            result, reads = result.contiguous(), map(self.read, tensors)
            arguments = [number or next(reads) for number in plan.numbers]
            self.track(result, self.record.add(plan.key, plan.build, arguments, tuple(result.shape))[0])
        return result

    def _translate(
        self, name: str, op: Any, args: Any, kwargs: Any, signature: Hashable = None
    ) -> Callable[[list[Tensor]], list[Read]] | None:
        """Reads the arguments before a write in place changes them. It returns what records the call's results."""
        adds = rearranging.adds_at_indices(name, args)
        if adds or (name in rearranging.MOVES and "reduce" not in kwargs):
            moving = rearranging.MOVES.get(name, (0, 3))
            if not self.varies([arg for position, arg in enumerate(args) if position not in moving]):
                fixed = rearranging.added_at_indices if adds else partial(rearranging.moved, op=op)
                read = fixed(self.record, name, args=args, kwargs=kwargs, read=self.read)
                return lambda outputs: [read]
            return self._lookup(name, args)
        if (rule := rule_for(name, args, kwargs)) is None:
            return None
        arguments = list(map(self.read, rule.operands))
        numbers = [None if isinstance(operand, Tensor) else graph.lift(operand) for operand in rule.operands]
        as_given = list(map(id, _tensors_in(rule.operands))) == list(map(id, _tensors_in(args)))

        def record(outputs: list[Tensor]) -> list[Read]:
            key, build = rule.giving(outputs)
            if signature and as_given and len(op._schema.returns) == len(outputs) == 1:
                self._plans[signature] = _Plan(key, build, numbers)
            return self.record.add(key, build, arguments, *(tuple(output.shape) for output in outputs))

        return record

    def _lookup(self, name: str, args: Any) -> Callable[[list[Tensor]], list[Read]]:
        indices = rearranging.indices_of(name, args)
        base, *reads = arguments = [self.read(value) for value in (args[0], *indices.values())]
        for axis, read in zip(indices, reads, strict=True):
            size = base.shape[axis] if base.shape else 1
            if isinstance(read, Read) and self.limits.get(read.call, size + 1) > size:
                bounds: list[Argument] = [read, graph.lift(-size if name == "index" else 0), graph.lift(size)]
                self.guards += self.record.add("in range", rearranging.in_range, bounds, ())
        build = rearranging.lookup(name, tuple(indices))
        return lambda outputs: self.record.add((name, *indices), build, arguments, tuple(outputs[0].shape))

    def _decompose(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Rarer operations are rewritten by torch itself in terms of common ones."""
        from torch._decomp import decomposition_table

        if op.namespace == "aten" and op in decomposition_table:
            try:
                with self:
                    if (result := decomposition_table[op](*args, **kwargs)) is not NotImplemented:
                        return result
            except Unsupported:
                self.refusal = None
        raise Unsupported(f"the operation {op.overloadpacket.__name__} is not supported")


def _refuse_random() -> list[Node]:
    raise Unsupported("it draws random numbers")


def _overwritten(target: Tensor, values: Tensor) -> Tensor:
    if target.is_complex():
        torch.view_as_real(target).copy_(torch.view_as_real(values.resolve_conj()))
        return target
    return target.copy_(values)


def _has_value(refusal: str | None, value: Node, seen: Node) -> list[Node]:
    if refusal and not value.stepwise:
        raise Unsupported(refusal)
    same = f.equal(value, seen)
    return [graph.reshape(same if same.size == 1 else f.equal(f.reduce_sum(1 - same, range(len(same.shape))), 0), ())]


@cache
def _is_composite(op: Any) -> bool:
    keys = torch._C.DispatchKey
    return (
        op.namespace == "aten"
        and op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd)
        and not op.has_kernel_for_dispatch_key(keys.CPU)
    )


@cache
def _describe(op: Any) -> tuple[str, bool, bool, bool]:
    name = op.overloadpacket.__name__
    aliases = op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags
    if op.namespace != "aten" or op is torch.ops.aten.view.dtype:
        return f"{op.namespace}.{name}", False, False, False
    return name.removesuffix("_"), name.endswith("_"), aliases, torch.Tag.nondeterministic_seeded in op.tags


def _classes(_: Tensor, num_classes: int = -1) -> int:
    return num_classes


class _EscapeGuard(TorchFunctionMode):
    """Catches the ways of reading a tensor's values that bypass the dispatcher."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tracer = getattr(func, "__name__", ""), self._tracer
        if name in _ESCAPES and args:
            source = args[-1] if name == "new_tensor" else args[0]
            if tracer.varies(source) and not (isinstance(source, Tensor) and "tensor" in name):
                raise tracer.refuse(f"it copies a parameter's value out of torch with {name}()")
        elif name in _READS and tracer.varies(value := args[0]):
            if value.is_floating_point() and name in ("__int__", "__bool__"):
                value = value.long() if name == "__int__" else value != 0
            return func(tracer.assume(value, _READS[name]))
        elif name in ("__format__", "__repr__") and tracer.varies(args[0]) and args[0].is_floating_point():
            return "<a traced value>"  # for a message; no number can be read back from it
        elif name == "one_hot" and args and tracer.varies(args[0]) and (classes := _classes(*args, **kwargs or {})) > 0:
            # torch would read the least and the greatest index, and so need a path for each pair.
            rows = torch.arange(classes).index_select(0, args[0].reshape(-1)).reshape(args[0].shape)
            return (rows[..., None] == torch.arange(classes)).long()
        elif name == "__getitem__" and tracer.varies(args[1]):
            args = self._with_scalars_applied(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        return func(*args, **(kwargs or {}))

    def _with_scalars_applied(self, base: Tensor, indices: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
        """torch would turn an index with no axes into a Python number, and so into a path for each of its values."""

        def axes(index: Any) -> int:
            is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
            return (
                index.ndim if is_mask else int(index is not None and index is not ... and not isinstance(index, bool))
            )

        skipped, axis, rest = base.ndim - sum(map(axes, indices)), 0, []
        for index in indices:
            if isinstance(index, Tensor) and index.ndim == 0 and index.dtype != torch.bool:
                base = torch.ops.aten.index(base, [None] * axis + [index])
            else:
                rest.append(index)
                axis += skipped if index is ... else axes(index)
        return base, tuple(rest)


class Traced(NamedTuple):
    inputs: list[Node]
    outputs: list[Node]
    guard: Node | None  # 1 wherever the function takes the path that was traced, and its indices are in range


def trace(
    function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor], limits: Mapping[int, int] = {}
) -> Traced:
    """The graph of `function`, run on `examples`. The input at each position in `limits` is an index below it."""
    tensors = [example.detach().clone(memory_format=torch.contiguous_format) for example in examples]
    starts = np.cumsum([0, *(tensor.numel() for tensor in tensors)]).tolist()
    inputs = [graph.make("input", (), tuple(t.shape), start) for t, start in zip(tensors, starts, strict=False)]
    tracer = Tracer()
    tracer.limits.update(limits)
    for tensor, node in zip(tensors, inputs, strict=True):
        tracer.emit(node, partial(list, [node]), [], [tensor])
    running = TRACER.set(tracer)
    try:
        with torch.no_grad(), _EscapeGuard(tracer), tracer:
            outputs = function(*tensors)
    finally:
        TRACER.reset(running)
        if tracer.refusal is not None:
            raise tracer.refusal
    reads = [tracer.read(output) for output in outputs]
    builder = GraphBuilder(tracer.record, [*reads, *tracer.guards])
    guards = list(dict.fromkeys(map(builder.node, tracer.guards)))
    guard = f.equal(f.reduce_sum(1 - stack(guards), [0]), 0) if guards else None
    return Traced(inputs, list(map(builder.node, reads)), guard)
