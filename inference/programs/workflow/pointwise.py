"""The log likelihood of each observation under each draw, as leave-one-out cross-validation needs it.

An observation is an element of an observed site that no mask hides, with whatever factors add to the same row; or an
element of a factor that stands alone. It includes its scale. Given discrete sites that were summed out, it is
conditional on all other observations, and so is that of a whole multivariate normal (Bürkner, Gabry and Vehtari, 2021).
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor
from torch.distributions import Independent, LowRankMultivariateNormal, MultivariateNormal, Normal

from dubio.core.errors import InputError, listing, warn
from dubio.inference.programs.layout import Layout, Values
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import Scoring, Term
from dubio.inference.programs.sites import Message, Sites
from dubio.inference.programs.supports import counted_elements
from dubio.inference.programs.traced import TracedFunction
from dubio.inference.programs.workflow.fit import Fit

_LOWEST = -1e6  # a log probability this far below its row's highest has no chance, yet can still be subtracted


class Observations(NamedTuple):
    """One site's, with the factors that join it."""

    log_likelihood: Tensor  # [draws, *rows]
    counted: Tensor  # [*rows]; not where a mask hides the row
    value: Tensor | None  # [*rows, *event]; None for a factor, and for a value that depends on a latent site
    unmasked: Tensor  # [*rows]; where that value counts


class _Rows(Scoring):
    """Splits by row a site that declares all its rows to be one event."""

    def _term(self, message: Message) -> Term:
        fn, value = message["fn"], message["value"]
        is_whole = message["name"] in self._sites.observed and fn.event_shape and value.shape == fn.event_shape
        # Where a Python loop has many such sites, each of them is a row.
        if is_whole and not fn.batch_shape and not self._summed_out and len(value) > len(self._sites.observed):
            message = message | {"fn": _by_first_axis(fn, value)}
        return super()._term(message)


def _by_first_axis(fn: Any, value: Tensor) -> Any:
    if isinstance(fn, Independent):
        rest = fn.reinterpreted_batch_ndims - 1
        return Independent(fn.base_dist, rest) if rest else fn.base_dist
    if isinstance(fn, MaskedDistribution) and isinstance(fn.base_dist, Independent):
        return MaskedDistribution(_by_first_axis(fn.base_dist, value), fn._mask)
    if isinstance(fn, MultivariateNormal | LowRankMultivariateNormal):
        precision = fn.precision_matrix
        return Normal(value - precision @ (value - fn.mean) / precision.diagonal(), precision.diagonal().rsqrt())
    return fn


def _row_shape(term: Term, rank: int) -> tuple[int, ...]:
    shape = tuple(term.log_prob.shape[max(term.log_prob.ndim - rank, 0) :])
    return shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :]


def _grouped(terms: list[Term], sites: Sites, rank: int) -> dict[str, list[Term]]:
    """Each observed site, with the factors on the same rows; and the other factors."""

    def place(term: Term) -> Any:
        frames = term.message["cond_indep_stack"]
        return _row_shape(term, rank), frozenset((f.name, None if f.vectorized else f.counter) for f in frames)

    observed, factors = set(sites.observed), set(sites.factors)
    groups = {term.message["name"]: [term] for term in terms if term.message["name"] in observed}
    homes: dict[Any, str] = {}
    for term in terms:  # so that a factor joins the nearest site before it, or else the first after it
        if (name := term.message["name"]) in observed:
            homes.setdefault(place(term), name)
    for term in terms:
        name, (shape, frames) = term.message["name"], place(term)
        if name in observed:
            homes[shape, frames] = name
        elif name in factors:
            alike = (home for (other, _), home in homes.items() if other == shape and shape and not frames)
            home = homes.get((shape, frames)) if shape or frames else None
            home = home or next(alike, name)
            groups.setdefault(home, []).append(term)
            homes.setdefault((shape, frames), home)
    return groups


def row_terms(
    program: Program, sites: Sites, given: Values, summed_out: Collection[str]
) -> tuple[Values, dict[str, Message]]:
    """The log likelihoods of each group of observations at one draw, and the site that each group is named for."""
    rank = sites.batch_rank if summed_out else sites.batch_rank + 1
    scoring = _Rows(sites, given, summed_out, rank).run(program)
    groups, elimination = _grouped(scoring.terms, sites, rank), scoring.elimination
    found, coupled = {}, {}
    for name, (first, *others) in groups.items():
        log_prob, axes = first.log_prob, first.message["infer"].get("_dim_to_id", {})
        for term in others:
            log_prob, axes = log_prob + term.log_prob, term.message["infer"].get("_dim_to_id", {}) | axes
        if summed_out and elimination.involves(log_prob):
            lead = list(range(log_prob.ndim - rank))
            log_prob = torch.maximum(log_prob, log_prob.amax(lead, keepdim=True) + _LOWEST)
            coupled[name] = Term(first.message | {"infer": {"_dim_to_id": axes}}, log_prob)
        else:
            found[name] = log_prob.reshape(_row_shape(first, rank))
    if coupled:
        for term in (*(term for term in scoring.terms if term.message["name"] in sites.latent), *coupled.values()):
            elimination.add(*term)
        elimination.log_marginal()
        for (name, term), value in zip(
            coupled.items(), elimination.given_the_rest(list(coupled.values())), strict=True
        ):
            is_hidden = (term.log_prob == 0).flatten(0, term.log_prob.ndim - rank - 1).all(0)
            found[name] = value.masked_fill(is_hidden, 0.0).reshape(_row_shape(term, rank))
    return {name: found[name] for name in groups}, {name: terms[0].message for name, terms in groups.items()}


def pointwise(program: Program, sites: Sites, draws: Values, count: int, fit: Fit) -> dict[str, Observations]:
    """From the latent sites' `draws` `[count, ...]`. Call it inside `isolated`."""
    if not sites.observed and not sites.factors:
        raise InputError("the program has no observations to score")
    summed_out, scale = fit.summed_out, fit.scale
    layout = Layout.of({name: value for name, value in draws.items() if name not in summed_out}, 1)
    table = layout.join(draws, count)

    def terms(flat: Tensor) -> Values:
        return {
            name: value / scale for name, value in row_terms(program, sites, layout.split(flat), summed_out)[0].items()
        }

    found = TracedFunction(terms, [table[0]], "the log likelihood", compile=fit.compile).each(count, table)
    with torch.no_grad():
        messages = row_terms(program, sites, layout.split(table[0]), summed_out)[1]
    return {name: _described(messages[name], values, sites) for name, values in found.items()}


def _described(message: Message, log_likelihood: Tensor, sites: Sites) -> Observations:
    name, fn, rows = message["name"], message["fn"], log_likelihood.shape[1:]
    matters = (log_likelihood.amax(0) != 0) | (log_likelihood.amin(0) != 0)
    if name not in sites.observed:
        return Observations(log_likelihood, matters, None, torch.zeros_like(matters))
    value, before, events = message["value"].double(), sites.observed[name], len(fn.event_shape)
    shown = counted_elements(fn) & ~value.isnan()
    shown = shown.expand(torch.broadcast_shapes(shown.shape, fn.event_shape))
    shown = shown.flatten(-events).any(-1) if events else shown
    shown = shown & torch.as_tensor(True if message["mask"] is None else message["mask"]) & (message["scale"] != 0)
    shown = torch.broadcast_tensors(shown, matters)[0].reshape(-1, *rows).any(0)
    is_fixed = value.shape == before.shape and torch.allclose(value, before.double(), equal_nan=True)
    value = value.reshape(value.shape[max(value.ndim - len(rows) - events, 0) :]) if is_fixed else value
    return Observations(
        log_likelihood, shown | matters, value.expand(rows + fn.event_shape) if is_fixed else None, shown
    )


def warn_of_whole_terms(groups: dict[str, Observations], sites: Sites) -> None:
    """A single term may hide many rows. Not so where a Python loop makes more such terms than one could hold."""
    singles = [name for name, group in groups.items() if group.counted.numel() == 1 and group.counted.all()]
    sizes = {name: sites.observed[name].numel() if name in sites.observed else math.nan for name in singles}
    factors = [name for name in singles if name not in sites.observed]
    if whole := [name for name in singles if sizes[name] > len(singles)] + factors * (len(factors) < 3):
        warn(
            f"the term {listing(list(map(repr, whole)))} cannot be split by row, so it counts as one observation; "
            "write it row by row in a plate, or if it is part of the prior leave it out with loo(sites=...)"
        )
