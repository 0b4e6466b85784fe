"""The parameters of a state-space model, by maximum likelihood."""

from collections.abc import Mapping, Sequence
from typing import Any

from dubio.core.settings import Count, checked
from dubio.inference.state_space.fits import fitter
from dubio.inference.state_space.parameters import EitherLibrary, named_parameters


def maximum_likelihood(
    model: Any,
    y: Any,
    controls: Any = None,
    *,
    learn: Sequence[str] | Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    starts: int | None = None,
    seed: int = 0,
) -> Any:
    """The model under which `y` is most probable, by the prediction error decomposition (Durbin and Koopman, 2012).

    The search is BFGS on exact gradients, and does not depend on units. A covariance that is None is learned as
    diagonal. One that is given is a starting point, and keeps its zero variances, and its diagonal form if it has one.
    A `models.Structural` learns its parameters that are None, and its fit can `forecast`. A `models.HiddenMarkov` is
    fitted by EM; its `y` may be a list of sequences, and `learn` names its parts or its emissions' parameters.

    Args:
        model: A state-space model; or, for any other structure, a function from keyword parameters to one.
        y: The observations, as for `kalman_filter`.
        controls: As for `kalman_filter`. For a `models.Structural`, the regressors `[T, K]`.
        learn: For a model, the names of its unknown arrays; None is the covariances that are None, or else both.
            For a function, each parameter's name and its starting number or array.
        bounds: For a function, open limits by name, such as `(0, math.inf)` for a variance. None sets no limits.
        starts: The number of starting points. The best result is kept. None tries more until two agree.
        seed: Fixes the starting points after the first.
    """
    starts, first, build = starts if starts is None else checked(starts, Count, "starts"), model, None
    if callable(model):
        named = named_parameters(EitherLibrary(model), learn, bounds)
        first, build = named.model(named.start), model
    # A call through functools would put its line, and not the user's, in warnings.
    return fitter.dispatch(type(first))(
        first, y, controls, build=build, learn=learn, bounds=bounds, starts=starts, seed=seed
    )
