"""The posterior's mode, alone or with a Gaussian around it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dubio.core.errors import InputError, listing
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count
from dubio.inference.approximations.accuracy import check_gaussian
from dubio.inference.approximations.guide_fitting import first_guide, result_of, train_guide
from dubio.inference.programs.approximation import Approximation
from dubio.inference.programs.density import Density
from dubio.inference.programs.method import ProgramMethod, Result
from dubio.inference.programs.mode import DENSE_UP_TO, find_mode
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target


@dataclass(frozen=True, kw_only=True)
class MAP(ProgramMethod, kind="map"):
    """The maximum a posteriori estimate by L-BFGS, as a single draw. It is the mode of the sites as they are written.

    It learns any `pyro.param`s and module weights too: a network's by Adam, as `SVI` does.

    Args:
        starts: The number of random starts, of which the best is kept. Parameters start once, from their own values.
    """

    starts: Count = 3

    _learns_parameters = True

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        rng = numpy_stream(seed, "mode")
        if sites.parameters:
            guide = first_guide(program, sites, "point", 0, rng)
            return result_of(*train_guide(program, sites, guide, rng=rng, compile=compile), 1, compile)
        target = Target(Density(program, sites, jacobian=False), rng, compile=compile)
        mode = find_mode(target, rng, starts=self.starts)
        point_mass = Approximation.from_covariance(mode.point, np.zeros(target.size))
        return Result.of(target, mode.point[None, None], {}, mode.problems(), point_mass)


@dataclass(frozen=True, kw_only=True)
class Laplace(ProgramMethod, kind="laplace"):
    """Laplace's approximation (MacKay, 1992): a Gaussian at one mode, with minus the Hessian there as its precision.

    Both are taken in the unconstrained coordinates, with the Jacobian, so the mode is not that of `MAP`. The Hessian is
    by differences of the gradient; for a `NeuralNetwork` it is the Gauss-Newton matrix.

    Args:
        draws: How many draws to take from the Gaussian.
        starts: The number of random starts in the search for the mode.
        structure: For a `NeuralNetwork`, the full covariance of the last layer, or a variance for every weight.
    """

    draws: Count = 4000
    starts: Count = 3
    structure: Literal["last_layer", "diagonal"] = "last_layer"

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        density, rng = Density(program, sites), numpy_stream(seed, "mode")
        if density.size > DENSE_UP_TO:
            raise InputError(f"Laplace takes at most {DENSE_UP_TO:,} latent values, not {density.size:,}; use SVI")
        target = Target(density, rng, compile=compile)
        mode = find_mode(target, rng, starts=self.starts, dense_up_to=DENSE_UP_TO)
        if (flat := mode.flat()).any():
            names = listing(np.array(density.coordinate_names())[flat].tolist())
            raise InputError(
                f"the density does not curve down in every direction of {names}, so no Gaussian fits; "
                "the data do not determine them, or there is no mode. Give them proper priors, or use NUTS"
            )
        # Rounding can flip or turn eigenvectors, and the draws with them. The symmetric root does not change.
        assert mode.vectors is not None
        gaussian = Approximation(mode.point, np.zeros(target.size), mode.root() @ mode.vectors.T)
        points = gaussian.draw(self.draws, rng)
        statistics, problems = check_gaussian(target, gaussian, points)
        return Result.of(target, points[None], statistics, mode.problems() + problems, gaussian)
