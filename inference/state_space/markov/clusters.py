"""Guesses at the hidden states, from which EM starts again."""

import numpy as np

_ROUNDS = 4
_WINDOWS = (1, 12, 1, 4, 40)  # steps, for one restart after another


def k_means(features: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A label for each column, by greedy k-means++ (Arthur and Vassilvitskii, 2007) and a few of Lloyd's rounds."""
    squares = np.einsum("ft,ft->t", features, features)

    def distances(centres: np.ndarray) -> np.ndarray:
        return np.maximum(squares - 2 * centres @ features + np.einsum("kf,kf->k", centres, centres)[:, None], 1e-12)

    chosen = [rng.integers(len(squares))]
    nearest = distances(features.T[chosen])[0]
    for _ in range(count - 1):
        tried = nearest.cumsum().searchsorted(rng.random(3) * nearest.sum()).clip(max=len(squares) - 1)
        options = np.minimum(distances(features.T[tried]), nearest)
        best = options.sum(1).argmin()
        chosen.append(tried[best])
        nearest = options[best]
    centres = features.T[chosen]
    for _ in range(_ROUNDS):
        found = distances(centres)
        members = (found == found.min(0)).astype(float)
        centres = (members @ features.T + 1e-9 * centres) / (members.sum(1, keepdims=True) + 1e-9)
    return distances(centres).argmin(0)


def guessed_states(
    features: np.ndarray, ends: np.ndarray, count: int, attempt: int, rng: np.random.Generator
) -> np.ndarray:
    """`[T]`. States that differ only in their spread, or in how often they emit a symbol, show only over a window.

    They are numbered by how early they come, as those of a left-to-right chain are.
    """
    steps = features.shape[1]
    if (window := min(_WINDOWS[attempt % len(_WINDOWS)], steps // (4 * count))) > 1:
        edges = np.arange(0, steps, window)
        means = np.add.reduceat(np.vstack([features, 2 * np.abs(features)]), edges, 1) / np.diff(edges, append=steps)
        labels = k_means(means, count, rng).repeat(window)[:steps]
    else:
        labels = k_means(features, count, rng)
    lengths = np.diff(ends, prepend=0)
    times = (np.arange(steps) - ends.repeat(lengths)) / lengths.repeat(lengths)
    earliness = np.bincount(labels, times, count) / (np.bincount(labels, minlength=count) + 1e-9)
    return earliness.argsort().argsort()[labels]
