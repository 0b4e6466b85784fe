"""A graph as text, for reading what a program was compiled to."""

from collections.abc import Collection, Iterator, Sequence
from itertools import count

from dubio.compiler import graph
from dubio.compiler.graph import Node


def to_text(outputs: Sequence[Node]) -> str:
    """One line for each node, such as `%3 = add(%1, %2) [5]`. A scan's body is indented under it."""
    numbers, names = count(), dict[Node, str]()

    def lines(roots: Sequence[Node], given: Collection[Node], indent: str) -> Iterator[str]:
        for node in graph.topological_order(roots, lambda node: node not in given):
            if node in given:
                continue
            names[node] = f"%{next(numbers)}"
            arguments = [names[arg] for arg in node.args] + _detail(node)
            yield f"{indent}{names[node]} = {node.op}({', '.join(arguments)}) {list(node.shape)}"
            if node.op == "scan":
                step = node.detail
                names.update(
                    {leaf: f"{names[array]}[t]" for leaf, array in zip(step.sequences, node.args[1:], strict=False)}
                )
                yield from lines([step.state], {*step.sequences, *step.invariants}, indent + "    ")

    return "\n".join(lines(outputs, (), ""))


def _detail(node: Node) -> list[str]:
    if node.op == "constant":
        return [f"{node.detail.item():.6g}"] if node.size == 1 else []
    if node.op == "scan":
        return ["reverse"] * node.detail.reverse
    return [str(node.detail)] if isinstance(node.detail, tuple | str | int) else []
