"""Pathfinder, where chains start, and what is said when they end in different places."""

import tomllib

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats

import dubio
from dubio.core.protocols import Method
from dubio.core.settings import from_table, to_table
from dubio.inference import MALA, MAP, NUTS, SGLD, SVI, Gibbs, Laplace, MetropolisHastings, Pathfinder
from dubio.inference.diagnostics.convergence import diagnose
from dubio.inference.diagnostics.trust import allowed_r_hat
from dubio.inference.programs.pathfinder.single_path import ProductGaussian
from dubio.inference.samplers.starts import Window, left_behind, log_mass
from tests.checks import check_close, check_moments, double

RNG = np.random.default_rng(0)
INCOME = RNG.uniform(20_000, 90_000, 200)
VISITS = RNG.poisson(np.exp(-0.5 + 3e-5 * INCOME)).astype(float)


def two_modes(share, sds):
    weights, places = dist.Categorical(double([share, 1 - share])), double([-1.5, 1.5])
    pyro.sample("x", dist.MixtureSameFamily(weights, dist.Normal(places, double(sds))))


def poisson(x, y):
    a, b = pyro.sample("a", dist.Normal(0.0, 10.0)), pyro.sample("b", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson((a + b * x).exp()), obs=y)


def nested():
    top = pyro.sample("top", dist.Gamma(3.0, 1.0))
    pyro.sample("part", dist.Uniform(0.0, top))
    pyro.deterministic("twice", 2 * pyro.sample("w", dist.Normal(torch.zeros(2, 3), 1.0).to_event(2)))


def test_the_product_form_is_the_gaussian_with_that_root():
    gaussian = ProductGaussian(RNG.normal(size=4), RNG.uniform(1, 3, 4), *RNG.normal(size=(2, 3, 4)))
    root, points = np.diag(gaussian.scale), RNG.normal(size=(5, 4))
    for u, w in zip(gaussian.us, gaussian.ws, strict=True):
        root = root @ (np.eye(4) + np.outer(u, w))
    check_close(gaussian.offsets(points), points @ root.T)
    expected = stats.multivariate_normal(gaussian.mean, root @ root.T).logpdf(points)
    check_close(-gaussian.squared_distances(points) / 2 - gaussian.log_normaliser(), expected, 1e-6)


@pytest.mark.parametrize("size", [5, 200])
def test_pathfinders_elbo_is_the_evidence_of_a_gaussian(size):
    sd = np.geomspace(1e-3, 1e3, size) if size < 100 else np.full(size, 0.3)
    trace = dubio.sample(lambda: pyro.sample("x", dist.Normal(1.0, double(sd)).to_event(1)), method=Pathfinder())
    check_close(trace.statistics["elbo"].max(), 0, atol=0.01)
    check_moments(trace["x"][..., :5], 1, sd[:5])


def test_pathfinder_weighs_modes_by_mass_and_not_by_height_or_basin():
    x = dubio.sample(two_modes, (0.2, [0.1, 0.25]), method=Pathfinder())["x"]
    check_moments(x < 0, 0.2)


def funnel():
    pyro.sample("x", dist.Normal(torch.zeros(9), (pyro.sample("v", dist.Normal(0.0, 3.0)) / 2).exp()).to_event(1))


def test_pathfinder_warns_of_a_funnel_and_nuts_names_it():
    with pytest.warns(dubio.ConvergenceWarning, match="Pareto k"):
        dubio.sample(funnel, method=Pathfinder())
    with pytest.warns(dubio.ConvergenceWarning, match=r"location \+ scale"):
        dubio.sample(funnel)


@pytest.mark.parametrize(
    "method", [NUTS(), MALA(), MetropolisHastings(), MAP(), Laplace(), SVI(), Pathfinder()], ids=str
)
@pytest.mark.parametrize("unit", [1.0, 100.0])
def test_poisson_regression_on_a_raw_column_gives_the_glms_slope(method, unit, capsys):
    design = np.c_[np.ones(len(INCOME)), INCOME / 1e5]
    weights = optimize.root(lambda w: design.T @ (VISITS - np.exp(design @ w)), [0.0, 2.0]).x
    sd = np.linalg.inv(design.T * np.exp(design @ weights) @ design)[1, 1] ** 0.5
    trace = dubio.sample(poisson, (INCOME * unit, VISITS), method=method)
    assert trace.compiled
    assert "eagerly" not in capsys.readouterr().err
    # Four standard errors of 1,000 effective draws, which is far more than the skew moves the mean from the mode.
    assert abs(trace["b"].mean() * unit * 1e5 - weights[1]) < 4 * sd / 1000**0.5


@pytest.mark.parametrize("method", [NUTS(), MALA(), MetropolisHastings(), Gibbs()], ids=str)
@pytest.mark.parametrize(("share", "sds"), [(1e-9, [0.1, 0.1]), (1e-5, [1e-7, 0.1])], ids=["low", "high"])
def test_a_mode_with_no_mass_keeps_no_chain(method, share, sds):
    check_moments(dubio.sample(two_modes, (share, sds), method=method)["x"], 1.5, 0.1)


def test_a_chain_that_is_left_behind_starts_again_whatever_the_threads():
    def program():
        two_modes(1e-9, [0.1, 0.1])
        pyro.sample("other", dist.Normal(0.0, 1.0))

    # A partial init leaves x at random, so half of the chains start in the wrong mode.
    method, before, runs = NUTS(chains=16, draws=500, init={"other": 0.0}), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        runs.append(dubio.sample(program, method=method)["x"])
    torch.set_num_threads(before)
    assert torch.equal(*runs)
    check_moments(runs[0], 1.5, 0.1)


def test_chains_are_compared_by_mass_and_not_by_height():
    def window(share, place, sd):
        z = RNG.normal(size=(2000, 3))
        return Window(place + sd * z, np.log(share) + stats.norm(0, sd).logpdf(sd * z).sum(1), -z / sd)

    windows = [window(0.7, 0, 0.01), window(0.3, 100, 10), window(1e-4, 5, 1e-6)]
    masses = [log_mass(each) for each in windows]
    # The mean log density has a variance of 3 / 2 over the number of draws.
    check_close([mass.estimate for mass in masses], np.log([0.7, 0.3, 1e-4]), atol=4 * (1.5 / 2000) ** 0.5)
    assert left_behind(windows, masses) == [2]


@pytest.mark.parametrize(("chains", "words"), [(4, "separate modes"), (1, "several modes")])
def test_a_second_mode_of_real_mass_is_reported(chains, words):
    with pytest.warns(dubio.ConvergenceWarning, match=words) as caught:
        dubio.sample(two_modes, (0.2, [0.12, 0.06]), method=NUTS(chains=chains))
    assert "more draws" not in str(caught[0].message)


def test_label_switching_is_named():
    def program(y):
        means = pyro.sample("means", dist.Normal(torch.zeros(2), 5.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(means, 0.5)), obs=y)

    with pytest.warns(dubio.ConvergenceWarning, match="label switching"):
        dubio.sample(program, (np.repeat([-2.0, 2.0], 30),))


def test_sound_chains_with_few_effective_draws_pass_the_r_hat_check():
    found = diagnose(RNG.normal(size=(4, 100, 2000)))
    ess = np.minimum(np.minimum(found.ess_bulk, found.ess_tail), 400)
    assert sum(r_hat > allowed_r_hat(np.array([size]), 4)[0] for r_hat, size in zip(found.r_hat, ess, strict=True)) < 5


@pytest.mark.filterwarnings("ignore::dubio.ConvergenceWarning")  # only the first draw is of interest
@pytest.mark.parametrize("method", [NUTS, MALA, MetropolisHastings, Gibbs, SGLD])
@pytest.mark.parametrize("place", [-1.5, 1.5])
def test_init_chooses_the_mode(method, place):
    x = dubio.sample(two_modes, (0.5, [0.01, 0.01]), method=method(init={"x": place}, warmup=0, draws=5, chains=1))
    assert abs(x["x"][0, 0] - place) < 1


@pytest.mark.parametrize("init", [{"top": 9.0, "part": 8.0, "w": [1, 2, 3]}, {"part": 3.0, "w": np.float32(2)}])
def test_init_is_in_the_sites_own_supports_and_is_broadcast(init):
    with pytest.warns(dubio.ConvergenceWarning, match="too few draws"):
        trace = dubio.sample(nested, method=MetropolisHastings(step=1e-12, warmup=0, draws=1, init=init))
    for name, value in init.items():
        check_close(trace[name], np.broadcast_to(value, trace[name].shape), 1e-6)


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"tops": 1.0}, "did you mean 'top'"),
        ({"twice": 1.0}, "deterministic"),
        ({"w": [1.0, 2.0]}, r"'w' has shape \(2, 3\)"),
        ({"top": -1.0}, "'top' is outside its support"),
        ({"top": 1.0, "part": 2.0, "w": 0.0}, "'part' is outside its support"),
        ({"top": 1.0, "part": 1.0, "w": 0.0}, "'part' is on the edge of"),
        ({"top": float("nan")}, "not finite"),
        ({"top": "high"}, "real numbers"),
        ([1.0], "dictionary"),
    ],
)
def test_a_bad_init_is_refused_by_name(init, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.sample(nested, method=NUTS(init=init))


def test_init_comes_from_a_config_and_survives_saving(tmp_path):
    method = from_table(tomllib.loads('kind = "nuts"\ninit = { a = 0, b = 1e-5 }'), Method, "method")
    assert method == NUTS(init={"a": torch.tensor(0.0), "b": 1e-5}) == from_table(to_table(method), Method, "method")
    method = NUTS(init={"weights": np.zeros(1)})
    dubio.fit(dubio.models.LogisticRegression(), INCOME, VISITS > 2, method).save(tmp_path / "file")
    assert dubio.load(tmp_path / "file").method == method
