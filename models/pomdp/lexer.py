"""Cassandra's text, cut into statements that know their lines."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dubio.core.errors import InputError, counted, nearest

DECLARATIONS = ("states", "actions", "observations")
KEYWORDS = (*DECLARATIONS, "discount", "values", "start", "start include", "start exclude", "T", "O", "R")


def quoted(word: str) -> str:
    return repr(word if len(word) <= 40 else f"{word[:40]}...")


def is_whole(word: str) -> bool:
    return word.isascii() and word.isdigit()


def number_in(word: str) -> float:
    """NaN for anything that is not a decimal number."""
    try:
        return float(word) if word.isascii() and "_" not in word else math.nan
    except ValueError:
        return math.nan


class Statement(NamedTuple):
    """`keyword : word : word : word word ...`, where colons follow the first `colons` words."""

    keyword: str
    words: list[str]
    colons: int
    line: int  # of the keyword's colon
    text: str  # what follows that colon

    def lines(self, words: Any) -> Any:
        """The line of the word at each of these positions."""
        ends = np.cumsum([len(line.replace(":", " ").split()) for line in self.text.split("\n")])
        return self.line + ends.searchsorted(words, "right")

    def error(self, message: str, word: int | None = None) -> InputError:
        """An error at this statement, or at one of its words."""
        return InputError(f"line {self.line if word is None else self.lines(word)}: {message}")

    def numbers(self, first: int, count: int, *, probabilities: bool = False) -> np.ndarray:
        """The words from `first` on, which must be just `count` numbers."""
        values = [number_in(word) for word in self.words[first : first + count + 1]]
        for position, value in enumerate(values, first):
            if not math.isfinite(value):
                word = quoted(self.words[position])
                raise self.error(f"{word} is neither a finite number nor a keyword with its colon", position)
            if probabilities and not 0 <= value <= 1.005:
                raise self.error(f"{self.words[position]:.40} is not a probability", position)
        if len(values) != count:
            head = f"{self.keyword}: {' : '.join(self.words[:first]):.120}".strip()
            raise self.error(f"'{head}' needs {counted(count, 'number')}, but has {len(self.words) - first}")
        return np.array(values)


def statements(text: str) -> Iterator[Statement]:
    """A word before a colon is a keyword unless a colon precedes it too. So names may look like keywords."""
    text = re.sub(r"#.*", "", text.replace("\r\n", "\n").replace("\r", "\n"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"line {line}: this is not UTF-8 text; unpack the file, or save it as UTF-8")
    keyword, line, first_line, begin, position = "", 1, 1, 0, 0
    indices: list[str] = []
    while (colon := text.find(":", position)) >= 0:
        words = text[position:colon].split()
        line += text.count("\n", position, colon)
        if not words:
            raise InputError(f"line {line}: a name, a number or * is missing before a colon")
        if keyword and len(words) == 1:
            if len(indices) == 3 or keyword not in ("T", "O", "R"):
                raise InputError(f"line {line}: one colon too many, or nothing after '{keyword}:' (line {first_line})")
            indices += words
        else:
            following = words.pop()
            if following in ("include", "exclude") and words[-1:] == ["start"]:
                following = f"{words.pop()} {following}"
            if keyword:
                yield Statement(keyword, indices + words, len(indices), first_line, text[begin:colon])
            elif words:
                raise Statement("", words, 0, 1, text[:colon]).error(f"{quoted(words[0])} is not in a # comment", 0)
            if following not in KEYWORDS:
                advice = nearest(following[:40], KEYWORDS).replace("choose from", "is a colon missing? There are")
                raise InputError(f"line {line}: {quoted(following)} is not a keyword; {advice}")
            keyword, indices, first_line, begin = following, [], line, colon + 1
        position = colon + 1
    if not keyword:
        raise InputError("line 1: this is not a POMDP; it has no line such as 'states: 2'")
    yield Statement(keyword, indices + text[position:].split(), len(indices), first_line, text[begin:])
