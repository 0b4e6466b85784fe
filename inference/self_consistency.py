"""Simulation-based calibration: whether a method's posteriors agree with the program that simulated their data."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from dubio.core.errors import ConvergenceWarning, InputError, listing, nearest
from dubio.core.isolation import isolated
from dubio.core.progress import progress
from dubio.core.randomness import derive, numpy_stream, thinned
from dubio.core.settings import Count, checked
from dubio.inference.programs.density import element_names
from dubio.inference.programs.layout import Layout, Values
from dubio.inference.programs.method import ProgramMethod
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import Scoring
from dubio.inference.programs.sites import find_sites
from dubio.inference.programs.traced import TracedFunction
from dubio.inference.programs.workflow.predictive import simulated
from dubio.inference.sampling import checked_method

_DRAWS, _FALSE_ALARMS, _NULL_RUNS = 99, 0.01, 10_000
_LIKELIHOOD = "log likelihood"
_MOST_PANELS = 12


@dataclass(frozen=True, eq=False, repr=False)
class RankCalibration:
    """Where each true value fell among its posterior's draws. Under a sound method every rank is equally likely.

    Args:
        ranks: For each latent value, and for the "log likelihood", its rank from 0 to 99 in each simulation.
        p_values: For each of them, the chance that uniform ranks would stray as far.
        warned: How many of the fits warned.
    """

    ranks: dict[str, Tensor]
    p_values: dict[str, float]
    warned: int

    @property
    def failures(self) -> list[str]:
        """The quantities whose ranks are not uniform, the worst first. A sound method has any in 1% of runs at most."""
        limit = _FALSE_ALARMS / len(self.p_values)
        return sorted((name for name, p in self.p_values.items() if p < limit), key=self.p_values.__getitem__)

    @property
    def passed(self) -> bool:
        """Whether there are no `failures`."""
        return not self.failures

    def plot(self) -> Any:
        """Rank histograms of the 12 least uniform quantities, as a Matplotlib figure.

        A valley means that posteriors are too narrow, a hump that they are too wide, and a slope that they are biased.
        """
        from matplotlib import pyplot
        from scipy.stats import binom

        names, failures = sorted(self.p_values, key=self.p_values.__getitem__)[:_MOST_PANELS], self.failures
        count, columns = len(self.ranks[_LIKELIHOOD]), min(len(names), 4)
        bins, rows = 5 if count < 100 else 10 if count < 400 else 20, math.ceil(len(names) / columns)
        size = 2.6 * max(columns, 2), 0.8 + 1.9 * rows
        figure, panels = pyplot.subplots(rows, columns, figsize=size, sharey=True, squeeze=False, layout="constrained")
        for panel, name in zip(panels.flat, names, strict=False):
            panel.axhspan(*binom.interval(0.99, count, 1 / bins), color="0.88", zorder=0)
            panel.hist(
                self.ranks[name].numpy(),
                bins,
                range=(0, _DRAWS + 1),
                rwidth=0.9,
                color="C3" if name in failures else "C0",
            )
            panel.set_title(f"{name} (p = {self.p_values[name]:.2g})", fontsize="medium", parse_math=False)
        for panel in panels.flat[len(names) :]:
            panel.set_axis_off()
        figure.supxlabel("rank of the true value; grey is a uniform bar's 99% range", fontsize="medium")
        figure.supylabel("simulations", fontsize="medium")
        return figure

    def __repr__(self) -> str:
        verdict = "passed" if self.passed else f"failed for {listing(self.failures, 4)}"
        return f"RankCalibration({verdict}; {len(self.ranks[_LIKELIHOOD])} simulations, of which {self.warned} warned)"


def simulation_based_calibration(
    program: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    method: ProgramMethod | None = None,
    *,
    observed: Sequence[str] = (),
    simulations: int = 200,
    seed: int = 0,
) -> RankCalibration:
    """Draw values from the prior and data from them, fit those data, and rank the values among the draws; many times.

    It follows Talts et al. (2018), with the test of Säilynoja, Bürkner and Vehtari (2022). It ranks the log likelihood
    too, which catches a method that ignores the data (Modrák et al., 2023). Each fit is thinned to 99 draws.

    Args:
        program: The Pyro program. Its priors must be proper, and it can have no factors.
        args: Its positional arguments. Observed values give only their shapes.
        kwargs: Its keyword arguments.
        method: The method to check. None is `NUTS()`.
        observed: Further sites to treat as data, as when the program is given `y=None`.
        simulations: How many data sets to fit.
        seed: Fixes everything.
    """
    method, count, bound = (
        checked_method(method),
        checked(simulations, Count, "simulations"),
        Program(program, args, kwargs),
    )
    with isolated(seed):
        sites = find_sites(bound)
        for name in set(observed) - {*sites.latent, *sites.observed}:
            raise InputError(f"observed names {name!r}, which is no sample site; {nearest(str(name), sites.latent)}")
        if sites.factors:
            raise InputError(f"the factor {sites.factors[0]!r} cannot be simulated from; write it as a distribution")
        if not (data := list(dict.fromkeys([*sites.observed, *observed]))):
            raise InputError('the program observes nothing; name its data, as in observed=["y"]')
        truths = simulated(bound, sites, {}, count, compile=method.compile, is_prior=True)
        latent = Layout.of({name: truths[name] for name in sites.latent if name not in data}, 1)
        fixed = Layout.of({name: truths[name] for name in data}, 1)

        def log_likelihood(point: Tensor, values: Tensor) -> Values:
            terms = Scoring(sites, latent.split(point) | fixed.split(values), (), sites.batch_rank).run(bound).terms
            return {"": torch.stack([term.log_prob.sum() for term in terms if term.message["name"] in data]).sum()}

        points, values = latent.join(truths, count), fixed.join(truths, count)
        likelihood = TracedFunction(
            log_likelihood, [points[0], values[0]], "the log likelihood", compile=method.compile
        )
    types = sites.counts | {name: site.dtype for name, site in sites.latent.items()}
    ranks, warned, rng = [], 0, numpy_stream(seed, "ties")
    with progress("simulation-based calibration", count, "fit") as bar:
        for run in range(count):
            given = {name: truths[name][run].to(types.get(name, torch.float64)) for name in data}
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                conditioned = Program(poutine.condition(program, given), args, kwargs)
                trace = method._infer(conditioned, derive(seed, "simulation", run))[0]
            if (total := trace._shape.numel()) < _DRAWS:
                raise InputError(f"ranks need {_DRAWS} draws from each fit, and {type(method).__name__} gives {total}")
            table = torch.cat([points[run, None], latent.join(trace._pooled(), total)[thinned(total, _DRAWS)]])
            with isolated(seed):
                scores = likelihood.each(len(table), table, values[run].expand(len(table), -1))[""]
            truth, draws = np.split(torch.cat([table, scores[:, None]], 1).numpy(), [1])
            ranks.append((draws < truth).sum(0) + rng.integers((draws == truth).sum(0) + 1))
            warned += bool(trace.problems)
            bar.update()
    names = [*(label for site in latent.shapes.items() for label in element_names(*site)), _LIKELIHOOD]
    columns = np.array(ranks).T
    p_values = dict(zip(names, uniformity(columns, rng).tolist(), strict=True))
    return RankCalibration(dict(zip(names, torch.tensor(columns, dtype=torch.float64), strict=True)), p_values, warned)


def uniformity(ranks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A p-value for each row of `ranks`, from the point at which its empirical cdf is least likely."""
    from scipy.stats import binom

    count, levels = ranks.shape[1], np.arange(1, _DRAWS + 1) / (_DRAWS + 1)
    totals = np.arange(count + 1)[:, None]
    tails = 2 * np.minimum(binom.cdf(totals, count, levels), binom.sf(totals - 1, count, levels))

    def extremes(counts: np.ndarray) -> np.ndarray:
        return tails[counts.cumsum(1)[:, :-1], np.arange(_DRAWS)].min(1)

    found = extremes(np.array([np.bincount(row, minlength=_DRAWS + 1) for row in ranks]))
    null = np.sort(extremes(rng.multinomial(count, np.full(_DRAWS + 1, 1 / (_DRAWS + 1)), _NULL_RUNS)))
    # Beyond the reach of the simulation, Bonferroni's bound over the points holds.
    return np.minimum((1 + np.searchsorted(null, found, "right")) / (1 + _NULL_RUNS), _DRAWS * found)
