"""A small writer of LLVM assembly, for values that are one float64 or a vector of them."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count


def typed(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


@dataclass(frozen=True)
class Value:
    """A register or a literal. Arithmetic on it writes instructions."""

    code: "Assembly"
    name: str
    width: int
    element: str = "double"

    @property
    def type(self) -> str:
        return typed(self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: "Value | float") -> "Value":
        return other if isinstance(other, Value) else self.code.literal(other, self.width, self.element)

    def binary(self, instruction: str, other: "Value | float") -> "Value":
        element = "i1" if "cmp" in instruction else self.element
        return self.code.value(f"{instruction} {self}, {self.like(other).name}", self.width, element)

    def convert(self, instruction: str, element: str) -> "Value":
        return self.code.value(f"{instruction} {self} to {typed(element, self.width)}", self.width, element)

    def select(self, if_true: "Value | float", if_false: "Value | float") -> "Value":
        """This truth value's choice between two others."""
        kind = next((v for v in (if_true, if_false) if isinstance(v, Value)), Value(self.code, "", self.width))
        return self.code.value(f"select {self}, {kind.like(if_true)}, {kind.like(if_false)}", self.width, kind.element)

    def lanes(self) -> list["Value"]:
        if self.width == 1:
            return [self]
        return [self.code.value(f"extractelement {self}, i32 {lane}", 1, self.element) for lane in range(self.width)]

    def spread(self, width: int) -> "Value":
        """This scalar in every lane."""
        return self.code.vector([self] * width)

    # Fusing a product into a sum is the only liberty taken, so infinities and NaNs keep their meaning.
    def __add__(self, other: "Value | float") -> "Value":
        return self.binary(f"fadd {self.code.contract}" if self.element == "double" else "add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.binary(f"fsub {self.code.contract}" if self.element == "double" else "sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.binary(f"fmul {self.code.contract}" if self.element == "double" else "mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.binary("fdiv", other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self.binary("fcmp olt", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self.binary("fcmp ogt", other)


class Assembly:
    """A module, and the function of it that is being written."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.contract = (
            "contract"  # the flag that lets a product fuse into a sum; empty while rounding must be as written
        )
        self._functions: list[str] = []
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._numbers = count()

    def text(self) -> str:
        return "\n".join([*self.declarations, *self._functions])

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    @contextmanager
    def function(self, signature: str) -> Iterator[None]:
        around, self._variables, self._lines = (self._variables, self._lines), [], []
        yield
        self._functions += [f"define void {signature} nounwind {{", "entry:", *self._variables, *self._lines]
        self._functions += ["ret void", "}"]
        self._variables, self._lines = around

    def line(self, text: str) -> None:
        self._lines.append(text)

    def value(self, instruction: str, width: int = 1, element: str = "double") -> Value:
        name = f"%v{next(self._numbers)}"
        self.line(f"{name} = {instruction}")
        return Value(self, name, width, element)

    def literal(self, number: float, width: int = 1, element: str = "double") -> Value:
        text = f"0x{struct.pack('>d', number).hex().upper()}" if element == "double" else str(int(number))
        return Value(self, text if width == 1 else f"splat ({element} {text})", width, element)

    def vector(self, lanes: Sequence[Value]) -> Value:
        width, element = len(lanes), lanes[0].element
        if width == 1:
            return lanes[0]
        result = Value(self, "poison", width, element)
        uniform = all(lane is lanes[0] for lane in lanes)
        for position, lane in enumerate(lanes[:1] if uniform else lanes):
            result = self.value(f"insertelement {result}, {lane}, i32 {position}", width, element)
        if uniform:
            mask = f"<{width} x i32> zeroinitializer"
            result = self.value(f"shufflevector {result}, {result.type} poison, {mask}", width, element)
        return result

    def variable(self, initial: Value) -> Value:
        """A pointer to a local variable, which the optimiser turns into a register."""
        pointer = Value(self, f"%v{next(self._numbers)}", 1, "ptr")
        self._variables.append(f"{pointer.name} = alloca {initial.type}")
        self.store(initial, pointer)
        return pointer

    def array(self, size: int) -> Value:
        """A pointer to a local array, which the optimiser may turn into registers."""
        pointer = Value(self, f"%v{next(self._numbers)}", 1, "ptr")
        self._variables.append(f"{pointer.name} = alloca [{size} x double], align 64")
        return pointer

    def copy(self, source: Value, target: Value, size: int) -> None:
        self.procedure(
            "llvm.memcpy.p0.p0.i64", target, source, self.literal(8 * size, 1, "i64"), self.literal(0, 1, "i1")
        )

    def zero(self, target: Value, size: Value) -> None:
        self.procedure("llvm.memset.p0.i64", target, self.literal(0, 1, "i8"), size * 8, self.literal(0, 1, "i1"))

    def offset(self, pointer: Value, elements: Value | int) -> Value:
        if isinstance(elements, int) and not elements:
            return pointer
        index = elements if isinstance(elements, Value) else f"i64 {elements}"
        return self.value(f"getelementptr inbounds double, {pointer}, {index}", 1, "ptr")

    def load(self, pointer: Value, width: int = 1, element: str = "double") -> Value:
        return self.value(f"load {typed(element, width)}, {pointer}, align 8", width, element)

    def store(self, value: Value, pointer: Value) -> None:
        self.line(f"store {value}, {pointer}, align 8")

    def call(self, name: str, *args: Value) -> Value:
        """A function without side effects, whose result has the type of its last argument."""
        result = args[-1]
        self.declarations[f"declare {result.type} @{name}({', '.join(a.type for a in args)}) nounwind readnone"] = None
        return self.value(f"call {result.type} @{name}({', '.join(map(str, args))})", result.width, result.element)

    def intrinsic(self, name: str, x: Value) -> Value:
        return self.call(f"llvm.{name}.{'f64' if x.width == 1 else f'v{x.width}f64'}", x)

    def procedure(self, name: str, *args: Value) -> None:
        self.declarations[f"declare void @{name}({', '.join(arg.type for arg in args)}) nounwind"] = None
        self.line(f"call void @{name}({', '.join(map(str, args))})")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = self.name("when")
        self.line(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.line(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def loop(self, stop: Value | int, step: int = 1, start: Value | None = None) -> Iterator[Value]:
        """Runs the body at least once, for `start` or 0, and on by `step` while below `stop`."""
        counter, label = self.variable(start or self.literal(0, 1, "i64")), self.name("loop")
        self.line(f"br label %{label}\n{label}:")
        index = self.load(counter, 1, "i64")
        yield index
        following = index.binary("add nuw nsw", step)
        self.store(following, counter)
        self.line(f"br {following.binary('icmp slt', stop)}, label %{label}, label %{label}.end\n{label}.end:")

    @contextmanager
    def repeat(self, enter: Value | None = None) -> Iterator[Callable[[Value], None]]:
        """Runs the body, if `enter` holds, and again for as long as the truth value that it ends by passing on."""
        label = self.name("repeat")
        self.line(f"br {enter or 'i1 true'}, label %{label}, label %{label}.end\n{label}:")
        yield lambda again: self.line(f"br {again}, label %{label}, label %{label}.end\n{label}.end:")

    def unless_any(self, usual: Value, exceptional: Value, rare: Callable[[], Value]) -> Value:
        """`usual`, except in the `exceptional` lanes. `rare` is computed only if there is such a lane."""
        result, flags = self.variable(usual), exceptional
        if usual.width > 1:
            flags = self.value(f"bitcast {exceptional} to i{usual.width}", 1, f"i{usual.width}").binary("icmp ne", 0)
        with self.when(flags):
            self.store(exceptional.select(rare(), usual), result)
        return self.load(result, usual.width)
