"""The optimizer's loop, for an objective that is a plain function."""

import math
from collections.abc import Callable
from typing import Any

from dubio.agents.optimization.costs import takes
from dubio.agents.optimization.optimizer import Optimizer
from dubio.agents.optimization.spaces import Space
from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError, SpaceExhausted
from dubio.core.progress import progress
from dubio.core.settings import Count, checked


def minimize(f: Callable[..., Any], space: Space, budget: int, **options: Any) -> Optimizer:
    """Minimises a plain function by Bayesian optimisation, and returns the `Optimizer`: see its `best_observed()`.

    Args:
        f: Takes the factors as keywords, or else one dictionary of them. It returns a number, which is named "value";
            NaN or None is a failed run.
        space: The `Space` or `Pool` of settings.
        budget: How many to evaluate. A smaller space is evaluated in full.
        **options: Passed to `Optimizer`.
    """
    import pandas as pd

    budget, optimizer = checked(budget, Count, "budget"), Optimizer(space, minimize="value", **options)
    names = list(space.factors)
    by_keyword = takes(f, **dict.fromkeys(names))
    if not by_keyword and not takes(f, {}):
        raise InputError(f"f must be a function of the keywords {', '.join(names)}, or of one dictionary of them")
    with progress("minimising", budget, "evaluation") as bar:
        for _ in range(budget):
            try:
                setting = optimizer.ask(1)[names].to_dict("records")[0]
            except SpaceExhausted:
                break
            result = f(**setting) if by_keyword else f(dict(setting))
            value = as_tensor(math.nan if result is None else result, f"the value of f at {setting}")
            if value.numel() != 1 or value.isinf().any():
                raise InputError(f"f gave {result!r:.80} at {setting}; it must give one number, or NaN for a failure")
            optimizer.tell(pd.DataFrame([setting | {"value": value.item()}]))
            bar.update()
    return optimizer
