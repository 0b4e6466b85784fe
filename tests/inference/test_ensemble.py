import numpy as np
import pyro
import pytest
import torch
from sklearn.datasets import load_iris

import dubio
from dubio.core.randomness import normal, torch_stream
from dubio.inference import Ensemble
from dubio.inference.ensemble import negative_log_joint
from dubio.models import NeuralNetwork
from dubio.models.neural_network import weight_count
from tests.checks import check_close


@pytest.mark.parametrize("settings", [{}, {"heteroscedastic": True}, {"task": "classification"}], ids=str)
def test_the_batched_loss_is_that_of_the_pyro_program(settings):
    model, generator = NeuralNetwork(hidden=(4, 3), **settings), torch_stream(0)
    x, y = normal(generator, 9, 2), normal(generator, 9, 2)
    y = (torch.arange(9.0) % 3).double()[:, None] if model._classifies else y
    widths = model._widths(x, y)
    parameters = normal(generator, 3, weight_count(widths) + y.shape[1])
    parameters[:, -y.shape[1] :] *= not settings
    expected = []
    for weights, log_noise in (row.split([weight_count(widths), y.shape[1]]) for row in parameters):
        conditioned = pyro.condition(model.program, {"weights": weights, "noise_variance": log_noise.exp()})
        expected.append(-pyro.poutine.trace(conditioned).get_trace(x, y).log_prob_sum() - log_noise.sum())
    losses = negative_log_joint(model, widths, parameters, x, y, torch.ones(3, 9))
    check_close(losses.diff(), torch.stack(expected).diff())


@pytest.mark.parametrize("bootstrap", [False, True])
def test_it_learns_a_curve_with_intervals_that_hold_and_doubts_far_away(bootstrap):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 1200)
    y = np.sin(2 * x) + 0.1 * rng.normal(size=1200)
    posterior = dubio.fit(NeuralNetwork(), x[:200], y[:200], Ensemble(bootstrap=bootstrap))
    predictive = posterior.predict(x[200:])
    low, high = (end.numpy() for end in predictive.interval(0.9))
    assert np.abs(predictive.mean.numpy() - np.sin(2 * x[200:])).mean() < 0.04
    # The noise is estimated from 200 rows, which moves the coverage by about 0.017; the test rows add 0.01.
    assert abs(((low < y[200:]) & (y[200:] < high)).mean() - 0.9) < 4 * 0.02
    assert posterior.predict([8.0]).epistemic_variance > 30 * predictive.epistemic_variance.mean()


def test_a_heteroscedastic_network_finds_where_the_noise_is():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 600)
    posterior = dubio.fit(NeuralNetwork(heteroscedastic=True), x, x + (0.2 + x) * rng.normal(size=600))
    check_close(posterior.predict([0.2, 0.8]).aleatoric_variance.sqrt(), [0.4, 1.0], rtol=0.25)


def test_it_classifies():
    x, y = load_iris(return_X_y=True)
    probs = dubio.fit(NeuralNetwork(task="classification"), x[::2], y[::2]).predict(x[1::2]).probs
    assert (probs.argmax(1).numpy() == y[1::2]).mean() > 0.9


def test_a_resample_leaves_out_one_row_in_e_and_folds_leave_out_each_row_once():
    resampled = Ensemble(bootstrap=True)._row_counts(4000, torch_stream(0))
    assert abs((resampled == 0).double().mean() - np.exp(-1)) < 4 * (0.25 / 20_000) ** 0.5
    assert (resampled.sum(1) == 4000).all()
    folds = Ensemble()._row_counts(23, torch_stream(0))
    assert (folds.sum(0) == 4).all()
    assert torch.equal(Ensemble()._row_counts(40, torch_stream(0))[:, :23], folds)
