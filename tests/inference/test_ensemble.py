import numpy as np
import pyro
import pytest
import torch
from sklearn.datasets import load_iris

import dubio
from dubio.core.protocols import Data
from dubio.core.randomness import normal, torch_stream
from dubio.core.scaling import Scaling
from dubio.inference import Ensemble
from dubio.inference.networks.early_stopping import fold_counts
from dubio.inference.networks.trainer import Trainer, cosine_rates
from dubio.models import NeuralNetwork
from tests.checks import check_close

each_likelihood = pytest.mark.parametrize(
    "settings", [{}, {"heteroscedastic": True}, {"task": "classification"}, {"noise_variance": 0.3}], ids=str
)


def trainer_for(settings, hidden, rows=37, counts=None, batch_size=128):
    model, generator = NeuralNetwork(hidden=hidden, prior_scale=2.0, **settings), torch_stream(0)
    x, y = normal(generator, rows, 5), normal(generator, rows, 2)
    y = (torch.arange(rows) % 3).double()[:, None] if model.classifies else y
    weights = model._architecture(model._widths(x, y)).initial(3, 0)
    counts = torch.ones(3, rows) if counts is None else counts
    return Trainer(model, Data(x, y, Scaling.identity(5)), counts, weights, batch_size, 0)


@each_likelihood
@pytest.mark.parametrize("hidden", [(), (1,), (7, 19)], ids=str)
@pytest.mark.parametrize("native", [True, False], ids=["native", "torch"])
def test_the_gradient_is_that_of_the_pyro_program(settings, hidden, native):
    trainer = trainer_for(settings, hidden)
    trainer.native, size = native, trainer.network.size
    found = trainer.gradient(trainer.parameters, trainer.batches(1)[:, 0]) * len(trainer.x)
    for parameters, gradient in zip(trainer.parameters.double(), found, strict=True):
        weights, log_noise = parameters.requires_grad_().split([size, trainer.y.shape[1]])
        conditioned = pyro.condition(trainer.model.program, {"weights": weights, "noise_variance": log_noise.exp()})
        joint = pyro.poutine.trace(conditioned).get_trace(trainer.x.double(), trainer.y.double()).log_prob_sum()
        (expected,) = torch.autograd.grad(-joint - log_noise.sum(), parameters)
        compared = slice(size if settings else None)
        check_close(gradient[compared], expected[compared], rtol=1e-4, atol=1e-5 * float(expected.abs().max()))


@each_likelihood
def test_native_training_follows_its_torch_twin(settings):
    averages = []
    for native in (True, False):
        trainer = trainer_for(settings, (9, 6), 60, fold_counts(3, 60, 0), batch_size=20)
        trainer.native, start = native, trainer.average.clone()
        for rates in np.split(cosine_rates(0.05, 30), 2):
            trainer.advance(rates)
        averages.append(trainer.average)
    assert (averages[0] - start).abs().mean() > 0.05
    check_close(*averages, rtol=0, atol=1e-4)


def test_threads_do_not_change_the_result():
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            trainer = trainer_for({}, (32, 32), 200)
            trainer.advance(cosine_rates(0.05, 100))
            found.append(trainer.average)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)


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
    resampled = Ensemble(bootstrap=True)._row_counts(4000, 0)
    assert abs((resampled == 0).double().mean() - np.exp(-1)) < 4 * (0.25 / 20_000) ** 0.5
    assert (resampled.sum(1) == 4000).all()
    folds = Ensemble()._row_counts(23, 0)
    assert (folds.sum(0) == 4).all()
    assert torch.equal(Ensemble()._row_counts(40, 0)[:, :23], folds)
