"""Long loops, cut into chunks: against autograd, and bit for bit at any number of threads."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.nn import functional

import dubio
from dubio import inference
from dubio.compiler.codegen import chunks
from dubio.compiler.codegen.team import CORES
from tests.compiler.test_against_autograd import check_against_autograd, fixed


def groups(x):
    return torch.arange(len(x)) ** 2 % 7


LONG = {
    "sum": lambda x: (x.sin() * x[0].exp()).sum(),
    "maximum": lambda x: (x.sin() * x).logsumexp(0),
    "columns": lambda x: (fixed(len(x), 5) @ x[:5] + x).sigmoid().log().sum(),
    "rows": lambda x: (x[:, None] * fixed(3)).softmax(1).reshape(-1).cos(),
    "scatter": lambda x: (x[groups(x)] * x).tanh().square(),
    "neighbours": lambda x: (x.sin()[1:] * x.sin()[:-1]).exp().sum(),
    "reversed": lambda x: (x.sin().flip(0) * x.sin()).exp(),
    "normalised": lambda x: (x.exp() / x.exp().sum()).sin() * x.cos().sum(),
    "convolution": lambda x: functional.conv1d(x.sin()[None], x[None, None, :3]).exp().sum(),
    "halves": lambda x: torch.cat([x.sin(), x.cos()]).reshape(2, -1).prod(0).exp(),
    "middle": lambda x: (x[None, :, None] * x[:6].reshape(2, 1, 3)).sin().sum(2).exp().sum(0).log(),
    "running": lambda x: (x.sin().cumsum(0) * x.sin()).cos(),
}


@pytest.mark.parametrize("length", [256, 1003])
@pytest.mark.parametrize("name", LONG)
def test_chunks_agree_with_autograd_whatever_the_threads(name, length, monkeypatch):
    monkeypatch.setattr(chunks, "MIN_WORK", 40)
    monkeypatch.setattr(chunks, "_COPY_COST", 0)
    native, rows = check_against_autograd(LONG[name], (length,)), fixed(6, length).numpy()
    assert native._lowered.chunks > 1
    results = []
    for threads in (1, 3):
        token = CORES.set(threads)
        results.append(native(rows))
        CORES.reset(token)
    np.testing.assert_array_equal(*results)


def test_one_chain_makes_the_same_draws_on_one_core_and_on_two():
    x = fixed(60_000)

    def program():
        effects = pyro.sample("effects", dist.Normal(0.0, 1.0).expand([7]).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=effects[groups(x)] * x).to_event(1), obs=(x.flip(0) > 0).double())

    assert inference.log_density(program)._target._native.first.group(0)._lowered.chunks > 1
    draws = []
    for threads in (1, 2):
        token = CORES.set(threads)
        with pytest.warns(dubio.ConvergenceWarning):
            draws.append(dubio.sample(program, method=inference.NUTS(chains=1, warmup=20, draws=10))["effects"])
        CORES.reset(token)
    assert torch.equal(*draws)
