import math
from itertools import product

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import TraceEnum_ELBO
from scipy import stats

import dubio
from dubio import inference
from dubio.models import HiddenMarkov
from tests.checks import check_close, double

RNG = np.random.default_rng(0)
TRANSITIONS, EMISSIONS, INITIAL = RNG.dirichlet([1] * 3, 3), RNG.dirichlet([1] * 4, 3), RNG.dirichlet([1] * 3)
TRANSITIONS[0] = [0, 0.25, 0.75]
Y = [3, 0, math.nan, 1, 1, 2]
KINDS = {
    "table": (EMISSIONS, lambda y: EMISSIONS[:, int(y)]),
    "normal": (torch.distributions.Normal(double([0, 1, 3]), 0.5), stats.norm([0, 1, 3], 0.5).pdf),
}


def over_all_paths(y, likelihood):
    joint = np.zeros((len(y), 3))
    for path in product(range(3), repeat=len(y)):
        emitted = [likelihood(value)[state] for state, value in zip(path, y, strict=True) if not math.isnan(value)]
        joint[range(len(y)), path] += INITIAL[path[0]] * TRANSITIONS[path[:-1], path[1:]].prod() * np.prod(emitted)
    return joint / joint[0].sum(), np.log(joint[0].sum())


@pytest.mark.parametrize("kind", KINDS)
def test_the_filter_the_smoother_and_the_program_equal_summing_over_all_paths(kind):
    emissions, likelihood = KINDS[kind]
    model = HiddenMarkov(transitions=TRANSITIONS, emissions=emissions, initial=INITIAL)
    filtered, smoothed = inference.hmm_filter(model, Y), inference.hmm_smoother(model, Y)
    probs, log_likelihood = over_all_paths(Y, likelihood)
    check_close(smoothed.probs, probs)
    check_close(filtered.probs[1:4], [over_all_paths(Y[:steps], likelihood)[0][-1] for steps in (2, 3, 4)])
    enumerated = -TraceEnum_ELBO(max_plate_nesting=0).loss(model.program, lambda y: None, Y)
    check_close([filtered.log_likelihood, smoothed.log_likelihood, enumerated], log_likelihood)


def test_a_state_too_unlikely_for_a_float_can_come_back():
    model = HiddenMarkov(transitions=np.eye(2), emissions=[[0.9, 0.1], [0.1, 0.9]])
    states = inference.hmm_smoother(model, [0] * 2000 + [1] * 2001)
    check_close(states.probs, np.tile([0.1, 0.9], (4001, 1)), 1e-7)
    check_close(states.log_likelihood, 2000 * math.log(0.09) + math.log(0.5))


def test_the_program_simulates():
    model = HiddenMarkov(transitions=[[0, 1], [1, 0]], emissions=[[0, 0, 1], [1, 0, 0]], initial=[0, 1])
    assert pyro.poutine.seed(model.program, 0)(steps=4).tolist() == [0, 2, 0, 2]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0, 0, 1, 0], "impossible at step 2"),
        ([0, 2], "2.0 at step 1, but the symbols are 0 to 1"),
        ([-1], "symbols"),
        ([0.5], "symbols"),
        ([], "one or more steps"),
    ],
)
def test_bad_observations_are_named(y, message):
    with pytest.raises(dubio.InputError, match=message):
        inference.hmm_filter(HiddenMarkov(transitions=np.eye(2), emissions=np.eye(2)), y)
