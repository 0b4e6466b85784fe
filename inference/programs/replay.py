"""Runs a program once from given values of its sites: to draw the others, to read one, or to score them all."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch import Tensor

from dubio.core.errors import InputError
from dubio.inference.programs.enumeration import Elimination
from dubio.inference.programs.layout import Values
from dubio.inference.programs.precision import as_discrete
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Message, Sites, is_deterministic, masked
from dubio.inference.programs.supports import counted_elements, guarded_log_prob, support_of, unwrapped


def as_value_of(fn: Any, value: Tensor) -> Tensor:
    """A stored draw, which is a float, as the program would have drawn it."""
    if isinstance(unwrapped(fn), torch.distributions.Categorical):
        return value.long()
    is_discrete = value.is_floating_point() and support_of(fn).is_discrete
    return as_discrete(value.floor()) if is_discrete else value


class Holding(Messenger):
    """Latent sites take the `given` values. Afterwards `values` holds every site's but the factors'."""

    def __init__(self, given: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values: Values = {}
        self._given = given

    def _pyro_sample(self, message: Message) -> None:
        name, fn = message["name"], message["fn"]
        if name in self._given and message["value"] is None and not site_is_subsample(message):
            value, shape = self._given[name], fn.batch_shape + fn.event_shape
            if value.shape != shape:
                raise InputError(
                    f"the site {name!r} was fitted with shape {tuple(value.shape)}, but now has shape {tuple(shape)}; "
                    f"to draw it afresh, pass resample=[{name!r}]"
                )
            message["value"] = as_value_of(fn, value)

    def _pyro_post_sample(self, message: Message) -> None:
        if not site_is_subsample(message) and not site_is_factor(message):
            self.values[message["name"]] = torch.as_tensor(message["value"])


class _Simulating(Holding):
    def __init__(self, given: Mapping[str, Tensor], keeps_data: bool) -> None:
        super().__init__(given)
        self.replicas: Values = {}
        self._keeps_data = keeps_data

    def _pyro_sample(self, message: Message) -> None:
        fn, value, is_drawn = (
            message["fn"],
            message["value"],
            not (site_is_subsample(message) or site_is_factor(message)),
        )
        if not is_drawn or value is None or is_deterministic(message):
            return super()._pyro_sample(message)
        events = len(fn.event_shape)
        fn = fn.expand(torch.broadcast_shapes(fn.batch_shape, value.shape[: max(value.ndim - events, 0)]))
        message["value"] = replica = self.replicas[message["name"]] = fn.sample()
        if self._keeps_data:
            mask = torch.as_tensor(True if message["mask"] is None else message["mask"])
            message["value"] = value.where(mask.reshape(mask.shape + (1,) * events) & counted_elements(fn), replica)


def simulate(program: Program, given: Mapping[str, Tensor], *, keeps_data: bool = False) -> Values:
    """Every site. The latent ones in `given` are held, and all others are drawn, observed ones too.

    If it `keeps_data`, the rest of the program sees the unmasked observations, and not the draws of them.
    """
    with _Simulating(given, keeps_data) as run, pyro.validation_enabled(False):
        program()
    return run.values | run.replicas


class _Reached(Exception):
    """The run has come to the site that was wanted."""


def read_site(program: Callable[[], Any], given: Mapping[str, Tensor], name: str, read: Callable[[Any], Any]) -> Any:
    """`read` of the distribution at that site. It is called within the run, while the parameters have their values."""
    found = []

    class Reading(Holding):
        def _pyro_sample(self, message: Message) -> None:
            if message["name"] == name and not site_is_subsample(message):
                found.append(read(message["fn"]))
                raise _Reached
            super()._pyro_sample(message)

    with suppress(_Reached), Reading(given), pyro.validation_enabled(False):
        program()
    if not found:
        raise InputError(f"the program does not reach its site {name!r} when it is given no observations")
    return found[0]


class Term(NamedTuple):
    message: Message
    log_prob: Tensor  # masked and scaled


class Scoring(Messenger):
    """Keeps the log probability of each site's elements. Sites take the `given` values, or else are `summed_out`.

    The last `rank` axes are those of the program's own batches.
    """

    def __init__(self, sites: Sites, given: Mapping[str, Tensor], summed_out: Collection[str], rank: int) -> None:
        super().__init__()
        self.terms: list[Term] = []
        self.elimination = Elimination(rank)
        self._sites, self._given, self._summed_out, self._rank = sites, given, summed_out, rank

    def run(self, program: Program, batch: Mapping[str, Tensor] | None = None) -> "Scoring":
        enumerating = poutine.enum(first_available_dim=-1 - self._rank) if self._summed_out else nullcontext()
        with pyro.validation_enabled(False), enumerating, self:
            program(batch)
        return self

    def _pyro_sample(self, message: Message) -> None:
        name = message["name"]
        if site_is_subsample(message) or is_deterministic(message):
            return
        if name in self._summed_out:
            message["infer"] = message["infer"] | {"enumerate": "parallel", "expand": False, "num_samples": None}
        elif name in self._given:
            message["value"] = self._value(message, self._given[name])
            message["infer"] = message["infer"] | {"enumerate": None}
        elif message["value"] is None:
            raise InputError(f"the site {name!r} exists in some runs of the program but not in others")

    def _value(self, message: Message, given: Tensor) -> Tensor:
        return as_value_of(message["fn"], given)

    def _pyro_post_sample(self, message: Message) -> None:
        if site_is_subsample(message) or is_deterministic(message):
            return
        if message["name"] in self._summed_out:
            self.elimination.declare(message, self._sites.latent[message["name"]].batch_shape, self._scale(message))
            as_discrete(message["value"])
        self.terms.append(self._term(message))

    def _scale(self, message: Message) -> Any:
        """As in Pyro's `TraceEnum_ELBO`, a discrete site's scale applies after the sum over it."""
        return message["scale"] if isinstance(message["scale"], Tensor) or message["scale"] != 1 else None

    def _term(self, message: Message) -> Term:
        name, fn, value = message["name"], message["fn"], message["value"]
        if name in self._sites.observed:
            log_prob = self._sites.log_likelihood(name, fn, value)
        else:
            log_prob = guarded_log_prob(fn, value, check_support=False)
            if name in self._given:  # a guide may stray outside the support, where many densities are finite
                log_prob = log_prob.where(support_of(fn).check(value), -math.inf)
        return Term(message, masked(message, log_prob, keeps_prior=name in self._summed_out))
