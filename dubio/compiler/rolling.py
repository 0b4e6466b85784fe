"""From a record of calls to a graph. Calls that repeat, as those of a Python loop do, are rolled up into a loop.

Repeats are found in the calls' signatures alone. Then each argument must follow one pattern in every iteration: it
comes from the same call of this or an earlier iteration, or from before the loop.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dubio.compiler import graph
from dubio.compiler.graph import Node, Unsupported
from dubio.compiler.loops import Carry, Iterations
from dubio.compiler.record import Argument, Read, Record, stack

MIN_ITERATIONS, MIN_CALLS = 8, 200  # a shorter loop is quicker unrolled
_MAX_LAG = 64
_MULTIPLES = (1, 2, 3, 4)  # iterations that look alike may still take turns in what they read


class Repeat(NamedTuple):
    start: int
    period: int
    length: int  # in iterations

    @property
    def stop(self) -> int:
        return self.start + self.period * self.length

    def is_long(self) -> bool:
        return self.length >= MIN_ITERATIONS and self.length * self.period >= MIN_CALLS


def _periods(signatures: np.ndarray) -> list[int]:
    """The common distances between equal substrings, of each length in turn, by prefix doubling."""
    ranks, width, found = signatures, 1, set()
    while width * MIN_ITERATIONS <= 2 * len(signatures):
        order = np.argsort(ranks, kind="stable")
        distances = np.diff(order)[np.diff(ranks[order]) == 0]
        distances, counts = np.unique(distances, return_counts=True)
        found.update(distances[(counts >= MIN_ITERATIONS - 2) & (distances <= 2 * width)].tolist())
        ranks = np.unique(ranks[:-width] * (ranks.max() + 1) + ranks[width:], return_inverse=True)[1]
        width *= 2
    return sorted(found)


def _tandem_repeats(signatures: np.ndarray) -> Iterator[Repeat]:
    for period in _periods(signatures):
        edges = np.diff(np.r_[0, signatures[:-period] == signatures[period:], 0].astype(np.int8))
        starts, stops = np.flatnonzero(edges > 0), np.flatnonzero(edges < 0)
        for at in np.flatnonzero(stops - starts >= (MIN_ITERATIONS - 1) * period):
            yield Repeat(int(starts[at]), period, int(stops[at] - starts[at]) // period + 1)


def _regular_part(record: Record, repeat: Repeat) -> Repeat:
    """The iterations around the middle one in which every argument follows that one's pattern."""
    start, period, count = repeat
    middle, regular, outside = count // 2, np.ones(count, bool), np.full(count, -1)
    for call in range(start, start + period):
        for column in zip(*(record.calls[call + period * t].arguments for t in range(count)), strict=True):
            if isinstance(column[0], Read):
                producers, offsets = np.array([(read.call, read.offset) for read in column]).T
                relative = producers - period * np.arange(count)
                if relative[middle] == relative[middle + 1] >= start - period * min(_MAX_LAG, middle):
                    regular &= (relative == relative[middle]) & (offsets == offsets[middle])
                else:
                    outside = np.maximum(outside, producers)
    # What is not carried must be complete before the first iteration.
    regular &= outside <= outside[middle].clip(start - 1)
    regular[: max(0, (outside[middle] - start) // period + 1)] = False
    first = 1 + max(np.flatnonzero(~regular[: middle + 1]), default=-1)
    last = middle + min(np.flatnonzero(~regular[middle:]), default=count - middle)
    return Repeat(start + period * int(first), period, int(last - first))


def find_loops(record: Record) -> list[Repeat]:
    """Of two nested loops, the one with more iterations is rolled."""
    signatures, loops = np.array(record.signatures, np.int64), []
    free = np.ones(len(signatures) + 1, bool)
    free[-1] = False
    for found in sorted(_tandem_repeats(signatures), key=lambda repeat: -repeat.length):
        start = found.start + int(free[found.start : found.stop].argmax())
        length = min(found.stop - start, int(free[start:].argmin()))
        for period in (found.period * multiple for multiple in _MULTIPLES):
            whole = Repeat(start, period, length // period)
            if whole.is_long() and (loop := _regular_part(record, whole)).is_long():
                loops.append(loop)
                free[loop.start : loop.stop] = False
                break
    return sorted(loops)


def _live(record: Record, loops: Sequence[Repeat], wanted: Sequence[Argument]) -> np.ndarray:
    """Which calls the wanted results need. A call in a loop is made in all its iterations or in none."""
    copies = {
        number: range(first, loop.stop, loop.period)
        for loop in loops
        for first in range(loop.start, loop.start + loop.period)
        for number in range(first, loop.stop, loop.period)
    }
    live, pending = np.zeros(len(record.calls), bool), list(wanted)
    while pending:
        if isinstance(read := pending.pop(), Read) and not live[read.call]:
            for number in copies.get(read.call, [read.call]):
                live[number] = True
                pending += record.calls[number].arguments
    return live


class GraphBuilder:
    """Makes a record's calls on nodes. A result that cannot be compiled is refused only if it is needed."""

    def __init__(self, record: Record, wanted: Sequence[Argument]) -> None:
        self._calls = record.calls
        self._results: dict[int, Sequence[Any]] = {}
        self._rolled: dict[int, tuple[Iterations, int, Sequence[Any]]] = {}
        loops, done = find_loops(record), 0
        self._live = _live(record, loops, wanted)
        for loop in (*loops, Repeat(len(record.calls), 0, 0)):
            for number in (done + np.flatnonzero(self._live[done : loop.start])).tolist():
                build, arguments = self._calls[number]
                self._results[number] = build(*map(self.node, arguments))
            if loop.length:
                self._roll(loop)
            done = loop.stop

    def node(self, argument: Argument) -> Node:
        if isinstance(argument, Node):
            return argument
        if argument.call in self._results:
            return _viewed(self._results[argument.call], argument)
        iterations, time, results = self._rolled[argument.call]
        each = _result(results, argument)
        return graph.view(
            iterations.stacked(each), argument.shape, argument.strides, argument.offset + time * each.size
        )

    def _roll(self, loop: Repeat) -> None:
        start, period, count = loop
        results: dict[int, Sequence[Any]] = {}
        sequences: dict[Node, Node] = {}
        delays: dict[Read, dict[int, tuple[Node, Node]]] = {}  # by what is read, each lag's variable and first value

        def argument_node(column: Sequence[Any]) -> Node:
            first, last = column[0], column[-1]
            if isinstance(last, Read) and last.call >= start:
                lag, source = divmod(first.call - start, period)
                if lag == 0:
                    return _viewed(results[first.call], first)
                chain = delays.setdefault(first._replace(call=start + source), {})
                for back in range(len(chain) + 1, 1 - lag):
                    chain[back] = graph.variable(first.shape), self.node(column[-lag - back])
                return chain[-lag][0]
            if all(argument == first for argument in column):
                return self.node(first)
            values = stack([self.node(argument) for argument in column])
            sequences[variable := graph.variable(first.shape, stepwise=values.stepwise)] = values
            return variable

        for number in range(start, start + period):
            if self._live[number]:
                columns = zip(*(call.arguments for call in self._calls[number : loop.stop : period]), strict=True)
                results[number] = self._calls[number].build(*map(argument_node, columns))
        carries = []
        for read, chain in delays.items():
            following = _viewed(results[read.call], read)
            for variable, initial in chain.values():
                carries.append(Carry(variable, initial, following))
                following = variable
        iterations = Iterations(count, sequences)
        iterations.recur(carries)
        for number, own in results.items():
            self._rolled |= {number + period * time: (iterations, time, own) for time in range(count)}


def _result(results: Sequence[Any], read: Read) -> Node:
    if read.result >= len(results) or results[read.result] is None:
        raise Unsupported("it uses a by-product of an operation, such as the pivots of a factorisation")
    return results[read.result]


def _viewed(results: Sequence[Any], read: Read) -> Node:
    return graph.view(_result(results, read), read.shape, read.strides, read.offset)
