"""The options with which every command and config reads a table."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each entry below is also the help of a command's option.

    Args:
        text: A column of labels, even if they look like numbers.
        blank: A word that stands for no value.
        decimal_comma: Numbers are written like 12,5.
        thousands: The mark between thousands.
        day_first: How to read 01/02/2024.
        encoding: Such as cp1252 or utf-16.
        separator: Between cells, if it is not found: a mark, or tab.
        sheet: Of a workbook; by default, the first with the columns.
    """

    text: list[str] | None = None
    blank: list[str] | None = None
    decimal_comma: bool = False
    thousands: str | None = None
    day_first: bool | None = None
    encoding: str = "utf-8"
    separator: str | None = None
    sheet: str | None = None


def as_keys(message: str) -> str:
    """Advice about these options, in the words of a config."""
    for option, key in (("--month-first", "day_first = false"), ("--day-first", "day_first = true")):
        message = message.replace(option, key)
    for key in ("decimal_comma", "skip_incomplete"):
        message = message.replace(f"--{key.replace('_', '-')}", f"{key} = true")
    value = r"""(?:'([^']*)'|([A-Z]+\b|[a-z-]+\d+))"""
    message = re.sub(rf"--(ignore|blank|text) {value}", r'\1 = ["\2\3"]', message)
    message = re.sub(rf"--(thousands|encoding) {value}", r'\1 = "\2\3"', message)
    return re.sub(r"--(thousands|encoding|separator|sheet|ignore|blank|text)\b", r"the key \1", message)
