"""Every public name says what it is, and lists every argument."""

import inspect
from dataclasses import dataclass

import pytest

from dubio import inference
from dubio.core.docstrings import arguments_in
from tests.interface import members, parameters, public_names


def gaps(value):
    """What the docstring of a function or class leaves out, or lists though it does not exist."""
    text = value.__doc__ or ""
    if not text or text.startswith(f"{value.__name__}("):  # a dataclass makes one up from its signature
        return ["a docstring"]
    if inspect.ismodule(value):
        return []
    listed, taken = arguments_in(text), {parameter.name for parameter in parameters(value)}
    if inspect.isabstract(value):  # it may describe the fields of its subclasses
        return sorted(taken - listed.keys())
    return sorted(taken ^ listed.keys())


def method_gaps(method):
    """A short method may name its arguments in its sentences, between backticks."""
    text = inspect.getdoc(method) or ""
    names = [parameter.name for parameter in parameters(method)]
    unnamed = [name for name in names if name not in arguments_in(text) and f"`{name}" not in text]
    return unnamed if text else ["a docstring"]


@pytest.mark.parametrize("name", public_names())
def test_a_public_name_is_documented_with_every_argument(name):
    value = public_names()[name]
    found = {name: gaps(value)}
    if inspect.isclass(value):
        settings = getattr(value, "__dataclass_fields__", ())
        methods = {key: member for key, member in members(value).items() if key not in settings}
        found |= {key: method_gaps(m) for key, m in methods.items() if inspect.isfunction(m) or inspect.ismethod(m)}
    assert {key: missing for key, missing in found.items() if missing} == {}


def test_the_check_sees_a_dataclass_with_no_docstring_or_with_an_argument_left_out():
    @dataclass
    class Bare:
        rate: float

    @dataclass(frozen=True, kw_only=True)
    class Partial(inference.Sampler):
        """A sampler.

        Args:
            rate: Listed.
        """

        rate: float = 1.0
        depth: int = 2

    assert gaps(Bare) == ["a docstring"]
    assert gaps(Partial) == ["depth"]
