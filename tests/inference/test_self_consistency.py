from dataclasses import dataclass, replace

import matplotlib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import dubio
from dubio.inference import NUTS, prior_predictive, simulation_based_calibration
from dubio.inference.self_consistency import uniformity

matplotlib.use("agg")
QUICK = {"chains": 1, "draws": 500}


def counts(y=None):
    rate = pyro.sample("rate", dist.Gamma(2.0, 0.5))
    with pyro.plate("rows", 8):
        pyro.sample("y", dist.Poisson(rate), obs=y)


@dataclass(frozen=True, kw_only=True)
class Overconfident(NUTS):
    def _run(self, *args):
        result = super()._run(*args)
        return replace(result, sites={name: (draws + 2 * draws.mean()) / 3 for name, draws in result.sites.items()})


@dataclass(frozen=True, kw_only=True)
class IgnoringData(NUTS):
    def _run(self, program, sites, seed, compile):
        rates = prior_predictive(counts, draws=self.draws, seed=seed)["rate"]
        return replace(super()._run(program, sites, seed, compile), sites={"rate": rates[None]})


def test_nuts_passes():
    found = simulation_based_calibration(counts, method=NUTS(**QUICK), observed=["y"], simulations=60)
    assert min(found.p_values.values()) > 1e-4
    assert found.ranks["rate"].shape == (60,)
    assert [len(panel.patches) for panel in found.plot().axes] == [6, 6]


@pytest.mark.parametrize(("kind", "quantity"), [(Overconfident, "rate"), (IgnoringData, "log likelihood")])
def test_a_sampler_that_is_broken_on_purpose_fails(kind, quantity):
    found = simulation_based_calibration(counts, (torch.zeros(8),), method=kind(**QUICK), simulations=60)
    assert not found.passed
    assert quantity in found.failures


def test_p_values_of_uniform_ranks_are_uniform():
    rng = np.random.default_rng(0)
    p_values = uniformity(rng.integers(100, size=(4000, 150)), rng)
    for level in (0.01, 0.1, 0.5):
        assert abs((p_values <= level).mean() - level) < 4 * (level * (1 - level) * (1 / 4000 + 1 / 10_000)) ** 0.5


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (counts, "observes nothing"),
        (lambda: pyro.factor("f", pyro.sample("x", dist.Normal(0.0, 1.0))), "the factor 'f'"),
    ],
)
def test_a_program_that_cannot_simulate_its_data_is_refused(program, message):
    with pytest.raises(dubio.InputError, match=message):
        simulation_based_calibration(program)
