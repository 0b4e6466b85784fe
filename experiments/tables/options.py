"""The options with which every command and config reads a table."""

import re
from dataclasses import dataclass

from dubio.core.errors import InputError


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
        separator: Between cells, if it is not found: a mark, tab or space.
        sheet: Of a workbook; by default, the first with the columns.
        keep_totals: Take every row as data, even if it sums or averages others.
    """

    text: list[str] | None = None
    blank: list[str] | None = None
    decimal_comma: bool = False
    thousands: str | None = None
    day_first: bool | None = None
    encoding: str = "utf-8"
    separator: str | None = None
    sheet: str | None = None
    keep_totals: bool = False


def has_decimal_comma(options: ReadOptions) -> bool:
    """A point that groups thousands leaves only the comma for decimals."""
    if options.thousands not in (None, " ", "'", ".", "." if options.decimal_comma else ","):
        raise InputError("""--thousands takes '.', "'" or, without --decimal-comma, ','""")
    return options.decimal_comma or options.thousands == "."


def as_keys(message: str) -> str:
    """Advice about these options, in the words of a config."""
    for option, key in (("--month-first", "day_first = false"), ("--day-first", "day_first = true")):
        message = message.replace(option, key)
    for key in ("decimal_comma", "skip_incomplete", "keep_totals"):
        message = message.replace(f"--{key.replace('_', '-')}", f"{key} = true")
    value = r"""(?:'([^']*)'|([A-Z]+\b|[a-z-]+\d+))"""
    message = re.sub(rf"--(ignore|blank|text) {value}", r'\1 = ["\2\3"]', message)
    message = re.sub(rf"--(thousands|encoding) {value}", r'\1 = "\2\3"', message)
    return re.sub(r"--(thousands|encoding|separator|sheet|ignore|blank|text)\b", r"the key \1", message)
