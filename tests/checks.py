"""Assertions that several test files share."""

import subprocess
import sys
import warnings

import numpy as np
import torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import arviz


def check_close(actual, expected, rtol=1e-9, atol=1e-12):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=rtol, atol=atol)


def check_moments(draws, mean, sd=None):
    """Each element of `draws` `[chains, draws, ...]` is within 4 of ArviZ's Monte Carlo standard errors."""
    draws = np.asarray(draws, float)
    columns = np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)
    for position, column in enumerate(columns):
        assert arviz.ess(column) > 100, "too few effective draws for the check to mean anything"
        expected = np.broadcast_to(mean, draws.shape[2:]).flat[position]
        assert abs(column.mean() - expected) < 4 * arviz.mcse(column)
        if sd is not None:
            squares = (column - expected) ** 2
            assert abs(squares.mean() - np.broadcast_to(sd, draws.shape[2:]).flat[position] ** 2) < 4 * arviz.mcse(
                squares
            )


def double(values):
    return torch.as_tensor(values, dtype=torch.float64)


def python(*args, **options):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, check=False, **options)
