from functools import cache

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, special, stats
from sklearn.isotonic import IsotonicRegression

import dubio
from dubio import agents, inference, models
from dubio.inference import Binning, Conformal, Isotonic, Temperature, VarianceScaling, calibrate
from tests.checks import check_close, double

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(-2, 2, (2, 4000))
QUERY = np.array([-1.0, 0.3, 4.0])
FOR_REGRESSION, FOR_CLASSES = [VarianceScaling(), Isotonic(), Conformal()], [Temperature(), Binning(), Isotonic()]


@cache
def claims_sd_1():
    return dubio.fit(models.LinearRegression(noise_variance=1.0), X[:500], 3 * X[:500])


@cache
def example(name):
    """A posterior, and held-out rows that are noisier than its own."""
    rng, x = np.random.default_rng(1), X[:300]
    y = np.sin(2 * x) + np.where(np.arange(300) < 60, 0.2, 0.5) * rng.normal(size=300)
    model, method = {
        "gp": (models.GaussianProcess(), None),
        "auto": (models.Auto(effort=1), None),
        "two": (models.LinearRegression(), None),
        "network": (models.NeuralNetwork(hidden=(8,)), inference.Ensemble(steps=200)),
        "classes": (models.LogisticRegression(prior_variance=4.0), inference.Laplace()),
    }[name]
    y = {"two": np.c_[y, 100 * y**2], "classes": np.array(["a", "b", "c"])[np.digitize(y + x, [-1, 1])]}.get(name, y)
    y = np.c_[y, y**2] if name == "network" else y
    return dubio.fit(model, x[:60], y[:60], method), x[60:], y[60:]


@cache
def calibrated(name, method):
    return calibrate(*example(name), method)


PAIRS = [(name, m) for name in ("gp", "two", "network") for m in FOR_REGRESSION] + [("classes", m) for m in FOR_CLASSES]
PAIRS += [("auto", VarianceScaling()), ("auto", Conformal())]
each_pair = pytest.mark.parametrize(("name", "method"), PAIRS, ids=lambda value: getattr(value, "kind", value))


@pytest.mark.parametrize("method", FOR_REGRESSION)
@pytest.mark.parametrize("sd", [2, 100, 0.01])
def test_a_wrong_sd_is_corrected(method, sd):
    y = 3 * X + sd * np.random.default_rng(2).normal(size=len(X))
    predictive = calibrate(claims_sd_1(), X, y, method).predict(QUERY[:2])
    # The sd of an sd from 4,000 rows is 1.1%, and that of their 90% interval 1.4%.
    check_close(predictive.variance.sqrt(), [sd, sd], rtol=0.05 if sd > 1 else 0.1)
    low, high = predictive.interval(0.9)
    check_close(high - low, [2 * 1.645 * sd] * 2, rtol=0.06 if sd > 1 else 0.1)


def test_the_factor_of_a_mixture_has_the_highest_likelihood():
    from dubio.core.distributions.derived import Affine

    posterior, x, y = example("network")
    predictive = calibrated("network", VarianceScaling()).predict(x)
    for factor in double([0.99, 1.01]):
        other = Affine(predictive, (1 - factor) * predictive.mean, factor)
        assert (other.log_prob(y).mean(0) < predictive.log_prob(y).mean(0)).all()
    factors = calibrated("network", VarianceScaling()).hyperparameters["sd_factor"]
    check_close(predictive.variance, factors**2 * posterior.predict(x).variance)


def test_isotonic_learns_a_skewed_and_biased_residual():
    y, later = (3 * x + np.random.default_rng(seed).gamma(3, size=len(x)) for seed, x in enumerate([X, NEW]))
    predictive = calibrate(claims_sd_1(), X, y, Isotonic()).predict(NEW)
    assert stats.ks_1samp(predictive.cdf(later), stats.uniform.cdf).statistic < 1.95 * (2 / len(X)) ** 0.5
    assert predictive.log_prob(later).mean() > stats.gamma.logpdf(later - 3 * NEW, 3).mean() - 0.02


def test_conformal_coverage_is_exact_over_every_choice_of_the_new_row():
    x, y = X[:20], 3 * X[:20] + np.random.default_rng(3).standard_cauchy(20)
    covered = np.zeros(3)
    for row in range(20):
        predictive = calibrate(claims_sd_1(), np.delete(x, row), np.delete(y, row), Conformal()).predict(x[[row]])
        covered += [inference.score(predictive, y[[row]], level=level).coverage for level in (0.55, 0.9, 0.92)]
    assert covered.tolist() == [11, 18, 19]
    with pytest.warns(UserWarning, match="takes 99 held-out rows, not 19"):
        assert predictive.interval(0.99)[1].isinf().all()


@pytest.mark.parametrize("method", FOR_REGRESSION)
@pytest.mark.parametrize("rows", [9, 240])
def test_density_cdf_quantiles_and_moments_describe_one_distribution(method, rows):
    posterior, x, y = example("gp")
    fitted = calibrate(posterior, x[:rows], y[:rows], method)
    one = fitted.predict([0.3])
    grid = (one.mean + one.variance.sqrt() * double(np.linspace(-15, 15, 6001))).numpy()
    many = fitted.predict(np.full(len(grid), 0.3))
    density = many.log_prob(grid).exp().numpy()
    check_close(many.cdf(grid), integrate.cumulative_trapezoid(density, grid, initial=0), atol=2e-3)
    check_close(one.mean, [integrate.trapezoid(grid * density, grid)], atol=2e-3)
    check_close(one.variance, [integrate.trapezoid((grid - float(one.mean)) ** 2 * density, grid)], rtol=2e-3)
    for probability in (1e-4, 0.3, 0.999):
        check_close(one.cdf(one.quantile(probability)), [probability])


@cache
def overconfident():
    """Probabilities whose logits are 3 times the true ones, and labels."""
    rng = np.random.default_rng(4)
    logits = 1.5 * rng.normal(size=(20_000, 3))
    labels = rng.multinomial(1, special.softmax(logits, 1)).argmax(1)
    return double(special.softmax(3 * logits, 1)), torch.tensor(labels)


def test_logits_times_3_get_a_temperature_of_3():
    probs, labels = overconfident()
    correction = Temperature()._for_classes(probs, labels)
    check_close(correction.temperature, 3, rtol=0.04)  # its sd is 1%
    assert torch.equal(correction(probs).argmax(1), probs.argmax(1))


@pytest.mark.parametrize("method", FOR_CLASSES)
def test_each_method_mends_overconfidence_on_other_rows(method):
    (probs, later), (labels, truth) = (values.chunk(2) for values in overconfident())
    before, after = (inference.score(p, truth) for p in (later, method._for_classes(probs, labels)(later)))
    assert after.ece < before.ece / 4
    assert after.log_likelihood > before.log_likelihood


def test_a_bin_maps_to_its_frequency_and_isotonic_matches_scikit_learn():
    probs, labels = double([[0.15, 0.85]] * 1000), torch.tensor([1] * 600 + [0] * 400)
    check_close(Binning()._for_classes(probs, labels)(probs[:1]), [[0.4, 0.6]], atol=1e-3)
    first, labels = overconfident()[0][:2000, 0], overconfident()[1][:2000] == 0
    ours = Isotonic()._for_classes(torch.stack([1 - first, first], 1), labels.long())
    new = double(np.linspace(0, 1, 41))
    theirs = IsotonicRegression(out_of_bounds="clip").fit(first, labels.double()).predict(new)
    check_close(ours(torch.stack([1 - new, new], 1))[:, 1], theirs, atol=1 / 2000)


@pytest.mark.parametrize("rows", [20, 500])
@pytest.mark.parametrize("absent", [0, 1, 2])
def test_isotonic_leaves_alone_what_the_held_out_rows_do_not_show(rows, absent):
    rng = np.random.default_rng(0)
    labels = torch.tensor(rng.permutation(np.resize(np.delete([0, 1, 2], absent), rows)))
    probs = (8 * torch.nn.functional.one_hot(labels, 3) + double(rng.normal(size=(rows, 3)))).softmax(1)
    found = Isotonic()._for_classes(probs, labels)(double([[0.00001, 0.013, 0.98699], [0, 0, 1]]))
    assert (found > 0).all()
    assert (found[:, 0] < 0.001).all()
    assert (found[:, 2] > 0.95).all()


@each_pair
def test_draws_agree_with_predict_and_have_gradients(name, method):
    posterior, count = calibrated(name, method), 2000
    functions, predictive = posterior.draw(count), posterior.predict(QUERY)
    values = functions(QUERY)
    if name == "classes":
        assert values.min() >= 0
        check_close(values.sum(-1), torch.ones(count, 3))
        averages = [(values, predictive.probs)]
    else:
        averages = [
            (values, predictive.mean),
            ((values - predictive.mean) ** 2, predictive.epistemic_variance),
            (functions.noise_variance(QUERY), predictive.aleatoric_variance),
        ]
    # A rare class's mean rests on tail draws that a sample may lack. Bernstein's bound adds the range for those.
    slack = 4 / count if name == "classes" else 1e-9
    for samples, expected in averages:
        assert ((samples.mean(0) - expected).abs() <= 4 * samples.std(0) / count**0.5 + slack).all()
    assert torch.autograd.gradcheck(posterior.draw(2), double([[[0.31]], [[-0.77]]]).requires_grad_(), atol=1e-4)


@each_pair
def test_it_saves_and_drives_a_decision_like_any_other(name, method, tmp_path):
    posterior, (_, x, y) = calibrated(name, method), example(name)
    posterior.save(tmp_path / "model")
    loaded = dubio.load(tmp_path / "model")
    assert type(loaded) is dubio.Posterior
    assert torch.equal(loaded.predict(x).log_prob(y), posterior.predict(x).log_prob(y))
    assert loaded.predict(x).log_prob(y).mean() > example(name)[0].predict(x).log_prob(y).mean()
    assert len(agents.select(loaded, QUERY, 2).unique()) == 2
    assert len(loaded.predict(x[:0]).log_prob(y[:0])) == 0


def test_a_bernoulli_program_is_recalibrated_as_a_classifier():
    def steep(x, y=None):
        slope = pyro.sample("slope", dist.Normal(3.0, 1e-3))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=slope * x[:, 0]), obs=y)

    y = np.random.default_rng(5).random(len(X)) < special.expit(X)
    posterior = calibrate(dubio.fit(models.PyroProgram(steep), X[:9], y[:9], inference.MAP()), X, y)
    check_close(posterior.hyperparameters["temperature"], 3, rtol=0.15)  # its sd is 3.5%
    check_close(posterior.draw(1)(QUERY)[0], posterior.predict(QUERY).probs)


def test_tables_match_by_name():
    table = pd.DataFrame({"x": X[:80], "lot": ["u", "v"] * 40})
    y = pd.DataFrame({"p": X[:80] + NEW[:80], "q": NEW[80:160]})
    posterior = dubio.fit(models.LinearRegression(), table[:40], y[:40])
    straight, swapped = (calibrate(posterior, table.iloc[40:, ::s], y.iloc[40:, ::s]) for s in (1, -1))
    assert torch.equal(straight.predict(table).variance, swapped.predict(table).variance)


def test_misuse_is_pointed_out():
    (posterior, x, y), classifier = example("gp"), example("classes")[0]
    with pytest.warns(dubio.ConvergenceWarning, match="rows that the model was fitted to"):
        calibrate(dubio.fit(models.LinearRegression(), x, y), x, y)
    with pytest.warns(dubio.ConvergenceWarning, match="no temperature is best"):
        calibrate(classifier, [2.0] * 5, ["c"] * 5)
    with pytest.raises(dubio.InputError, match="a recalibrated posterior has no exact update"):
        calibrate(posterior, x, y).condition(x, y)
    for arguments, message in [
        ((x, y, Temperature()), "Temperature is not for regression; use .*Conformal"),
        ((x, y, Conformal), r"call it: Conformal\(\)"),
        ((x[:2], y[:2]), "x has 2 rows"),
        ((x, y[:9]), "equally long"),
        ((x, np.c_[y, y]), "y has 2 columns"),
    ]:
        with pytest.raises(dubio.InputError, match=message):
            calibrate(posterior, *arguments)
