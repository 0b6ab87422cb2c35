"""Finds members that the library would ignore or misread, because of their name or their kind."""

import difflib
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from jaxsmc.errors import ModelError
from jaxsmc.filters.members import HOST_MODEL_MEMBERS, TRACED_MODEL_MEMBERS
from jaxsmc.filters.tracing import find_user_code
from jaxsmc.model import Model

_SIGNATURES = {
    **TRACED_MODEL_MEMBERS,
    **HOST_MODEL_MEMBERS,
    "initial": "key",
    "emit": "key state x",
}
FLAGS = tuple(name for name, signature in _SIGNATURES.items() if signature is None)
_MIN_SIMILARITY = 0.8
_MAX_LENGTH_DIFFERENCE = 3


def list_user_attributes(cls: type) -> dict[str, Any]:
    """Return the attributes that `cls` gets from classes that are not the library's."""
    bases = [base for base in reversed(cls.__mro__) if find_user_code(base)]
    return {
        name: value
        for base in bases
        for name, value in vars(base).items()
        if not name.startswith("__") and name != "_abc_impl" and value is not None
    }


def list_library_attributes(cls: type) -> set[str]:
    return {name for base in cls.__mro__ if not find_user_code(base) for name in vars(base)}


def _list_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_referenced_names(constant)


def _get_function(value: Any) -> FunctionType | None:
    """Return the function behind a method, a property or a decorator."""
    for attribute in ("method", "fget", "func", "__func__"):
        value = getattr(value, attribute, value)
    value = inspect.unwrap(value)
    return value if isinstance(value, FunctionType) else None


def _has_signature(value: Any, signature: str | None) -> bool:
    if signature is None:
        return isinstance(value, bool)
    function = None if isinstance(value, property) else _get_function(value)
    if function is None:
        return False
    num_required = function.__code__.co_argcount - len(function.__defaults__ or ())
    return num_required == 1 + len(signature.split())


def _is_similar(name: str, member: str) -> bool:
    name, member = (each.lower().removeprefix("is_").replace("_", "") for each in (name, member))
    return (
        abs(len(name) - len(member)) <= _MAX_LENGTH_DIFFERENCE
        and difflib.SequenceMatcher(None, name, member).ratio() >= _MIN_SIMILARITY
    )


def check_member_names(cls: type[Model]) -> None:
    """Reject an unused attribute that has the signature of a member, and nearly its name."""
    attributes = list_user_attributes(cls)
    functions = filter(None, map(_get_function, attributes.values()))
    referenced = {name for each in functions for name in _list_referenced_names(each.__code__)}
    library_names = list_library_attributes(cls)
    for name in sorted(attributes.keys() - _SIGNATURES.keys() - referenced - library_names):
        for member, signature in _SIGNATURES.items():
            is_candidate = not name.startswith(("_", "num_", "n_")) and member not in attributes
            if (
                is_candidate
                and _has_signature(attributes[name], signature)
                and _is_similar(name, member)
            ):
                raise ModelError(
                    f"{cls.__name__}.{name} is never used; did you mean {member}? If it is a "
                    f"helper, rename it to _{name}"
                )


def check_flags(model: Model) -> None:
    """A method is a true value, whatever it returns."""
    for flag in FLAGS:
        if callable(method := getattr(model, flag)) and not method():
            raise ModelError(
                f"{type(model).__name__}.{flag} is a method, which counts as True; write "
                f"{flag} = False, or make it a property"
            )
