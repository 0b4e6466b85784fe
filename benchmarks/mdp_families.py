"""Generated MDPs, each as transitions, rewards and a discount."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

Problem = tuple[Any, np.ndarray, float]


def _rows(targets: np.ndarray, probs: np.ndarray) -> csr_array:
    """From `[S, A, K]` next states, and their probabilities."""
    states, actions, width = targets.shape
    probs, starts = np.broadcast_to(probs, targets.shape).flatten(), np.arange(states * actions + 1) * width
    matrix = csr_array((probs, targets.astype(np.int32).ravel(), starts.astype(np.int32)), (states * actions, states))
    matrix.sum_duplicates()
    return matrix


def grid(side: int, discount: float = 0.99, slip: float = 0.2, rewards: str = "cost", seed: int = 0) -> Problem:
    """A move slips to either side with probability `slip`. The last corner absorbs, unless rewards are "random".

    With "cost" each step costs 1. With "pits" the goal pays 1 on arrival, and one cell in 50 absorbs and pays nothing.
    """
    rng, states = np.random.default_rng(seed), side * side
    row, column = np.divmod(np.arange(states, dtype=np.int32), side)
    steps = ((0, -1), (1, 0), (0, 1), (-1, 0))
    moves = np.stack([(row + i).clip(0, side - 1) * side + (column + j).clip(0, side - 1) for i, j in steps], 1)
    targets = moves[:, (np.arange(4)[:, None] + [0, 1, 3]) % 4]
    probs = np.array([1 - slip, slip / 2, slip / 2])
    if rewards == "random":
        return _rows(targets, probs), rng.normal(size=(states, 1)).repeat(4, 1), discount
    over = np.append(np.flatnonzero(rng.random(states) < 0.02 * (rewards == "pits")), states - 1)
    paid = (targets == states - 1) @ probs if rewards == "pits" else np.full((states, 4), -1.0)
    targets[over], paid[over] = over[:, None, None], 0
    return _rows(targets, probs), paid, discount


def shuffled(problem: Problem, seed: int = 0) -> Problem:
    matrix, rewards, discount = problem
    order, actions = np.random.default_rng(seed).permutation(len(rewards)), rewards.shape[1]
    matrix = matrix[(order[:, None] * actions + np.arange(actions)).ravel()][:, order]
    matrix.sort_indices()
    return matrix, rewards[order], discount


def random_sparse(states: int, actions: int, successors: int, discount: float = 0.99, seed: int = 0) -> Problem:
    rng = np.random.default_rng(seed)
    targets = rng.integers(states, size=(states, actions, successors))
    return (
        _rows(targets, rng.dirichlet(np.ones(successors), targets.shape[:2])),
        rng.random(targets.shape[:2]),
        discount,
    )


def dense(states: int, actions: int, discount: float = 0.99, seed: int = 0) -> Problem:
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(states), (states, actions)), rng.random((states, actions)), discount


def river(states: int, discount: float = 0.999) -> Problem:
    """Drifting down is certain and pays a little at the bottom. Swimming up often fails, and pays at the top."""
    targets = (np.arange(states)[:, None, None] + np.array([[-1, -1, -1], [-1, 0, 1]])).clip(0, states - 1)
    rewards = np.zeros((states, 2))
    rewards[0, 0], rewards[-1, 1] = 0.005, 1
    return _rows(targets, np.array([0.05, 0.6, 0.35])), rewards, discount


def savings(levels: int, discount: float = 0.96) -> Problem:
    """A household with one of two incomes chooses its next wealth, and cannot consume less than nothing."""
    wealth, income = np.linspace(0, 20, levels), np.array([0.1, 1.0])
    consumed = (1.03 * wealth[:, None] + income).reshape(-1, 1) - wealth
    targets = np.broadcast_to(2 * np.arange(levels)[:, None] + [0, 1], (2 * levels, levels, 2))
    probs = np.tile([[0.9, 0.1], [0.1, 0.9]], (levels, 1))[:, None]
    return _rows(targets, probs), np.where(consumed > 0, np.log(consumed.clip(1e-300)), -np.inf), discount


FAMILIES: dict[str, Callable[[], Problem]] = {
    "grid": partial(grid, 300),
    "grid_shuffled": lambda: shuffled(grid(300)),
    "grid_ice": partial(grid, 300, slip=2 / 3, rewards="pits"),
    "grid_random_rewards": partial(grid, 300, rewards="random"),
    "grid_0.999": partial(grid, 200, 0.999),
    "random": partial(random_sparse, 100_000, 4, 5),
    "random_wide": partial(random_sparse, 10_000, 10, 10, 0.95),
    "random_0.999": partial(random_sparse, 20_000, 4, 2, 0.999),
    "deterministic": partial(random_sparse, 20_000, 4, 1),
    "dense": partial(dense, 1000, 10),
    "river": partial(river, 2000),
    "savings": partial(savings, 400),
    "tiny": partial(dense, 10, 3, 0.9),
}
