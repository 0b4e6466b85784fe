"""One call of an ATen operation, split into its operands and the rule that will be applied to their nodes."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubio.compiler import aten, graph
from dubio.compiler.graph import Node

# On truth values these are the logical operations; on integers they are not supported.
_BITWISE = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")}
# A Python number is an operand of these, and not part of the rule, because a loop may take it from its data.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne"}
_OVERWRITES = {"copy", "fill", "zero"}  # what their first argument held does not matter


class _Operand(NamedTuple):
    position: int


class BoundRule(NamedTuple):
    name: str
    args: tuple[Any, ...]  # hashable, with an `_Operand` in place of each tensor
    kwargs: tuple[tuple[str, Any], ...]
    operands: list[Any]
    source: torch.dtype | None  # of what is cast

    def giving(self, outputs: Sequence[Tensor]) -> tuple[Hashable, Callable[..., list[Node | None]]]:
        """The key and the builder of the call that had these results."""
        key = (self.name, self.args, self.kwargs, self.source, tuple((tuple(o.shape), o.dtype) for o in outputs))
        return key, partial(_build, *key)


def rule_for(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> BoundRule | None:
    name = _BITWISE[name] if name in _BITWISE and args[0].dtype == torch.bool else name
    if name not in aten.RULES:
        return None
    operands: list[Any] = []
    is_narrow = name in _ARITHMETIC and torch.result_type(*args[:2]) == torch.float32

    def frozen(value: Any, is_operand: bool = False) -> Any:
        if isinstance(value, Tensor) or is_operand:
            operands.append(
                float(torch.tensor(value, dtype=torch.float32))
                if is_narrow and not isinstance(value, Tensor)
                else value
            )
            return _Operand(len(operands) - 1)
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

    if name in _OVERWRITES:
        args = [torch.zeros(()).expand(args[0].shape), *args[1:]]
    casts = {"copy": 1, "_to_copy": 0}
    return BoundRule(
        name,
        tuple(
            frozen(arg, position < 2 and (name in _ARITHMETIC or name == "fill")) for position, arg in enumerate(args)
        ),
        tuple((key, frozen(value)) for key, value in kwargs.items()),
        operands,
        args[casts[name]].dtype if name in casts else torch.int64 if name in ("add", "sub") else None,
    )


def _build(
    name: str, args: Any, kwargs: Any, source: torch.dtype | None, outputs: Any, *nodes: Node
) -> list[Node | None]:
    def filled(value: Any) -> Any:
        if isinstance(value, _Operand):
            return nodes[value.position]
        return list(map(filled, value)) if isinstance(value, tuple) else value

    results = aten.RULES[name](*map(filled, args), **{key: filled(value) for key, value in kwargs})
    finished = []
    for node, (shape, dtype) in zip(results if isinstance(results, tuple) else (results,), outputs, strict=False):
        if node is not None:
            node = graph.reshape(node if source is None else aten.cast(node, source, dtype), shape)
            node = graph.pointwise("float32", node) if dtype == torch.float32 else node
        finished.append(node)
    return finished
