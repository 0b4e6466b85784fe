import math
from itertools import product

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceEnum_ELBO
from scipy import stats

import dubio
from dubio import inference
from dubio.models import HiddenMarkov
from tests.checks import check_close, check_moments, double

pytestmark = pytest.mark.xdist_group("hidden_markov")

RNG = np.random.default_rng(0)
TRANSITIONS, EMISSIONS, INITIAL = RNG.dirichlet([1] * 3, 3), RNG.dirichlet([1] * 4, 3), RNG.dirichlet([1] * 3)
TRANSITIONS[0] = [0, 0.25, 0.75]
Y = [3, 0, math.nan, 1, 1, 2]
KINDS = {
    "table": (EMISSIONS, lambda y: EMISSIONS[:, int(y)]),
    "normal": (torch.distributions.Normal(double([0, 1, 3]), 0.5), stats.norm([0, 1, 3], 0.5).pdf),
}


def path_probabilities(y, likelihood):
    found = {}
    for path in product(range(3), repeat=len(y)):
        emitted = [likelihood(value)[state] for state, value in zip(path, y, strict=True) if not math.isnan(value)]
        found[path] = INITIAL[path[0]] * TRANSITIONS[path[:-1], path[1:]].prod() * np.prod(emitted)
    return found


def over_all_paths(y, likelihood):
    joint = np.zeros((len(y), 3))
    for path, probability in path_probabilities(y, likelihood).items():
        joint[range(len(y)), path] += probability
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
    check_close([filtered.log_likelihood, smoothed.log_likelihood, enumerated, model.log_prob(Y)], log_likelihood)


@pytest.mark.parametrize("kind", KINDS)
def test_the_likeliest_path_and_drawn_paths_agree_with_listing_all_paths(kind):
    emissions, likelihood = KINDS[kind]
    model, paths = (
        HiddenMarkov(transitions=TRANSITIONS, emissions=emissions, initial=INITIAL),
        path_probabilities(Y, likelihood),
    )
    assert tuple(inference.viterbi(model, Y).tolist()) == max(paths, key=paths.get)
    drawn = inference.hmm_filter(model, Y).draw(20_000).numpy() @ 3 ** np.arange(6)[::-1]
    counts, expected = np.bincount(drawn, minlength=len(paths)), np.array(list(paths.values())) / sum(paths.values())
    assert (
        np.minimum(stats.binom.cdf(counts, 20_000, expected), stats.binom.sf(counts - 1, 20_000, expected)).min() > 1e-8
    )


def test_a_path_has_a_state_for_each_row_whatever_the_order_and_the_gaps():
    model = HiddenMarkov(transitions=[[0.6, 0.4], [0.4, 0.6]], emissions=np.eye(2))
    y = pd.Series([1, 0, 0, 1, 1], pd.to_datetime([f"2020-01-0{day}" for day in (7, 6, 1, 2, 3)]))
    assert inference.viterbi(model, y).tolist() == y.tolist()
    assert [path.tolist() for path in inference.viterbi(model, [[0], [1, 0]])] == [[0], [1, 0]]
    assert len(inference.hmm_smoother(model, y).index) == 7


def test_many_states_take_the_loop_that_is_not_unrolled():
    rng = np.random.default_rng(1)
    model = HiddenMarkov(transitions=rng.dirichlet([1] * 11, 11), emissions=rng.dirichlet([1] * 4, 11))
    filtered, smoothed = (find(model, [0, 3, 1, 2] * 300) for find in (inference.hmm_filter, inference.hmm_smoother))
    check_close([*smoothed.probs[-1], smoothed.log_likelihood], [*filtered.probs[-1], filtered.log_likelihood])


def regimes(y, enumerated=False):
    moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2) + 3 * torch.eye(2)).to_event(1))
    first = pyro.sample("first", dist.Beta(2.0, 2.0))
    means = pyro.sample("means", dist.Normal(double([-1, 2]), 0.5).to_event(1))
    model = HiddenMarkov(transitions=moves, emissions=dist.Normal(means, 0.7), initial=[first, 1 - first])
    return model.program(y) if enumerated else model.observe("y", y)


def test_the_term_has_the_compiled_density_and_gradient_of_enumerated_states():
    y = [-1.2, 0.3, math.nan, 2.5, 1.7, -0.4]
    summed, enumerated = (inference.log_density(regimes, args=(y, flag), compile=not flag) for flag in (False, True))
    assert summed.compiled
    point = double([0.3, -1, 0.5, -0.7, 1.5])
    for ours, theirs in zip(summed(point), enumerated(point), strict=True):
        check_close(ours, theirs)


def test_a_term_gives_the_conjugate_posterior_where_the_states_are_seen():
    def chain(y):
        stay = pyro.sample("stay", dist.Beta(1.0, 1.0))
        HiddenMarkov(transitions=[[stay, 1 - stay], [1 - stay, stay]], emissions=np.eye(2)).observe("y", y)

    trace = dubio.sample(chain, args=([[0] * 9 + [1] * 4, [1, 1, 0, 0, 0, 0]],))
    assert trace.compiled
    check_moments(trace["stay"], stats.beta(16, 3).mean(), stats.beta(16, 3).std())
    # The last sequence ends in 0. Its 200 draws of `stay` have a standard error of 0.006, and the futures as much.
    check_close(trace.forecast(1).mean, [3 / 19], atol=0.05)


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
