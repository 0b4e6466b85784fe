"""A trace's file, with its arguments, labels and parameters. Never write it again."""

from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import dubio
from tests.checks import check_close, check_moments

FOLDER = Path(__file__).parent / "format-1"
Y = [1.0, 2.5, 3.0, 5.5]


def levels(y):
    centre = pyro.param("centre", torch.tensor(0.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("level", dist.Normal(centre, 1.0)), 1.0), obs=y)


def test_it_predicts_and_scores_with_what_it_learned():
    trace = dubio.load(FOLDER / "trace_with_parameters.dubio", model=levels)
    check_close(trace.params["centre"], 3, atol=0.05)
    assert list(trace.summary(["level"]).index) == [f"level[{name}]" for name in "abcd"]
    check_moments(trace.predictive(resample=["level"], draws=4000)["y"], trace.params["centre"], 2**0.5)
    check_close(trace.to_arviz().log_likelihood["y"], stats.norm(trace["level"]).logpdf(Y))
    assert trace.guide(Y)["level"].shape == (4,)


def test_one_without_its_arguments_refuses_another_program():
    with pytest.raises(dubio.InputError, match="none of the trace's sites"):
        dubio.load(FOLDER / "trace.dubio", model=levels).predictive((Y,))
