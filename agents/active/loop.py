"""The loop of fitting, selecting and labelling."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.active.selection import Rule, rule_for, select
from dubio.core.arrays import as_rows, as_targets, by_name, column_names, is_table, warn_if_shuffled
from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.errors import InputError, counted
from dubio.core.layout import Layout
from dubio.core.posterior import Posterior
from dubio.core.progress import progress
from dubio.core.protocols import Method, Model
from dubio.core.randomness import derive, torch_stream
from dubio.core.settings import Count, checked
from dubio.inference.fitting import fit, method_for
from dubio.inference.preparation import encoded

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class ActiveRun:
    """`labelled` has the row positions in the order they were labelled, and `posterior` is the fit to all of them.

    `curve` has a row for each fit: the number of `labels`, and on the test set `accuracy`, or `rmse` and
    `log_likelihood`.
    """

    posterior: Posterior
    labelled: Tensor
    curve: "pd.DataFrame"

    def __repr__(self) -> str:
        scores = "".join(f", {name}={value:.4g}" for name, value in self.curve.iloc[-1, 1:].items())
        return f"ActiveRun({counted(len(self.labelled), 'label')}{scores})"


def learn_actively(
    model: Model,
    candidates: Any,
    labels: Callable[[list[int]], Any] | Any,
    budget: int,
    *,
    batch: int = 1,
    initial: int = 10,
    rule: Rule | None = None,
    method: Method | None = None,
    test: tuple[Any, Any] | None = None,
    seed: int = 0,
) -> ActiveRun:
    """Pool-based active learning: buys labels a few at a time, and fits afresh after each batch.

    Args:
        model: What is fitted.
        candidates: The unlabelled rows `[N, D]`, or a table.
        labels: A function from a list of row positions to their labels; or all the labels, of which only those bought
            are used.
        budget: How many labels to buy in all.
        batch: How many are bought between fits.
        initial: How many are first bought at random.
        rule: As in `select`.
        method: How the model is fitted. None is its default.
        test: A pair `x, y` to score each fit on, if any.
        seed: Fixes every random choice. The random start depends on nothing else.
    """
    import pandas as pd

    # All candidates are encoded together, since the first labels may miss a category.
    method, (rows, columns) = method_for(model, method), encoded(model, candidates, "candidates")
    names = column_names(candidates)
    rule_for(model, rule)
    budget, batch = checked(budget, Count, "budget"), checked(batch, Count, "batch")
    if budget > len(rows):
        raise InputError(f"the budget is {budget} labels, but there are only {len(rows)} candidates")
    if not callable(labels) and len(labels) != len(rows):
        raise InputError(f"there are {len(rows)} candidates but {counted(len(labels), 'label')}")
    if test is not None:
        if not isinstance(test, tuple | list) or len(test) != 2:
            raise InputError("test must be a pair (x, y)")
        warn_if_shuffled(test[0], test[1], "the test set's x and y")
        truth = by_name(test[1], column_names(labels), "the test set's y")
        inputs = Layout(rows.shape[1], names, None, True, None, columns).rows(test[0]) if columns else test[0]
        test = _checked_test(inputs, truth, names, rows.shape[1], model.classifies)
    warn_if_shuffled(candidates, labels, "the candidates and the labels")
    oracle = labels if callable(labels) else np.asarray(labels).__getitem__
    unlabelled = torch.randperm(len(rows), generator=torch_stream(seed, "start"))
    bought: list[int] = []
    targets, curve, picks = [], [], torch.arange(min(checked(initial, Count, "initial"), budget))
    with progress("labelling", budget, "label") as bar:
        while True:
            targets.append(_answers(oracle, unlabelled[picks].tolist(), model.classifies))
            bought += unlabelled[picks].tolist()
            unlabelled = unlabelled[torch.ones(len(unlabelled), dtype=torch.bool).index_fill(0, picks, False)]
            bar.update(len(picks))
            y, wanted = np.concatenate(targets), min(batch, budget - len(bought))
            if model.classifies and wanted and len(set(y.tolist())) < 2:  # nothing can be fitted to one class
                picks = torch.arange(wanted)
                continue
            x = pd.DataFrame(rows[bought].numpy()) if is_table(candidates) else rows[bought]
            posterior = fit(model, x, y, method, derive(seed, "fit", len(bought)))
            curve.append({"labels": len(bought)} | (_scores(posterior, *test) if test else {}))
            if not wanted:
                layout = replace(posterior._layout, input_names=names, columns=columns)
                return ActiveRun(replace(posterior, _layout=layout), torch.tensor(bought), pd.DataFrame(curve))
            picks = select(posterior, rows[unlabelled], wanted, rule, seed=derive(seed, "select", len(bought)))


def _answers(oracle: Callable[[list[int]], Any], positions: list[int], classes: bool) -> np.ndarray:
    answers = oracle(list(positions))
    answers = np.atleast_1d(np.asarray(answers, dtype=object)) if classes else as_targets(answers).numpy()
    if len(answers) != len(positions):
        raise InputError(f"labels were asked for {counted(len(positions), 'row')}, but {len(answers)} came back")
    return answers.reshape(-1) if classes else answers


def _checked_test(x: Any, y: Any, names: tuple[str, ...] | None, width: int, classes: bool) -> tuple[Tensor, Any]:
    """Before any label is paid for."""
    rows = as_rows(by_name(x, names, "the test set"), "the test set's x")
    targets = np.asarray(y, dtype=object).reshape(-1) if classes else as_targets(y)
    if not len(rows) or rows.shape != (len(targets), width):
        raise InputError(f"the test set's x has shape {tuple(rows.shape)}, but should have ({len(targets)}, {width})")
    return rows, targets


def _scores(posterior: Posterior, x: Tensor, y: Any) -> dict[str, float]:
    predictive = posterior.predict(x)
    if isinstance(predictive, ClassPredictive):
        guesses = np.array(predictive.classes, dtype=object)[predictive.probs.argmax(1).numpy()]
        return {"accuracy": float((guesses == np.asarray(y).reshape(-1)).mean())}
    likelihood = predictive.log_prob(y)
    error = (predictive.mean - y.reshape(likelihood.shape)).square().mean().sqrt()
    return {"rmse": float(error), "log_likelihood": float(likelihood.mean())}
