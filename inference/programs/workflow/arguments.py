"""A program's arguments: in a saved file, and when some of them are replaced."""

import inspect
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dubio.core.arrays import is_series, is_table

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_PLAIN = bool | int | float | str | None
_SEQUENCES = {"list": list, "tuple": tuple}


def packed(value: Any) -> Any:
    """Data in the forms that a file holds, each tagged with its own. Anything else raises `TypeError`."""
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_complex()
    if is_dense or isinstance(value, _PLAIN | np.integer | np.floating | np.bool_):
        return "same", value
    if isinstance(value, np.ndarray):
        return ("same", value) if value.dtype.kind in "fiub" else ("array", packed(value.tolist()))
    if type(value) in _SEQUENCES.values():
        is_flat = all(isinstance(item, _PLAIN) for item in value)
        return type(value).__name__, is_flat, tuple(value if is_flat else map(packed, value))
    if type(value) is dict:
        return "dict", packed(list(value.items()))
    if is_table(value) or is_series(value):
        frame = value.to_frame("series") if is_series(value) else value
        return "table", np.frombuffer(frame.to_parquet(), np.uint8), is_series(value)
    raise TypeError(f"a {type(value).__name__} is not data")


def unpacked(tagged: Any) -> Any:
    match tagged:
        case "list" | "tuple" as kind, is_flat, items:
            return _SEQUENCES[kind](items if is_flat else map(unpacked, items))
        case "array", items:
            return np.array(unpacked(items))
        case "dict", items:
            return dict(unpacked(items))
        case "table", contents, was_series:
            import pandas as pd

            frame = pd.read_parquet(io.BytesIO(contents.tobytes()))
            return frame["series"] if was_series else frame
    return tagged[1]


def revised(
    function: Callable[..., Any], fitted: Arguments, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Iterator[Arguments]:
    """What the user may mean by new arguments, the likeliest first.

    A fitted argument that is not replaced is kept, unless it is optional data and other data are new, as `y` is when
    only `x` is given.
    """
    new = tuple(args or ()), dict(kwargs or {})
    with suppress(TypeError, ValueError):
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        before, given = (signature.bind_partial(*each[0], **each[1]).arguments for each in (fitted, new))
        has_new_data = any(name in before and not isinstance(value, _PLAIN) for name, value in given.items())

        def is_kept(name: str) -> bool:
            parameter = signature.parameters[name]
            is_optional = parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD
            return not (has_new_data and is_optional) or isinstance(before[name], _PLAIN)

        merged = signature.bind_partial()
        merged.arguments.update({name: value for name, value in before.items() if is_kept(name)} | given)
        yield merged.args, merged.kwargs
    yield new
