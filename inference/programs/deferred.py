"""The sites of a trace, of which the costly ones are recorded when one of them is first read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dubio.core.isolation import isolated


class DeferredSites(Mapping[str, Tensor]):
    """`record()` gives all the `names`. Its seed is taken now, so the result does not depend on when it is called."""

    def __init__(self, names: Iterable[str], known: dict[str, Tensor], record: Callable[[], dict[str, Tensor]]) -> None:
        self._names, self._known, self._record = dict.fromkeys(names), known, record
        self._seed = int(torch.randint(2**62, ()))

    def __getitem__(self, name: str) -> Tensor:
        if name in self._names and name not in self._known:
            with isolated(self._seed):
                self._known = self._record() | self._known
        return self._known[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
