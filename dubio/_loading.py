"""Opening a saved file, whichever layer its contents come from."""

from importlib import import_module
from os import PathLike
from typing import Any

from dubio.core import storage


def load(path: str | PathLike[str], *, model: Any = None, code: Any = None) -> Any:
    """Open a saved posterior, trace, optimizer or policy. No code in the file is ever run, and none is imported.

    Args:
        path: The file.
        model: An equal model or agent, if the saved one holds your own function or torch module.
        code: If the file holds classes of your own: their module, the classes, instances of them, or a list of those.
            One class stands for the others in its package.
    """
    # Importing a layer registers its kinds.
    import_module("dubio.inference")
    import_module("dubio.agents")
    return storage.load(path, [model, code])
