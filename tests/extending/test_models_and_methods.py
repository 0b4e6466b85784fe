"""Models and methods written outside dubio, with public names alone."""

import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import dubio
from dubio import agents, inference, models
from dubio.core.protocols import BuiltInModel
from dubio.core.scaling import Scaling, Units
from tests.checks import check_close, check_moments, double, python

X = np.linspace(-2, 2, 30)
Y = 1.5 * X + np.random.default_rng(0).normal(0, 0.5, 30)
LABELS = np.where(Y + np.random.default_rng(1).normal(0, 2, 30) > 0, "yes", "no")
SLOPE_VARIANCE = 1 / (1 / 4 + X @ X / 0.25)
SLOPE = SLOPE_VARIANCE * X @ Y / 0.25


@dataclass(frozen=True)
class Proportional(models.Model):
    prior_sd: float = 2.0

    default_method = inference.Laplace()

    def program(self, x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, self.prior_sd))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x[:, 0], 0.5), obs=y)


@dataclass(frozen=True, kw_only=True)
class Langevin(inference.Sampler):
    step: float = 0.8
    adjusted: bool = True

    def chain(self, density, start, generator):
        point, (value, gradient) = start, density(start)
        while True:
            noise = torch.randn(density.size, generator=generator)
            proposed = point + self.step**2 / 2 * gradient + self.step * noise
            new_value, new_gradient = density(proposed)
            back = noise + self.step / 2 * (gradient + new_gradient)
            ratio = new_value - value + (noise @ noise - back @ back) / 2
            if not self.adjusted or torch.rand((), generator=generator).log() < ratio:
                point, value, gradient = proposed, new_value, new_gradient
            yield point


class ClosedForm(models.Model):
    default_method = inference.Exact


class Slope(inference.Belief):
    """A plain class, and not a dataclass."""

    def __init__(self, mean, sd):
        self.mean, self.sd = mean, sd

    def predict(self, x):
        return inference.GaussianMixture(self.mean * x[None], (self.sd * x) ** 2, 0.25)

    def draw(self, count, generator):
        slopes = self.mean + self.sd * torch.randn(count, 1, 1, generator=generator, dtype=torch.float64)
        return lambda x: (slopes * x, double(0.25))


@inference.fits(inference.Exact, ClosedForm)
def _closed_form(method, model, data, seed, start):
    precision = 1 / 4 + data.x.square().sum() / 0.25
    return Slope((data.x * data.y).sum() / 0.25 / precision, precision**-0.5)


@pytest.mark.parametrize("model", [Proportional(), ClosedForm()], ids=["program", "closed form"])
def test_an_own_model_gets_its_conjugate_posterior_and_keeps_the_contract(model):
    posterior = dubio.fit(model, X, Y)
    predictive = posterior.predict([1.0])
    # A program's predictions mix 1,000 draws.
    check_close(predictive.mean, SLOPE, atol=5 * (SLOPE_VARIANCE / 1000) ** 0.5)
    check_close(predictive.epistemic_variance, SLOPE_VARIANCE, rtol=5 * (2 / 1000) ** 0.5)
    assert agents.select(posterior, [0.1, -3.0, 1.0], n=1).tolist() == [1]
    inference.check_model(model, X, Y)


@pytest.mark.parametrize("classes", [2, 3])
def test_an_own_classifier_predicts_its_labels(classes):
    class Threshold(models.Model):
        classifies, default_method = True, inference.Laplace()

        def program(self, x, y=None):
            logits = pyro.sample("slope", dist.Normal(0.0, 3.0)) * x
            three = dist.Categorical(logits=logits * torch.arange(3))
            with pyro.plate("rows", len(x)):
                pyro.sample("y", three if classes == 3 else dist.Bernoulli(logits=logits[:, 0]), obs=y)

    labels = np.array(["a", "b", "c"])[np.digitize(Y, [0] if classes == 2 else [-0.5, 0.5])]
    predictive = dubio.fit(Threshold(), X, labels).predict([-2.0, 2.0])
    assert predictive.classes == ("a", "b", "c")[:classes]
    assert predictive.probs.argmax(1).tolist() == [0, classes - 1]
    inference.check_model(Threshold(), X, labels)


def test_an_empty_subclass_fits_as_its_parent_and_opens_without_its_code(tmp_path):
    class Mine(models.LogisticRegression):
        pass

    mine, parent = (dubio.fit(cls(), X, LABELS, inference.Laplace()) for cls in (Mine, models.LogisticRegression))
    mine.save(tmp_path / "file")
    assert torch.equal(dubio.load(tmp_path / "file").predict(X).probs, parent.predict(X).probs)
    assert dubio.fit(Mine(prior_variance=4.0), X, LABELS).method == inference.NUTS()


def test_a_subclass_that_replaces_the_program_is_not_fitted_as_its_parent():
    class Shrunk(models.LinearRegression):
        def program(self, x, y=None):
            return Proportional(prior_sd=1e-3).program(x, y)

    assert dubio.fit(Shrunk(), X, Y).predict([1.0]).mean.abs() < 0.01
    with pytest.raises(dubio.InputError, match="Exact cannot fit Shrunk; use Gibbs"):
        dubio.fit(Shrunk(), X, Y, inference.Exact())


def test_a_model_in_scaled_units_falls_back_on_its_program():
    class Scaled(BuiltInModel):
        def _scaling(self, x, y):
            return Scaling(Units.of(x, centre=False), Units.of(y, centre=False))

        def _program(self, scaling, x, y):
            slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
            with pyro.plate("rows", len(x)):
                pyro.sample("y", dist.Normal(slope * x[:, 0], scaling.target_variance(1e10) ** 0.5), obs=y)

    predictive = dubio.fit(Scaled(), X, 1e6 * Y, inference.MAP()).predict([1.0])
    check_close(predictive.mean, 1e6 * X @ Y / (X @ X), rtol=1e-3)
    check_close(predictive.aleatoric_variance, 1e10)


def test_defining_a_method_with_a_required_field_disturbs_no_other_fit():
    @dataclass(frozen=True)
    class Needy(inference.Method):
        required: int

    assert dubio.fit(models.LinearRegression(), X, Y).method == inference.Exact()
    with pytest.raises(dubio.InputError, match=r"Ensemble cannot fit LinearRegression; use Exact"):
        dubio.fit(models.LinearRegression(), X, Y, inference.Ensemble())


class NoProgram(models.Model):
    pass


class NoChain(inference.Sampler):
    pass


class NoEntry(inference.Method):
    pass


class NoDraw(inference.Belief):
    predict = Slope.predict


class NoDecorator(Proportional):
    rate: float = 1.0


@pytest.mark.parametrize(
    ("cls", "hook"),
    [
        (NoProgram, r"program\(self, x, y=None\)"),
        (NoChain, r"chain\(self, density, start, generator\)"),
        (NoEntry, r"@inference.fits\(NoEntry"),
        (NoDraw, r"define draw\(self, count, generator\)$"),
        (NoDecorator, "@dataclass"),
    ],
)
def test_a_missing_hook_is_named_when_the_class_is_built(cls, hook):
    with pytest.raises(dubio.InputError, match=f"{cls.__name__} cannot be built.*{hook}"):
        cls()


def test_an_own_sampler_draws_from_a_program_and_its_chains_are_judged():
    def program():
        pyro.sample("rate", dist.Gamma(4.0, 2.0))

    trace = dubio.sample(program, method=Langevin(step=0.7, warmup=200))
    assert trace.compiled
    check_moments(trace["rate"], 2.0, 1.0)
    with pytest.warns(dubio.ConvergenceWarning, match="Langevin"):
        dubio.sample(program, method=Langevin(step=1e-3, warmup=0, draws=100))


@pytest.mark.filterwarnings("ignore::dubio.ConvergenceWarning")  # these chains are far too short, and rightly say so
@pytest.mark.parametrize(
    "model", [models.LinearRegression(), models.GaussianProcess(), models.NeuralNetwork(hidden=(3,)), Proportional()]
)
def test_an_own_sampler_fits_whatever_nuts_fits(model, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Counting(Langevin):
        def chain(self, density, start, generator):
            chains.append(density.size)
            return super().chain(density, start, generator)

    chains, method = [], Counting(step=0.02, chains=2, warmup=20, draws=20)
    posterior = dubio.fit(model, X, Y, method)
    posterior.save(tmp_path / "file")
    loaded = dubio.load(tmp_path / "file", code=[Counting])
    assert (len(chains), loaded.method) == (2, method)
    assert torch.equal(loaded.predict(X).mean, posterior.predict(X).mean)


@pytest.mark.parametrize(("states", "message"), [([[0.0]], "yielded 1 states"), ([[0.0, 1.0]], "1 finite numbers")])
def test_a_chain_that_ends_early_or_has_the_wrong_size_is_named(states, message):
    class Broken(inference.Sampler):
        def chain(self, density, start, generator):
            yield from states

    with pytest.raises(dubio.InputError, match=f"Broken.chain .*{message}"):
        dubio.fit(Proportional(), X, Y, Broken())


def test_a_file_needs_the_class_back_and_keeps_its_own_settings(tmp_path):
    posterior = dubio.fit(Proportional(prior_sd=0.1), X, Y)
    posterior.save(path := tmp_path / "file")
    with pytest.raises(dubio.InputError, match=r"your own class .*:Proportional; pass in"):
        dubio.load(path)
    copies = [dubio.load(path, code=code) for code in (Proportional, Proportional(), sys.modules[__name__])]
    for copy in (*copies, dubio.load(path, model=Proportional()), pickle.loads(pickle.dumps(posterior))):
        assert copy.model == Proportional(prior_sd=0.1)
        assert torch.equal(copy.predict(X).mean, posterior.predict(X).mean)


def test_a_users_lists_stay_lists_and_tuples_tuples(tmp_path):
    posterior = dubio.fit(ClosedForm(), X, Y)
    posterior._beliefs()[0][0].notes = notes = {"tried": [1, (2, [3])]}
    posterior.save(tmp_path / "file")
    assert dubio.load(tmp_path / "file", code=ClosedForm)._beliefs()[0][0].notes == notes


def test_a_file_refuses_a_class_that_now_predicts_something_else(tmp_path, monkeypatch):
    dubio.fit(ClosedForm(), X, Y).save(tmp_path / "file")
    monkeypatch.setattr(Slope, "predict", lambda self, x: inference.GaussianMixture(x[None], 0.0, 1.0))
    with pytest.raises(dubio.InputError, match="not the one that it was fitted with"):
        dubio.load(tmp_path / "file", code=ClosedForm)


def test_settings_that_hold_a_function_are_passed_back_whole(tmp_path):
    @dataclass(frozen=True)
    class Linked(Proportional):
        link: Callable = torch.sin

        def program(self, x, y=None):
            return super().program(self.link(x), y)

    posterior = dubio.fit(Linked(), X, Y)
    posterior.save(tmp_path / "file")
    with pytest.raises(dubio.InputError, match="code="):
        dubio.load(tmp_path / "file", code=Linked)
    assert torch.equal(dubio.load(tmp_path / "file", model=Linked()).predict(X).mean, posterior.predict(X).mean)


def test_what_a_script_saved_opens_where_the_script_is_imported_and_nothing_is_imported_by_name(tmp_path):
    script = tmp_path / "lab.py"
    script.write_text("""
import pyro, dubio
class Level(dubio.models.Model):
    def program(self, x, y=None):
        pyro.sample("y", pyro.distributions.Normal(pyro.sample("a", pyro.distributions.Normal(0, 1)), 1), obs=y)
if __name__ == "__main__":
    dubio.fit(Level(), [0, 1, 2], [4, 4, 4], dubio.inference.MAP()).save("file")
""")
    assert python(script, cwd=tmp_path).returncode == 0
    check = """
import sys, pytest, dubio
pytest.raises(dubio.InputError, dubio.load, "file")
assert "lab" not in sys.modules
import lab
print(round(dubio.load("file", code=lab).predict([0]).mean.item(), 4))
"""
    finished = python("-c", check, cwd=tmp_path)
    assert finished.stdout.strip() == "3.0", finished.stderr


def _broken(**changes):
    """A closed-form model whose belief has these methods replaced."""
    belief, model = type("Broken", (Slope,), changes), type("BrokenModel", (ClosedForm,), {})
    inference.fits(inference.Exact, model)(lambda *args: belief(**vars(_closed_form(*args))))
    return model()


@pytest.mark.parametrize(
    ("changes", "promise"),
    [
        ({"predict": lambda self, x: Slope.predict(self, x - x.mean())}, "in any batch"),
        ({"predict": lambda self, x: Slope.predict(self, x * torch.nan)}, "finite"),
        ({"predict": lambda self, x: Slope(self.mean, 2 * self.sd).predict(x)}, "their spread"),
        ({"draw": lambda self, count, generator: Slope.draw(self, count, None)}, "use the generator"),
        (
            {"draw": lambda self, *args: (lambda f: lambda x: f(x.detach() + 0 * x))(Slope.draw(self, *args))},
            "gradient",
        ),
        ({"draw": lambda self, count, generator: 1 / 0}, "ZeroDivisionError"),
        ({"__init__": lambda self, mean, sd: Slope.__init__(self, mean + torch.rand(()), sd)}, "global generator"),
        ({"__init__": lambda self, **state: vars(self).update(state, link=abs)}, "cannot save"),
    ],
)
def test_the_contract_check_names_the_promise_that_is_broken(changes, promise):
    with pytest.raises(AssertionError, match=promise):
        inference.check_model(_broken(**changes), X, Y)


def test_the_contract_check_passes_built_in_methods_and_models():
    inference.check_method(inference.NUTS())
    inference.check_method(inference.Laplace(), models.LogisticRegression(prior_variance=1.0))
    inference.check_model(models.GaussianProcess())
    inference.check_model(models.GaussianProcess(kernel=models.kernels.Exponential()))
    inference.check_model(models.LocalGP(neighbours=10))


@pytest.mark.filterwarnings("ignore::dubio.ConvergenceWarning")  # one step size cannot suit all of the check's targets
def test_the_contract_check_catches_a_sampler_that_leaves_out_its_metropolis_step():
    model = Proportional(prior_sd=1.0), 0.05 * X, 0.05 * Y
    reports = {}
    for adjusted in (True, False):
        try:
            inference.check_method(Langevin(step=0.5, warmup=200, draws=6000, adjusted=adjusted), *model)
        except AssertionError as error:
            reports[adjusted] = str(error)
    assert "right means and variances" not in reports.get(True, "")
    assert "right means and variances" in reports[False]
