"""A subclass's docstring lists the arguments that it inherits, though each is described only once."""

import re
from inspect import cleandoc

_SECTION = re.compile(r"^Args:\n((?: {4}.*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}\**(\w+):.*(?:\n {5}.*)*", re.MULTILINE)


def arguments_in(docstring: str | None) -> dict[str, str]:
    """The lines for each argument in a docstring's section "Args:"."""
    section = _SECTION.search(cleandoc(docstring or ""))
    return {entry[1]: entry[0] for entry in _ENTRY.finditer(section[1] if section else "")}


def with_inherited_arguments(cls: type) -> str | None:
    entries = arguments_in(cls.__doc__)
    for parent in cls.__mro__[1:]:
        entries |= {name: lines for name, lines in arguments_in(parent.__doc__).items() if name not in entries}
    if not cls.__doc__ or not entries:
        return cls.__doc__
    return _SECTION.sub("", cleandoc(cls.__doc__)).rstrip() + "\n\nArgs:\n" + "\n".join(entries.values())
