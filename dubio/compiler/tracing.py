"""Runs a torch function once and records, as a graph, whatever depends on its inputs.

Values are tracked by storage, not by tensor. So views need no rules, and a write in place is seen by every alias.
Anything that would freeze an input's present value into the graph raises `Unsupported`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dubio.compiler import aten, graph, rearranging
from dubio.compiler.graph import Node, Unsupported
from dubio.compiler.strides import positions

MAX_OPERATIONS = 30_000
_SHAPE_ONLY = {f"{fill}_like" for fill in ("empty", "zeros", "ones", "full")} | {
    f"new_{fill}" for fill in ("empty", "empty_strided", "zeros", "ones", "full")
}
_ASSERTIONS = {"_is_all_true", "_linalg_check_errors"}  # torch uses these only to raise
_BRANCHES = {"_local_scalar_dense", "is_nonzero", "equal", "allclose"}
_ESCAPES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "tensor", "as_tensor", "asarray", "new_tensor"}


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


class _Storage:
    """What a block of memory holds: one node, or after partial writes the serial number of each element."""

    def __init__(self, node: Node | None, owner: Tensor) -> None:
        self._node = node
        self._owner = owner  # keeps the address from being reused
        self._pool = rearranging.ElementPool()
        self._numbers: np.ndarray | None = None

    def read(self, tensor: Tensor) -> Node:
        if self._node is None:
            raise Unsupported("it uses a by-product of an operation, such as the position of a maximum")
        if self._numbers is None:
            return graph.view(self._node, *_layout(tensor))
        return self._pool.collect(np.asarray(self._numbers[positions(*_layout(tensor))]))

    def write(self, tensor: Tensor, node: Node) -> None:
        if self._node is None or (tensor.is_contiguous() and node.size == self._node.size):
            self._node, self._numbers = node, None
            return
        if self._numbers is None:
            self._numbers = self._pool.add(self._node).reshape(-1)
        self._numbers[positions(*_layout(tensor))] = self._pool.add(node)


class _TracingMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, _Storage] = {}
        self._operations = 0
        self.refusal: Unsupported | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wrapper imports torch's own compiler, which takes over a second

    def varies(self, value: Any) -> bool:
        return any(tensor.untyped_storage()._cdata in self._storages for tensor in _tensors_in(value))

    def track(self, tensor: Tensor, node: Node | None) -> None:
        self._storages[tensor.untyped_storage()._cdata] = _Storage(node, tensor)

    def read(self, value: Any) -> Node:
        if not isinstance(value, Tensor):
            return graph.lift(value)
        if value.is_complex() or value.device.type != "cpu":
            raise Unsupported(f"it uses a {value.dtype} tensor on {value.device}")
        if (storage := self._storages.get(value.untyped_storage()._cdata)) is not None:
            return storage.read(value)
        with torch._C.DisableTorchFunction():
            return graph.constant(value.detach().numpy())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._record(func, args, kwargs or {})
        except Unsupported as refusal:
            # Remembered, in case the function catches it and carries on along another path.
            self.refusal = self.refusal or refusal
            raise

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, in_place, aliases, is_random = _describe(op)
        if is_random:
            raise Unsupported("it draws random numbers")
        if aliases or name in _SHAPE_ONLY or name in _ASSERTIONS or not self.varies([args, list(kwargs.values())]):
            return op(*args, **kwargs)
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise Unsupported(f"it unrolls to more than {MAX_OPERATIONS:,} operations")
        if name in _BRANCHES:
            raise Unsupported("it branches on a parameter, or turns one into a Python number")
        nodes = self._translate(name, op, args, {key: value for key, value in kwargs.items() if key != "out"})
        if nodes is NotImplemented:
            return self._decompose(op, args, kwargs)
        target = args[0] if in_place else kwargs.get("out")
        if target is not None and not self.varies(target):
            whole = target.as_strided([target.untyped_storage().nbytes() // target.element_size()], [1], 0)
            self.track(target, self.read(whole))
        result = op(*args, **kwargs)
        outputs = [output if target is not None else output.contiguous() for output in _tensors_in(result)]
        for output, node in zip(outputs, nodes if isinstance(nodes, tuple) else (nodes,), strict=False):
            if node is not None:
                source = args[1] if name == "copy" else args[0]
                if name in ("copy", "_to_copy") or (name in ("add", "sub") and output.dtype == torch.bool):
                    node = aten.cast(node, source.dtype if "copy" in name else torch.int64, output.dtype)
                node = graph.reshape(node, tuple(output.shape))
            if target is None or node is None:
                self.track(output, node)
            else:
                self._storages[output.untyped_storage()._cdata].write(output, node)
        return outputs[0] if isinstance(result, Tensor) else tuple(outputs) or None

    def _translate(self, name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        adds = rearranging.adds_at_indices(name, args)
        if adds or (name in rearranging.MOVES and "reduce" not in kwargs):
            moving = rearranging.MOVES.get(name, (0, 3))
            if self.varies([arg for position, arg in enumerate(args) if position not in moving]):
                return rearranging.dynamic_index(name, args, self.read)
            if adds:
                return rearranging.added_at_indices(name, args, kwargs, self.read)
            return rearranging.moved(name, op, args, kwargs, self.read)
        if name in aten.BITWISE and args[0].dtype == torch.bool:
            name = aten.BITWISE[name]
        if name not in aten.RULES:
            return NotImplemented

        def translated(value: Any) -> Any:
            return self.read(value) if isinstance(value, Tensor) else value

        return aten.RULES[name](*map(translated, args), **{key: translated(value) for key, value in kwargs.items()})

    def _decompose(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Rarer operations are rewritten by torch itself in terms of common ones."""
        from torch._decomp import decomposition_table

        if op.namespace == "aten" and op in decomposition_table:
            try:
                with self:
                    return decomposition_table[op](*args, **kwargs)
            except Unsupported:
                self.refusal = None
        raise Unsupported(f"the operation {op.overloadpacket.__name__} is not supported")


@cache
def _describe(op: Any) -> tuple[str, bool, bool, bool]:
    name = op.overloadpacket.__name__
    aliases = op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags
    if op.namespace != "aten" or op is torch.ops.aten.view.dtype:
        return f"{op.namespace}.{name}", False, False, False
    return name.removesuffix("_"), name.endswith("_"), aliases, torch.Tag.nondeterministic_seeded in op.tags


class _EscapeGuard(TorchFunctionMode):
    """Catches the ways of reading a tensor's values that bypass the dispatcher."""

    def __init__(self, tracer: _TracingMode) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ESCAPES and args:
            source = args[-1] if name == "new_tensor" else args[0]
            if self._tracer.varies(source) and not (isinstance(source, Tensor) and "tensor" in name):
                self._tracer.refusal = Unsupported(f"it copies a parameter's value out of torch with {name}()")
                raise self._tracer.refusal
        if name == "__getitem__" and self._tracer.varies(args[1]):
            # torch would turn a one-element index into a Python number.
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(index, Tensor) for index in indices):
                return torch.ops.aten.index(args[0], list(indices))
        return func(*args, **(kwargs or {}))


def trace(function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]) -> tuple[list[Node], list[Node]]:
    """The input nodes and the output nodes of `function`, run on tensors like `examples`."""
    tracer = _TracingMode()
    tensors = [example.detach().clone(memory_format=torch.contiguous_format) for example in examples]
    starts = np.cumsum([0, *(tensor.numel() for tensor in tensors)]).tolist()
    inputs = [graph.make("input", (), tuple(t.shape), start) for t, start in zip(tensors, starts, strict=False)]
    for tensor, node in zip(tensors, inputs, strict=True):
        tracer.track(tensor, node)
    try:
        with torch.no_grad(), _EscapeGuard(tracer), tracer:
            outputs = function(*tensors)
    finally:
        if tracer.refusal is not None:
            raise tracer.refusal
    return inputs, [tracer.read(output) for output in outputs]
