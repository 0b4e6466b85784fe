"""What a fit found, and how it was asked to run, still hold in whatever comes after it."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats

import dubio
from dubio import inference, models
from dubio.compiler import tracing
from tests.checks import check_close, double

Y = double([1.3, 0.2, 1.9, 0.8, -0.4, 1.1])
HEADS = (torch.arange(200) % 10 < 7).double()


def mean_of(y, link=abs, sd=1.0):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, link(sd)), obs=y)


@pytest.mark.parametrize(
    "method", [inference.SVI(), inference.SGLD(chains=2, warmup=50, draws=50)], ids=["svi", "sgld"]
)
@pytest.mark.parametrize("valid_from", [100, 300], ids=["on a minibatch", "on all rows too"])
def test_an_invalid_program_is_reported_once(method, valid_from):
    def program():
        chance = pyro.sample("chance", dist.Beta(2.0, 2.0))
        with pyro.plate("rows", 200, subsample_size=50) as rows:
            pyro.sample("y", dist.Bernoulli(chance), obs=HEADS[rows])
        # A negative concentration still gives a finite density.
        pyro.sample("shares", dist.Dirichlet(double([(len(rows) - valid_from) / 400, 3])), obs=double([0.5, 0.5]))

    with pytest.warns(dubio.ConvergenceWarning):
        trace = dubio.sample(program, method=method)
    assert sum("not valid at the values that were found" in problem for problem in trace.problems) == 1


def test_a_trace_whose_program_no_longer_runs_is_saved_with_a_warning_and_still_knows_its_sites(tmp_path):
    data = {"y": Y}
    trace = dubio.sample(lambda: mean_of(data["y"]), method=inference.Laplace())
    data.clear()
    with pytest.warns(UserWarning, match=r"no longer runs \(KeyError"):
        trace.save(tmp_path / "trace")
    assert torch.equal(dubio.load(tmp_path / "trace", model=lambda: mean_of(Y))["mu"], trace["mu"])
    with pytest.raises(dubio.InputError, match="not the one that it was fitted with"):
        dubio.load(tmp_path / "trace", model=lambda: (mean_of(Y), pyro.sample("other", dist.Normal(0.0, 1.0))))


def test_a_program_that_is_bound_to_its_arguments_again_is_checked_too(tmp_path, recwarn):
    dubio.sample(mean_of, (Y, abs), method=inference.Laplace()).save(tmp_path / "trace")
    dubio.load(tmp_path / "trace", model=mean_of)
    dubio.load(tmp_path / "trace", model=partial(mean_of, Y, abs))
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    with pytest.warns(UserWarning, match="not the one that it was fitted with, or is bound to other"):
        dubio.load(tmp_path / "trace", model=partial(mean_of, Y, abs, 3.0))


@pytest.mark.parametrize("scale", [1.0, 0.1])
def test_a_site_that_the_guide_leaves_out_is_drawn_as_the_elbo_means_it(scale):
    """A masked one keeps its prior, and a scale on the whole ELBO does not flatten the others."""
    shown = torch.arange(6) < 4

    @poutine.scale(scale=scale)
    def program():
        pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 6), poutine.mask(mask=shown):
            z = pyro.sample("z", dist.Bernoulli(0.9))
            pyro.sample("y", dist.Normal(z, 0.5), obs=Y)
        pyro.deterministic("count", z.sum(-1))

    @poutine.scale(scale=scale)
    def guide():
        pyro.sample("mu", dist.Normal(pyro.param("centre", torch.tensor(0.3)), 1.0))

    trace = dubio.sample(program, method=inference.SVI(guide=guide, draws=4000))
    on, off = 0.9 * stats.norm(1, 0.5).pdf(Y), 0.1 * stats.norm(0, 0.5).pdf(Y)
    counts = trace["z"][0].sum(0).numpy()
    fewest, most = stats.binom.interval(1 - 1e-6, 4000, np.where(shown, on / (on + off), 0.9))
    assert ((fewest <= counts) & (counts <= most)).all(), counts
    assert torch.equal(trace["count"], trace["z"].sum(-1))


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(tracing, "trace", lambda *_: pytest.fail("the compiler was called"))


def test_compile_false_holds_for_all_that_a_trace_does_and_in_its_file(no_compiler, tmp_path):
    trace = dubio.sample(mean_of, (Y,), method=inference.Laplace(compile=False))
    trace.save(tmp_path / "trace")
    for each in trace, dubio.load(tmp_path / "trace", model=mean_of):
        assert each.predictive(draws=5)["y"].shape == (1, 5, 6)
        assert len(each.loo().pointwise) == 6
    assert "y" in trace.to_arviz()["prior_predictive"]


@dataclass(frozen=True, kw_only=True)
class Line(models.Model):
    noisy_rows: bool = False

    def program(self, x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            own = pyro.sample("own", dist.Normal(0.0, 0.1)) if self.noisy_rows else 0.0
            pyro.sample("y", dist.Normal(slope * x[:, 0] + own, 1.0), obs=y)


@pytest.mark.parametrize("noisy_rows", [False, True])
def test_compile_false_holds_for_a_model_s_predictions(no_compiler, noisy_rows):
    posterior = dubio.fit(Line(noisy_rows=noisy_rows), Y, 2 * Y, inference.Laplace(compile=False, draws=20))
    predictive = posterior.predict([1.0, 2.0])
    check_close(predictive.mean[1], 2 * predictive.mean[0], atol=0.05)
    assert (predictive.cdf(-50.0) < 1e-9).all()
