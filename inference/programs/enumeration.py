"""Summing out discrete sites exactly, by variable elimination in log space, and drawing them given all else.

It follows the tensor variable elimination of Obermeyer et al. (2019), but takes a true log-sum-exp over each variable,
from the last site to the first. So a Markov chain gets the backward algorithm, and is then drawn forwards.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.inference.programs.sites import Message, plates_of

_IMPOSSIBLE = -1e200  # stands for minus infinity, whose log-sum-exp has no gradient


class DiscreteVariable(NamedTuple):
    name: str
    order: tuple[int, int]  # those in more plates are eliminated first, and then the later ones
    plates: dict[str, int]  # each one's axis
    shape: tuple[int, ...]  # of its batch
    support: Tensor  # [values, *event]
    scale: Any  # that which its factors carry, and which belongs outside the sum over it


class _Factor(NamedTuple):
    """A table `[*variables, *batch axes]`, with the variable that is eliminated first on its first axis."""

    table: Tensor
    variables: Sequence[DiscreteVariable]
    plates: dict[str, int]


class Elimination:
    """The factors of one run under Pyro's enumeration. The last `rank` axes are those of the program's own batches."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._variables: dict[int, DiscreteVariable] = {}  # by Pyro's number for each
        self._buckets: dict[str, list[_Factor]] = defaultdict(list)
        self._conditionals: list[_Factor] = []

    def declare(self, message: Message, shape: tuple[int, ...], scale: Any = None) -> None:
        name, fn, infer, plates = message["name"], message["fn"], message["infer"], plates_of(message)
        if any(size > 1 and axis not in plates.values() for axis, size in enumerate(shape, -len(shape))):
            raise InputError(f"cannot sum out {name}; every batch axis needs a pyro.plate")
        support = message["value"].reshape(-1, *fn.event_shape)
        variable = DiscreteVariable(name, (len(plates), len(self._variables)), plates, shape, support, scale)
        self._variables[infer["_dim_to_id"][infer["_enumerate_dim"]]] = variable

    def add(self, message: Message, log_prob: Tensor) -> Tensor | None:
        """Take a site's log probability as a factor. If it depends on no discrete site, return its sum."""
        return (
            self._file(self._factor(message, log_prob), message["name"]) if self.involves(log_prob) else log_prob.sum()
        )

    def involves(self, log_prob: Tensor) -> bool:
        """Whether it depends on a discrete site."""
        return math.prod(log_prob.shape[: max(log_prob.ndim - self._rank, 0)]) > 1

    def _factor(self, message: Message, log_prob: Tensor) -> _Factor:
        numbers, plates = message["infer"].get("_dim_to_id", {}), plates_of(message)
        axes = [axis for axis in range(-log_prob.ndim, -self._rank) if log_prob.shape[axis] > 1]
        if any(axis not in numbers for axis in axes):
            raise InputError(
                f"cannot sum out the discrete sites: {message['name']!r} gets shape {tuple(log_prob.shape)} when "
                "they are enumerated; index with pyro.ops.indexing.Vindex, and count axes from the right"
            )
        axes.sort(key=lambda axis: self._variables[numbers[axis]].order, reverse=True)
        batch = ((1,) * self._rank + log_prob.shape)[len(log_prob.shape) :]
        table = log_prob.movedim(axes, list(range(len(axes)))).reshape(*(log_prob.shape[axis] for axis in axes), *batch)
        return _Factor(table, [self._variables[numbers[axis]] for axis in axes], plates)

    def _file(self, factor: _Factor, source: str) -> Tensor | None:
        """Into the bucket of its first variable. The product over any other plate is a sum of logarithms."""
        if not factor.variables:
            return factor.table.sum()
        plates = factor.variables[0].plates
        for variable in factor.variables:
            if not variable.plates.items() <= plates.items() <= factor.plates.items():
                raise InputError(
                    f"cannot sum out {variable.name}: {source!r} uses it outside its plates, or with a site of crossed "
                    "plates; use inference.Gibbs()"
                )
        others = [
            axis for axis in range(-self._rank, 0) if axis not in plates.values() and factor.table.shape[axis] > 1
        ]
        table = factor.table.sum(others, keepdim=True) if others else factor.table
        self._buckets[factor.variables[0].name].append(_Factor(table, factor.variables, plates))
        return None

    def log_marginal(self) -> Tensor:
        total = torch.zeros(())
        for variable in sorted(self._variables.values(), key=lambda variable: variable.order, reverse=True):
            factors = self._buckets[variable.name]
            involved = {other.order: other for factor in factors for other in factor.variables} | {
                variable.order: variable
            }
            variables = [involved[order] for order in sorted(involved, reverse=True)]
            tables = [_aligned(factor, variables) for factor in factors] or [torch.zeros([1] * (1 + self._rank))]
            table = sum(tables[1:], tables[0])
            table = (table if variable.scale is None else table / variable.scale).clamp_min(_IMPOSSIBLE)
            self._conditionals.append(_Factor(table, variables, variable.plates))
            summed = table.logsumexp(0) if variable.scale is None else table.logsumexp(0) * variable.scale
            if (term := self._file(_Factor(summed, variables[1:], variable.plates), variable.name)) is not None:
                total = total + term
        return total.masked_fill(total < _IMPOSSIBLE / 2, -math.inf)

    def given_the_rest(self, factors: Sequence[tuple[Message, Tensor]]) -> list[Tensor]:
        """For each element of these factors, which were added, the log of its mean under all else: `log Z / Z_-i`.

        It is minus the log of the posterior mean of 1 / factor. So the factors must be finite, or that loses mass.
        """
        joints: dict[str, _Factor] = {}  # the log posterior of each variable, with those on which it depends

        def marginal(variables: Sequence[DiscreteVariable]) -> Tensor:
            joint, kept = joints[variables[0].name], {variable.name for variable in variables}
            axes = [axis for axis, variable in enumerate(joint.variables) if variable.name not in kept]
            return joint.table.logsumexp(axes) if axes else joint.table

        for table, variables, plates in reversed(self._conditionals):
            joint = table.log_softmax(0) + marginal(variables[1:]) if variables[1:] else table.log_softmax(0)
            joints[variables[0].name] = _Factor(joint, variables, plates)
        tables = [self._factor(*factor) for factor in factors]
        return [-(marginal(own) - table).logsumexp(list(range(len(own)))) for table, own, _ in tables]

    def draw(self, uniforms: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Each site given the earlier ones, by inverting its cdf; and the log probability of that whole draw."""
        positions: dict[str, Tensor] = {}
        values, log_prob, used = {}, torch.zeros(()), 0
        for table, (variable, *parents), _ in reversed(self._conditionals):
            batch = (1,) * (self._rank - len(variable.shape)) + variable.shape
            table = table.expand(*table.shape[: 1 + len(parents)], *batch)
            for parent in parents:
                table = table.gather(1, positions[parent.name].expand(len(table), 1, *table.shape[2:])).squeeze(1)
            uniform, used = uniforms[used : used + math.prod(batch)].reshape(batch), used + math.prod(batch)
            logs = table.log_softmax(0)
            position = positions[variable.name] = (logs.exp().cumsum(0)[:-1] <= uniform).sum(0)
            log_prob = log_prob + logs.gather(0, position[None]).sum()
            values[variable.name] = variable.support[position.reshape(variable.shape)]
        return values, log_prob


def _aligned(factor: _Factor, variables: Sequence[DiscreteVariable]) -> Tensor:
    own = {variable.name for variable in factor.variables}
    index: Any = tuple(slice(None) if variable.name in own else None for variable in variables)
    return factor.table if len(own) == len(variables) else factor.table[index]
