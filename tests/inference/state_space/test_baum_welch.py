"""Fitting hidden Markov models. The oracle is the plain forward recursion in torch, and its gradient."""

import math

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import dubio
from dubio import inference
from dubio.core.isolation import seeded
from dubio.inference.state_space.markov.newton import learnable
from dubio.models import HiddenMarkov
from dubio.models.state_space.emissions import rebuilt
from tests.checks import check_close, double

pytestmark = pytest.mark.xdist_group("hidden_markov")
STICKY, VAGUE = [[0.95, 0.05], [0.1, 0.9]], [[0.7, 0.3], [0.3, 0.7]]
SLANT = double([[[1, 0], [0.8, 0.6]], [[2, 0], [-1, 1]]])
# Each is built from a number that is 0 for the truth and 1 for the start.
FAMILIES = {
    "categorical": lambda a: dist.Categorical(double([[8, 3, 1], [1, 2, 8]]) + 3 * a),
    "normal": lambda a: dist.Normal(double([0, 4]) + a, 1.0 + a),
    "diagonal": lambda a: dist.Normal(double([[0, 0], [4, -3]]) + a, 1.0 + a).to_event(1),
    "full": lambda a: dist.MultivariateNormal(double([[0, 0], [4, 3]]) + a, scale_tril=SLANT * (1 + a)),
    "poisson": lambda a: dist.Poisson(double([2, 9]) + a),
    "bernoulli": lambda a: dist.Bernoulli(logits=double([[-1.5] * 3, [1.5] * 3]) / (1 + a)).to_event(1),
    "exponential": lambda a: dist.Exponential(double([0.1, 4]) + a),
    "gamma": lambda a: dist.Gamma(double([2, 20]) + a, 2.0 + a),
    "binomial": lambda a: dist.Binomial(12, double([0.2, 0.7]) + a / 10),
    "mixture": lambda a: dist.MixtureSameFamily(
        dist.Categorical(double([1, 1])), dist.Normal(double([[0, 6], [20, 26]]) + a, 1.0 + a)
    ),
}


def simulated(emissions, steps, transitions=STICKY, seed=0, **more):
    with seeded(seed):
        return HiddenMarkov(transitions=transitions, emissions=emissions, **more).distribution(steps).sample()


def plain_scores(fn, y):
    """Whatever is missing is left out of the distribution, for one step at a time."""
    scores = fn.log_prob(y.nan_to_num(1.0)[:, None]).clone()
    for step in y.isnan().reshape(len(y), -1).any(1).nonzero()[:, 0].tolist():
        if not (seen := ~y[step].isnan()).any():
            scores[step] = 0
        elif isinstance(fn, dist.MultivariateNormal):
            marginal = dist.MultivariateNormal(fn.loc[:, seen], fn.covariance_matrix[:, seen][..., seen])
            scores[step] = marginal.log_prob(y[step, seen])
        else:
            scores[step] = fn.base_dist.log_prob(y[step].nan_to_num(1.0))[:, seen].sum(1)
    return scores


def plain_log_likelihood(initial, transitions, fn, sequences):
    total = 0
    for y in sequences:
        belief = initial
        for chances in plain_scores(fn, y).exp():
            total = total + (joint := belief * chances).sum().log()
            belief = joint / joint.sum() @ transitions
    return total


@pytest.mark.parametrize("name", FAMILIES)
def test_the_fit_to_uneven_sequences_with_gaps_is_a_maximum_and_is_saved(name, tmp_path):
    true = FAMILIES[name](0)
    sequences = [simulated(true, steps, seed=steps) for steps in (250, 1, 120)]
    sequences[0][30:34] = math.nan
    sequences[2].view(-1)[::7] = math.nan
    fit = inference.maximum_likelihood(HiddenMarkov(transitions=VAGUE, emissions=FAMILIES[name](1)), sequences)
    model, shifts = fit.model, [torch.zeros(2, 2, dtype=torch.float64, requires_grad=True)]

    def shifted(owner, name, value):
        if name == "total_count":
            return value
        transform = torch.distributions.transform_to(owner.arg_constraints[name])
        shifts.append(torch.zeros_like(value, requires_grad=True))
        return transform(transform.inv(value) + shifts[-1])

    moves, fn = (model.transitions.log() + shifts[0]).softmax(1), rebuilt(model.emissions, shifted)
    value = plain_log_likelihood(model.initial, moves, fn, sequences)
    check_close([fit.log_likelihood, model.log_prob(sequences)], value.item())
    assert max(slope.abs().max() for slope in torch.autograd.grad(value, shifts)) < 0.1
    assert value > HiddenMarkov(transitions=STICKY, emissions=true).log_prob(sequences)
    assert fit.parameters.keys() == {"initial", "transitions", *learnable(true)}
    fit.save(tmp_path / "fit.dubio")
    again = dubio.load(tmp_path / "fit.dubio")
    assert type(again.model.emissions) is type(model.emissions)
    check_close(again.model.log_prob(sequences), fit.log_likelihood)
    check_close(again.forecast(3).interval(), fit.forecast(3).interval())


def test_the_likelihood_of_the_earthquake_counts_is_the_published_one():
    """Major earthquakes from 1900 to 2006, for which Zucchini and MacDonald (2009) give -341.8787."""
    text = """13 14 8 10 16 26 32 27 18 32 36 24 22 23 22 18 25 21 21 14 8 11 14 23 18 17 19 20 22 19 13 26 13 14 22 24
        21 22 26 21 23 24 27 41 31 27 35 26 28 36 39 21 17 22 17 19 15 34 10 15 22 18 15 20 15 22 19 16 30 27 29 23 20
        16 21 21 25 16 18 15 18 14 10 15 8 15 6 11 8 7 18 16 13 12 13 20 15 16 12 18 15 16 13 15 16 11 11"""
    start = HiddenMarkov(transitions=VAGUE, emissions=dist.Poisson(double([10, 30])))
    fit = inference.maximum_likelihood(start, list(map(int, text.split())))
    check_close(fit.log_likelihood, -341.8787, atol=1e-3)


@pytest.mark.parametrize("family", [dist.Normal, dist.Gumbel])
@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e4, 1e8)])
def test_the_fit_does_not_depend_on_units(family, scale, shift):
    y, means = simulated(family(double([0, 6]), 1.0), 400), double([-1, 1])
    expected = inference.maximum_likelihood(HiddenMarkov(transitions=VAGUE, emissions=family(means + 3, 2.0)), y)
    for start in (family((means + 3) * scale + shift, 2 * scale), family(means, 1.0)):  # one is in the old units
        fit = inference.maximum_likelihood(HiddenMarkov(transitions=VAGUE, emissions=start), y * scale + shift)
        check_close(fit.log_likelihood + 400 * math.log(scale), expected.log_likelihood, atol=1e-2)
        check_close((fit.parameters["loc"] - shift) / scale, expected.parameters["loc"], atol=1e-2)


def test_restarts_part_states_that_start_alike_on_a_long_series():
    true = dist.Normal(double([0, 0]), double([1, 4]))
    y, start = simulated(true, 8000), HiddenMarkov(transitions=VAGUE, emissions=dist.Normal(double([0, 0]), 1.0))
    with pytest.warns(dubio.ConvergenceWarning, match="all the states emit alike"):
        inference.maximum_likelihood(start, y, starts=1)
    fit = inference.maximum_likelihood(start, y)
    assert fit.log_likelihood > HiddenMarkov(transitions=STICKY, emissions=true).log_prob(y)
    assert inference.maximum_likelihood(start, y).log_likelihood == fit.log_likelihood
    moves = fit.model.transitions.diagonal()[fit.parameters["scale"].argsort()]
    check_close(moves, [0.95, 0.9], atol=0.035)  # the standard errors are 0.004 and 0.007


def test_structural_zeros_and_what_is_not_learned_stay():
    table, moves = [[0.7, 0.3, 0], [0.1, 0.3, 0.6]], [[0.9, 0.1], [0, 1]]
    sequences = [simulated(table, 30, moves, seed, initial=[1, 0]) for seed in range(30)]
    start = HiddenMarkov(transitions=[[0.5, 0.5], [0, 1]], emissions=[[0.5, 0.5, 0], [0.3, 0.3, 0.4]], initial=[1, 0])
    model = inference.maximum_likelihood(start, sequences, starts=6).model
    assert (model.transitions[1, 0], model.emissions[0, 2], model.initial[1]) == (0, 0, 0)
    assert model.log_prob(sequences) > HiddenMarkov(transitions=moves, emissions=table, initial=[1, 0]).log_prob(
        sequences
    )
    check_close(inference.maximum_likelihood(start, sequences, learn="transitions").model.emissions, start.emissions)


def test_one_named_parameter_is_the_weighted_mean_and_a_function_ties_two():
    y = simulated(FAMILIES["normal"](0), 300)
    start = HiddenMarkov(transitions=STICKY, emissions=dist.Normal(double([1, 3]), 1.2))
    fit = inference.maximum_likelihood(start, y, learn=["loc"])
    probs = inference.hmm_smoother(fit.model, y).probs
    check_close(fit.parameters["loc"], y @ probs / probs.sum(0), atol=1e-3)
    check_close([fit.model.emissions.scale, fit.model.transitions[0]], [[1.2, 1.2], STICKY[0]])

    def tied(means, sd):
        return HiddenMarkov(transitions=STICKY, emissions=dist.Normal(double(means), double(sd)))

    fit = inference.maximum_likelihood(
        tied, y, learn={"means": [1, 3], "sd": 2}, bounds={"sd": (0, math.inf)}, starts=1
    )
    errors = inference.hmm_smoother(fit.model, y).probs * (y[:, None] - fit.parameters["means"]) ** 2
    check_close(fit.parameters["sd"] ** 2, errors.sum() / len(y), rtol=1e-3)


def test_collapsed_and_unused_states_are_warned_of():
    y = simulated(FAMILIES["normal"](0), 300)
    start = HiddenMarkov(transitions=VAGUE, emissions=dist.Normal(double([0, 4]), 1.0))
    stuck = torch.cat([torch.zeros(50), y.clamp(min=3) + y / 10])
    with pytest.warns(dubio.ConvergenceWarning, match="state 0 has collapsed onto 50 readings"):
        assert inference.maximum_likelihood(start, stuck).log_likelihood.isfinite()
    twice = HiddenMarkov(transitions=VAGUE, emissions=FAMILIES["full"](0))
    with pytest.warns(dubio.ConvergenceWarning, match="a column that others determine"):
        inference.maximum_likelihood(twice, torch.stack([y, 2 * y], 1))
    far = HiddenMarkov(transitions=VAGUE, emissions=dist.Normal(double([0, 1000]), 1.0))
    with pytest.warns(dubio.ConvergenceWarning, match="never uses state 1"):
        assert inference.maximum_likelihood(far, y, starts=1).parameters["loc"][1] == pytest.approx(1000)
    spike = HiddenMarkov(transitions=VAGUE, emissions=dist.Normal(double([0, y.max()]), double([3, 1e-6])))
    for rescued in (far, spike):
        check_close(*(inference.maximum_likelihood(each, y).log_likelihood for each in (rescued, start)), atol=0.02)


def test_a_forecast_is_a_dated_mixture():
    y = pd.Series(simulated(FAMILIES["normal"](0), 200), pd.date_range("2020-01-01", periods=200))
    fit = inference.maximum_likelihood(HiddenMarkov(transitions=VAGUE, emissions=FAMILIES["normal"](1)), y[::-1])
    ahead, model = fit.forecast(5), fit.model
    assert ahead.index.equals(pd.date_range("2020-07-19", periods=5))
    check_close(ahead.probs, inference.hmm_filter(model, [*y, *[math.nan] * 5]).probs[200:])
    for end, share in zip(ahead.interval(0.8), (0.1, 0.9), strict=True):
        below = stats.norm.cdf(end[:, None], model.emissions.loc, model.emissions.scale)
        check_close((ahead.probs.numpy() * below).sum(1), share)
    errors = (ahead.draw(20_000) - ahead.mean) ** 2 - ahead.variance
    assert (errors.mean(0).abs() < 5 * errors.std(0) / math.sqrt(20_000)).all()
    assert len(ahead.plot(axes=inference.hmm_smoother(model, y).plot()).lines) == 2


def test_a_forecast_of_counts_has_whole_quantiles():
    model = HiddenMarkov(transitions=STICKY, emissions=FAMILIES["poisson"](0))
    ahead = inference.hmm_filter(model, [9, 12]).forecast(4)
    below = ahead.probs.numpy() @ stats.poisson.cdf(np.arange(40), [[2], [9]])
    check_close(ahead.interval(0.9), [(below < 0.05).sum(1), (below < 0.95).sum(1)])


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([[0, 1], [0, 1, 2.5]], {}, "sequence 1 of y is 2.5 at step 2"),
        ([[0, 1], [0, 2]], {}, "sequence 1 of y is impossible at step 1"),
        (np.zeros((5, 3)), {}, "several sequences as a list"),
        ([math.nan] * 3, {}, "every reading"),
        ([0, 1], {"controls": [1]}, "no controls"),
        ([0, 1], {"learn": ["transition"]}, "did you mean 'transitions'"),
    ],
)
def test_bad_input_is_named(y, options, message):
    with pytest.raises(dubio.InputError, match=message):
        inference.maximum_likelihood(HiddenMarkov(transitions=VAGUE, emissions=[[0.5, 0.5, 0]] * 2), y, **options)
