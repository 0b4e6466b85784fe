import math
import warnings

import numpy as np
import pyro
import pytest
import torch
from scipy import signal, stats
from statsmodels.datasets import nile
from statsmodels.tsa.arima.model import ARIMA
from statsmodels.tsa.statespace.sarimax import SARIMAX

import dubio
from dubio import inference
from dubio.models import LinearGaussian
from tests.checks import check_close, check_moments
from tests.inference.state_space.stacked import random_problem

pytestmark = pytest.mark.xdist_group("state_space")
NILE = nile.load_pandas().data["volume"]


@pytest.mark.parametrize(
    ("scale", "start"),
    [
        (1, {}),
        (1e-9, {"transition_cov": 1, "observation_cov": 1}),
        (1, {"transition_cov": 1e-9, "observation_cov": 1e9}),
    ],
)
def test_the_nile_variances_are_the_published_ones_from_any_start(scale, start):
    fit = inference.maximum_likelihood(LinearGaussian(transition=1, observation=1, **start), NILE * scale, starts=1)
    check_close(
        [fit.model.observation_cov.item(), fit.model.transition_cov.item()],
        scale**2 * np.array([15099, 1469.1]),
        1e-3,
        0,
    )
    check_close(fit.log_likelihood + 99 * math.log(scale), -633.4646, 1e-6)
    check_close(inference.kalman_smoother(fit.model, NILE * scale).mean[0] / scale, 1111.668, 1e-5)


def test_a_function_of_parameters_reaches_the_arma_fit_of_statsmodels():
    def arma(ar, ma, variance):
        return LinearGaussian(
            transition=[[ar, 1], [0, 0]],
            observation=[1, 0],
            transition_cov=variance * np.outer([1, ma], [1, ma]),
            observation_cov=0,
            initial_cov="stationary",
        )

    y, bounds = (NILE - NILE.mean()).to_numpy(), {"ar": (-1, 1), "ma": (-1, 1), "variance": (0, math.inf)}
    fit = inference.maximum_likelihood(arma, y, learn={"ar": 0, "ma": 0, "variance": 1}, bounds=bounds, starts=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peer = SARIMAX(y, order=(1, 0, 1)).fit(method="nm", maxiter=2000, xtol=1e-8, ftol=1e-10, disp=False)
    check_close(list(fit.parameters.values()), peer.params, 1e-4)
    check_close(fit.log_likelihood, peer.llf)


def test_parameters_without_bounds_may_start_far_from_their_values():
    def level(q, r):
        return LinearGaussian(transition=1, observation=1, transition_cov=q, observation_cov=r)

    fit = inference.maximum_likelihood(level, NILE, learn={"q": 1, "r": 1}, starts=1)
    check_close(list(fit.parameters.values()), [1469.18, 15098.52], 1e-4)


def test_matrices_offsets_and_a_full_covariance_of_a_visible_state_are_those_of_least_squares():
    rng, y = np.random.default_rng(0), np.zeros((200, 2))
    for t in range(199):
        y[t + 1] = [[0.6, 0.002], [-20, 0.3]] @ y[t] + [1, 50] + [[1, 0], [60, 80]] @ rng.normal(size=2)
    model = LinearGaussian(transition=0, observation=1, transition_cov=[[1, 0.1], [0.1, 1]], observation_cov=0)
    fit = inference.maximum_likelihood(model, y, learn=["transition", "transition_offset", "transition_cov"], starts=1)
    design = np.c_[y[:-1], np.ones(199)]
    solution = np.linalg.lstsq(design, y[1:])[0]
    check_close(np.c_[fit.model.transition, fit.model.transition_offset], solution.T, 1e-3)
    check_close(fit.model.transition_cov, np.cov((y[1:] - design @ solution).T, ddof=0), 1e-3)


def autoregression(memory, variance, mean):
    arrays = {"transition_cov": variance, "observation_offset": mean, "initial_cov": "stationary"}
    return LinearGaussian(transition=memory, observation=1, observation_cov=0, **arrays)


FORMS = {
    "bounded": (autoregression, {"bounds": {"memory": (-1, 1), "variance": (0, math.inf)}}),
    "unbounded": (autoregression, {}),
    "not affine, in torch": (lambda memory, variance, mean: autoregression(memory, torch.square(variance), mean), {}),
    "arrays": (autoregression(0.5, 1, 0), {"learn": ["transition", "transition_cov", "observation_offset"]}),
}


@pytest.mark.parametrize("scale", [1e-7, 1e4, 1e10])
@pytest.mark.parametrize(("model", "options"), FORMS.values(), ids=FORMS)
def test_an_autoregression_started_in_the_wrong_units_is_statsmodels_in_the_right_ones(model, options, scale):
    y = 30 + signal.lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=200))
    options = {"learn": {"memory": 0.5, "variance": 1, "mean": 0}} | options
    fit = inference.maximum_likelihood(model, y * scale, **options).model
    found = [fit.observation_offset.item() / scale, fit.transition.item(), fit.transition_cov.item() / scale**2]
    with warnings.catch_warnings(action="ignore"):
        check_close(found, ARIMA(y, order=(1, 0, 0)).fit(start_params=[30, 0.7, 1]).params, 1e-3)


@pytest.mark.parametrize("initial_cov", [1, None])
def test_a_system_that_the_data_do_not_identify_is_fitted_without_running_away(initial_cov):
    rng, states = np.random.default_rng(0), np.zeros((500, 2))
    controls, known = rng.normal(size=500), {"observation": [1, 0], "initial_cov": initial_cov}
    truth = {"transition": [[0.9, 0.2], [-0.2, 0.7]], "control": [0.1, 0.5], "transition_cov": [0.04, 0.09]}
    for t in range(499):
        states[t + 1] = truth["transition"] @ states[t] + controls[t] * np.array([0.1, 0.5]) + rng.normal(0, [0.2, 0.3])
    y = states[:, 0] + rng.normal(0, 0.3, 500)
    guess = LinearGaussian(transition=[[0.5, 0.1], [0, 0.5]], control=[0.1, 0.1], **known)
    fit = inference.maximum_likelihood(guess, y, controls, learn=["transition", "control"])

    def later(model):
        return model.log_prob(y, controls) - model.log_prob(y[:2], controls[:2])

    gain = later(fit.model) - later(LinearGaussian(observation_cov=0.09, **truth, **known))
    assert 0 < 2 * gain < stats.chi2.ppf(1 - 1e-6, 9)
    assert fit.model.transition.abs().max() < 1e3


def test_a_prior_too_vague_for_the_covariance_form_is_left_to_the_square_root_filter():
    y, arrays = NILE.to_numpy()[:50], {"transition": [[1, 1], [0, 1]], "observation": [1, 0], "transition_cov": [1, 0]}
    vague, diffuse = (
        inference.maximum_likelihood(LinearGaussian(observation_cov=1, initial_cov=start, **arrays), y).model
        for start in (1e17 * np.array([[2, 1], [1, 2]]), None)
    )
    check_close(vague.observation_cov, diffuse.observation_cov, 1e-2)


def test_a_variance_may_be_zero_at_the_maximum_but_a_perfect_fit_warns():
    model, y = LinearGaussian(transition=1, observation=1), (-1.0) ** np.arange(40)
    fit = inference.maximum_likelihood(model, y, starts=1)
    check_close([fit.model.transition_cov.item(), fit.model.observation_cov.item()], [0, y.var(ddof=1)], atol=1e-4)
    with pytest.warns(dubio.ConvergenceWarning, match="no maximum"):
        inference.maximum_likelihood(model, np.full(10, 7.0), starts=1)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1, 2], {}, "2 numbers to learn from only 1 reading"),
        (NILE, {"learn": ["transiton"]}, "did you mean 'transition'"),
        (NILE, {"bounds": {"transition": (0, 1)}}, "function that builds"),
    ],
)
def test_what_cannot_be_learned_is_refused(y, options, message):
    with pytest.raises(dubio.InputError, match=message):
        inference.maximum_likelihood(LinearGaussian(transition=1, observation=1), y, **options)


def test_the_programs_density_is_the_prior_plus_the_transition_and_sensor_terms():
    model, y, controls = random_problem(0)
    trace = pyro.poutine.trace(pyro.poutine.seed(model.program, 0)).get_trace(y, controls)
    x, expected = trace.nodes["states"]["value"], 0.0
    pushed = x[:-1] @ model.transition.T + model.transition_offset + torch.tensor(controls) @ model.control.T
    for errors, covariance in ((x[:1] - model.initial_mean, model.initial_cov), (x[1:] - pushed, model.transition_cov)):
        # The program's latent values are standardised, which has this Jacobian.
        expected += np.sum(stats.multivariate_normal(cov=covariance).logpdf(errors) + float(covariance.logdet()) / 2)
    for errors in y - (x @ model.observation.T + model.observation_offset).numpy():
        if (seen := ~np.isnan(errors)).any():
            expected += stats.multivariate_normal(cov=model.observation_cov.numpy()[seen][:, seen]).logpdf(errors[seen])
    check_close(trace.log_prob_sum(), expected)
    assert pyro.poutine.seed(model.program, 0)(controls=controls, steps=9).shape == y.shape


def test_sampling_the_program_agrees_with_the_smoother():
    model, y, controls = random_problem(0, states=2, steps=4, initial_cov=[math.inf, 1])
    states = inference.kalman_smoother(model, y, controls)
    check_moments(dubio.sample(model.program, (y, controls))["states"], states.mean, states.variance.sqrt())
