"""The posterior over functions that a user's own Pyro program implies, given draws of its latent sites."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from dubio.core.dispatch import fits
from dubio.core.distributions.predictive import ClassPredictive, GaussianMixture, Predictive
from dubio.core.errors import InputError, warn
from dubio.core.isolation import isolated
from dubio.core.protocols import Belief, Data, Fingerprinted, Functions, Model
from dubio.core.randomness import MIXTURE_SIZE, balanced_choice, thinned
from dubio.core.scaling import Scaling
from dubio.inference.approximations.svi import SVI
from dubio.inference.diagnostics.trust import warn_of
from dubio.inference.program_models.likelihoods import BinaryPredictive, SitePredictive, elementwise, moments
from dubio.inference.program_models.moments import SiteMoments
from dubio.inference.programs.guides.families import HIDDEN
from dubio.inference.programs.layout import Values
from dubio.inference.programs.method import ProgramMethod
from dubio.inference.programs.parameters import Parameters
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import read_site
from dubio.inference.programs.sites import Sites, find_sites
from dubio.ode import ROUGH, short_spans

_LOCAL_VALUES, _MOST_COMPONENTS = 4 * 10**6, 200_000  # for the log density, where rows have latent sites
_FAMILIES = {"normal": Normal, "bernoulli": Bernoulli, "categorical": Categorical}


@dataclass(frozen=True, eq=False)
class ProgramBelief(Fingerprinted, Belief, kind="program_belief"):
    model: Model
    draws: Values  # of the sites that all rows share, each [K, ...]
    flat_x: bool
    family: str  # "normal", "bernoulli", "two classes", "categorical" or "other"
    example: Tensor  # a few rows of x
    scaling: Scaling | None = None  # None where the program works in the user's units
    parameters: Values = field(default_factory=dict)
    has_local: bool = False  # whether each row has latent sites of its own, which count as noise
    compile: bool = True

    @cached_property
    def _count(self) -> int:
        return len(next(iter(self.draws.values()), [None]))

    @cached_property
    def _site(self) -> SiteMoments:
        def form(rows: Tensor) -> tuple[Tensor]:
            return (rows[:, 0] if self.flat_x else rows,)

        program = Program(_function(self.model, self.scaling), form(self.example), None, Parameters(self.parameters))
        if self.parameters:
            with isolated():
                first = {name: values[0] for name, values in self.draws.items()}
                read_site(lambda: program.first_run(bool), first, "y", id)
        return SiteMoments(lambda rows: program.on(form(rows)), self.draws, self._count, self.has_local, self.compile)

    def _moments(self, chosen: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Of the site "y" under the `chosen` draws, at `x` `[S or 1, N, D]`, as `[S, N, L]`."""
        if x.shape[1] == 0:
            mean, variance = self._moments(chosen, self.example[None])
            return mean[:, :0], variance[:, :0]
        mean, variance = self._site(chosen, x)
        return torch.cat([1 - mean, mean], -1) if self.family == "two classes" else mean, variance

    def predict(self, x: Tensor) -> Predictive:
        mean, variance = self._moments(torch.arange(self._count), x[None])
        if self.family in ("two classes", "categorical"):
            return ClassPredictive.from_members(mean)
        if self.family == "normal" and not self.has_local:
            return GaussianMixture(mean, 0.0, variance)
        predictive = BinaryPredictive if self.family == "bernoulli" else SitePredictive
        if not len(x):
            each = self._site.mixture(1, self.example)
            return predictive(mean, variance, lambda read: {name: value[:, :0] for name, value in each(read).items()})
        if not self.has_local:
            return predictive(mean, variance, self._site.mixture(1, x))
        many = min(max(_LOCAL_VALUES // max(len(x), 1), MIXTURE_SIZE), _MOST_COMPONENTS)
        return predictive(mean, variance, self._site.mixture(MIXTURE_SIZE, x), self._site.mixture(many, x))

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        return partial(self._moments, balanced_choice(generator, self._count, count))

    def hyperparameters(self, scaling: Scaling) -> Values:
        return dict(self.parameters)

    def _fingerprint(self) -> Tensor:
        return torch.cat(self._site.plain(torch.arange(1), self.example[None]), -1).detach()


def _function(model: Any, scaling: Scaling | None) -> Callable[..., Any]:
    return model.program if scaling is None else lambda x, y=None: model._program(scaling, x, y)


def _bind(function: Callable[..., Any], x: Tensor, y: Tensor) -> tuple[Program, Sites, bool]:
    """The program on this data, and whether it wants its one input flat. Single columns go in the form that works."""
    forms = [(False, y.shape[1] == 1), (x.shape[1] == 1, y.shape[1] == 1), (False, False)]
    errors: list[Exception] = []
    for flat_x, flat_y in dict.fromkeys(forms):
        program = Program(function, (x[:, 0] if flat_x else x, y[:, 0] if flat_y else y), None)
        try:
            with isolated(), short_spans(ROUGH):
                sites = find_sites(program)
        except (ValueError, RuntimeError, IndexError) as error:
            errors.append(error)
            continue
        if "y" not in sites.observed:
            raise InputError('the program must observe its targets at a site named "y": pyro.sample("y", ..., obs=y)')
        return program, sites, flat_x
    raise errors[min(1, len(errors) - 1)] if "observes shape" in str(errors[0]) else errors[0]


def predicts_all_targets(model: Model, x: Tensor, y: Tensor) -> bool:
    """Whether the site "y" takes all of several targets. If it takes one, each gets a fit of its own."""
    try:
        _bind(_function(model, None), x, y)
    except (ValueError, RuntimeError):
        return False
    return True


def _has_program(method: type, model: Model) -> bool:
    return model._has_own_program or (model._predicts_by_program and hasattr(model, "program"))


@fits(ProgramMethod, Model, when=_has_program)
def fit_program(
    method: ProgramMethod,
    model: Model,
    data: Data,
    seed: int,
    start: Belief | None,
    shortcut: Callable[[Program, Sites], Values | None] | None = None,
) -> ProgramBelief:
    """What a model with no algorithm of its own falls back on. Draws from a `shortcut` spare it the method."""
    function = _function(model, scaling := None if model._has_own_program else data.scaling)
    program, sites, flat_x = _bind(function, data.x, data.y)
    longer = _bind(function, torch.cat([data.x, data.x[:1]]), torch.cat([data.y, data.y[:1]]))[1].latent
    if looped := longer.keys() - sites.latent.keys():
        raise InputError(
            f"the site {min(looped)!r} comes from a Python loop over rows, so the program cannot predict new rows; "
            "put it in a pyro.plate, or use dubio.sample"
        )
    shared = [name for name, latent in sites.latent.items() if longer.get(name) == latent]
    if not torch.equal(sites.observed["y"].flatten(), data.y.flatten()):
        raise InputError(
            'the site "y" must observe y itself, or predictions would be of something else; transform y first'
        )
    may_cut = shortcut and method.compile and len(shared) == len(sites.latent)
    found = (shortcut and may_cut and shortcut(program, sites)) or _infer(method, program, sites, seed)
    found = {name: values.flatten(0, 1) for name, values in found.items() if name in sites.latent}
    draws = {name: found[name][thinned(len(found[name]))] for name in shared}
    with isolated(), torch.no_grad():
        first = {name: values[0] for name, values in found.items()}
        fn, fitted = read_site(
            program, first, "y", lambda fn: (fn := elementwise(fn, len(data.x)), moments(fn)["mean"])
        )
    family = next((name for name, cls in _FAMILIES.items() if isinstance(fn, cls)), "other")
    if model.classifies and family not in ("bernoulli", "categorical"):
        raise InputError(f'{type(model).__name__} classifies, so its site "y" must be Bernoulli or Categorical')
    kinds, labels = 2 if family == "bernoulli" else getattr(fn, "_num_events", 0), int(data.y.max()) + 1
    if model.classifies and kinds != labels:
        raise InputError(
            f'the site "y" of {type(model).__name__} has {kinds} classes, but y has {labels} labels, so they cannot be '
            "matched; every class must occur in y"
        )
    family = "two classes" if model.classifies and family == "bernoulli" else family
    learned = {name: value for name, value in program.parameters.constrained().items() if not name.startswith(HIDDEN)}
    belief = ProgramBelief(
        model, draws, flat_x, family, data.x[:4].clone(), scaling, learned, len(shared) < len(found), method.compile
    )
    # The first and the last rows alone, without y, must get what they got among all the rows.
    by_row = {name: _row_axis(sites.latent[name].shape, longer[name].shape) for name in found if name not in shared}
    for rows in torch.arange(len(data.x))[:2], torch.arange(len(data.x))[-2:]:
        own = first | {name: first[name].index_select(axis, rows) for name, axis in by_row.items()}
        with isolated(), torch.no_grad():
            alone = program.on((data.x[rows, 0] if flat_x else data.x[rows],))
            mean = read_site(alone, own, "y", lambda fn: moments(elementwise(fn, min(len(data.x), 2)))["mean"])
        if not torch.allclose(mean.reshape(len(rows), -1), fitted.reshape(len(data.x), -1)[rows], equal_nan=True):
            warn("the program's prediction for a row depends on the other rows, or on y, so new rows will be wrong")
            break
    return belief


def _infer(method: ProgramMethod, program: Program, sites: Sites, seed: int) -> Values:
    """A method that would hold the program's parameters at their initial values gets them as SVI learns them."""
    if program.parameters.registered and not method._learns_parameters:
        if not sites.latent:
            method = SVI(compile=method.compile)
        else:
            warn_of(SVI(compile=method.compile)._learn_parameters(program, sites, seed), SVI())
    return dict(method._infer(program, seed)[1].sites)


def _row_axis(shape: tuple[int, ...], longer: tuple[int, ...]) -> int:
    if len(axes := [axis for axis, sizes in enumerate(zip(shape, longer, strict=True)) if len(set(sizes)) > 1]) != 1:
        raise InputError(
            "a latent site has several axes of rows, so the program cannot predict new ones; use dubio.sample"
        )
    return axes[0]
