"""`jax.jit` for functions whose argument shapes vary without bound, such as a sequence's length."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax

from jaxsmc.caches import BoundedCache
from jaxsmc.filters.tracing import get_signature, join_arrays, split_arrays

MAX_PROGRAMS = 32
"""Of one function. A filter's program holds about 3 MB and 50 memory maps."""


def jit_bounded[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile `function`, and keep only the `MAX_PROGRAMS` most recently used programs.

    As with `equinox.filter_jit`, the leaves of the arguments that are not arrays are static.
    The result must be a pytree of arrays. `options` are those of `jax.jit`.
    """
    programs = BoundedCache[Callable[..., Any]](MAX_PROGRAMS)

    def make_program(static: Any) -> Callable[..., Any]:
        def run(arrays: list[Any]) -> Any:
            arguments, keywords = join_arrays(arrays, static)
            return function(*arguments, **keywords)

        run.__name__ = run.__qualname__ = function.__name__
        return jax.jit(run, **options)  # JAX frees its traces and executables along with `run`

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        arrays, static = split_arrays((arguments, keywords))
        key = static, get_signature(arrays)
        return programs.get_or_compute(key, lambda: make_program(static))(arrays)

    return cast(Function, call)
