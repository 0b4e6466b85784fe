"""The ELBO of any Pyro guide, as a plain torch function of its parameters and its random numbers.

Draws are reparameterised where they can be. Discrete sites that the guide leaves out are summed out, and those that it
marks for enumeration are averaged over. Others get the score function (Williams, 1992), with a second draw as the
baseline (Kool, van Hoof and Welling, 2019) and with only their own rows' terms (Ranganath, Gerrish and Blei, 2014).
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from dubio.core.errors import InputError, listing
from dubio.inference.programs.layout import Values
from dubio.inference.programs.precision import as_discrete
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import Scoring, Term, as_value_of
from dubio.inference.programs.sites import Message, Sites, find_sites, plates_of
from dubio.inference.programs.traced import GRADIENT


class Cost(NamedTuple):
    plates: Mapping[str, int]
    values: Tensor


class GuideRun(Messenger):
    """One run of a guide. Sites take the `held` values; with `enumerates`, marked ones take all of theirs."""

    def __init__(self, sites: Sites, held: Mapping[str, Tensor], enumerates: bool = False) -> None:
        super().__init__()
        self.values: Values = {}
        self.terms: list[Term] = []
        self.rows: Values = {}  # of the plates that see only some
        self.scored: list[Cost] = []  # the log probabilities of the draws that have no gradient
        self.enumerated: dict[int, Cost] = {}  # those of the enumerated sites, by the axis of each
        self.before_scored: Values = {}
        self._sites, self._held, self._enumerates = sites, held, enumerates

    def run(self, guide: Program, batch: Mapping[str, Tensor] = {}) -> "GuideRun":
        with pyro.validation_enabled(False), self:
            guide(batch)
        return self

    @property
    def scale(self) -> float:
        """That which all its sites share, as when the whole ELBO is divided by the number of rows; or else 1."""
        scales = {term.message["scale"] for term in self.terms}
        return 1.0 if len(scales) != 1 or torch.is_tensor(scale := scales.pop()) else scale

    def _is_enumerated(self, message: Message) -> bool:
        return self._enumerates and message["infer"].get("enumerate") == "parallel" and not message["is_observed"]

    def _pyro_sample(self, message: Message) -> None:
        name, fn = message["name"], message["fn"]
        if site_is_subsample(message) or message["value"] is not None:
            return
        if self._is_enumerated(message):
            message["infer"] = message["infer"] | {"expand": False, "num_samples": None}
        elif name in self._held and self._held[name].shape == fn.shape():
            message["value"] = as_value_of(fn, self._held[name])
        else:
            message["value"] = fn.rsample() if fn.has_rsample else as_value_of(fn, fn.sample().detach())

    def _pyro_post_sample(self, message: Message) -> None:
        name, fn, value, model = message["name"], message["fn"], message["value"], self._sites
        if site_is_subsample(message):
            self.rows |= {name: value} if len(value) < fn.size else {}
            return
        # Some guides run the model itself, and its own terms are counted there.
        if message["is_observed"] and (name in model.observed or name in model.factors or name in model.deterministic):
            return
        self.values[name], log_prob = value, fn.log_prob(value)
        weighted = scale_and_mask(log_prob, message["scale"], message["mask"])
        if self._is_enumerated(message):
            self._note_enumerated(message, log_prob)
        elif not message["is_observed"] and not fn.has_rsample:
            self.scored.append(Cost(plates_of(message), log_prob))
            weighted = weighted.detach()  # its gradient has a mean of zero
        elif not self.scored:
            self.before_scored[name] = value
        self.terms.append(Term(message, weighted))

    def _note_enumerated(self, message: Message, log_prob: Tensor) -> None:
        axis, plates = message["infer"]["_enumerate_dim"], plates_of(message)
        batch = self._sites.latent[message["name"]].batch_shape
        if axis in self.enumerated or any(n > 1 and a not in plates.values() for a, n in enumerate(batch, -len(batch))):
            raise InputError(f"the guide's site {message['name']!r} cannot be enumerated")
        self.enumerated[axis] = Cost(plates, log_prob)
        as_discrete(message["value"])

    def expectation(self, cost: Cost) -> Tensor:
        """The sum of the cost, averaged over the enumerated sites on which it depends and over their ancestors."""
        log_weight = torch.zeros(cost.values.shape)
        for axis, site in sorted(self.enumerated.items()):  # each site's axis is left of its ancestors'
            if log_weight.ndim >= -axis and log_weight.shape[axis] > 1:
                if not site.plates.items() <= cost.plates.items():
                    raise InputError("an enumerated site of the guide is used outside its plates")
                log_weight = log_weight + site.values
        return (log_weight.exp() * cost.values.where(log_weight > -torch.inf, 0.0)).sum()


class Elbo:
    def __init__(self, model: Program, sites: Sites, guide: Program) -> None:
        self.model, self.sites, self.guide, own = model, sites, guide, find_sites(guide)
        shapes = {name: latent.shape for name, latent in own.latent.items()} | own.deterministic
        self.drawn = [name for name in sites.latent if name in shapes]
        self.summed_out = [name for name in sites.latent if name not in shapes]
        if missing := [repr(name) for name in self.summed_out if not sites.latent[name].enumerable]:
            raise InputError(f"the guide has no site {listing(missing)}, which the program has")
        for name in self.drawn:
            if _trimmed(shapes[name]) != _trimmed(expected := sites.latent[name].shape):
                raise InputError(
                    f"the site {name!r} has shape {expected} in the program, but {shapes[name]} in the guide"
                )
        self.rank = max(sites.batch_rank, own.batch_rank)
        self.enumerates = not self.summed_out and sites.has_discrete()
        with torch.no_grad():
            try:
                if self.enumerates:
                    self.estimate({})
            except (RuntimeError, IndexError, ValueError, KeyError):
                self.enumerates = False  # the score function finds the same optimum, with more noise
            run = self.run_guide(enumerates=self.enumerates)
        self.scale, self.is_smooth = run.scale, not run.scored

    def run_guide(
        self, batch: Mapping[str, Tensor] = {}, held: Mapping[str, Tensor] = {}, *, enumerates: bool = False
    ) -> GuideRun:
        with poutine.enum(first_available_dim=-1 - self.rank) if enumerates else nullcontext():
            return GuideRun(self.sites, held, enumerates).run(self.guide, batch)

    def draw(self) -> Values:
        """One draw of every latent site. Those that the guide leaves out are drawn as the ELBO sums them out."""
        run, latent = self.run_guide(), self.sites.latent
        values = {name: run.values[name].reshape(latent[name].shape) for name in self.drawn}
        if not self.summed_out:
            return values
        self.costs(run, scoring := self.scoring(run))  # which fills its elimination
        uniforms = torch.rand(sum(math.prod(latent[name].batch_shape) for name in self.summed_out))
        return values | scoring.elimination.draw(uniforms)[0]

    def scoring(self, run: GuideRun) -> Scoring:
        return Scoring(self.sites, {name: run.values[name] for name in self.drawn}, self.summed_out, self.rank)

    def costs(self, run: GuideRun, scoring: Scoring, batch: Mapping[str, Tensor] = {}) -> list[Cost]:
        """Terms that add up to the log density of the model less that of the guide."""
        elimination = scoring.run(self.model, {**batch, **run.rows}).elimination
        costs = [Cost(plates_of(message), -log_prob) for message, log_prob in run.terms]
        for message, log_prob in scoring.terms:
            if self.summed_out and elimination.involves(log_prob):
                if (total := elimination.add(message, log_prob)) is not None:
                    costs.append(Cost({}, total))
            else:
                costs.append(Cost(plates_of(message), log_prob))
        return [*costs, Cost({}, elimination.log_marginal())] if self.summed_out else costs

    def estimate(self, batch: Mapping[str, Tensor]) -> Values:
        """An unbiased estimate, and a surrogate whose gradient is an unbiased estimate of its gradient."""
        run = self.run_guide(batch, enumerates=self.enumerates)
        if run.enumerated and run.scored:
            raise InputError("a guide's discrete sites are either all enumerated or all drawn")
        costs = self.costs(run, self.scoring(run), batch)
        value = surrogate = _total(run.expectation(cost) if run.enumerated else cost.values.sum() for cost in costs)
        if run.scored:
            other = self.run_guide({**batch, **run.rows}, run.before_scored)
            other_costs = self.costs(other, self.scoring(other), batch)
            value = (value + _total(cost.values.sum() for cost in other_costs)) / 2
            gaps = {}
            for plates in {tuple(site.plates.items()) for site in (*run.scored, *other.scored)}:
                gaps[plates] = (by_row(costs, dict(plates)) - by_row(other_costs, dict(plates))).detach()
            scores = [[(s.values * gaps[tuple(s.plates.items())]).sum() for s in each.scored] for each in (run, other)]
            surrogate = value + (_total(scores[0]) - _total(scores[1])) / 2
        return {"elbo": value, GRADIENT: surrogate}


def by_row(costs: Iterable[Cost], plates: Mapping[str, int]) -> Tensor:
    """The sum of the costs that a site in these plates can affect, for each of its elements."""
    total = torch.zeros(())
    for own, values in costs:
        kept = {axis for _, axis in own.items() & plates.items()}
        axes = [axis for axis in range(-values.ndim, 0) if axis not in kept]
        total = total + (values.sum(axes, keepdim=True) if axes else values)
    return total


def _total(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack([torch.zeros(()), *terms]).sum()


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _trimmed(shape[1:]) if shape[:1] == (1,) else shape
