"""Tables as people save them. Names load on first use, so that `dubio --help` does not wait for pandas."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dubio.experiments.tables.options import ReadOptions

if TYPE_CHECKING:
    from dubio.experiments.tables.reading import place, read_cells, read_table, typed_table
    from dubio.experiments.tables.writing import to_csv

__all__ = ["ReadOptions", "place", "read_cells", "read_table", "to_csv", "typed_table"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'writing' if name == 'to_csv' else 'reading'}"), name)
