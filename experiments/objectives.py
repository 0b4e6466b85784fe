"""Generated data that the shipped configs name, by this module's path."""

from torch import Tensor

from dubio.core.randomness import normal, torch_stream


def waves() -> tuple[Tensor, Tensor]:
    """Generated data for the shipped active-learning config: a wavy surface, seen mostly near its middle."""
    draws = normal(torch_stream(0, "waves"), 1500, 3)
    x = draws[:, :2]
    return x, (2 * x[:, 0]).sin() + x[:, 0] * x[:, 1].cos() + 0.05 * draws[:, 2]
