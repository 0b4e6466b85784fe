"""Makes the reference show each class's docstring as `help` does, with the arguments that it inherits."""

from pkgutil import resolve_name
from typing import Any

import griffe


class InheritedArguments(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.docstring and cls.parent and cls.parent.is_module:
            cls.docstring.value = griffe.Docstring(resolve_name(cls.path).__doc__).value
