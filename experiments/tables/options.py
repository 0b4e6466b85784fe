"""The options with which every command reads a table. Name each parameter as its field in `ReadOptions`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Self

import typer

DecimalComma = Annotated[bool, typer.Option("--decimal-comma", help="Numbers are written like 12,5.")]
Thousands = Annotated[str | None, typer.Option("--thousands", help="The mark between thousands.", metavar="MARK")]
DayFirst = Annotated[
    bool | None, typer.Option("--day-first/--month-first", help="How to read 01/02/2024.", show_default=False)
]
Encoding = Annotated[str, typer.Option("--encoding", help="Such as cp1252 or utf-16.", metavar="NAME")]
Separator = Annotated[
    str | None, typer.Option("--separator", help="Between cells, if it is not found: a mark, or tab.", metavar="MARK")
]
Sheet = Annotated[
    str | None, typer.Option("--sheet", help="Of a workbook.  [default: the first with the columns]", metavar="NAME")
]
Blank = Annotated[
    list[str] | None, typer.Option("--blank", help="A word that stands for no value. Repeatable.", metavar="WORD")
]
Text = Annotated[
    list[str] | None,
    typer.Option("--text", help="A column of labels, even if they look like numbers. Repeatable.", metavar="COLUMN"),
]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    decimal_comma: bool = False
    thousands: str | None = None
    day_first: bool | None = None
    encoding: str = "utf-8"
    separator: str | None = None
    sheet: str | None = None
    blank: Sequence[str] | None = None
    text: Sequence[str] | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """The options among a command's arguments."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})


def as_keys(message: str) -> str:
    """Advice about these options, in the words of a config."""
    for option, key in (("--month-first", "day_first = false"), ("--day-first", "day_first = true")):
        message = message.replace(option, key)
    message = re.sub(
        r"--(decimal-comma|skip-incomplete)", lambda found: f"{found[1].replace('-', '_')} = true", message
    )
    value = r"""(?:'([^']*)'|([A-Z]+\b|[a-z-]+\d+))"""
    message = re.sub(rf"--(ignore|blank|text) {value}", r'\1 = ["\2\3"]', message)
    message = re.sub(rf"--(thousands|encoding) {value}", r'\1 = "\2\3"', message)
    return re.sub(r"--(thousands|encoding|separator|sheet|ignore|blank|text)\b", r"the key \1", message)
