"""A refit skips tracing, but never after a change in the program or in what it reads."""

import sys
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import dubio
from dubio import inference
from dubio.inference.programs import refits, target
from tests.checks import check_close

HERE, LIMIT = sys.modules[__name__], 30.0


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], target.traced
    monkeypatch.setattr(refits, "SLOW", 0)
    monkeypatch.setattr(target, "traced", lambda *args: made.append(1) or trace(*args))
    refits.KEPT.clear()
    return made


def capped(limit):
    """The limit lies so far out that no check near the origin could see it."""
    pyro.sample("y", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)).clamp(max=limit), 1.0), obs=torch.zeros(()))


def from_a_global():
    capped(LIMIT)


@dataclass
class Holder:
    own: float = 30.0
    shared = 30.0

    def from_an_attribute(self):
        capped(self.own)

    def from_the_class(self):
        capped(self.shared)


def redefined():
    capped(30.0)


def changes(patch):
    array, holder, settings = np.array(30.0), Holder(), {"limit": 30.0}
    return {
        "array": (capped, (torch.from_numpy(array),), lambda: array.fill(40.0)),
        "global": (from_a_global, (), lambda: patch.setattr(HERE, "LIMIT", 40.0)),
        "module": (lambda: capped(HERE.LIMIT), (), lambda: patch.setattr(HERE, "LIMIT", 40.0)),
        "closure": (lambda: capped(settings["limit"]), (), lambda: settings.update(limit=40.0)),
        "attribute": (holder.from_an_attribute, (), lambda: setattr(holder, "own", 40.0)),
        "class": (holder.from_the_class, (), lambda: patch.setattr(Holder, "shared", 40.0)),
        "callee": (lambda: redefined(), (), lambda: patch.setattr(HERE, "redefined", lambda: capped(40.0))),
    }


@pytest.mark.parametrize("kind", changes(None))
def test_a_trace_is_used_again_until_something_changes(kind, traces, monkeypatch):
    program, args, change = changes(monkeypatch)[kind]

    def slope():
        return inference.log_density(program, args)._target(np.array([35.0]))[1]

    assert (slope(), slope(), len(traces)) == (-35, -35, 1)
    change()
    assert (slope(), len(traces)) == (-70, 2)


def test_a_change_in_a_file_is_seen_in_the_density(traces, tmp_path):
    def program():
        pyro.sample("a", dist.Normal(float((tmp_path / "mean").read_text()), 1.0))

    for mean in (1.0, 2.0):
        (tmp_path / "mean").write_text(str(mean))
        density = inference.log_density(program)
        check_close(density([0.0])[1], [mean])
        assert density.compiled


def test_a_refit_on_an_equal_copy_of_the_data_makes_the_same_draws(traces):
    def mixture(y):
        gap = pyro.sample("gap", dist.LogNormal(1.0, 0.3))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(gap * pyro.sample("z", dist.Bernoulli(0.5)), 1.0), obs=y)

    first, second = (dubio.sample(mixture, (torch.tensor([0.1, 1.4, 3.0]),)) for _ in range(2))
    assert len(traces) == 2  # the density's, and that of the discrete draws
    assert all(torch.equal(first[name], second[name]) for name in ("gap", "z"))
