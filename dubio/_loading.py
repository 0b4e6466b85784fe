"""Opening a saved file, whichever layer its contents come from."""

from importlib import import_module
from os import PathLike
from typing import Any

from dubio.core import storage
from dubio.core.errors import InputError


def load(path: str | PathLike[str], *, model: Any = None, code: Any = None, guide: Any = None) -> Any:
    """Open a saved posterior, trace, optimizer or policy. No code in the file is ever run, and none is imported.

    Args:
        path: The file.
        model: An equal model or agent, if the saved one holds your own function or torch module. For a trace, its
            program, with which it predicts and scores again.
        code: If the file holds classes of your own: their module, the classes, instances of them, or a list of those.
            One class stands for the others in its package.
        guide: For a trace, your own guide, to have it as `trace.guide` with what it learned.
    """
    # Importing a layer registers its kinds.
    inference = import_module("dubio.inference")
    import_module("dubio.agents")
    loaded = storage.load(path, [model, code])
    if model is None or not isinstance(loaded, inference.Trace):
        return loaded
    try:
        return loaded._with_code(getattr(model, "program", model), guide)
    except InputError as error:
        raise InputError(f"cannot open {path}: {error}") from None
