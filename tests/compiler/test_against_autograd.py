"""Compiled values and gradients against torch's own, for each operation and for random compositions of them."""

import ctypes
import math
import random

import numpy as np
import pytest
import scipy.special
import torch
from pyro.ops.tensor_utils import dct, idct
from torch import special
from torch.nn import functional

from dubio.compiler.codegen.executable import Executable
from dubio.compiler.gradient import gradient
from dubio.compiler.graph import Unsupported
from dubio.compiler.tracing import trace
from dubio.core.randomness import normal, torch_stream
from tests.checks import check_close, double


def fixed(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float64).mul(1.7).sin().reshape(shape)


def compiled(function, *examples):
    def outputs(*inputs):
        value = function(*inputs)
        return [(value * fixed(*value.shape).add(2)).sum(), value]

    inputs, (total, value), _ = trace(outputs, examples)
    return Executable([value, gradient(total, inputs[0])]), outputs


def check_against_autograd(function, shape, seed=0):
    generator = torch_stream(seed)
    native, outputs = compiled(function, normal(generator, *shape))
    point = normal(generator, *shape).requires_grad_()
    total, value = outputs(point)
    slope = torch.autograd.grad(total, point)[0] if total.requires_grad else torch.zeros(shape)
    expected = torch.cat([value.detach().double().flatten(), slope.flatten()])
    check_close(
        native(point.detach().numpy().reshape(1, -1))[0], expected, 1e-8, 1e-10 * (1 + float(expected.abs().max()))
    )
    return native


def written_in_place(x):
    result = torch.zeros(x.shape, dtype=x.dtype)
    alias = result.view(-1)
    result[0] = x[-1]
    result[..., 1:] += 2 * x[..., :-1]
    alias[0] = x.sum()
    return result.mul_(3)


def filled(x):
    result = x.sin()
    result[x < -0.3] = 2.0
    return result


def recurrence(x):
    states = torch.zeros(x.numel(), dtype=x.dtype)
    for step, value in enumerate(x.flatten()[1:], 1):
        states[step] = 0.5 * states[step - 1].clone().tanh() + value
    return states


def definite(x):
    return x @ x.mT + torch.eye(len(x), dtype=x.dtype)


def last_indices(x, count=5):
    return torch.arange(count) ** 2 % x.shape[-1]


# Each maps a tensor with at least one axis to another, and is smooth almost everywhere.
ANY_SHAPE = {
    "arithmetic": lambda x: (x * x - 2) / (1.5 + x**2) + 1 / (2 + x.abs()) - (3 - x),
    "powers": lambda x: (
        (x.abs() + 0.5) ** 1.3 + 2 ** x.tanh() + (x**2 + 1).rsqrt() + x.sin() ** 3 + (x.cos() + 2) ** -2
    ),
    "exponentials": lambda x: (-x.abs()).exp() + x.tanh().expm1() + x.square().log1p() + (x.square() + 1).log10(),
    "logistic": lambda x: x.sigmoid() + functional.softplus(x, 2) + functional.logsigmoid(x) + functional.silu(x),
    "special": lambda x: (x.abs() + 0.1).lgamma() + x.erf() + x.erfc() * x.atan() + torch.xlogy(x, x * x + 1),
    "choices": lambda x: torch.where(x > 0.1, x, 0.2 * x).clamp(-1, 2) + x.relu() + torch.maximum(x, fixed(*x.shape)),
    "truths": lambda x: x * ((x > 0.1) & ~(x >= 1.1) | (x < -1.1)) + x.masked_fill(fixed(*x.shape) > 0, 3.0),
    "decomposed": lambda x: functional.elu(x) + functional.gelu(x) + torch.lerp(x, x.cos(), 0.3),
    "tails": lambda x: torch.special.log_ndtr(25 * x) / 100 + x.remainder(0.7),
    "sort": lambda x: (x[:200] + fixed(*x.shape)[:200]).sort(0, descending=True).values,
    "fill": filled,
    "inverse_trigonometric": lambda x: (
        x.tanh().asin() + x.tanh().acos() * x.asinh() + (2 + x * x).acosh() + x.atan2(x.cos())
    ),
    "bessel": lambda x: x.tanh().i0() + special.i0e(x) + special.i1(x.sin()) * special.i1e(x),
    "gamma_family": lambda x: (
        special.gammainc(2 + fixed(*x.shape), x.abs() + 0.1)
        - 2 * special.gammaincc(torch.tensor(0.7, dtype=x.dtype), x * x + 0.1)
        + (x.abs() + 0.5).polygamma(2)
        + special.zeta(2.5, x.abs() + 0.2)
    ),
    "quantiles": lambda x: special.ndtri(x.sigmoid()) + (0.9 * x.tanh()).erfinv() + special.erfcx(x.sin()),
    "cumulative": lambda x: x.logcumsumexp(0) + (x + fixed(*x.shape)).cummax(-1).values + x.logcumsumexp(-1),
    "ranks": lambda x: (x + fixed(*x.shape)).argsort(-1) * x + (x + fixed(*x.shape)).topk(1, 0).values + x.median(),
    "rounding": lambda x: (
        (1.3 * x + 0.07).round()
        + (x + 0.03).div(0.7, rounding_mode="floor")
        + x.fmod(0.9)
        + x * torch.bucketize(x, fixed(5).sort().values + 0.01)
    ),
    "logaddexp": lambda x: torch.logaddexp(x, x.flip(0) * 0.7),
    "sum": lambda x: x + x.sum(-1, keepdim=True) * 0.1 - x.mean(0),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(-1) - x.logsumexp(-1, keepdim=True),
    "extremes": lambda x: x.amax(-1, keepdim=True) - x.min() + x.max(0).values * x,
    "scans": lambda x: x.cumsum(0) + x.sigmoid().cumprod(-1) + x.cos().prod(0),
    "spread": lambda x: x * (x.var(correction=0) + 1).log() + (x + 0.1).norm(dim=-1, keepdim=True),
    "transpose": lambda x: x.transpose(0, -1),
    "flatten": lambda x: x.transpose(0, -1).reshape(-1),
    "outer": lambda x: x.flatten()[:9, None] * x.flatten()[-3:],
    "slice": lambda x: x[::2][..., -3:],
    "index": lambda x: x[..., last_indices(x, 11)],
    "mask": lambda x: x[fixed(*x.shape) >= 0],
    "gather": lambda x: x.gather(-1, last_indices(x).expand(*x.shape[:-1], 5)),
    "index_add": lambda x: x.index_add(-1, last_indices(x), x[..., last_indices(x)].cos()),
    "join": lambda x: torch.cat([x, torch.ones_like(x[:1]), x[-1:].sin()]),
    "stack": lambda x: torch.stack([x.flatten(), -x.flatten().cos()], -1),
    "pad": lambda x: functional.pad(x, (1, 2), value=0.5).roll(1, 0),
    "expand": lambda x: x.flatten()[:10].expand(3, 2, -1),
    "in_place": written_in_place,
    "matrix_vector": lambda x: x * (x @ fixed(x.shape[-1]))[..., None].tanh(),
    "matrix_matrix": lambda x: functional.linear(x, fixed(13, x.shape[-1]), x.flatten()[0].expand(13)),
}
SIGNALS = {
    "convolution": lambda x: functional.conv1d(
        x[None], x[:, None, :1].expand(-1, 1, 3) * fixed(3), x[:, 0], 2, 2, 2, len(x)
    ),
    "image": lambda x: functional.conv2d(x[None, None], fixed(2, 1, 2, 3) * x[0, 0], padding=(1, 2)),
    "rfft": lambda x: torch.view_as_real(torch.fft.rfft(x, dim=0, norm="ortho")),
    "filter": lambda x: torch.fft.irfft(
        torch.fft.rfft(x, 2 * x.shape[1] + 1) * torch.fft.rfft(x.cos(), 2 * x.shape[1] + 1).conj()
    ),
    "spectrum": lambda x: torch.fft.ifft(torch.fft.fft(x) / (2 + 1j * x.sin()) + 1).abs(),
    "cosine": lambda x: dct(x) + idct(x.sin(), 0),
    "sparse": lambda x: (
        torch.sparse.mm((matrix := fixed(5, len(x)).relu()).to_sparse(), x)
        + matrix.to_sparse_csr() @ x
        + (matrix.to_sparse() @ x[:, 0])[:, None]
    ),
    "positions": lambda x: (
        x[x.argmax(0), torch.arange(x.shape[1])] * x.min(1).indices[0]
        + x[None].expand(2, -1, -1)[x.argmin() % 2, :, 0].sum()
    ),
}
SIGNALS |= {
    "transposed_convolution": lambda x: functional.conv_transpose1d(
        x[None, :2], x[:2, None, :3].expand(-1, 2, -1).sin(), None, 3, 1, 2, 2, 2
    ),
    "pooling": lambda x: (
        functional.avg_pool1d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)[:, :3]
        + functional.adaptive_avg_pool1d(x, 3)
        + functional.max_pool1d(x, 2)[:, :3]
    ),
    "normalisation": lambda x: (
        functional.layer_norm(x, x.shape[1:], x[0].cos()) + functional.batch_norm(x, None, None, training=True)
    ),
    "image_filter": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.fft2(x.cos())[:, :1], x.shape),
    "complex_functions": lambda x: torch.view_as_real(
        (z := torch.complex(x, x.cos())).log() + z.sqrt() * z**1.5 + (1 / z).cumsum(0) + (z @ z.mH)[:, :1] + z.angle()
    ),
    "complex_waves": lambda x: torch.view_as_real((x + 1j * x.cos()).sin().prod(0) + (1j * x[0]).cos()),
    "counts": lambda x: x[0, :3] * torch.bincount((x[1] > 0).long(), minlength=3) + torch.bincount(last_indices(x))[0],
    "norms": lambda x: sum(torch.linalg.vector_norm(x, p, 0) for p in (0, 0.5, -1, math.inf, -math.inf)),
    "order_statistics": lambda x: (
        x.kthvalue(2).values + x.quantile(0.3, 1) + (x * x.cummin(1).indices).sum(1) + torch.mul(*torch.var_mean(x, 1))
    ),
    "signs": lambda x: x.cos().copysign(x) + x.fmax(fixed(*x.shape).log()) + x.fmin(x.sin()) * x.signbit(),
    "pairs": lambda x: functional.pdist(x).sum() + functional.bilinear(x, x.sin(), fixed(2, x.shape[1], x.shape[1])),
    "grouped": lambda x: sum(
        x[:, :6].cos().scatter_reduce(1, last_indices(x[:, :6], 7).expand(len(x), -1), x[:, :7], how, include_self=own)
        for how in ("sum", "mean", "amax", "amin")
        for own in (True, False)
    ),
    "writes_at_positions": lambda x: (
        x.scatter(1, (order := x.argsort(1))[:, :3], x[:, :3].sin())
        + x.index_add(1, order[0] // 2, x.cos())
        + x.index_fill(1, order[1, :2], 3.0)
        + x.clone().index_put_((torch.arange(len(x)), order[:, 0]), x[:, 1])
        + x.take(order) * functional.one_hot(order[:, 0], x.shape[1])
        + functional.embedding(order[:, 0], x.T)[:, :1]
    ),
}


def polar_factor(x):
    u, _, vh = torch.linalg.svd(x)
    return u[..., : min(x.shape[-2:])] @ vh[..., : min(x.shape[-2:]), :]


FACTORISATIONS = {
    "qr": lambda x: torch.cat([part.flatten() for part in torch.linalg.qr(x)]),
    "svd": lambda x: (
        polar_factor(x) * torch.linalg.svdvals(x)[..., :1, None] + torch.linalg.matrix_norm(x, "nuc").sum()
    ),
    "signs_of_vectors": lambda x: (
        torch.linalg.eigh(x @ x.mT + fixed(x.shape[-2]).diag())[1] @ torch.linalg.svd(x, False)[0]
    ),
    "pseudo_inverse": lambda x: torch.linalg.pinv(x) + torch.linalg.pinv(x[..., :1] @ x[..., :1, :]),
    "least_squares": lambda x: torch.linalg.lstsq(x, x[..., :2].cos()).solution,
    "eig": lambda x: (
        (
            (found := torch.linalg.eig(square := x[..., :3, :3]))[1] * found[0].exp()[..., None, :] @ found[1].inverse()
        ).real
        + torch.linalg.eigvals(square).abs().max()
    ),
}
MATRICES = {
    "matrix_exp": lambda x: torch.stack([x, 0.01 * x, x - 30 * torch.eye(len(x))]).matrix_exp(),
    "eigh": lambda x: (
        (found := torch.linalg.eigh(definite(x)))[1] * found[0].log() @ found[1].T + torch.linalg.eigvalsh(x + x.T)
    ),
    "recurrence": lambda x: recurrence(x[:3]),
    "triangles": lambda x: x.tril() + x.triu(2) * 2 + x.diagonal().diag_embed(),
    "products": lambda x: torch.einsum("ij,kj->ik", x, x.sin()) + (torch.stack([x, -x]) @ x).sum(0),
    "cholesky": lambda x: torch.linalg.cholesky(definite(x)) + torch.linalg.cholesky(definite(x), upper=True),
    "batched_cholesky": lambda x: torch.linalg.cholesky(torch.stack([definite(x), definite(x.cos())])),
    "solve": lambda x: torch.linalg.solve_triangular(definite(x), x[:, :2], upper=False),
    "solve_upper_right": lambda x: torch.linalg.solve_triangular(definite(x), x, upper=True, left=False),
    "cholesky_solve": lambda x: torch.cholesky_solve(x[:, :1], torch.linalg.cholesky(definite(x))),
    "inverse": lambda x: torch.stack([x, x.cos()]).inverse() + definite(x).logdet() + (x / 3).det() + x.trace(),
    "general_solve": lambda x: torch.linalg.solve(x, x[0].cos()) + torch.linalg.solve(x, x.sin()),
    "distances": lambda x: torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist"),
}


@pytest.mark.parametrize("shape", [(1,), (19,), (3, 13), (14, 2, 12)], ids=str)
@pytest.mark.parametrize("name", ANY_SHAPE)
def test_each_operation(name, shape):
    check_against_autograd(ANY_SHAPE[name], shape)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("shape", [(2, 8), (16, 7), (5, 30)], ids=str)
@pytest.mark.parametrize("name", SIGNALS)
def test_each_operation_on_signals(name, shape):
    check_against_autograd(SIGNALS[name], shape)


@pytest.mark.parametrize("name", ["j0", "j1", "y0", "y1", "k0", "k1", "psi"])
def test_functions_whose_derivative_torch_lacks_or_rounds_have_scipys(name):
    function = special.psi if name == "psi" else getattr(special, f"{'modified_' * (name[0] == 'k')}bessel_{name}")
    points, exact = double([0.3, 1.1, 4.0, 17.0]), getattr(scipy.special, name)
    (x,), (value, total), _ = trace(lambda x: [function(x), function(x).sum()], [points])
    slopes = exact(points.numpy() + 1e-6) / 2e-6 - exact(points.numpy() - 1e-6) / 2e-6
    check_close(
        Executable([value, gradient(total, x)])(points.numpy()[None])[0], np.r_[exact(points.numpy()), slopes], 1e-6
    )


@pytest.mark.parametrize("size", [1, 5, 26])
@pytest.mark.parametrize("name", MATRICES)
def test_each_matrix_operation(name, size):
    check_against_autograd(MATRICES[name], (size, size))


@pytest.mark.parametrize("shape", [(4, 4), (2, 6, 3), (3, 5)], ids=str)
@pytest.mark.parametrize("name", FACTORISATIONS)
def test_each_factorisation(name, shape):
    if name == "signs_of_vectors" and not hasattr(ctypes.CDLL(torch._C.__file__), "dsyevd_"):
        pytest.skip("this build of torch hides its LAPACK, and another may choose other signs")
    check_against_autograd(FACTORISATIONS[name], shape)


def test_equal_terms_share_the_gradient_of_their_log_sum():
    native, _ = compiled(lambda x: torch.logaddexp(x[0], x[1]), fixed(2))
    check_close(native(np.zeros((1, 2)))[0], [math.log(2), 1, 1])


def test_random_numbers_and_messages_that_are_not_used_do_no_harm():
    def function(x):
        layer = torch.nn.Linear(3, 2)
        message = f"{x[0]:.2f} is the first of {x}"
        assert layer.weight.shape[1] == len(x), message
        return torch.func.functional_call(layer, {"weight": x.expand(2, 3), "bias": x[:2]}, x.sin())

    check_against_autograd(function, (3,))


@pytest.mark.parametrize("seed", range(60))
def test_random_expression_graphs(seed):
    def expression(x):
        chooser, values = random.Random(seed), [x]
        for _ in range(6):
            value = chooser.choice(list(ANY_SHAPE.values()))(chooser.choice(values[-2:]))
            partner = chooser.choice(values)
            value = value + (partner if partner.shape == value.shape else partner.mean()) * chooser.random()
            values.append(value if value.numel() < 600 else value.flatten()[:600:7])
            values[-1] = values[-1] / (1 + values[-1].square()).sqrt().mean()
        return values[-1]

    chooser = random.Random(seed)
    check_against_autograd(expression, [chooser.choice([1, 2, 3, 8, 11]) for _ in range(chooser.randint(1, 3))], seed)


@pytest.mark.parametrize("function", [torch.exp, torch.log, torch.log1p, torch.sigmoid, torch.lgamma, torch.digamma])
def test_the_vector_functions_hold_over_the_whole_range(function):
    sizes = double([*np.logspace(-320, 308, 400), *np.linspace(0.01, 750, 400), 0.0, 1.0, math.inf, math.nan])
    points = torch.cat([sizes, -sizes[400:] - 0.0])
    if function is torch.digamma:
        points = points[(points.abs() > 1e-300) & ((points > 0) | (points != points.round()))]
    (value,) = trace(lambda x: [function(x)], [points]).outputs
    absolute = 1e-13 if function in (torch.lgamma, torch.digamma) else 1e-307
    check_close(
        Executable([value])(points.numpy()[None])[0], function(points), 1e-10 if absolute > 1e-20 else 2e-15, absolute
    )


@pytest.mark.parametrize(
    "residual",
    [
        lambda p: fixed(5000, 4) @ p - 1e3 * fixed(5000).cos(),
        lambda p: (p[0] + p[1].exp() * (fixed(5000) + 1e4) - fixed(5000).cos()) / (2 + fixed(5000)),
        lambda p: (p * p[0])[torch.arange(5000) ** 2 % 4] - fixed(5000),
    ],
)
def test_a_long_sum_of_affine_squares_costs_no_more_than_a_short_one(residual):
    assert check_against_autograd(lambda p: residual(p).square().sum(), (4,)).cost < 500


@pytest.mark.parametrize(
    "rowwise",
    [
        lambda p, x: (x @ p).sigmoid() * x[:, 0],
        lambda p, x: (x @ p.outer(p)).tanh().logsumexp(1) + p[torch.arange(len(x)) ** 2 % 12],
    ],
)
def test_choosing_rows_at_run_time_costs_only_those_rows(rowwise):
    x, point, rows = fixed(20_000, 12), fixed(12).requires_grad_(), torch.tensor([7, 19_999, 7, -3, 512])
    native, outputs = compiled(lambda p, chosen: rowwise(p, x)[chosen], point + 1, torch.arange(5))
    total, value = outputs(point, rows)
    expected = torch.cat([value.detach(), torch.autograd.grad(total, point)[0]])
    check_close(native(np.r_[point.detach(), rows][None])[0], expected)
    assert native.cost < 5000


@pytest.mark.parametrize(
    "rowwise",
    [
        lambda p, labels, x: (p[labels] + x @ p[:3]).sigmoid().log() * (labels > 1),
        lambda p, labels, x: (x[:, :, None] * p).sin().logsumexp(2).T.cos(),
        lambda p, labels, x: (x.repeat(1, 20) @ (fixed(60, 60) * p[0])).tanh(),
    ],
)
def test_rows_with_equal_data_are_computed_once(rowwise):
    labels, x = torch.arange(30_000) ** 2 % 7, fixed(5, 3).repeat(6000, 1)
    assert check_against_autograd(lambda p: rowwise(p, labels, x).sum(), (7,)).cost < 3 * len(labels)


def test_rows_with_equal_data_and_parameters_of_their_own_are_kept_apart():
    check_against_autograd(lambda p: (p * (torch.arange(200) % 2)).sin().sum(), (200,))


def swallowed(x):
    try:
        return x * float(x[0])
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * math.exp(x[0]), "Python number"),
        (swallowed, "Python number"),
        (lambda x: x * x.tolist()[0], "tolist"),
        (lambda x: x * np.sin(x.detach().numpy())[0], "numpy"),
        (lambda x: torch.tensor([x[0], x[1]]), "tensor"),
        (lambda x: x + torch.randn(3), "random"),
        (lambda x: torch.linalg.inv_ex(x.diag()).info, "by-product"),
        (lambda x: x * torch.zeros(3).normal_()[1], "random"),
        (lambda x: x if torch.rand(()) < 2 else -x, "random"),
        (lambda x: x * torch.rand(()).item(), "random"),
        (lambda x: x.unique(), "the shape that unique gives"),
        (lambda x: special.airy_ai(x), "airy_ai"),
    ],
)
def test_what_cannot_be_traced_faithfully_is_refused(function, reason):
    with pytest.raises(Unsupported, match=reason):
        compiled(function, fixed(3))
