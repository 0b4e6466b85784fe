"""The native exp against NumPy's, and both steps of Adam against torch's class."""

import numpy as np
import pytest
import torch

from dubio.native.adam import adam_step, torch_adam_step
from dubio.native.exponential import exp
from dubio.native.jit import native


@native
def exponentials(x):
    result = np.empty_like(x)
    for i in range(len(x)):
        result[i] = exp(x[i])
    return result


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 30), (np.float64, 230)])
def test_exp_is_as_exact_as_its_argument_flat_beyond_its_limit_and_keeps_nan(dtype, limit):
    x = np.linspace(-limit, limit, 100_001, dtype=dtype)
    errors = np.abs(exponentials(x) / np.exp(x.astype(np.float64)) - 1)
    # Rounding x itself moves exp(x) by |x| eps / 2. The series adds a few roundings.
    assert (errors < (np.abs(x) + 4) * np.finfo(dtype).eps).all()
    edges = exponentials(np.array([-np.inf, np.inf, 0, np.nan], dtype))
    np.testing.assert_array_equal(edges, [*exponentials(x[[0, -1]]), 1, np.nan])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_both_steps_follow_torchs_adam(dtype):
    ours, twin = torch.zeros(2, 3, 37, dtype=dtype)
    expected = torch.zeros(37, dtype=dtype)
    optimizer = torch.optim.Adam([expected], lr=0.01, betas=(0.9, 0.99))
    for step, gradient in enumerate(torch.randn(20, 37, dtype=dtype), 1):
        expected.grad = gradient
        optimizer.step()
        adam_step(ours[0].numpy(), gradient.numpy(), *ours[1:].numpy(), 0.01, step, 0.99)
        torch_adam_step(twin[0], gradient, *twin[1:], 0.01, step, 0.99)
    for found in (ours, twin):
        torch.testing.assert_close(found[0], expected, rtol=0, atol=20 * torch.finfo(dtype).eps)
