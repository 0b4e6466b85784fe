"""The native likelihood and its gradient, against the square-root filter and its differences."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from dubio import inference
from dubio.core.progress import progress
from dubio.inference.state_space.objective import ArrayLikelihood, arrays_of
from dubio.inference.state_space.parameters import named_parameters
from dubio.inference.state_space.point_likelihood import AffineLikelihood, FunctionLikelihood
from dubio.models import LinearGaussian
from dubio.native.jit import call_on_rows
from tests.checks import check_close
from tests.inference.state_space.stacked import random_problem

pytestmark = pytest.mark.xdist_group("state_space")
STABLE = np.array([[0.5, 0.2, 0], [-0.3, 0.6, 0.1], [0, 0.4, -0.2]])
PROBLEMS = {
    "constant": {},
    "varying": {"varying": True},
    "five sensors": {"sensors": 5, "states": 2},
    "diffuse": {"initial_cov": math.inf},
    "partly diffuse": {"initial_cov": [math.inf, 2, math.inf], "varying": True},
    "vague": {"initial_cov": [1e13, 1e11, 1e12]},
    "stationary": {"initial_cov": "stationary", "initial_mean": None, "transition": STABLE},
    "perfect sensors": {"observation_cov": 0, "initial_cov": math.inf},
    "in several blocks": {
        "steps": 3000,
        "states": 7,
        "transition": 0.9 * np.roll(np.eye(7), 1, 0),
        "initial_cov": math.inf,
    },
}


@pytest.mark.parametrize("changes", PROBLEMS.values(), ids=PROBLEMS)
def test_the_value_and_every_derivative_are_those_of_the_square_root_filter(changes):
    model, y, controls = random_problem(0, **changes)
    expected, rng = inference.kalman_filter(model, y, controls).log_likelihood, np.random.default_rng(1)
    value, score = ArrayLikelihood(model, y, controls)({}, model._states, True)
    live = {name: getattr(model, name).clone().requires_grad_() for name in arrays_of(model)}
    (total := replace(model, **live).log_prob(y, controls)).backward()
    check_close([value, total.item()], [expected, expected])
    for name, array in live.items():
        array, direction = array.detach().numpy(), rng.normal(size=array.shape)
        if name.endswith("cov"):
            direction = (direction + direction.mT) * np.nan_to_num(array, posinf=0)
        ends = (replace(model, **{name: array + step * direction}) for step in (1e-6, -1e-6))
        slope = np.subtract(*(inference.kalman_filter(end, y, controls).log_likelihood.item() for end in ends)) / 2e-6
        native = np.sum(score[name] * direction[: len(score[name])])
        check_close([native, np.sum(live[name].grad.numpy() * direction)], [slope, slope], 1e-4, 1e-6 * len(y))


def test_the_derivatives_in_the_readings_and_controls_are_right_too():
    model, y, controls = random_problem(0, initial_cov=math.inf)
    present, inputs = torch.tensor(np.isfinite(y)), (np.nan_to_num(y), controls)
    assert torch.autograd.gradcheck(
        lambda y, controls: model.log_prob(y.where(present, math.nan), controls),
        [torch.tensor(values, requires_grad=True) for values in inputs],
    )


def test_a_level_far_from_zero_loses_no_digits():
    model = LinearGaussian(transition=[[1, 1], [0, 1]], observation=[1, 0], transition_cov=[1, 0.1], observation_cov=1)
    y = np.random.default_rng(0).normal(size=50).cumsum()
    check_close(model.log_prob(y + 1e9), model.log_prob(y), 1e-6)


def test_a_certain_reading_adds_nothing_and_an_impossible_one_has_no_density():
    model = LinearGaussian(transition=1, observation=0.3, transition_cov=0, observation_cov=0, initial_cov=0.7)
    check_close(model.log_prob([2, 2, 2]), model.log_prob([2]))
    assert model.log_prob([2, 2, 3]) == -math.inf


def test_the_native_objective_is_the_one_in_python():
    def build(memory, push, noise):
        arrays = {"transition": [[memory, 1], [0, 2 * memory - 1]], "control": [push, 1], "transition_cov": [noise, 2]}
        return LinearGaussian(observation=[[1, push]], observation_cov=1 + noise, **arrays)

    bounds, (y, controls) = (
        {"memory": (0, 1), "noise": (0.1, math.inf)},
        np.random.default_rng(0).normal(size=(2, 30, 1)),
    )
    parameters = named_parameters(build, {"memory": 0.6, "push": -2, "noise": 3}, bounds)
    general = FunctionLikelihood(parameters, y, controls[:-1], progress("", None))
    affine, point, native = AffineLikelihood.of(general), np.array([[1.2, 0.4, -0.7]]), np.empty((1, 4))
    objective = affine.fastest({"transition", "observation"})
    call_on_rows(objective.handle, point, native)
    check_close(np.hstack(affine(point[0])), native[0])
    check_close(np.hstack(general(point[0])), native[0], 1e-5)
