"""What a task's `run` is given: its seeds, and where to put its results."""

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from dubio.core.errors import InputError, warn
from dubio.core.settings import plain


class Trial:
    """One arm of one task under one of the config's seeds.

    Args:
        task_seed: The same for every arm. Use it for what arms should share: the split, the noise, the episodes.
        arm_seed: This arm's own. Use it to fit or to train.
    """

    def __init__(self, task_seed: int, arm_seed: int) -> None:
        self.task_seed, self.arm_seed = task_seed, arm_seed
        self._rows: list[tuple[int, str, float]] = []
        self._saved_name, self._saved = "", b""

    def log(self, metric: str, value: Any, step: Any = None) -> None:
        """Add rows to results.csv. The report's table shows the last value of each metric.

        Args:
            metric: What was measured, such as "rmse".
            value: A number, or a curve `[T]` of them. NaN stands for no value.
            step: A whole number, or one for each point of a curve. None is 0 for a number, and 1 to T for a curve.
        """
        # A first character such as = or + would make a spreadsheet run the name as a formula.
        if not isinstance(metric, str) or not metric[:1].isalnum():
            raise InputError(f"a metric's name is text that starts with a letter or a digit, not {metric!r:.80}")
        values = _numbers(value, f"the value of {metric!r}")
        if step is None:
            step = np.arange(1, len(values) + 1) if values.ndim else 0
        steps = _numbers(step, f"the step of {metric!r}")
        if steps.size != values.size or not (np.isfinite(steps) & (steps == steps.round())).all():
            raise InputError(f"{metric!r} needs a whole-number step for each value ({values.size}), not {step!r:.80}")
        self._rows += [(int(at), metric, float(number)) for at, number in zip(steps.flat, values.flat, strict=True)]

    def save(self, fitted: Any, name: str = "model") -> None:
        """Keep one thing in the trial's folder, for `dubio.load`. A later call replaces it.

        Args:
            fitted: Anything with a method `save(path)`, such as a posterior, a trace, an optimizer or a policy.
            name: The file's name, without ".dubio".
        """
        if not callable(getattr(fitted, "save", None)) or not re.fullmatch(r"[\w-]+", str(name)):
            raise InputError(f"save takes something with save(path), and a word; not {fitted!r:.80} and {name!r}")
        with tempfile.TemporaryDirectory() as folder:
            try:
                fitted.save(path := Path(folder) / f"{name}.dubio")
                self._saved_name, self._saved = path.name, path.read_bytes()
            except InputError as error:  # a user's own class may hold what no file can; the results still stand
                warn(f"the {name} was not saved: {error}", UserWarning)


def _numbers(values: Any, name: str) -> np.ndarray:
    try:
        if (
            array := np.asarray([*map(plain, values)] if isinstance(values, list | tuple) else plain(values))
        ).ndim <= 1 and array.dtype.kind in "biuf":
            return array
    except (ValueError, RuntimeError):  # ragged, or tensors that NumPy cannot read
        pass
    raise InputError(f"{name} should be a number or a flat sequence of numbers, not {values!r:.80}")
