"""A given `dynamics` function as native code. A search calls it hundreds of times for one action."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.model_based.known import KnownDynamics
from dubio.agents.model_based.physics import NativeProgram
from dubio.compiler.graph import Unsupported
from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.inference.program_models.kept import kept
from dubio.inference.program_models.native_draws import BLOCKS, NativeDraws
from dubio.inference.programs.traced import TracedFunction

_MOST_BUILDS = 3  # a function that keeps changing is left to Python
_MOST_WORK = 20_000  # operations for a row, beyond which torch's matrix products are quicker


class _Code:
    def __init__(self) -> None:
        self.functions: list[TracedFunction] = []
        self.builds = 0

    def build(self, known: KnownDynamics, rows: np.ndarray) -> None:
        def outputs(x: Tensor, sds: Tensor) -> dict[str, Any]:
            return {"mean": known.step(x) - x[:, : known.size], "sd": sds.expand(len(x), -1)}

        self.functions, self.builds, found = [], self.builds + 1, []
        with isolated(), torch.no_grad(), suppress(Unsupported, InputError, RuntimeError):
            for size in BLOCKS:
                examples = torch.from_numpy(np.resize(rows, (size, rows.shape[1]))), torch.ones(known.size).double()
                found.append(function := TracedFunction(outputs, examples, "the dynamics"))
                if not function.never_runs_python or function.cost > _MOST_WORK * size:
                    break
            else:
                self.functions = found
        if not self.functions:
            self.builds = _MOST_BUILDS


def compiled(known: KnownDynamics, rows: np.ndarray, sds: np.ndarray) -> NativeProgram | None:
    """With noise of these `sds` `[D]`; or None if it needs Python.

    The function may read a value that has changed since it was compiled, so each call checks the code at the `rows`.
    """
    code = kept(known.dynamics, (known.size, rows.shape[1], repr(known.actions)), _Code, lambda _: True)
    assert code is not None
    while code.functions or code.builds < _MOST_BUILDS:
        if code.functions:
            program, expected = NativeProgram(NativeDraws(code.functions, rows.shape[1], sds[None])), known.mean(rows)
            slack = 1e-12 * np.nan_to_num(np.abs(rows[:, : known.size]))
            if np.isclose(program(rows[None])[0][0], expected, 1e-7, slack, equal_nan=True).all():
                return program
            code.functions = []
        else:
            code.build(known, rows)
    return None
