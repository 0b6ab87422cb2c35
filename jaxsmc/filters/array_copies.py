"""Finds NumPy arrays of which JAX holds an outdated copy.

JAX converts an array to its default precision once, and reuses the copy for as long as any trace
holds it, even after the array is modified or x64 is toggled. No jaxpr shows that.
"""

import gc
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxsmc.filters.tracing import LIBRARY_PACKAGES, is_library_definition

_MAX_VISITED_OBJECTS = 2000
_WRAPPER_TYPES = CellType | MethodType | partial | property | staticmethod | classmethod


def has_outdated_copy(root: Any) -> bool:
    """Return whether JAX would trace other values than an array that `root` refers to now has."""
    return any(map(_is_outdated, _find_arrays(root)))


def _is_outdated(array: np.ndarray) -> bool:
    if array.dtype.kind not in "iufc" or not weakref.getweakrefcount(array):
        return False  # JAX finds its copy through a weak reference
    with jax.core.eval_context():
        traced, current = (np.asarray(jax.numpy.asarray(each)) for each in (array, array.copy()))
    return traced.dtype != current.dtype or traced.tobytes() != current.tobytes()


def _find_arrays(root: Any) -> Iterator[np.ndarray]:
    """Search breadth first through attributes, containers, closures and the globals in use."""
    queue, visited = deque([root]), {id(root): root}
    while queue:
        if type(value := queue.popleft()) is np.ndarray:
            yield value
        elif len(visited) < _MAX_VISITED_OBJECTS:
            for referent in _list_referents(value)[:_MAX_VISITED_OBJECTS]:
                if id(referent) not in visited and not isinstance(referent, str | int | float):
                    queue.append(visited.setdefault(id(referent), referent))


def _list_referents(value: Any) -> list[Any]:
    if isinstance(value, type):
        if is_library_definition(value):
            return []
        own = (v for name, v in vars(value).items() if name == "__call__" or name[:2] != "__")
        return [*own, *value.__bases__]
    if isinstance(value, FunctionType):
        captured = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        return (
            captured
            if _is_library_namespace(value.__globals__)
            else captured + _list_globals(value)
        )
    if isinstance(value, tuple | list | dict | _WRAPPER_TYPES):
        return gc.get_referents(value)
    if isinstance(value, ModuleType | jax.Array):
        return []
    return [type(value), getattr(value, "__dict__", None)]  # a jitted function has `__wrapped__`


def _list_globals(function: FunctionType) -> list[Any]:
    """Return the globals that `function` names, and the attributes that it names of modules."""
    names = set(_list_names(function.__code__))
    values = [function.__globals__[name] for name in names & function.__globals__.keys()]
    modules = [vars(value) for value in values if isinstance(value, ModuleType)]
    return values + [
        module[name]
        for module in modules
        if not _is_library_namespace(module)
        for name in names & module.keys()
    ]


def _is_library_namespace(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] in LIBRARY_PACKAGES


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)
