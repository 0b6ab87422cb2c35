"""What a model's functions read, found by tracing them once for each set of shapes."""

import functools
import hashlib
import sys
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxsmc.caches import BoundedCache
from jaxsmc.model import Model, draw_initial, optional

_MAX_SHAPE_ENTRIES = 256
_MAX_VALUE_ENTRIES = 4096
LIBRARY_PACKAGES = {"jaxsmc", "equinox", "jax", "jaxlib", "numpy"}
_HEAP_TYPE_FLAG = 1 << 9
_user_code = BoundedCache[frozenset[Hashable]](1024)


class Reads(NamedTuple):
    """What the next state depends on. An argument that is only touched counts as read."""

    key: bool
    x: bool
    y: bool
    parameters: tuple[bool, ...]  # for each of the model's arrays
    initial_key: bool


def split_arrays(tree: Any) -> tuple[list[Any], Hashable]:
    """The arrays of a pytree, and all the rest."""
    leaves, structure = jax.tree.flatten(tree)
    others = tuple([... if _is_array(leaf) else leaf for leaf in leaves])
    arrays = [leaf for leaf, other in zip(leaves, others, strict=True) if other is ...]
    return arrays, (structure, others)


def join_arrays(arrays: list[Any], static: Any) -> Any:
    structure, others = static
    remaining = iter(arrays)
    return structure.unflatten(next(remaining) if leaf is ... else leaf for leaf in others)


def _is_array(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def get_signature(arrays: list[Any]) -> tuple[tuple, bool]:
    """Return what a trace depends on: the shape and dtype of each array, and whether x64 is on."""
    shapes = tuple([(a.shape, jax.dtypes.canonicalize_dtype(a.dtype, True)) for a in arrays])
    return shapes, jax.config.jax_enable_x64


def find_user_code(static: Any) -> frozenset[Hashable]:
    """Return the classes and functions that are not jaxsmc's, in the result of `split_arrays`."""
    return _user_code.get_or_compute(static, lambda: frozenset(_list_user_code(static)))


def _list_user_code(value: Any) -> Iterator[Any]:
    if isinstance(value, jax.tree_util.PyTreeDef):
        if node := value.node_data():
            yield from _list_user_code([*node, *value.children()])
    elif isinstance(value, tuple | list):
        for element in value:
            yield from _list_user_code(element)
    elif callable(value):
        # A closure or a partial can hold the user's functions, wherever it was defined.
        is_definition = isinstance(value, type | FunctionType)
        if not (is_definition and is_library_definition(value)) or getattr(
            value, "__closure__", None
        ):
            yield value if isinstance(value, Hashable) else type(value)
    elif not is_library_definition(type(value)):
        yield type(value)


def is_library_definition(definition: Any) -> bool:
    """Return whether jaxsmc or a library that it uses defines this class or function.

    `__module__` alone is not enough: `exec` and `type(...)` give a user's class any value.
    """
    if isinstance(definition, type) and not definition.__flags__ & _HEAP_TYPE_FLAG:
        return True  # written in C, such as `int`
    module_name = str(definition.__module__)
    if module_name.partition(".")[0] not in LIBRARY_PACKAGES:
        return False
    exported: Any = sys.modules.get(module_name)
    for name in definition.__qualname__.split("."):
        exported = getattr(exported, name, None)
    return exported is definition


def by_shapes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Call `function` once for each set of shapes, which it receives in place of arrays."""
    cache = BoundedCache[Any](_MAX_SHAPE_ENTRIES)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        arrays, static = split_arrays(arguments)
        shapes, is_x64 = get_signature(arrays)

        def compute() -> Any:
            return function(*join_arrays([jax.ShapeDtypeStruct(*s) for s in shapes], static))

        return cache.get_or_compute((static, shapes, is_x64), compute)

    return call


def by_values[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache a host function of pytrees, since the points of a grid share many arguments.

    Arguments with user code are not cached, because a fingerprint covers only traced functions.
    """
    cache = BoundedCache[Any](_MAX_VALUE_ENTRIES)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        arrays, static = split_arrays((arguments, options))
        if find_user_code(static):
            return function(*arguments, **options)
        key = static, hash_arrays(arrays), jax.config.jax_enable_x64
        return cache.get_or_compute(key, lambda: function(*arguments, **options))

    return cast(Function, call)


def hash_arrays(arrays: list[Any]) -> tuple:
    """Return a cache key for the shapes, dtypes and values of concrete arrays."""
    hosted = map(np.asarray, arrays)
    return tuple([(a.shape, a.dtype, hashlib.sha256(a.tobytes()).digest()) for a in hosted])


def touched(function: Callable[..., Any], *arguments: Any) -> Any:
    """For each array among the arguments, whether the function touches it."""
    program = jax.make_jaxpr(function)(*arguments).jaxpr
    used = [*program.outvars, *(var for equation in program.eqns for var in equation.invars)]
    identities = set(map(id, used))
    flags = [id(var) in identities for var in program.invars]
    return jax.tree.unflatten(jax.tree.structure(arguments), flags)


@by_shapes
def reads(model: Model, x: Any, y: Any) -> Reads:
    arrays, static = split_arrays(model)
    key = jax.eval_shape(jax.random.key, 0)

    def begin(arrays: list[Any], key: Any) -> Any:
        model = join_arrays(arrays, static)
        listed = optional(model, "initial_branches")
        return draw_initial(model, key), listed and listed()

    def advance(arrays: list[Any], key: Any, state: Any, x: Any, y: Any) -> Any:
        model = join_arrays(arrays, static)
        listed = optional(model, "branches")
        moved = jax.tree.map(jnp.asarray, model.transition(key, state, x))
        return model.observe(moved, x, y), listed and listed(state, x)

    state, _ = jax.eval_shape(begin, arrays, key)
    at_first, initial_key = touched(begin, arrays, key)
    later, step_key, _, *others = touched(advance, arrays, key, state, x, y)
    reads_x, reads_y = (any(jax.tree.leaves(flags)) for flags in others)
    parameters = tuple(a or b for a, b in zip(at_first, later, strict=True))
    return Reads(step_key, reads_x, reads_y, parameters, initial_key)
