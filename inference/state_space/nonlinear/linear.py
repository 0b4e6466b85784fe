"""A linear model in the form that the particle filter takes. Its matrices are each step's control and covariates."""

from functools import cache

import numpy as np
from torch import Tensor

from dubio.core.distributions.covariances import triangular_root
from dubio.inference.state_space.nonlinear.inputs import Inputs, require_sensors
from dubio.inference.state_space.nonlinear.system import System, prepared
from dubio.models.state_space import LinearGaussian, StateSpace


def _affine(x: Tensor, packed: Tensor) -> Tensor:
    matrix = packed.reshape(-1, len(x) + 1)
    return matrix[:, :-1] @ x + matrix[:, -1]


@cache
def _template(states: int) -> StateSpace:
    return StateSpace(transition=_affine, observation=_affine, initial_mean=np.zeros(states), initial_cov=1)


def _packed(matrices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    packed = np.empty((max(len(matrices), len(offsets)), matrices.shape[1], matrices.shape[2] + 1))
    packed[..., :-1], packed[..., -1] = matrices, offsets
    return packed.reshape(len(packed), -1)


def gathered(
    model: LinearGaussian, y: np.ndarray | int, controls: np.ndarray | None, start: int
) -> tuple[System, Inputs]:
    """As `inputs.gathered`."""
    stop, first, size = start + (y if isinstance(y, int) else len(y)), max(start - 1, 0), model._states
    model._require_steps(stop)
    controls = model._controls(controls, stop - 1 - first)
    moves, noise = np.zeros((1, size * (size + 1))), np.zeros((1, size, size))
    if stop > 1:
        moves = _packed(model._slots("transition", first, stop - 1), model._drifts(controls, first, stop - 1))
        noise = triangular_root(model._slots("transition_cov", first, stop - 1))
        moves, noise = (np.concatenate([each[: start == 0 and len(each) > 1], each]) for each in (moves, noise))
    sensors = _packed(*(model._slots(name, start, stop) for name in ("observation", "observation_offset")))
    system = prepared(_template(size), moves[0], sensors[0], shares=False)
    require_sensors(y := np.full((1, model._sensors), np.nan) if isinstance(y, int) else y, system)
    return system, Inputs(
        np.zeros(1), moves, noise, y, sensors, triangular_root(model._slots("observation_cov", start, stop))
    )
