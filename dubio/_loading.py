"""Opening a saved file, whichever layer its contents come from."""

from importlib import import_module
from os import PathLike
from typing import Any

from dubio.core import storage
from dubio.core.settings import Settings


def load(path: str | PathLike[str], *, model: Settings | None = None) -> Any:
    """Open a saved posterior, trace, optimizer or policy. No code in the file is ever run.

    Pass `model=` when the model or agent holds your own code, such as a Pyro program or a known reward. Code is not
    stored, so pass an equal model or agent.
    """
    # Importing a layer registers its kinds.
    import_module("dubio.inference")
    import_module("dubio.agents")
    return storage.load(path, model)
