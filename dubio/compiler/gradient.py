"""Reverse-mode automatic differentiation of a graph, by a vector-Jacobian product (VJP) for each primitive."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.graph import Node, Unsupported, pointwise
from dubio.compiler.strides import row_major

_ZERO_GRADIENT = {"lt", "le", "eq", "floor", "stop_gradient"}
_ERF_SCALE = 2 / math.sqrt(math.pi)

# For each operation, each argument's cotangent, from the incoming one g, the result y and the arguments.
_VJP_RULES: dict[str, tuple[Callable[..., Node] | None, ...]] = {
    "add": (lambda g, *_: g, lambda g, *_: g),
    "sub": (lambda g, *_: g, lambda g, *_: -g),
    "mul": (lambda g, y, a, b: _times(g, b), lambda g, y, a, b: _times(g, a)),
    "neg": (lambda g, *_: -g,),
    "copy": (lambda g, *_: g,),
    "square": (lambda g, y, x: _times(g * 2, x),),
    "reciprocal": (lambda g, y, x: -g * y * y,),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "abs": (lambda g, y, x: g * f.sign(x),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sin": (lambda g, y, x: g * pointwise("cos", x),),
    "cos": (lambda g, y, x: -g * pointwise("sin", x),),
    "atan": (lambda g, y, x: g / (x * x + 1),),
    "erf": (lambda g, y, x: g * _ERF_SCALE * f.exp(-(x * x)),),
    "erfc": (lambda g, y, x: g * -_ERF_SCALE * f.exp(-(x * x)),),
    "lgamma": (lambda g, y, x: g * pointwise("digamma", x),),
    "softplus": (lambda g, y, x, decay: g * pointwise("sigmoid", x, decay), None),
    "sigmoid": (lambda g, y, x, decay: g * decay * f.square(1 / (decay + 1)), None),
    "where": (None, lambda g, y, c, a, b: f.where(c, g, 0), lambda g, y, c, a, b: f.where(c, 0, g)),
    "pow": (
        lambda g, y, a, b: f.where(f.equal(b, 0), 0, g * b * f.power(a, b - 1)),
        lambda g, y, a, b: f.where(f.equal(a, 0), 0, g * y * f.log(a)),
    ),
}


def _times(g: Node, x: Node) -> Node:
    """`g * x`, with a scalar factor of `g` kept outermost, where a later sum can lift it out of the loop."""
    axes = range(len(g.shape))
    if g.op == "mul" and g.size > 1:
        for scalar, rest in (g.args, g.args[::-1]):
            if graph.uniform_along(scalar, axes):
                return scalar * (rest * x)
    return g * x


def gradient(output: Node, source: Node) -> Node:
    """The gradient of the scalar `output` with respect to the input `source`."""
    order = graph.topological_order([output])
    varies = {source}
    for node in order:
        if node.op not in _ZERO_GRADIENT and any(arg in varies for arg in node.args):
            varies.add(node)
    incoming: dict[Node, list[Node]] = defaultdict(list, {output: [graph.constant(np.ones(output.shape))]})
    for node in reversed(order):
        if node is not source and node in varies and node in incoming:
            for arg, cotangent in _vjp(node, _sum_cotangents(incoming.pop(node), node), varies):
                incoming[arg].append(cotangent)
    return _sum_cotangents(incoming[source], source)


def _sum_cotangents(cotangents: list[Node], node: Node) -> Node:
    """Cotangents come as whole arrays, or as terms that touch only some positions."""
    terms = [cotangent for cotangent in cotangents if cotangent.op in ("put", "put_at")]
    whole = [cotangent for cotangent in cotangents if cotangent.op not in ("put", "put_at")]
    if node.size == 1:
        whole += [graph.accumulate([term], node.shape) for term in terms]
        terms = []
    return reduce(Node.__add__, whole, graph.accumulate(terms, node.shape))


def _vjp(node: Node, g: Node, varies: set[Node]) -> Iterator[tuple[Node, Node]]:
    if node.op in _VJP_RULES:
        for arg, rule in zip(node.args, _VJP_RULES[node.op], strict=True):
            if rule is not None and arg in varies:
                yield arg, rule(g, node, *node.args)
    elif node.op == "view":
        base, strides, offset = graph.access(node)
        g = f.reduce_sum(g, [axis for axis, stride in enumerate(strides) if stride == 0])
        is_reshape = g.size == base.size and strides == row_major(g.shape)
        yield base, graph.reshape(g, base.shape) if is_reshape else graph.put(g, strides, offset)
    elif node.op == "gather":
        yield node.args[0], graph.put_at(g, node.args[1])
    elif node.op == "accumulate":
        for term in node.args:
            if term.args[0] in varies:
                yield term.args[0], _term_vjp(node, term, g)
    elif node.op == "routine":
        yield from ((arg, cotangent) for arg, cotangent in _routine_vjp(node, g) if arg in varies)
    else:
        raise Unsupported(f"the derivative of {node.op} is not implemented")


def _term_vjp(node: Node, term: Node, g: Node) -> Node:
    def read_back(array: Node) -> Node:
        return graph.view(array, term.shape, *term.detail) if term.op == "put" else graph.gather(array, term.args[1])

    if node.detail == "add":
        return read_back(g)
    is_peak = f.equal(term.args[0], read_back(node))
    return is_peak * read_back(g / graph.accumulate([graph.put(is_peak, *term.detail)], node.shape))


def _routine_vjp(node: Node, g: Node) -> Iterator[tuple[Node, Node]]:
    name, sizes = node.detail
    a, b = node.args[0], node.args[-1]
    if name == "cumsum":
        axis = sizes[-1]
        yield a, f.flip(f.cumsum(f.flip(g, [axis]), axis), [axis])
    elif name == "matmul":
        yield a, f.matmul(g, f.transpose(b))
        yield b, f.matmul(f.transpose(a), g)
    elif name == "invert":
        inverse = f.transpose(f.unpacked(node, sizes[1])[0])
        inverse_bar, log_det_bar, _ = f.unpacked(g, sizes[1])
        yield a, inverse * log_det_bar - f.matmul(inverse, f.matmul(inverse_bar, inverse))
    elif name.endswith("solve"):
        transposed = bool(sizes[-1])
        back = f.solve_triangular(a, g, transposed=not transposed)
        left, right = (node, back) if transposed else (back, node)
        yield a, -f.lower_triangle(f.matmul(left, f.transpose(right)))
        yield b, back
    elif name.endswith("cholesky"):
        # Murray (2016): L^-T P L^-1, symmetrised, with P the lower triangle of L^T g and its diagonal halved.
        size = node.shape[-1]
        inner = f.matmul(f.transpose(node), f.lower_triangle(g)) * graph.constant(np.tri(size) - np.eye(size) / 2)
        half = f.solve_triangular(node, inner, transposed=True)
        full = f.solve_triangular(node, f.transpose(half), transposed=True)
        yield a, (full + f.transpose(full)) * 0.5
    else:
        raise Unsupported(f"the derivative of {name} is not implemented")
