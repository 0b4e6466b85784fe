"""Random Fourier features (Rahimi and Recht, 2007) for any sum of products of stationary and linear kernels.

Unlike there, the frequencies are stratified, and the spectrum's tail is importance sampled.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from dubio.core.randomness import normal
from dubio.core.records import Record
from dubio.inference.gp.kernels.prior_process import PriorProcess
from dubio.models.kernels.expression import MATERN, KernelNode, Op

_MAX_TERMS = 40
_FREQUENCIES = 512
_DRAWS_PER_BASIS = 64  # further draws get fresh frequencies, so that the error of one basis averages out
_MAX_FREQUENCY = 1e5  # radians in a lengthscale; far beyond it, phases would be rounding alone
_NU: dict[int, float] = {op: nu for nu, op in MATERN.items()}

Paths = Callable[[Tensor], Tensor]  # [S or 1, N, D] -> [S, N]
Terms = dict[tuple[int, ...], float]  # the coefficient of each product of leaves


def _product(a: Terms, b: Terms) -> Terms:
    result: Terms = defaultdict(float)
    for leaves, coefficient in a.items():
        for others, factor in b.items():
            result[tuple(sorted(leaves + others))] += coefficient * factor
    return result


def _sum(a: Terms, b: Terms) -> Terms:
    return {leaves: a.get(leaves, 0.0) + b.get(leaves, 0.0) for leaves in a | b}


def sum_of_products(process: PriorProcess) -> Terms | None:
    """The kernel as a short sum of products of leaves, if it can be written so."""
    if process.expression is None or not process.expression.is_native:
        return None
    results: list[Terms] = []
    for position, node in enumerate(nodes := process.expression.nodes):
        parts, own = [results[child] for child in node.children], float(process.values[node.own].exp())
        if node.op in (Op.SUM, Op.PRODUCT):
            terms = (_sum if node.op == Op.SUM else _product)(*parts)
        elif node.op in (Op.SCALE, Op.CONSTANT):
            terms = _product({(): own}, parts[0]) if parts else {(): own}
        elif node.op == Op.EXP:
            if any(nodes[leaf].op == Op.DOT for leaves in parts[0] for leaf in leaves):
                return None
            power: Terms = {(): 1.0}
            terms, degree = power, 0
            while sum(power.values()) > 1e-7 * sum(terms.values()) and len(terms) <= _MAX_TERMS and degree < 200:
                power = _product(power, _product({(): 1 / (degree := degree + 1)}, parts[0]))
                terms = _sum(terms, power)
        else:
            terms = {(position,): 1.0}
        if len(terms) > _MAX_TERMS:
            return None
        results.append(terms)
    return {leaves: coefficient for leaves, coefficient in results[-1].items() if coefficient > 0}


@dataclass(frozen=True, eq=False)
class FourierFeatures(Record, kind="fourier_features"):
    """F sinusoids, the sines and cosines of `x @ frequencies`, times amplitudes and `prod(x @ slopes + offsets)`."""

    frequencies: Tensor  # [D, F]
    amplitudes: Tensor  # [F]
    slopes: Tensor  # [J, D, F], for up to J linear factors
    offsets: Tensor  # [J, F]

    def to(self, device: torch.device) -> "FourierFeatures":
        return FourierFeatures(*(getattr(self, field.name).to(device) for field in fields(self)))

    def sinusoids(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The sines and cosines `[..., N, F]`, without their amplitudes."""
        phases = x @ self.frequencies
        sines, cosines = phases.sin(), phases.cos()
        for slope, offset in zip(self.slopes, self.offsets, strict=True):
            factor = x @ slope + offset
            sines, cosines = sines * factor, cosines * factor
        return sines, cosines

    def __call__(self, x: Tensor) -> Tensor:
        """`[..., N, 2 F]`, whose products average to the kernel."""
        return torch.cat(self.sinusoids(x), -1) * self.amplitudes.repeat(2)


def _strata(count: int, generator: torch.Generator, shuffled: bool) -> np.ndarray:
    order = torch.randperm(count, generator=generator) if shuffled else torch.arange(count)
    return ((order + 1 - torch.rand(count, generator=generator, dtype=torch.float64)) / count).numpy()


def _frequencies(node: KernelNode, values: Tensor, tails: np.ndarray, generator: torch.Generator) -> Tensor:
    """Draws `[columns, F]` from a leaf's spectrum. The smaller each of `tails`, the further out its frequency."""
    from scipy import special

    width, count, lengths = len(node.columns), len(tails), values[list(node.first)].exp()[:, None]
    directions = normal(generator, width, count)
    if node.op in _NU:  # Student's t: a normal over the root of a gamma
        radii = torch.from_numpy(_NU[node.op] / special.gammaincinv(_NU[node.op], tails)).sqrt()
        return directions * radii.clamp_max(_MAX_FREQUENCY) / lengths
    if node.op == Op.PERIODIC:  # whole harmonics, with Bessel functions as their weights
        harmonics = []
        for column, length in enumerate(lengths[:, 0].clamp_min(1e-4).tolist()):
            weights = special.ive(np.arange(int(10 / length) + 20), length**-2)
            beyond = 2 * np.cumsum(weights[:0:-1])
            levels = _strata(count, generator, shuffled=True) if column else tails
            harmonics.append(len(beyond) - np.searchsorted(beyond, levels))
        periods = values[list(node.second), None].exp()
        return directions.sign() * torch.tensor(np.array(harmonics)) * (2 * math.pi) / periods
    squares = 2 * special.gammainccinv(width / 2, tails)
    if node.op == Op.RATIONAL:
        alpha = float(values[node.own].exp())
        squares *= special.gammaincinv(alpha, _strata(count, generator, shuffled=True) * (1 - 1e-16)) / alpha
    return directions / directions.norm(dim=0) * torch.from_numpy(squares).sqrt() / lengths


def _term(
    leaves: list[KernelNode], values: Tensor, inputs: int, count: int, depth: int, generator: torch.Generator
) -> FourierFeatures:
    """Features of one product. Near the data the posterior variance lies in the spectrum's far tail, so the tail is
    oversampled and weighted down."""
    dots, sinusoids = [n for n in leaves if n.op == Op.DOT], [n for n in leaves if n.op != Op.DOT]
    exact = not sinusoids and math.prod(len(node.columns) for node in dots) <= count
    count = math.prod(len(node.columns) for node in dots) if exact else count
    frequencies, weights = values.new_zeros(inputs, count), np.ones(count)
    for position, node in enumerate(sinusoids):
        strata = _strata(count, generator, position > 0)
        power = 1 + 4 / math.sqrt(len(node.columns)) / len(sinusoids) ** 2
        frequencies.index_add_(0, torch.tensor(node.columns), _frequencies(node, values, strata**power, generator))
        weights *= strata ** (power - 1)
    slopes, offsets, rest = values.new_zeros(depth, inputs, count), values.new_ones(depth, count), torch.arange(count)
    for position, node in enumerate(dots):
        if exact:  # one feature for each choice of a column from every factor
            mix = torch.eye(len(node.columns), dtype=values.dtype)[:, rest % len(node.columns)]
            rest = rest // len(node.columns)
        else:
            mix = normal(generator, len(node.columns), count).sign()
        mix = mix * (values[list(node.first), None] / 2).exp()
        slopes[position].index_add_(0, torch.tensor(node.columns), mix)
        offsets[position] = -values[list(node.second)] @ mix
    amplitudes = torch.from_numpy(weights if exact else weights / weights.sum()).sqrt()
    return FourierFeatures(frequencies, amplitudes, slopes, offsets)


def random_features(
    process: PriorProcess, terms: Terms, inputs: int, sinusoids: int, generator: torch.Generator
) -> FourierFeatures:
    """The `sinusoids` are shared equally by the terms that need random ones. A polynomial's features are exact."""
    assert process.expression is not None
    products = {key: [process.expression.nodes[leaf] for leaf in key] for key in terms}
    dots = {key: Counter(node.op for node in leaves)[Op.DOT] for key, leaves in products.items()}
    each, depth = -(-sinusoids // max(1, sum(len(key) > dots[key] for key in terms))), max(dots.values())
    parts = []
    for key, leaves in products.items():
        part = _term(leaves, process.values.cpu(), inputs, each, depth, generator)
        parts.append((part.frequencies, part.amplitudes * math.sqrt(terms[key]), part.slopes, part.offsets))
    return FourierFeatures(*(torch.cat(field, -1) for field in zip(*parts, strict=True)))


def prior_paths(process: PriorProcess, inputs: int, count: int, generator: torch.Generator) -> Paths | None:
    """Zero-mean prior draws, if the kernel has a known spectrum."""
    if not (terms := sum_of_products(process)):
        return None
    bases = []
    for start in range(0, count, _DRAWS_PER_BASIS):
        features = random_features(process, terms, inputs, _FREQUENCIES * min(len(terms), 4), generator)
        weights = normal(generator, 2, min(_DRAWS_PER_BASIS, count - start), len(features.amplitudes))
        bases.append((features, weights * features.amplitudes))

    def evaluate(x: Tensor) -> Tensor:
        values = []
        blocks = x.split(_DRAWS_PER_BASIS) if len(x) > 1 else [x] * len(bases)
        for block, (features, weights) in zip(blocks, bases, strict=True):
            sines, cosines = features.sinusoids(block)
            values.append(combine(sines, weights[0]) + combine(cosines, weights[1]))
        return torch.cat(values)

    return evaluate


def combine(features: Tensor, weights: Tensor) -> Tensor:
    """`[S or 1, N, F]` with each draw's weights `[S, F]`, to `[S, N]`."""
    return weights @ features[0].T if len(features) == 1 else (features @ weights[..., None])[..., 0]
