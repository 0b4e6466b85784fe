"""Python loops are rolled up, whatever they carry and read, and still agree with autograd."""

import random

import numpy as np
import pytest
import torch

from dubio.compiler import graph
from dubio.compiler.gradient import gradient
from dubio.compiler.printing import to_text
from dubio.compiler.tracing import trace
from tests.checks import check_close
from tests.compiler.test_against_autograd import check_against_autograd, definite, fixed


def arma(x, steps):
    y, error, total = fixed(steps), 0 * x[0], 0.0
    for t in range(1, steps):
        error = y[t] - x[0] - 0.5 * x[1].tanh() * y[t - 1] - 0.5 * x[2].tanh() * error
        total = total - (error / x[3].exp()) ** 2 - x[3]
    return total


def listed(x, steps):
    """Python numbers as data, with repeats and zeros among them."""
    states = [x[0]]
    for value in (fixed(steps) * 2).round().tolist():
        states.append(states[-1].tanh() * x[1] + value * x[2])
    return torch.stack(states)


def buffered(x, steps):
    states = torch.zeros(steps, 2, dtype=x.dtype)
    states[0], states[1] = x[:2], x[2:4]
    for t in range(2, steps):
        states[t] = (states[t - 2 : t].clone() * x[:2, None]).sum(0).sin() + fixed(steps)[t]
    return states


def seasonal(x, steps):
    level, seasons = x[0], list(x[1:6])
    for value in fixed(steps):
        level = 0.7 * level + x[6].sigmoid() * (value - seasons[-5]) / 4
        seasons.append(0.5 * seasons[-5] + 0.3 * (value - level))
    return torch.stack(seasons)


def independent(x, steps):
    return sum((x[t % 7] * value).cos() * x[(3 * t) % 5] for t, value in enumerate(fixed(steps)))


def twice(x, steps):
    forward, total = listed(x, steps), x[0]
    for value in reversed(forward.unbind()):
        total = (total * 0.5 + value).sin()
    return total


def nested(x, steps):
    state, kept = x[:3], []
    for value in fixed(steps):
        for _ in range(3):
            state = state + 0.1 * (state.roll(1) * x[3:6] - state).tanh()
        kept.append(state[0] * value)
    return torch.stack(kept)


def forward_algorithm(x, steps):
    alpha, moves = x[:3], torch.cat([x, x[:2]]).reshape(3, 3).log_softmax(1)
    for seen in (fixed(steps) > 0).long()[:, None]:
        alpha = (alpha[:, None] + moves).logsumexp(0) + x[:6].reshape(3, 2)[:, seen][:, 0]
    return alpha


def kalman(x, steps):
    """Factorisations in the recurrence and beside it."""
    covariance, noise, total = torch.eye(2, dtype=x.dtype), definite(x[:4].reshape(2, 2)), 0.0
    for value in fixed(steps, 2):
        factor = torch.linalg.cholesky(covariance + noise)
        total = total + torch.linalg.solve_triangular(factor, value[:, None], upper=False).square().cumsum(0).sum()
        covariance = covariance - covariance @ torch.cholesky_solve(covariance, factor) + 0.1 * noise
    return total


def alternating(x, steps):
    pair = [x[0], x[1]]
    for t, value in enumerate(fixed(steps)):
        pair[t % 2] = (pair[0] * 0.3 + pair[1] * x[2]).tanh() + value
    return pair[0] * pair[1]


LOOPS = [arma, listed, buffered, seasonal, independent, twice, nested, forward_algorithm, kalman, alternating]


def graph_of(loop, steps):
    (x,), (value,), _ = trace(lambda x: [loop(x, steps).sum()], [fixed(7)])
    return x, [value, gradient(value, x)]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_agrees_with_autograd_and_its_graph_does_not_grow_with_its_length(loop):
    check_against_autograd(lambda x: loop(x, 120), (7,))
    short, long = (len(graph.topological_order(graph_of(loop, steps)[1])) for steps in (120, 240))
    assert long < 1.1 * short


@pytest.mark.parametrize("loop", [seasonal, kalman])
def test_the_primitives_evaluate_in_numpy_to_what_autograd_gives(loop):
    x, nodes = graph_of(loop, 60)
    total = loop(point := fixed(7).cos().requires_grad_(), 60).sum()
    found = [graph.evaluate(node, {x: point.detach().numpy()}) for node in nodes]
    check_close(np.r_[found[0], found[1]], [total.item(), *torch.autograd.grad(total, point)[0]], 1e-8)


def test_only_the_recurrence_stays_in_the_scan():
    body = [line for line in to_text(graph_of(arma, 120)[1][:1]).splitlines() if line.startswith("    ")]
    assert any(" = mul(" in line for line in body)
    assert not any(op in line for line in body for op in ("exp(", "square(", "sigmoid("))


@pytest.mark.parametrize("seed", range(25))
def test_random_loops_with_lags_and_irregular_steps(seed):
    def loop(x):
        chooser = random.Random(seed)
        steps, data = chooser.randint(40, 90), fixed(100, 3)
        body = [
            (chooser.randrange(6), chooser.randint(1, 9), chooser.randint(1, 9)) for _ in range(chooser.randint(2, 6))
        ]
        skipped, values = chooser.sample(range(steps), chooser.randrange(3)), [x[i : i + 3] for i in range(9)]
        for t in range(steps):
            for kind, first, second in body[t in skipped :]:
                a, b = values[-first], values[-second]
                options = [
                    lambda a=a, b=b: 0.5 * (a + b).sin(),
                    lambda a=a, t=t: 0.5 * a * data[t] + x[t % 9],
                    lambda a=a, b=b: 0.3 * a.flip(0) - 0.3 * b.sum().cos(),
                    lambda a=a, b=b: 0.5 * torch.cat([a[1:], b[:1]]),
                    lambda t=t: x[:3] * data[t].exp(),
                    lambda a=a, b=b, t=t: 0.5 * torch.where(data[t] > 0, a, b.cumsum(0).tanh()),
                ]
                values.append(options[kind]())
        return torch.stack(values[:: chooser.randint(1, 5)])

    check_against_autograd(loop, (11,), seed)
