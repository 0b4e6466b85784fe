import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

import dubio
from dubio.inference import MAP, NUTS, SVI, prior_predictive
from tests.checks import check_close, check_moments

RNG = np.random.default_rng(0)
X = torch.linspace(-1, 1, 40)[:, None]
Y = 5 * X[:, 0] + 3 + 0.1 * torch.tensor(RNG.normal(size=40), dtype=torch.float32)
SLOPE, INTERCEPT = np.polyfit(X[:, 0].double(), Y.double(), 1)
SPREAD = (Y.double() - SLOPE * X[:, 0].double() - INTERCEPT).std(correction=0)


def observe(mean, sd, y):
    with pyro.plate("rows", len(mean)):
        pyro.sample("y", dist.Normal(mean[:, 0], sd), obs=y)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 1)

    def forward(self, x, y=None):
        observe(self.linear(x), 0.1, y)


class InPyro(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 1)
        self.sd = PyroParam(torch.tensor(1.0), constraints.positive)

    def forward(self, x, y=None):
        observe(self.linear(x), self.sd, y)


def registering(net, **options):
    return lambda x, y=None: observe(pyro.module("net", net, **options)(x), 0.1, y)


def state_of(module):
    return [
        (id(tensor), tensor.dtype, tensor.tolist(), tensor.grad)
        for tensor in module.state_dict(keep_vars=True).values()
    ]


@pytest.mark.parametrize("method", [SVI(), MAP(), MAP(compile=False)], ids=["svi", "map", "eager"])
@pytest.mark.parametrize("form", ["module", "pyro module", "function", "updating"])
def test_a_modules_weights_are_learned_and_predict_and_it_is_left_as_it_was(form, method):
    module = {"module": Plain, "pyro module": InPyro}.get(form, lambda: nn.Linear(1, 1))()
    program = module if "module" in form else registering(module, update_module_params=form == "updating")
    with pyro.get_param_store().scope():
        program(X, Y)  # which fills the store, as a user's own trial does
        before, stored = state_of(module), dict(pyro.get_param_store().named_parameters())
        trace = dubio.sample(program, (X, Y), method=method)
        predicted = trace.predictive((torch.tensor([[2.0]]),), draws=2000)["y"]
        assert state_of(module) == before
        assert {name: id(value) for name, value in pyro.get_param_store().named_parameters()} == {
            name: id(value) for name, value in stored.items()
        }
    prefix = {"module": "linear.", "pyro module": "linear$$$"}.get(form, "net$$$")
    assert trace.compiled == method.compile
    check_close(
        [trace.params[prefix + "weight"].item(), trace.params[prefix + "bias"].item()], [SLOPE, INTERCEPT], 1e-5
    )
    check_moments(predicted, 2 * SLOPE + INTERCEPT, SPREAD if form == "pyro module" else 0.1)


@pytest.mark.parametrize("units", [1e-4, 1e5])
def test_parameters_are_learned_in_any_units(units):
    def program(x, y):
        a, b = pyro.param("a", torch.tensor(0.0)), pyro.param("b", torch.tensor(0.0))
        observe(a + b * x, pyro.param("sd", torch.tensor(1.0), constraints.positive), y)

    found = dubio.sample(program, (X.double() + 50, Y.double() * units), method=MAP()).params
    check_close([found[name] / units for name in ("a", "b", "sd")], [INTERCEPT - 50 * SLOPE, SLOPE, SPREAD], 1e-4)


@pytest.mark.parametrize("family", ["auto", "mean_field", "low_rank"])
def test_a_built_in_guide_and_a_prior_are_learned_together(family):
    y = torch.tensor(RNG.normal(4, 2, 30))

    def program(y):
        centre, spread = (
            pyro.param("centre", torch.tensor(0.0)),
            pyro.param("spread", torch.tensor(1.0), constraints.positive),
        )
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("level", dist.Normal(centre, spread)), 1.0), obs=y)

    trace = dubio.sample(program, (y,), method=SVI(guide=family))
    assert trace.compiled
    assert trace.params.keys() == {"centre", "spread"}
    # The guide is exact, so these maximise the evidence. Their standard errors are about 0.35.
    check_close(
        [trace.params["centre"], trace.params["spread"]], [y.mean(), (y.var(correction=0) - 1).sqrt()], atol=0.04
    )


def test_a_mixture_of_parameters_alone_reaches_the_optimum_of_em():
    from sklearn.mixture import GaussianMixture

    y = torch.tensor(np.r_[RNG.normal(-1, 1, 60), RNG.normal(3, 0.5, 140)])

    def program(y):
        weights = pyro.param("weights", torch.ones(2) / 2, constraints.simplex)
        means, sds = (
            pyro.param("means", torch.tensor([-2.0, 2.0])),
            pyro.param("sds", torch.ones(2), constraints.positive),
        )
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(weights))
            pyro.sample("y", dist.Normal(means[z], sds[z]), obs=y)

    trace = dubio.sample(program, (y,), method=SVI())
    peer = GaussianMixture(2, tol=1e-12, reg_covar=0, max_iter=1000, means_init=[[-2], [2]]).fit(y[:, None])
    check_close([trace.params["weights"], trace.params["means"]], [peer.weights_, peer.means_[:, 0]], 1e-4)
    chances = peer.predict_proba(y[:, None])[:, 1]
    assert (
        np.abs(trace["z"][0].mean(0).numpy() - chances) < 4.5 * np.sqrt(chances * (1 - chances) / 4000) + 1e-3
    ).all()


def test_a_network_that_is_not_registered_is_held_with_a_note(capsys):
    class Frozen(nn.Linear):
        pass

    net = Frozen(1, 1)
    trace = dubio.sample(
        lambda x, y: observe(net(x) + pyro.param("shift", torch.zeros(1)), 0.1, y), (X, Y), method=MAP()
    )
    assert "(Frozen) are held fixed" in capsys.readouterr().err
    check_close(trace.params["shift"], [(Y - net(X)[:, 0]).mean().item()], 1e-5)


@pytest.mark.parametrize("large", [False, True], ids=["native", "in torch"])
def test_a_network_learns_a_curve_and_keeps_its_running_statistics(large, monkeypatch):
    if large:
        monkeypatch.setattr("dubio.inference.approximations.guide_training.LARGE", 0)
        monkeypatch.setattr("dubio.inference.approximations.dense_layers._WORTH_MOVING", 1)
    net = nn.Sequential(nn.Linear(1, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Linear(40, 1))
    before, x = state_of(net), torch.linspace(2, 4, 200)[:, None]
    trace = dubio.sample(registering(net), (x, (3 * x[:, 0]).sin()), method=SVI(draws=1, tolerance=0.5))
    assert trace.compiled != large
    assert state_of(net) == before
    net.eval()
    check_close(trace.predictive((x[50:52],), draws=4000)["y"].mean(1)[0], (3 * x[50:52, 0]).sin(), atol=0.1)


def test_a_sampler_holds_parameters_at_their_values_when_it_ran():
    def program():
        pyro.sample(
            "y",
            dist.Normal(pyro.sample("x", dist.Normal(pyro.param("centre"), 0.01)) + pyro.param("centre"), 0.01),
            obs=8.0,
        )

    with pyro.get_param_store().scope():
        pyro.param("centre", torch.tensor(4.0))
        trace = dubio.sample(program, method=NUTS())
    check_moments(trace.predictive()["y"], 8)


def test_a_bayesian_module_draws_its_prior_on_float32_data():
    net = PyroModule[nn.Linear](1, 1)
    net.weight, net.bias = (PyroSample(dist.Normal(0.0, 2.0).expand(shape).to_event()) for shape in ([1, 1], [1]))
    drawn = prior_predictive(lambda x: observe(net(x), 1.0, None), (X[-1:],), draws=4000)
    check_moments(drawn["y"][None], 0, 3)


def test_a_trace_of_a_module_survives_a_file_and_a_copy(tmp_path):
    trace = dubio.sample(module := Plain(), (X, Y), method=MAP())
    trace.save(tmp_path / "trace")
    for other in (
        dubio.load(tmp_path / "trace", model=Plain()),
        copy.deepcopy(trace),
        dubio.load(tmp_path / "trace", model=module),
    ):
        check_close(other.predictive()["y"], trace.predictive()["y"])
