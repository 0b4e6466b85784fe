"""The posterior over functions that a user's own Pyro program implies, given draws of its latent sites."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from dubio.core.dispatch import fits
from dubio.core.distributions.predictive import ClassPredictive, GaussianMixture, Predictive
from dubio.core.errors import InputError, listing, warn
from dubio.core.isolation import isolated
from dubio.core.protocols import Belief, Data, Fingerprinted, Functions, Model
from dubio.core.randomness import balanced_choice, thinned
from dubio.core.scaling import Scaling
from dubio.inference.programs.likelihoods import BinaryPredictive, SitePredictive, elementwise, moments
from dubio.inference.programs.method import ProgramMethod
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import Values, for_each_draw, replay
from dubio.inference.programs.sites import Sites, find_sites

_FAMILIES = {"normal": Normal, "bernoulli": Bernoulli, "categorical": Categorical}


@dataclass(frozen=True, eq=False)
class ProgramBelief(Fingerprinted, Belief, kind="program_belief"):
    model: Model
    draws: Values  # each [K, ...]
    flat_x: bool
    family: str  # "normal", "bernoulli", "two classes", "categorical" or "other"
    example: Tensor  # a few rows of x
    scaling: Scaling | None = None  # None where the program works in the user's units

    def _each(self, draws: Values, x: Tensor, read: Callable[[Any], Values]) -> Values:
        """`read` of the distribution of "y" under each draw, at `x` `[S or 1, N, D]`, as `[S, N, L]`."""
        if x.shape[1] == 0:  # Pyro's plates cannot be empty
            return {name: value[:, :0] for name, value in self._each(draws, self.example[None], read).items()}
        count = len(next(iter(draws.values())))

        def once(arguments: dict[str, Any]) -> Values:
            rows = arguments.get("x", x[0])
            program = Program(_function(self.model, self.scaling), (), None)
            program.arguments = (rows[:, 0] if self.flat_x else rows,), {}
            fn = elementwise(replay(program, arguments["sites"], stop_at=("y",))["y"]["fn"], len(rows))
            return {name: value.reshape(len(rows), -1) for name, value in read(fn).items()}

        with isolated():
            return for_each_draw(once, {"sites": draws} | ({"x": x} if len(x) > 1 else {}), count, "predicting")

    def _moments(self, draws: Values, x: Tensor) -> Values:
        found = self._each(draws, x, moments)
        both = self.family == "two classes"
        return found | {"mean": torch.cat([1 - found["mean"], found["mean"]], -1)} if both else found

    def predict(self, x: Tensor) -> Predictive:
        found = self._moments(self.draws, x[None])
        if self.family in ("two classes", "categorical"):
            return ClassPredictive.from_members(found["mean"])
        if self.family == "normal":
            return GaussianMixture(found["mean"], 0.0, found["variance"])
        predictive = BinaryPredictive if self.family == "bernoulli" else SitePredictive
        return predictive(found["mean"], found["variance"], lambda read: self._each(self.draws, x[None], read))

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        chosen = balanced_choice(generator, len(next(iter(self.draws.values()))), count)
        draws = {name: values[chosen] for name, values in self.draws.items()}

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            found = self._moments(draws, x)
            return found["mean"], found["variance"]

        return evaluate

    def _fingerprint(self) -> Tensor:
        found = self._each({name: values[:1] for name, values in self.draws.items()}, self.example[None], moments)
        return torch.cat(list(found.values()), -1).detach()


def _function(model: Any, scaling: Scaling | None) -> Callable[..., Any]:
    return model.program if scaling is None else lambda x, y=None: model._program(scaling, x, y)


def _bind(function: Callable[..., Any], x: Tensor, y: Tensor) -> tuple[Program, Sites, bool]:
    """The program on this data, and whether it wants its one input flat. Single columns go in the form that works."""
    forms = [(False, y.shape[1] == 1), (x.shape[1] == 1, y.shape[1] == 1), (False, False)]
    errors: list[Exception] = []
    for flat_x, flat_y in dict.fromkeys(forms):
        program = Program(function, (x[:, 0] if flat_x else x, y[:, 0] if flat_y else y), None)
        try:
            with isolated():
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
def fit_program(method: ProgramMethod, model: Model, data: Data, seed: int, start: Belief | None) -> ProgramBelief:
    """What a model with no algorithm of its own falls back on."""
    function = _function(model, scaling := None if model._has_own_program else data.scaling)
    program, sites, flat_x = _bind(function, data.x, data.y)
    longer = _bind(function, torch.cat([data.x, data.x[:1]]), torch.cat([data.y, data.y[:1]]))[1].latent
    if local := [repr(name) for name in longer if name not in sites.latent or longer[name] != sites.latent[name]]:
        raise InputError(
            f"the site {listing(local)} has a value for each row, so the program cannot predict new rows; "
            "integrate it out, or use dubio.sample"
        )
    if not torch.equal(sites.observed["y"].flatten(), data.y.flatten()):
        raise InputError(
            'the site "y" must observe y itself, or predictions would be of something else; transform y first'
        )
    if sites.parameters:
        raise InputError(
            f"give the parameter {listing(sites.parameters)} a prior with pyro.sample, or use dubio.sample"
        )
    result = method._infer(program, seed)[1]
    found = {name: values.flatten(0, 1) for name, values in result.sites.items() if name in sites.latent}
    draws = {name: values[thinned(len(values))] for name, values in found.items()}
    with isolated():
        site = replay(program, {name: values[0] for name, values in draws.items()}, stop_at=("y",))["y"]
        fn = elementwise(site["fn"], len(data.x))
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
    belief = ProgramBelief(model, draws, flat_x, family, data.x[:4].clone(), scaling)
    # The first and the last rows alone, without y, must get what they got among all the rows.
    fitted, first = moments(fn)["mean"].reshape(len(data.x), -1), {name: v[:1] for name, v in draws.items()}
    for rows in (slice(2), slice(-2, None)):
        if not torch.allclose(
            belief._each(first, data.x[None, rows], moments)["mean"][0], fitted[rows], equal_nan=True
        ):
            warn("the program's prediction for a row depends on the other rows, or on y, so new rows will be wrong")
            break
    return belief
