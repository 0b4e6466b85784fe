"""A user's program, plus a model of what it leaves unexplained."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.distributions.predictive import GaussianMixture
from dubio.core.errors import InputError
from dubio.core.posterior import Posterior
from dubio.core.protocols import Belief, Data, Functions, Model
from dubio.core.randomness import derive, thinned
from dubio.core.scaling import Scaling
from dubio.inference.fitting import method_for, refit
from dubio.inference.program_models.belief import ProgramBelief, fit_program
from dubio.inference.programs.method import ProgramMethod
from dubio.models.pyro_program import PyroProgram

_AVERAGED = 32  # draws of the program, whose mean the residuals are taken from


@dataclass(frozen=True, eq=False)
class ResidualBelief(Belief, kind="residual_belief"):
    """The discrepancy of Kennedy and O'Hagan (2001), fitted in two stages: the program first, as if it were right.

    So the program explains all that it can, and the two parts are taken to be independent.
    """

    program: ProgramBelief
    residual: Posterior

    def predict(self, x: Tensor) -> GaussianMixture:
        means, rest = self.program._moments(torch.arange(self.program._count), x[None])[0], self.residual.predict(x)
        return GaussianMixture(means + rest.mean, rest.epistemic_variance, rest.aleatoric_variance)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        known = self.program.draw(count, generator)
        learned = self.residual.draw(count, int(torch.randint(2**62, (), generator=generator)))

        def both(x: Tensor) -> tuple[Tensor, Tensor]:
            rest, noise = learned._evaluate(x)
            return known(x)[0] + rest, noise

        return both

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return self.program.hyperparameters(scaling)


def has_residual(model: Model) -> bool:
    return isinstance(model, PyroProgram) and model.residual is not None


def with_residual(program: ProgramBelief, data: Data, seed: int, start: Belief | None) -> ResidualBelief:
    assert isinstance(program.model, PyroProgram)
    model = program.model.residual
    assert model is not None
    if program.family not in ("normal", "other"):
        raise InputError(f'a residual is added to a number, but the site "y" is {program.family}')
    with torch.no_grad():
        explained = program._moments(thinned(program._count, _AVERAGED), data.x[None])[0].mean(0)
    earlier = start.residual if isinstance(start, ResidualBelief) else None
    rest = refit(model, method_for(model, None), data.x, data.y - explained, derive(seed, "residual"), earlier)
    return ResidualBelief(program, rest)


@fits(ProgramMethod, PyroProgram, when=lambda _, model: has_residual(model))
def fit_with_residual(method: ProgramMethod, model: Model, data: Data, seed: int, start: Belief | None) -> Belief:
    return with_residual(fit_program(method, model, data, seed, None), data, seed, start)
