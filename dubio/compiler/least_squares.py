"""Shrinks a long sum of squares to a short one, where the terms are affine in a few values.

If `r = A z + c` has N rows and `z` has P entries, then `|r|^2 = |R (z, 1)|^2` for the triangular factor of `[A c]`.
So a Gaussian likelihood with a linear mean costs P^2 a gradient, not N P. QR keeps the accuracy that forming
`A^T A` would lose.
"""

import numpy as np

from dubio.compiler import graph
from dubio.compiler.graph import Node

_MIN_ROWS = 24
_MAX_ENTRIES = 5e7  # of the dense matrix that is factorised
_HUGE = 2.0**200  # a probe this large makes the constant term vanish in rounding, so no subtraction is needed


def compress_squares(terms: Node) -> Node | None:
    """A short vector with the same sum as `terms`, if those are squares of an affine function, perhaps weighted."""
    weights: np.ndarray | None = np.ones(1)
    if terms.op == "mul":
        fixed, terms = terms.args if graph.known(terms.args[0]) is not None else terms.args[::-1]
        weights = graph.known(fixed)
    sign = 1.0
    if terms.op == "neg":
        sign, terms = -1.0, terms.args[0]
    if terms.op != "square" or terms.size < _MIN_ROWS or weights is None or not (weights >= 0).all():
        return None
    residual = terms.args[0]
    order = graph.topological_order([residual], lambda node: _is_affine(node, residual.size))
    unknowns = [node for node in order if node.op != "constant" and not _is_affine(node, residual.size)]
    width = sum(node.size for node in unknowns) + 1
    loop_work = sum(node.size for node in order if node.op not in ("view", "constant", "put", "accumulate"))
    if not unknowns or width > terms.size / 2 or width**2 > loop_work or width * terms.size > _MAX_ENTRIES:
        return None
    columns = [_evaluate(residual, unknowns, probe) / _HUGE for probe in _HUGE * np.eye(width - 1)]
    offset = _evaluate(residual, unknowns, np.zeros(width - 1))
    matrix = np.stack([*columns, offset], 1)
    matrix[:, :-1][matrix[:, :-1] == (offset / _HUGE)[:, None]] = 0
    matrix *= np.sqrt(weights).reshape(-1, 1)
    if not np.isfinite(matrix).all():
        return None
    factor = np.asarray(np.linalg.qr(matrix, mode="r"))
    short, start = graph.constant(factor[:, -1]), 0
    for node in unknowns:
        products = graph.constant(factor[:, start : start + node.size]) * graph.reshape(node, (node.size,))
        short = short + graph.accumulate([graph.put(products, [1, 0])], (width,))
        start += node.size
    return graph.pointwise("square", short) * sign


def _is_affine(node: Node, rows: int) -> bool:
    """Whether `node` is as long as the data, and is affine in its arguments."""
    if node.op == "view":
        return node.size >= rows
    fixed = [graph.known(arg) is not None for arg in node.args]
    if node.op in ("put", "put_at"):
        return all(fixed[1:])
    affine = (
        node.op in ("add", "sub", "neg", "copy")
        or (node.op == "mul" and any(fixed))
        or (node.op == "gather" and fixed[1])
        or (node.op == "where" and fixed[0])
        or (node.op == "accumulate" and node.detail == "add" and all(_is_affine(term, rows) for term in node.args))
    )
    return affine and node.size >= rows


def _evaluate(residual: Node, unknowns: list[Node], values: np.ndarray) -> np.ndarray:
    """The residual, flat, with `values` standing in for the unknowns."""
    pieces = np.split(values, np.cumsum([node.size for node in unknowns])[:-1])
    given = {node: piece.reshape(node.shape) for node, piece in zip(unknowns, pieces, strict=True)}
    return graph.evaluate(residual, given).reshape(-1)
