"""Runs a long `dubio.scan` as native code, once a step in plain torch has shown it to have no side effect."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from dubio.compiler import long_scan
from dubio.compiler.tracing import TRACER
from dubio.control_flow import Step, python_loop
from dubio.core.snapshot import Snapshot
from dubio.inference.programs.precision import Marks

LONG = 500  # steps
_PLAIN_STEPS = 8  # at the start, in which the carry's shape and type may settle; and as many are checked later


class Scans:
    """The loop of one program's scans. Autograd cannot see through native code, so that is used only when `allowed`."""

    def __init__(self) -> None:
        self.allowed = self.ran_natively = False

    def __call__(self, step: Step, carry: Any, inputs: Any) -> tuple[Any, Any]:
        tracer = TRACER.get()
        if not self.allowed or len(tree_leaves(inputs)[0]) < LONG or (tracer and tracer.is_paused):
            return python_loop(step, carry, inputs)
        carry, opening = python_loop(step, carry, tree_map(lambda each: each[:_PLAIN_STEPS], inputs))
        one = tree_map(lambda each: each[_PLAIN_STEPS : _PLAIN_STEPS + 1], inputs)
        rest = tree_map(lambda each: each[_PLAIN_STEPS + 1 :], inputs)
        with torch._C.DisableTorchFunction():
            before = Snapshot(step, entering := carry, one)
        with _SiteWatcher() as watcher:
            carry, output = python_loop(step, carry, one)
        with torch._C.DisableTorchFunction():
            is_pure = not watcher.saw_site and before.equals(Snapshot(step, entering, one))
            found = is_pure and _natively(step, carry, output, rest)
        self.ran_natively |= bool(found)
        carry, others = found or python_loop(step, carry, rest)
        return carry, tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), opening, output, others)


class _Form(NamedTuple):
    """How to build a nest of tensors, with the float32 twins that they carry, from a flat list."""

    structure: Any
    present: list[bool]
    marks: Marks

    def built(self, flat: list[Tensor]) -> Any:
        leaves = iter(self.marks.restored(flat))
        return tree_unflatten([next(leaves) if present else None for present in self.present], self.structure)


def _flattened(nest: Any) -> tuple[list[Tensor], _Form]:
    leaves, structure = tree_flatten(nest)
    flat, marks = Marks.taken([torch.as_tensor(leaf) for leaf in leaves if leaf is not None])
    return flat, _Form(structure, [leaf is not None for leaf in leaves], marks)


class _SiteWatcher(Messenger):
    saw_site = False

    def _pyro_sample(self, message: Any) -> None:
        self.saw_site = True


def _natively(step: Step, carry: Any, output: Any, inputs: Any) -> tuple[Any, Any] | None:
    """The last carry and the stacked outputs, of which `output` holds one. None if Python has to run the loop."""
    (carries, carry_form), (sequences, input_form) = _flattened(carry), _flattened(inputs)
    (like, output_form), count, tracer = _flattened(output), len(carries), TRACER.get()
    expected = carry_form, output_form, [(c.shape, c.dtype) for c in carries] + [(o.shape[1:], o.dtype) for o in like]

    def flat_step(flat: list[Tensor]) -> list[Tensor]:
        arguments = carry_form.built(flat[:count]), input_form.built(flat[count:])
        with torch._C._EnableTorchFunction():
            result = step(*arguments)
        following, produced = map(_flattened, result)
        found = [*following[0], *produced[0]]
        if (following[1], produced[1], [(each.shape, each.dtype) for each in found]) != expected:
            raise ValueError("the step's results change their form")
        return found

    with torch.no_grad(), tracer.paused() if tracer else nullcontext():
        try:
            results = long_scan.run(flat_step, carries, sequences)
            if results is None or not _follows(flat_step, results, count, sequences):
                return None
        except Exception:  # the step is pure, so no harm is done, and Python's loop raises any fault of its own
            return None
    if tracer:
        long_scan.record_as(results, flat_step, carries, sequences)
    # Nothing flows back through these, but the first run reads from the flag what depends on a latent site.
    flags = [each.requires_grad for each in (*carries, *like)]
    results = [each.requires_grad_().clone() if flag else each for each, flag in zip(results, flags, strict=True)]
    return carry_form.built([each[-1].clone() for each in results[:count]]), output_form.built(results[count:])


def _follows(step: long_scan.Step, results: list[Tensor], carries: int, sequences: list[Tensor]) -> bool:
    """Whether plain torch takes the steps that the native loop took, at times spread over it."""
    for time in np.linspace(1, len(sequences[0]) - 1, _PLAIN_STEPS).astype(int).tolist():
        plain = step([*(each[time - 1] for each in results[:carries]), *(each[time] for each in sequences)])
        for each, expected in zip(results, plain, strict=True):
            if not each[time].double().allclose(expected.double(), 1e-5, 1e-8, equal_nan=True):
                return False
    return True
