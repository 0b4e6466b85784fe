from functools import partial

import matplotlib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from scipy import stats

import dubio
from dubio.inference import prior_predictive
from tests.checks import arviz, check_close, check_moments, double

matplotlib.use("agg")
NAMES, GROUP = ["north", "<b>east", "west"], torch.arange(12) % 3
Y = double(np.random.default_rng(0).normal(GROUP, 0.5))


def grouped(group, groups, y=None, noise=1.0, shown=True):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("county", groups):
        effect = pyro.sample("effect", dist.Normal(mu, 1.5))
        pyro.deterministic("doubled", 2 * effect)
    with pyro.plate("rows", len(group)), poutine.mask(mask=shown):
        pyro.sample("y", dist.Normal(effect[group], noise), obs=y)


@pytest.fixture(scope="module")
def trace():
    return dubio.sample(grouped, (GROUP, 3, Y, 0.5), coords={"county": pd.Index(NAMES)})


def test_new_groups_are_drawn_afresh_at_their_own_size(trace, capsys):
    found = trace.predictive((torch.tensor([4, 4]), 5), resample=["effect"])
    assert "eagerly" not in capsys.readouterr().err
    assert found["effect"].shape == (4, 1000, 5)
    check_moments(found["effect"] - trace["mu"][..., None], 0, 1.5)
    check_moments(found["y"] - found["effect"][..., 4:], 0, 0.5)  # the fitted noise is kept, and y is not
    with pytest.raises(dubio.InputError, match=r"pass resample=\['effect'\]"):
        trace.predictive((torch.tensor([4]), 5))


def test_a_reparameterised_site_is_resampled_by_its_own_name():
    trace = dubio.sample(poutine.reparam(grouped, {"effect": LocScaleReparam(0.0)}), (GROUP, 3, Y))
    found = trace.predictive((torch.tensor([0]), 1), resample=["effect"])
    check_moments(found["effect"][..., 0] - trace["mu"], 0, 1.5)


@pytest.mark.parametrize(("name", "message"), [("doubled", "is deterministic"), ("efect", "did you mean 'effect'")])
def test_resample_takes_only_latent_sites(trace, name, message):
    with pytest.raises(dubio.InputError, match=message):
        trace.predictive(resample=[name])


def test_fitted_arguments_are_kept_beside_new_keywords(trace):
    check_moments(trace.predictive(kwargs={"noise": 3.0})["y"] - trace["effect"][..., GROUP], 0, 3)
    check_moments(trace.predictive(kwargs={"y": None})["y"] - trace["effect"][..., GROUP], 0, 0.5)
    check_moments(trace.predictive(kwargs={"group": GROUP[2:3]})["y"] - trace["effect"][..., 2:], 0, 0.5)


def test_fewer_draws_are_spread_over_all_chains(trace):
    found = trace.predictive(draws=4)["doubled"]
    check_close(found[0], 2 * trace["effect"].flatten(0, 1)[[0, 1333, 2666, 3999]])
    assert torch.equal(trace.predictive(draws=50)["y"], trace.predictive(draws=50)["y"])
    assert not torch.equal(trace.predictive(draws=50)["y"], trace.predictive(draws=50, seed=1)["y"])


def test_a_loop_of_sites_with_a_branch_is_simulated_natively(capsys):
    def walk():
        x = pyro.sample("start", dist.Normal(0.0, 1.0))
        step = 1.0 if pyro.sample("up", dist.Bernoulli(0.25)) else -1.0
        for t in range(60):
            x = pyro.sample(f"x_{t}", dist.Normal(0.5 * x + step, 1.0))

    found = prior_predictive(walk, draws=4000)
    assert "eagerly" not in capsys.readouterr().err
    check_moments(found["x_59"][None], -1, (4 / 3 + 3) ** 0.5)


def test_a_draw_that_is_nan_warns():
    with pytest.warns(dubio.ConvergenceWarning, match="some draws of 'y' are NaN"):
        prior_predictive(lambda: pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Normal(3.0, 1.5)))))


def test_summaries_use_the_labels_and_a_notebook_gets_them_as_text(trace):
    assert list(trace.summary(sites=["effect"]).index) == [f"effect[{name}]" for name in NAMES]
    page = trace._repr_html_()
    assert "<table" in page
    assert "effect[&lt;b&gt;east]" in page
    with pytest.raises(dubio.InputError, match="did you mean 'effect'"):
        trace.summary(["effects"])


@pytest.mark.parametrize(
    ("coords", "message"), [({"counties": NAMES}, "did you mean 'county'"), ({"county": NAMES[:2]}, "has 2 labels")]
)
def test_coords_must_match_a_plate(coords, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.sample(grouped, (GROUP, 3, Y), coords=coords)


def test_the_export_has_named_dimensions_and_every_group(trace):
    data = trace.to_arviz()
    assert data.posterior["doubled"].dims == ("chain", "draw", "county")
    check_close(data.posterior["effect"].sel(county="west"), trace["effect"][..., 2])
    assert data.log_likelihood["y"].dims == data.posterior_predictive["y"].dims == ("chain", "draw", "rows")
    check_close(data.log_likelihood["y"], stats.norm(trace["effect"][..., GROUP], 0.5).logpdf(Y))
    check_close(data.observed_data["y"], Y)
    check_moments(data.prior["effect"], 0, 2.5)
    check_moments(data.prior_predictive["y"] - data.prior["effect"].values[..., GROUP], 0, 0.5)
    assert "effect[west]" in arviz.summary(data).index


@pytest.mark.parametrize("masked", [False, True])
def test_arvizs_plots_take_the_export_as_it_is(trace, masked):
    trace = dubio.sample(grouped, (GROUP, 3, Y, 1.5, torch.arange(12) > 1)) if masked else trace
    data, is_old = trace.to_arviz(), arviz.__version__.startswith("0.")
    loo = arviz.loo(data, pointwise=True)
    check_close(loo.elpd_loo if is_old else loo.elpd, trace.loo().elpd, atol=0.05)
    assert loo.pareto_k.size == data.observed_data["y"].size == 12 - 2 * masked
    arviz.plot_trace(data), arviz.plot_forest(data), arviz.plot_khat(loo)
    if is_old:
        arviz.plot_ppc(data, num_pp_samples=5), arviz.plot_ppc(data, group="prior", num_pp_samples=5)
        arviz.plot_loo_pit(data, y="y")
    else:
        arviz.plot_ppc_dist(data, num_samples=5), arviz.plot_loo_pit(data)
    matplotlib.pyplot.close("all")


def test_censored_rows_reach_arvizs_loo_and_a_flat_prior_is_left_out():
    def program():
        mu = pyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        with pyro.plate("seen", 12):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=Y)
        with pyro.plate("unseen", 3):
            pyro.factor("censored", torch.special.log_ndtr(mu - 2))

    data = dubio.sample(program).to_arviz()
    assert arviz.loo(data, pointwise=True).pareto_k.size == 15
    assert hasattr(data, "posterior_predictive")
    assert not hasattr(data, "prior")


def test_a_loaded_trace_predicts_and_scores_with_its_program_and_no_other(trace, tmp_path):
    trace.save(path := tmp_path / "trace")
    dubio.load(path).save(path)
    loaded = dubio.load(path, model=grouped)
    assert torch.equal(loaded.predictive()["y"], trace.predictive()["y"])
    assert torch.equal(loaded.loo().pointwise, trace.loo().pointwise)
    assert loaded.summary().equals(trace.summary())
    with pytest.raises(dubio.InputError, match="model=program"):
        dubio.load(path).predictive()
    for other in (lambda group, groups, y, noise: grouped(group, groups, y, 2 * noise), lambda *_: None):
        with pytest.raises(dubio.InputError, match="not the one that it was fitted with"):
            dubio.load(path, model=other)


def test_tables_and_lists_are_saved_and_other_arguments_are_bound_again(tmp_path):
    def program(table, sizes, link=abs):
        grouped(torch.tensor(table["name"].map(NAMES.index).to_numpy()), sizes[0], link(table["y"]))

    table = pd.DataFrame({"name": np.array(NAMES)[GROUP], "y": Y}, index=pd.date_range("2020-01-01", periods=12))
    for args in ((table, [3]), (table, [3], abs)):
        (trace := dubio.sample(program, args)).save(tmp_path / "trace")
        loaded = dubio.load(tmp_path / "trace", model=program)
        if len(args) == 3:
            with pytest.raises(dubio.InputError, match=r"functools\.partial"):
                loaded.loo()
            loaded = dubio.load(tmp_path / "trace", model=partial(program, *args))
        assert torch.equal(loaded.predictive()["y"], trace.predictive()["y"])


def test_a_forecast_goes_on_from_the_data():
    def program(y, future=0):
        memory, last = pyro.sample("memory", dist.Normal(0.5, 0.01)), 0.0
        for t in range(len(y) + future):
            last = pyro.sample(f"y_{t}", dist.Normal(memory * last, 1.0), obs=y[t] if t < len(y) else None)

    trace = dubio.sample(program, (double([1, 3, 8]),))
    check_moments(trace.predictive(kwargs={"future": 2})["y_4"] - 8 * trace["memory"] ** 2, 0, 1.25**0.5)
    check_moments(trace.predictive()["y_2"], 0)


@pytest.mark.parametrize("form", [pd.Index, np.array])
def test_dates_as_labels_stay_dates_in_a_file(form, tmp_path):
    dubio.sample(grouped, (GROUP, 3, Y), coords={"county": form(pd.date_range("2024-01-01", periods=3))}).save(
        tmp_path / "t"
    )
    assert dubio.load(tmp_path / "t").to_arviz().posterior["effect"].sel(county="2024-01-02").shape == (4, 1000)


@pytest.mark.parametrize("shape", [(), (1,), (1, 3), (3, 1), (2, 3)])
def test_the_export_aligns_observations_of_any_shape(shape):
    def program(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate_stack("axis", y.shape):
            pyro.sample("y", dist.Bernoulli(logits=mu), obs=y)

    data = dubio.sample(program, (torch.ones(shape),)).to_arviz()
    assert data.log_likelihood["y"].dims == data.prior_predictive["y"].dims
    assert data.posterior_predictive["y"].size == 4000 * data.observed_data["y"].size
