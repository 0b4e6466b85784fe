"""Five ensemble members beside five plain PyTorch loops of the same steps, and the time that Auto takes."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import nn

import dubio
from benchmarks.harness import Ledger, arguments, at_best_threads, best_time, cases, show, sized, state
from dubio import inference, models

ROWS, INPUTS, MEMBERS, BATCH = sized(1000, 200), 8, 5, 128
SHAPES = {(50,): 400, (64, 64): 400, (256, 256): 100}  # and the steps that each is timed for


def table() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, INPUTS))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * rng.normal(size=ROWS)


def plain_loops(hidden: tuple[int, ...], steps: int) -> None:
    """In float32, with the fused Adam, and with no data loader or validation to slow them."""
    x, y = (torch.tensor(values, dtype=torch.float32) for values in table())
    for _ in range(MEMBERS):
        layers = [part for pair in pairwise((INPUTS, *hidden, 1)) for part in (nn.Linear(*pair), nn.SiLU())]
        network = nn.Sequential(*layers[:-1])
        optimizer = torch.optim.Adam(network.parameters(), 0.01, fused=True)
        for rows in torch.randint(ROWS, (steps, BATCH)):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x[rows])[:, 0], y[rows]).backward()
            optimizer.step()


def ensembles(hidden: tuple[int, ...]) -> list[float]:
    # At these lengths training cannot stop early, which takes more than 400 steps without a gain; the fit is whole.
    method = inference.Ensemble(members=MEMBERS, steps=SHAPES[hidden], batch_size=BATCH)
    ours = partial(dubio.fit, models.NeuralNetwork(hidden=hidden), *table(), method)
    return [at_best_threads(ours, 0.3), at_best_threads(partial(plain_loops, hidden, SHAPES[hidden]), 0.3)]


def auto() -> float:
    torch.set_num_threads(2)
    return best_time(partial(dubio.fit, models.Auto(), *table()), 0)


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, rows = Ledger(options.resume), []
    seconds = ledger.get("Auto, time", auto)
    fits = f"`Auto()` fits {ROWS:,} rows of {INPUTS} columns in {seconds:.1f} s"
    state(f"In wall time on two cores, {fits}.", "network_speed:auto")
    for hidden, steps in cases(SHAPES.items()):
        ours, plain = ledger.get(f"ensemble, {hidden}", partial(ensembles, hidden))
        rows.append([hidden, steps, f"{ours:.3f}", f"{plain:.2f}", f"{plain / ours:.1f}"])
    show(["hidden", "steps", "dubio, s", "PyTorch, s", "ratio"], rows, "network_speed:ensembles")


if __name__ == "__main__":
    main()
