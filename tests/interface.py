"""The public interface, read from the code. `python -m tests.interface` prints the record of a release."""

import dis
import inspect
import json
import re
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

PACKAGES = ["dubio", *(f"dubio.{name}" for name in ("models", "models.kernels", "inference", "agents", "experiments"))]
PACKAGES += ["dubio.estimators"]


def public_names():
    """Each name in a package's `__all__`, in full, with what it stands for."""
    modules = map(import_module, PACKAGES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def result_classes():
    """What functions return: their attributes are public, though they cannot be imported."""
    page = (Path(__file__).parent.parent / "docs/reference/results.md").read_text("utf-8")
    paths = re.findall(r"^::: (\S+)", page, re.MULTILINE)
    paths += [name for name in public_names() if name.endswith((".ClassPredictive", ".Policy"))]  # now also imported
    return {path.rpartition(".")[2]: resolve_name(path) for path in paths}


def members(cls):
    """The attributes without an underscore that dubio gives a class or its instances, and `__call__`."""
    own = [parent for parent in reversed(cls.__mro__) if parent.__module__.startswith("dubio")]
    found = {name: None for parent in own for name in inspect.get_annotations(parent)}
    builders = [vars(parent)["__init__"] for parent in own if "__init__" in vars(parent)]
    found |= {step.argval: None for f in builders for step in dis.get_instructions(f) if step.opname == "STORE_ATTR"}
    found |= {name: getattr(cls, name, None) for parent in own for name in vars(parent)}
    return {name: value for name, value in found.items() if name == "__call__" or not name.startswith("_")}


def parameters(function):
    if inspect.isclass(function) and function.__init__ is object.__init__ and not issubclass(function, tuple):
        return []
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception has none of its own
        return []
    return [parameter for parameter in found if parameter.name not in ("self", "cls") and parameter.name[0] != "_"]


def _arguments(function):
    """Each argument's position if it has one, and whether it is required."""
    return {
        parameter.name: [
            None if parameter.kind is parameter.KEYWORD_ONLY else position,
            parameter.default is parameter.empty and "VAR" not in parameter.kind.name,
        ]
        for position, parameter in enumerate(parameters(function))
    }


def _attributes(name, cls):
    operators = re.compile(r"__(r?(add|sub|mul|matmul|truediv)|neg|getitem|iter|len|contains)__")
    found = {f"{name}.{key}": {} for key in dir(cls) if operators.fullmatch(key) and getattr(cls, key)}
    for key, value in members(cls).items():
        is_method = (inspect.isfunction(value) or inspect.ismethod(value)) and key not in getattr(
            cls, "__dataclass_fields__", ()
        )
        found[f"{name}.{key}"] = _arguments(value) if is_method else {}
    return found


def _keys(cls):
    return {f.name: [None, f.default is MISSING and f.default_factory is MISSING] for f in fields(cls)}


def record():
    """Everything that a released program, config, file or command can name, with the arguments that it takes."""
    from typer.main import get_command

    from dubio.core.records import KINDS
    from dubio.core.settings import Settings
    from dubio.experiments.cli import app

    found = {}
    for name, value in public_names().items():
        found[name] = _arguments(value) if callable(value) else {}
        found |= _attributes(name, value) if inspect.isclass(value) else {}
    for name, cls in result_classes().items():
        found |= _attributes(f"result {name}", cls)
    import_module("dubio.experiments.config")  # which registers the kinds of task
    for kind, cls in KINDS.items():
        found[f"kind {kind}"] = _keys(cls) if issubclass(cls, Settings) else {}
        found |= {f"arm of {kind}": _keys(cls.Arm)} if hasattr(cls, "Arm") else {}
    for name, command in get_command(app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        options = {flag: [None, p.required] for p in command.params for flag in p.opts + p.secondary_opts}
        options = {flag: value for flag, value in options.items() if flag.startswith("-")}
        found[f"command {name}"] = options | {p.name: [at, p.required] for at, p in enumerate(arguments)}
    return found


def breaks(released, current):
    """Each way in which something written against `released` could fail on `current`."""
    for name, before in released.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        now = current[name]
        for argument, (position, _) in before.items():
            if argument not in now:
                yield f"{name} no longer takes {argument}"
            elif position not in (None, now[argument][0]):
                yield f"{name} takes {argument} in another position"
        for argument, (_, required) in now.items():
            if required and not before.get(argument, [None, False])[1]:
                yield f"{name} now requires {argument}"


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in sorted(record().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
