"""Short LLVM for what loops are made of: variables, arithmetic, ranges and indexing.

Numba passes all these through the stack, and leaves LLVM to tidy up. Writing that and removing it was most of a first
call. Each `_direct_` method returns None for a case that it does not know, which then goes Numba's way.
"""

import operator
from collections import defaultdict
from operator import add, eq, floordiv, ge, gt, le, lt, mod, mul, ne, sub, truediv
from typing import Any

from numba.core import cgutils, types
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.ir import Assign, Del
from numba.core.lowering import Lower

from dubio.native import indexing
from dubio.native.indexing import INDEX, Selection
from dubio.native.records import RecordBuilder, drop_unread_records

_ARITHMETIC = {add, sub, mul, truediv, floordiv, mod, lt, le, eq, ne, ge, gt}
_OPEN_SLICE = (0, 2**63 - 1)


class DirectLower(Lower):
    """Keeps in registers the variables that are assigned once, before any use, and own no memory."""

    def init(self) -> None:
        super().init()
        assigned, used = defaultdict(list), defaultdict(set)
        for label, block in self.blocks.items():
            for statement in block.body:
                if isinstance(statement, Assign):
                    assigned[statement.target.name].append(label)
                for variable in () if isinstance(statement, Del) else statement.list_vars():
                    used[variable.name].add(label)
        graph = compute_cfg_from_blocks(self.func_ir.blocks)
        dominators, self._loops = graph.dominators(), graph.loops()
        self._registers: dict[str, Any] = {
            name: None
            for name, (first, *again) in assigned.items()
            if not (again or self.generator_info or self._is_counted(name))
            and all(first <= label and first in dominators.get(label, ()) for label in used[name])
        }

    def setup_function(self, description: Any) -> None:
        super().setup_function(description)
        self.builder = RecordBuilder(self.entry_block)
        self.call_helper = self.call_conv.init_call_helper(self.builder)

    def post_lower(self) -> None:
        super().post_lower()
        drop_unread_records(self.builder.function)

    def pre_lower(self) -> None:
        """A loop that is copied into its callers is vectorised in each, at a cost that grows with the caller's size."""
        super().pre_lower()
        if self._loops and not (self.flags.forceinline or str(self.fndesc.modname).startswith("numba.")):
            self.function.attributes.add("noinline")

    def post_block(self, block: Any) -> None:
        """Unrolling loops of unknown length adds half again to the code, and pays only in short, inlined ones."""
        super().post_block(block)
        for header in () if self.flags.forceinline else block.terminator.get_targets():
            if header in self._loops and any(self.blocks[label] is block for label in self._loops[header].body):
                hint = self.module.add_metadata(["llvm.loop.unroll.runtime.disable"])
                loop = self.module.add_metadata([str(header), hint])
                loop.operands = (loop, hint)  # LLVM tells loops apart by a node that names itself
                self.builder.block.terminator.set_metadata("llvm.loop", loop)

    def _is_counted(self, name: str) -> bool:
        return self.context.enable_nrt and self.context.data_model_manager[self.typeof(name)].contains_nrt_meminfo()

    def _alloca_var(self, name: str, kind: Any) -> None:
        if name not in self._registers:
            super()._alloca_var(name, kind)

    def loadvar(self, name: str) -> Any:
        return self._registers[name] if name in self._registers else super().loadvar(name)

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        if name in self._registers:
            self._registers[name] = value
        else:
            super().storevar(value, name, argidx)

    def delvar(self, name: str) -> None:
        if self._is_counted(name):
            super().delvar(name)

    def _as(self, variable: Any, kind: Any) -> Any:
        return self.context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), kind)

    def _member(self, variable: Any, position: int) -> Any:
        return self.builder.extract_value(self.loadvar(variable.name), position)

    def _record(self, kind: Any, members: list[Any]) -> Any:
        return self.builder.record(self.context.get_value_type(kind), members)

    def _has_axes(self, variable: Any) -> bool:
        return type(kind := self.typeof(variable.name)) is types.Array and kind.ndim > 0

    def lower_expr(self, kind: Any, expression: Any) -> Any:
        direct, signature = getattr(self, f"_direct_{expression.op}", None), self.fndesc.calltypes.get(expression)
        needs_cast = signature is not None and signature.return_type != kind
        if direct is None or needs_cast or (value := direct(kind, expression)) is None:
            return super().lower_expr(kind, expression)
        self.incref(kind, value)
        return value

    def _direct_call(self, kind: Any, call: Any) -> Any:
        function = None if call.kws or call.vararg else getattr(self.typeof(call.func.name), "typing_key", None)
        if function is len and self._has_axes(call.args[0]):
            return self.builder.extract_value(self._member(call.args[0], indexing.SHAPE), 0)
        if function is range and kind == types.range_state64_type:
            bounds = [INDEX(0)] * (len(call.args) == 1) + [self._as(bound, types.int64) for bound in call.args]
            return self._record(kind, [*bounds, INDEX(1)][:3])
        if function is slice and len(call.args) == 2:
            given = [types.unliteral(self.typeof(bound.name)) for bound in call.args]
            if set(given) <= {types.none, types.int64}:
                ends = zip(call.args, given, map(INDEX, _OPEN_SLICE), strict=True)
                bounds = [default if one == types.none else self._as(bound, one) for bound, one, default in ends]
                return self._record(kind, [*bounds, INDEX(1)])
        return None

    def _direct_getattr(self, kind: Any, read: Any) -> Any:
        is_shape = read.attr == "shape" and self._has_axes(read.value) and isinstance(kind, types.UniTuple)
        return self._member(read.value, indexing.SHAPE) if is_shape and kind.dtype == types.int64 else None

    def _direct_binop(self, kind: Any, operation: Any) -> Any:
        """Between numbers. Numba would find the operation's types again, and once more for each constant."""
        signature, left, right = self.fndesc.calltypes[operation], operation.lhs, operation.rhs
        function = operation.immutable_fn if operation.op == "inplace_binop" else operation.fn
        if not all(isinstance(operand, types.Integer | types.Float) for operand in signature.args):
            return None
        if function in _ARITHMETIC:
            operands = list(map(self._as, (left, right), signature.args))
            return self.context.get_function(function, signature)(self.builder, operands)
        if function is operator.pow and isinstance(kind, types.Float) and self.typeof(right.name) == types.literal(2):
            return self.builder.fmul(*[self._as(left, kind)] * 2)
        return None

    _direct_inplace_binop = _direct_binop

    def _direct_getiter(self, kind: Any, start: Any) -> Any:
        """Of a range whose step is known. The fields keep their meaning, so Numba's code can advance it too."""
        if self.typeof(start.value.name) != types.range_state64_type:
            return None
        builder, (first, stop, step) = self.builder, (self._member(start.value, field) for field in range(3))
        if not (stride := indexing.constant(step)):
            return None
        count = builder.sub(stop, first) if stride > 0 else builder.sub(first, stop)
        if abs(stride) > 1:
            count = builder.sdiv(builder.add(count, INDEX(abs(stride) - 1)), INDEX(abs(stride)))
        place, left = (cgutils.alloca_once_value(builder, n) for n in (first, indexing.at_least_zero(builder, count)))
        if stride > 0 and indexing.is_natural(first):
            indexing.mark_natural(place)
        return self._record(kind, [place, stop, step, left])

    def _direct_iternext(self, kind: Any, advance: Any) -> Any:
        if self.typeof(advance.value.name) != types.range_iter64_type:
            return None
        builder, (place, step, left) = self.builder, (self._member(advance.value, field) for field in (0, 2, 3))
        value, count = builder.load(place), builder.load(left)
        builder.store(builder.add(value, step, flags=["nsw"]), place)
        builder.store(builder.sub(count, INDEX(1), flags=["nsw"]), left)
        if indexing.is_natural(place):
            indexing.mark_natural(value)
        return self._record(kind, [value, builder.icmp_signed(">", count, INDEX(0))])

    def _direct_pair_first(self, _: Any, read: Any) -> Any:
        return self._member(read.value, 0)

    def _direct_pair_second(self, _: Any, read: Any) -> Any:
        return self._member(read.value, 1)

    def _select(self, array: Any, index: Any) -> Selection | None:
        kind, by = self.typeof(array.name), index and self.typeof(index.name)
        if self.context.enable_boundscheck or not indexing.is_simple(kind, by):
            return None
        is_tuple = isinstance(by, types.BaseTuple)
        indices = [self._member(index, axis) for axis in range(len(by))] if is_tuple else [self.loadvar(index.name)]
        return Selection(self.context, self.builder, kind, self.loadvar(array.name), indices)

    def _direct_getitem(self, kind: Any, read: Any) -> Any:
        chosen = self._select(read.value, read.index if read.op == "getitem" else read.index_var)
        return chosen and chosen.read(kind)

    _direct_static_getitem = _direct_getitem

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if not (chosen := self._select(array, index)) or not chosen.is_element:
            return super().lower_setitem(array, index, value, signature)
        given, element = signature.args[2], self.typeof(array.name).dtype
        item = self.context.cast(self.builder, self._as(value, given), given, element)
        return self.context.pack_value(self.builder, element, item, chosen.pointer)
