"""Chunks of a table kept on disk, so that a file of any length is parsed once and gone through several times."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pandas as pd


class Spool:
    """Like a list that only grows. Its file has no name, so it holds nothing but what this process put there."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._starts: list[int] = []

    def append(self, chunk: pd.DataFrame) -> None:
        self._starts.append(self._file.seek(0, 2))
        pickle.dump(chunk, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)


@contextmanager
def spool() -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(file)
