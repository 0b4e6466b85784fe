"""Seeded random Pyro programs against plain Pyro: `python -m tests.inference.programs.generator 0 10000`."""

import random
import sys
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from torch.distributions import biject_to

from dubio.core.isolation import isolated
from dubio.inference.programs.density import Density
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import find_sites
from dubio.inference.programs.target import Target

# From a real and a positive value, a continuous distribution.
PRIORS = [
    dist.Normal,
    dist.Laplace,
    lambda a, b: dist.StudentT(2 + b, a, b),
    lambda a, b: dist.LogNormal(a.tanh(), b),
    lambda a, b: dist.Gamma(1 + b, a.sigmoid()),
    lambda a, b: dist.Beta(b, 1 + a.square()),
    lambda a, b: dist.Uniform(a - b, a + b),
    lambda a, b: dist.Pareto(b, 2 + a.abs()),
    lambda a, b: dist.HalfCauchy(b),
    lambda a, b: dist.Weibull(b, 1 + a.sigmoid()),
]
DISCRETE = [
    lambda a: dist.Bernoulli(logits=a),
    lambda a: dist.Categorical(logits=a[..., None] * torch.arange(3)),
    lambda a: dist.Binomial(3, a.sigmoid()),
]
# Each with the name of the column that it can observe.
LIKELIHOODS = [
    (dist.Normal, "real"),
    (dist.Gumbel, "real"),
    (lambda a, b: dist.StudentT(1 + b, a, b), "real"),
    (lambda a, b: dist.Gamma(b, a.sigmoid()), "grid"),
    (lambda a, b: dist.Poisson(b * a.tanh().exp()), "count"),
    (lambda a, b: dist.NegativeBinomial(b, logits=a), "count"),
    (lambda a, b: dist.ZeroInflatedPoisson(b, gate_logits=a), "count"),
    (lambda a, b: dist.Bernoulli(logits=a * b), "flag"),
]
UNARY = [
    torch.sin,
    torch.tanh,
    torch.abs,
    torch.relu,
    torch.erf,
    torch.asinh,
    torch.nn.functional.softplus,
    lambda a: a.clamp(-0.5, 0.7),
    lambda a: (1 + a * a).log(),
    lambda a: (1 + a * a).lgamma() / (1 + a * a),
    lambda a: (a * 1.37 + 0.11).floor() / 3,
]
BINARY = [
    torch.add,
    torch.sub,
    torch.logaddexp,
    lambda a, b: a * b.tanh(),
    lambda a, b: a / (1.5 + b.cos()),
    lambda a, b: torch.where(a > 0.123, b, 0.5 * a),
    lambda a, b: torch.maximum(a, 0.37 * b + 0.123),
]
# From a whole number, one that ties with the grid of tenths.
THRESHOLDS = [lambda k: (k + 3) / 10, lambda k: k * 0.1 + 0.3, lambda k: (2 * k + 1) * 0.1, lambda k: 0.9 - k / 5]


class RandomProgram:
    def __init__(self, seed):
        self.seed, rng = seed, np.random.default_rng(seed)
        self.rows, self.is_narrow = int(rng.choice([1, 3, 9, 30])), bool(rng.integers(2))
        self.enumerates, self.steps = bool(rng.integers(2)), int(rng.choice([2, 40]))
        columns = {
            "real": rng.normal(size=self.rows).round(1),
            "grid": rng.integers(1, 10, self.rows) / 10,
            "count": rng.poisson(1.5, self.rows),
            "flag": rng.integers(2, size=self.rows),
            "series": rng.normal(size=self.steps).round(),
        }
        dtype = torch.float32 if self.is_narrow else torch.float64
        self.data = {name: torch.tensor(column, dtype=dtype) for name, column in columns.items()}
        self.data["group"] = torch.tensor(rng.integers(3, size=self.rows))

    def __call__(self, data):
        chooser, scalars = random.Random(self.seed), [torch.tensor(0.25)]
        pick = chooser.choice

        def combined(values):
            value = pick(values)
            for _ in range(chooser.randrange(3)):
                value = pick(UNARY)(value) if chooser.random() < 0.5 else pick(BINARY)(value, pick(values))
            return value

        def parameters(values):
            return 2 * combined(values).tanh(), 0.5 + combined(values).sigmoid()

        def observe(name, values, column=None):
            family, kind = pick(LIKELIHOODS[:3] if column is not None else LIKELIHOODS)
            pyro.sample(name, family(*parameters(values)), obs=data[kind] if column is None else column)

        for number in range(chooser.randint(1, 4)):
            scalars.append(pyro.sample(f"scalar{number}", pick(PRIORS)(*parameters(scalars))).atan())
        if chooser.random() < 0.3:
            first, second = pick(scalars), pick(scalars)
            scalars.append(first.cos() if first > 0.3 * second + 0.1 else first * second)
        with pyro.plate("groups", 3):
            effects = pyro.sample("effects", pick(PRIORS)(*parameters(scalars))).atan()
        shares = pyro.sample("shares", dist.Dirichlet(1 + effects.square()))
        by_row = [effects[data["group"]], shares.cumsum(0)[data["group"]], data["real"] * pick(scalars)]
        by_row += [pick(scalars) * (data["grid"] >= pick([0.3, 0.7])), pick(scalars) * (data["grid"] / 0.1).floor() / 9]
        pyro.deterministic("recorded", combined(by_row))
        if chooser.random() < 0.5:
            state, body = pick(scalars), chooser.random()
            for t, value in enumerate(data["series"]):
                chooser.seed(body)
                step = pyro.sample(f"step{t}", dist.Normal(0.5 * state, 1.0)) if body < 0.3 else value
                state = 0.5 * combined([state, step + 0 * state, pick(scalars)]).tanh() + 0.3 * state
                if body > 0.5:
                    observe(f"seen{t}", [state, pick(scalars)], value)
            scalars.append(pyro.deterministic("last", state))
        if chooser.random() < 0.3:
            state, body = torch.tensor(0), chooser.random()
            for t in pyro.markov(range(self.steps)):
                chooser.seed(body)
                state = pyro.sample(f"z_state{t}", pick(DISCRETE)(state * pick(scalars) - 0.5))
                observe(f"emitted{t}", [state + pick(scalars), scalars[-1]], data["series"][t])
        if chooser.random() < 0.5:
            k = pyro.sample("z", pick(DISCRETE)(parameters(scalars)[0]))
            by_row += [(data["grid"] >= pick(THRESHOLDS)(k)) * pick(scalars), effects[k.long().clamp(max=2)]] * 2
        with pyro.plate("rows", self.rows):
            if chooser.random() < 0.3:
                by_row.append(pyro.sample("z_row", pick(DISCRETE)(parameters(by_row)[0])) * pick(scalars))
            for number in range(chooser.randint(1, 2)):
                mask = pick([True, data["flag"] > 0, data["grid"] <= 0.6])
                with poutine.mask(mask=mask), poutine.scale(scale=pick([1.0, 0.3])):
                    observe(f"y{number}", by_row + scalars[-1:])


class _FromPoint(poutine.messenger.Messenger):
    """Plain Pyro at an unconstrained point, in the precision of the program's own data."""

    def __init__(self, density, point):
        super().__init__()
        self.density, self.point, self.log_jacobian = density, point, 0.0

    def _pyro_sample(self, message):
        if (name := message["name"]) in self.density.slices:
            value = self.point[self.density.slices[name]].reshape(self.density.shapes[name])
            if name in self.density.raw:
                message["value"] = value.detach().to(message["fn"].sample().dtype)
            else:
                transform = biject_to(message["fn"].support)
                message["value"], message["is_observed"] = transform(value), True
                self.log_jacobian = self.log_jacobian + transform.log_abs_det_jacobian(value, message["value"]).sum()


def plain_pyro(program, density, point):
    """`[log density, gradient]`, and the sites' values."""
    dtype = program.data["real"].dtype
    torch.set_default_dtype(dtype)
    handler = _FromPoint(density, point := torch.tensor(point, dtype=dtype, requires_grad=True))
    model = poutine.enum(pyro.infer.config_enumerate(handler(program)), -2) if density.summed_out else handler(program)
    with pyro.validation_enabled(False):
        trace = poutine.util.prune_subsample_sites(poutine.trace(model).get_trace(program.data))
        total = TraceEinsumEvaluator(trace, bool(density.summed_out), 1).log_prob(trace) + handler.log_jacobian
    torch.set_default_dtype(torch.float64)
    result = np.r_[total.item(), torch.autograd.grad(total, point)[0]]
    return result, {
        name: trace.nodes[name]["value"].detach() for name in density.recorded if name not in density.summed_out
    }


def check_program(seed, points=3):
    program, rng = RandomProgram(seed), np.random.default_rng(seed)
    tolerance = 2e-4 if program.is_narrow else 1e-8  # plain Pyro's own rounding, in float32
    with isolated(seed):
        sites = find_sites(bound := Program(program, (program.data,), None))
        raw = [name for name in sites.latent if name[0] == "z" and not program.enumerates]
        target = Target(density := Density(bound, sites, raw=raw), rng, compile=True)
        assert target.compiled
        for point in (target.start(rng) for _ in range(points)):
            expected, values = plain_pyro(program, density, point)
            found, recorded = target(point), target.values(point)
            np.testing.assert_allclose(found[0], expected[0], tolerance, tolerance)
            np.testing.assert_allclose(found[1:], expected[1:], 0, 10 * tolerance * (1 + np.abs(expected[1:]).max()))
            for name, value in values.items():
                np.testing.assert_allclose(recorded[name], value, tolerance, tolerance, err_msg=name)
        target.confirm(point)


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check_program(seed)
            print(seed, "agrees", flush=True)
        except Exception as error:
            print(seed, "FAILS", type(error).__name__, " ".join(str(error).split())[:300], flush=True)
