"""A Pyro program as the dynamics: its quick fits and native draws, beside closed forms and plain Pyro."""

import gymnasium
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import dubio
from dubio import InputError, agents, inference, models
from dubio.agents.model_based import ilqr
from dubio.agents.model_based.physics import models_reward, native_centre, native_functions, refit_dynamics
from dubio.core.isolation import isolated
from dubio.inference.program_models import belief, growing
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import find_sites
from dubio.inference.residual import ResidualBelief
from tests.agents.model_based.test_plant_control import KNOWN, Heater, from_log, logged

ROWS = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (200, 2)))
NOISE = torch.from_numpy(np.random.default_rng(1).normal(0, 0.1, (200, 1)))


def linear(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0.0, 0.2).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weights, 0.1), obs=y)


def logistic_growth(x, y=None):
    rate = pyro.sample("rate", dist.LogNormal(0.0, 0.5))
    noise = pyro.sample("noise", dist.HalfNormal(0.1))
    end = dubio.odeint(lambda _, size: rate * size * (1 - size), x[:, 0], [0.0, 0.5], max_steps=60)[-1]
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(end - x[:, 0], noise), obs=y)


def fitted(model, x, y, start=None):
    return refit_dynamics(model, inference.NUTS(), x, y, 0, start)


@pytest.fixture
def no_sampler(monkeypatch):
    monkeypatch.setattr(belief, "_infer", lambda *_: pytest.fail("the sampler was needed"))


def test_refits_give_the_conjugate_posterior_from_one_compilation(no_sampler, monkeypatch):
    built, compiled = [], growing._compiled
    monkeypatch.setattr(growing, "_compiled", lambda *args: built.append(1) or compiled(*args))
    model, posterior, y = models.PyroProgram(linear), None, ROWS[:, :1] - 0.5 * ROWS[:, 1:] + NOISE
    for rows in (5, 64, 70):  # less than a block, whole blocks, and a remainder
        x, posterior = ROWS[:rows], fitted(model, ROWS[:rows], y[:rows], posterior)
        covariance = torch.linalg.inv(x.T @ x / 0.1**2 + torch.eye(2) / 0.2**2)
        mean, sd = covariance @ x.T @ y[:rows, 0] / 0.1**2, covariance.diag().sqrt()
        found = posterior.predict(torch.eye(2))
        # Some 200 effective draws put the mean within 0.07 sds, and the sd within 5%.
        assert ((found.mean[:, 0] - mean).abs() < 0.3 * sd).all()
        assert found.epistemic_variance[:, 0].sqrt() == pytest.approx(sd, rel=0.25)
    assert (len(built), posterior.method) == (1, inference.NUTS())


def two_modes(x, y=None):
    root = pyro.sample("root", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(root**2 * x[:, 0], 0.1).to_event(1), obs=y)


def centred(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(slope * (x[:, 0] - x[:, 0].mean()), 0.1).to_event(1), obs=y)


@pytest.mark.parametrize("function", [two_modes, centred])
def test_the_shortcut_declines_rival_modes_and_rows_that_depend_on_each_other(function, monkeypatch):
    monkeypatch.setattr(growing, "_FIRST_STARTS", 24)  # so that both signs are sure to be tried
    program = Program(function, (ROWS, ROWS[:, 0] + NOISE[:, 0]), None)
    with isolated():
        sites = find_sites(program)
    assert growing.resampled(models.PyroProgram(function), program, sites, 0, None) is None


def test_an_odes_native_draws_are_plain_pyros_and_a_row_that_blows_up_spoils_no_other(no_sampler):
    x = ROWS.abs()
    y = 1 / (1 + (1 / x[:, :1] - 1) * np.exp(-1.5 * 0.5)) - x[:, :1] + NOISE / 10
    posterior = fitted(models.PyroProgram(logistic_growth), x, y)
    fit = posterior._beliefs()[0][0]
    assert abs(fit.draws["rate"].mean() - 1.5) < 5 * fit.draws["rate"].std() < 0.1
    functions = native_functions(posterior, 3, 7)
    chosen = posterior.draw(3, 7)._parts[0][0].args[0]
    for rows in (1, 5, 19):
        own = x[: 3 * rows].reshape(3, rows, 2).clone()
        values, variances = fit._site.plain(chosen, own)
        assert functions(own.numpy())[0] == pytest.approx(values.numpy(), abs=1e-5)
        assert functions(own.numpy())[1] == pytest.approx(variances.sqrt().numpy())
    own[:, 0, 0] = -50.0
    found = functions(own.numpy())[0]
    assert np.isnan(found[:, 0]).all()
    assert found[:, 1:] == pytest.approx(values[:, 1:].numpy(), abs=1e-5)


def test_kept_code_is_dropped_when_a_value_that_the_program_reads_has_changed(no_sampler):
    offset = [0.0]

    def shifted(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * x[:, 0] + offset[0], 0.1).to_event(1), obs=y)

    model = models.PyroProgram(shifted)
    for offset[0] in (0.0, 3.0):
        posterior = fitted(model, ROWS, ROWS[:, :1] + offset[0] + NOISE)
        assert native_functions(posterior, 2, 0)(np.ones((2, 1, 2)))[0] == pytest.approx(1 + offset[0], abs=0.1)


def test_a_residual_learns_what_the_program_lacks_and_is_saved_with_it(tmp_path):
    truth = 0.3 * ROWS[:, :1] + ROWS[:, 1:] ** 2
    model = models.PyroProgram(linear, residual=models.GaussianProcess())
    quick = fitted(model, ROWS[:150], (truth + NOISE)[:150])
    ordinary = dubio.fit(model, ROWS[:150], (truth + NOISE)[:150], inference.Laplace())
    for posterior in (quick, ordinary):
        found = posterior.predict(ROWS[150:])
        assert (found.mean - truth[150:]).square().mean().sqrt() < 0.07  # the program alone is out by 0.45
        assert found.aleatoric_variance.sqrt().mean() == pytest.approx(0.1, rel=0.3)
    own = ROWS[:12].reshape(4, 3, 2)
    values, sds = native_functions(quick, 4, 1)(own.numpy())
    assert values == pytest.approx(quick.draw(4, 1)(own).numpy())
    assert sds**2 == pytest.approx(quick.draw(4, 1).noise_variance(own).numpy())
    quick.save(tmp_path / "both.dubio")
    assert dubio.load(tmp_path / "both.dubio", model=model).predict(ROWS).mean.allclose(quick.predict(ROWS).mean)
    with pytest.raises(InputError, match="must be a regression model"):
        models.PyroProgram(linear, residual=models.LogisticRegression())


def test_a_program_with_one_output_for_each_state_leaves_the_reward_to_be_learned():
    assert not models_reward(models.PyroProgram(linear), ROWS, 1)
    assert models_reward(models.PyroProgram(linear), ROWS, 2)  # each target then has a fit of its own
    assert models_reward(models.NeuralNetwork(), ROWS, 1)


def test_a_course_that_is_followed_natively_is_the_plain_loops(no_sampler):
    posterior, random = fitted(models.PyroProgram(linear), ROWS, 0.3 * ROWS[:, :1] + NOISE), np.random.default_rng(0)
    draws = posterior.draw(3, 5)

    def plain(x):
        own = torch.from_numpy(x[..., :2])
        return draws(own).numpy(), draws.noise_variance(own).sqrt().numpy()

    plans, rows, gains, shocks = (random.normal(size=shape) for shape in [(6, 7, 1), (6, 4), (6, 1, 4), (6, 3, 7, 1)])
    bounds, box = np.array([[-2.0], [2.0]]), np.array([[-9.0], [9.0], [0.01]])
    course = ilqr.Course(plans, rows, gains, bounds, np.ones((6, 1)), shocks, box)
    found = (expected := random.normal(size=(7, 3, 7, 4))).copy()
    ilqr.follow(plain, course, expected)
    native_functions(posterior, 3, 5).follow(course, found)
    assert found == pytest.approx(expected)
    centre, predicted = native_centre(posterior)(ROWS[None].numpy())[0][0], posterior.predict(ROWS)
    assert (np.abs(centre - predicted.mean.numpy()) < predicted.epistemic_variance.sqrt().numpy()).all()


def test_an_agent_that_knows_the_equations_soon_controls_the_car(no_sampler):
    class Prompt(type(gymnasium.make("dubio/Cruise-v0").unwrapped)):
        taps = ((0, 0),)

    def car(x, y=None):
        thrust, drag = pyro.sample("forces", dist.LogNormal(0.0, 1.0).expand([2]).to_event(1))
        change = thrust * x[:, 2] - drag * (x[:, 0] / 20) ** 2
        pyro.sample("y", dist.Normal(torch.stack([change, 0 * change], 1), 0.02).to_event(2), obs=y)

    env = gymnasium.wrappers.TimeLimit(Prompt(noise=0.1, drift=0), 60)
    agent = agents.MPC(
        model=models.PyroProgram(car), reward=lambda x, u, new: -(new[:, 0] - new[:, 1]).abs(), random_steps=60
    )
    policy = agents.train(agent, env, 60).policy
    for seed in range(2):
        observation = env.reset(seed=seed)[0]
        policy.reset()
        for _ in range(40):
            observation = env.step(policy(observation))[0]
        assert observation[0] == pytest.approx(observation[1], abs=0.3)  # targets lie up to 6 away


@pytest.mark.parametrize("gain", [0.2, 0.0])
def test_a_residual_is_kept_only_where_the_program_lacks_something(gain):
    def heater(x, y=None):
        change = pyro.sample("loss", dist.Normal(0.0, 1.0)) * x[:, :1] + gain * x[:, 2:]
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(torch.nn.functional.pad(change, (0, 1)), 0.02).to_event(1), obs=y)

    model = models.PyroProgram(heater, residual=models.LinearRegression())
    policy = from_log(logged(Heater(shocks=0.02), 3), model=model, reward=KNOWN["reward"])
    assert isinstance(policy.posterior._beliefs()[0][0], ResidualBelief) == (gain == 0)
    assert policy([0.5, 0.6]) == pytest.approx(1, abs=0.25)
