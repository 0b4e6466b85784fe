"""Lays a kernel out on one data set: its expression, and each hyperparameter's prior in the model's units."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dubio.core.errors import InputError, counted
from dubio.core.scaling import Scaling, Units
from dubio.models.gp import expression as form
from dubio.models.gp.expression import Node

Prior = tuple[float, float] | None  # a median, and the sd of the logarithm


class Hyper(NamedTuple):
    """A group of values with the prior `Normal(centre, sd)`. They are given if `sd` is 0.

    Most are logarithms, whose value in the user's units is `exp(value + offset)`. `usual_sd` is the default `sd`.
    """

    name: str
    centre: np.ndarray
    sd: float
    usual_sd: float
    offset: np.ndarray | None  # None if it is not reported
    columns: tuple[int, ...] = ()


class Size(NamedTuple):
    """The log variance that a part is expected to have, and the log of the model's unit in the user's."""

    expected: float
    offset: float = 0.0
    sd: float = 1.5
    redundant: bool = False  # another factor of the same product learns the scale


class Builder:
    """`inputs` are the units of the scaled data. With `relative`, the medians of priors are multiples of its spread."""

    def __init__(self, scaling: Scaling, inputs: Units, relative: bool, prefixed: bool) -> None:
        self.nodes: list[Node] = []
        self.hypers: list[Hyper] = []
        self.log_scale, self.log_spread = scaling.x.scale.log().numpy(), inputs.scale.log().numpy()
        self.middle, self.zero = inputs.shift.numpy(), (-scaling.x.shift / scaling.x.scale).numpy()
        self.log_variance = 0.0
        self._relative, self._prefixed = relative, prefixed
        self._seen: list[str] = []

    def node(self, op: int, *children: int, **fields: Any) -> int:
        self.nodes.append(Node(op, children, **fields))
        return len(self.nodes) - 1

    def prefix(self, kind: str) -> str:
        """What the names of a part's hyperparameters start with: "rbf.", then "rbf_2.", and so on."""
        self._seen.append(kind)
        count = self._seen.count(kind)
        return "" if not self._prefixed else f"{kind}." if count == 1 else f"{kind}_{count}."

    def columns(self, chosen: Sequence[int] | None, owner: str) -> list[int]:
        if chosen is not None and max(chosen) >= len(self.middle):
            have = counted(len(self.middle), "column")
            raise InputError(f"the {owner} kernel reads column {max(chosen)}, counted from 0, but x has {have}")
        return list(range(len(self.middle)) if chosen is None else chosen)

    def fixed(self, name: str, values: Any) -> tuple[int, ...]:
        return self._add(Hyper(name, np.atleast_1d(values), 0.0, 0.0, None))

    def positive(
        self, name: str, given: Any, prior: Prior, usual: tuple[Any, float], offset: Any, spread: Any, columns: Any = ()
    ) -> tuple[int, ...]:
        """The positions of the logarithms of a quantity with one value for each `offset`.

        `usual` is its default prior, and `spread` the log of what a relative median is a multiple of.
        """
        offset = np.atleast_1d(offset)
        if given is not None:
            if np.size(given) not in (1, len(offset)):
                raise InputError(
                    f"the kernel's {name} has {np.size(given)} values for {counted(len(offset), 'column')}"
                )
            return self._add(Hyper(name, np.log(given) - offset, 0.0, 0.0, offset))
        centre, sd = (
            usual if prior is None else (math.log(prior[0]) + (spread if self._relative else -offset), prior[1])
        )
        return self._add(Hyper(name, centre + 0 * offset, sd, usual[1], offset, tuple(columns)))

    def variance(self, name: str, given: float | None, prior: Prior, size: Size) -> int:
        spread = 0.0 if size.redundant else self.log_variance
        return self.positive(name, given, prior, (size.expected, size.sd), size.offset, spread)[0]

    def scaled(self, inner: int, name: str, given: float | None, prior: Prior, size: Size) -> int:
        if size.redundant and given is None and prior is None:
            return inner
        return self.node(form.SCALE, inner, own=self.variance(name, given, prior, size))

    def _add(self, hyper: Hyper) -> tuple[int, ...]:
        begin = sum(len(other.centre) for other in self.hypers)
        self.hypers.append(hyper)
        return tuple(range(begin, begin + len(hyper.centre)))
