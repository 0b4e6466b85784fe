"""What every posterior promises, for every supported pair of model and method."""

import random
from functools import cache

import gpytorch
import numpy as np
import pyro
import pytest
import torch
from scipy import stats

import dubio
from dubio.core.protocols import Model
from dubio.core.settings import kinds_of
from dubio.inference.fitting import methods_for
from dubio.inference.samplers.chains import ChainMethod
from tests import gp_examples, network_examples
from tests.checks import check_close, double, python
from tests.examples import MODELS, QUERY, QUICKER, data_for

METHODS = {
    (name, m.kind): QUICKER.get((name, m.kind), QUICKER.get(m.kind, m()))
    for name, model in MODELS.items()
    for m in methods_for(model)
}
FAMILIES = {"gp": list(gp_examples.MODELS), "network": list(network_examples.MODELS)}
FAMILIES["linear"] = [name for name in MODELS if not any(name in names for names in FAMILIES.values())]

# By Bonferroni, all the Monte Carlo comparisons here (at most 45 a pair) then pass together 999 times in 1,000.
STANDARD_ERRORS = stats.norm.isf(0.001 / (2 * 45 * len(METHODS)))


def grouped(value, model):
    """A family's tests share one worker, and so their fits."""
    family = next(family for family, names in FAMILIES.items() if model in names)
    return pytest.param(value, marks=pytest.mark.xdist_group(f"contract-{family}"))


each_pair = pytest.mark.parametrize("pair", [grouped(pair, pair[0]) for pair in METHODS], ids="-".join)


def fit(pair, x=None, y=None):
    default_x, default_y = data_for(pair[0])
    return dubio.fit(
        MODELS[pair[0]], default_x if x is None else x, default_y if y is None else y, METHODS[pair], seed=3
    )


fitted = cache(fit)


def can_draw(pair):
    """A local process picks its neighbours for each query, so it has no joint distribution."""
    return MODELS[pair[0]].kind != "local_gp"


each_drawing_pair = pytest.mark.parametrize(
    "pair", [grouped(pair, pair[0]) for pair in METHODS if can_draw(pair)], ids="-".join
)


def numbers(posterior, x):
    """Everything that a predictive says, a row for each point."""
    p = posterior.predict(x)
    if posterior.model.classifies:
        return torch.cat([p.probs, p.mutual_information[:, None]], 1)
    return torch.stack([p.mean, p.epistemic_variance, p.aleatoric_variance, *p.interval(0.9)], 1)


def global_state():
    settings = gpytorch.settings
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        {name: value.tolist() for name, value in pyro.get_param_store().items()},
        (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(), torch.broadcast_shapes),
        (pyro.poutine.is_validation_enabled(), torch.distributions.Distribution._validate_args),
        (settings.max_cholesky_size.value(), settings.fast_computations.solves.on(), settings.fast_pred_var.on()),
    )


def test_every_kind_of_model_has_an_example():
    assert {model.kind for model in MODELS.values()} == set(kinds_of(Model))


@each_pair
def test_the_same_seed_gives_the_same_posterior_and_global_state_is_untouched(pair):
    with pyro.get_param_store().scope():
        pyro.param("weights", torch.ones(3))
        before = global_state()
        again = fit(pair)
        results = numbers(again, QUERY), again.draw(3, seed=1)(QUERY) if can_draw(pair) else double([])
        assert global_state() == before
    assert torch.equal(results[0], numbers(fitted(pair), QUERY))
    assert not can_draw(pair) or torch.equal(results[1], fitted(pair).draw(3, seed=1)(QUERY))
    assert all(result.dtype == torch.float64 and not result.requires_grad for result in results)


@each_pair
def test_a_row_gets_the_same_answer_in_any_batch(pair):
    posterior, order = fitted(pair), [3, 0, 4, 2, 1]
    together = numbers(posterior, QUERY)
    check_close(numbers(posterior, QUERY[order]), together[order], atol=1e-10)
    check_close(numbers(posterior, QUERY[2:3]), together[2:3], atol=1e-10)
    assert len(numbers(posterior, QUERY[:0])) == 0
    if not can_draw(pair):
        return
    functions = posterior.draw(4)
    check_close(functions(QUERY[order]), functions(QUERY)[:, order], atol=1e-6)
    own_points = double(QUERY[:4, None])
    check_close(functions(own_points)[:, 0], functions(QUERY)[range(4), range(4)], atol=1e-6)


@each_drawing_pair
def test_draws_agree_with_predict(pair):
    posterior, count = fitted(pair), 7000
    functions, predictive = posterior.draw(count, seed=2), posterior.predict(QUERY)
    values = functions(QUERY)

    def check_average(samples, expected):
        assert ((samples.mean(0) - expected).abs() <= STANDARD_ERRORS * samples.std(0) / count**0.5 + 1e-9).all()

    if posterior.model.classifies:
        check_average(values, predictive.probs)
        check_average(torch.special.entr(values).sum(-1), predictive.entropy - predictive.mutual_information)
    else:
        check_average(values, predictive.mean)
        check_average((values - predictive.mean) ** 2, predictive.epistemic_variance)
        check_average(functions.noise_variance(QUERY), predictive.aleatoric_variance)
        check_close(predictive.variance, predictive.epistemic_variance + predictive.aleatoric_variance)


@each_drawing_pair
def test_draws_have_the_right_gradient_in_x(pair):
    points = double(np.concatenate([QUERY[1:3], data_for(pair[0])[0][:1]])).requires_grad_()
    assert torch.autograd.gradcheck(fitted(pair).draw(2), points, eps=1e-4, atol=1e-4)


@each_pair
def test_a_change_of_units_changes_only_the_units(pair):
    if pair[0] == "program":
        pytest.skip("a user's own priors are in the user's units")
    (x, y), classifies = data_for(pair[0]), MODELS[pair[0]].classifies
    moved = numbers(fit(pair, 1000 * x + 2000, y if classifies else 1e-9 * y + 5e-8), 1000 * QUERY + 2000)
    expected, predictive = numbers(fitted(pair), QUERY), fitted(pair).predict(QUERY)
    if not classifies:
        moved = (moved - double([5e-8, 0, 0, 5e-8, 5e-8])) / double([1e-9, 1e-18, 1e-18, 1e-9, 1e-9])
    method = getattr(METHODS[pair], "sampler", METHODS[pair])
    # A network rounds its scaled data, so that even its chains see the very same numbers.
    if not isinstance(method, ChainMethod) or MODELS[pair[0]].kind == "neural_network":
        check_close(moved, expected, rtol=1e-4, atol=1e-6)
        return
    # A chain turns a rounding error into other draws. The settings give each fit over 350 effective ones.
    effective = 100 if pair[0] == "gp" else 350  # a process keeps only so many draws of its hyperparameters
    spread = fitted(pair).draw(1000)(QUERY).std(0) if classifies else predictive.epistemic_variance.sqrt()[:, None]
    columns = slice(spread.shape[1])
    assert ((moved - expected)[:, columns].abs() < STANDARD_ERRORS * spread * (2 / effective) ** 0.5).all()


@pytest.mark.parametrize("family", [grouped(family, names[0]) for family, names in FAMILIES.items()])
def test_every_pair_predicts_the_same_after_loading_in_a_new_process(family, tmp_path):
    pairs = [pair for pair in METHODS if pair[0] in FAMILIES[family]]
    for pair in pairs:
        fitted(pair).save(tmp_path / "-".join(pair))
    script = """
import pathlib, sys, torch, dubio
from tests.examples import MODELS, QUERY
from tests.test_contract import can_draw, numbers
found = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    posterior = dubio.load(path, model=MODELS["program"] if path.name.startswith("program") else None)
    found[path.name] = numbers(posterior, QUERY), can_draw(path.name.split("-")) and posterior.draw(3)(QUERY)
torch.save(found, sys.argv[1] + "/found")
"""
    finished = python("-c", f"import torch; torch.set_num_threads({torch.get_num_threads()})\n{script}", tmp_path)
    assert finished.returncode == 0, finished.stderr
    found = torch.load(tmp_path / "found")
    for pair in pairs:
        assert torch.equal(found["-".join(pair)][0], numbers(fitted(pair), QUERY)), pair
        if can_draw(pair):
            assert torch.equal(found["-".join(pair)][1], fitted(pair).draw(3)(QUERY)), pair
