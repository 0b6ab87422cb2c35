"""The fingerprint of a function: a hash of its jaxpr, with the constants at every nesting level.

It is equal in every process that has the same versions. Source positions, comments and the names of
variables and functions do not enter it.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxsmc.filters.array_copies import has_outdated_copy
from jaxsmc.filters.tracing import join_arrays, split_arrays

_ADDRESS_OR_POSITION = re.compile(r"0x[0-9a-f]+| at \S+:\d+")
_LIBRARY_DIRECTORIES = tuple(f"{path}/" for path in (*jax.__path__, Path(__file__).parents[1]))
_IGNORED_PARAMETERS = {"name", "callback"}

_trace_context = jax.make_user_context()
"""Part of the key of JAX's trace caches, so a new value bypasses them."""


class Fingerprint(NamedTuple):
    digest: str
    has_stale_trace: bool
    """Whether JAX holds a nested function's trace, or an array's copy, from before an edit."""


def compute_fingerprint(function: Callable[..., Any], *arguments: Any) -> Fingerprint:
    """Return the fingerprint of `function(*arguments)`, whose arguments and result are pytrees.

    The arrays in `arguments` are traced, so only their shapes and dtypes matter. They may be
    `jax.ShapeDtypeStruct`.
    """
    is_stale = has_outdated_copy(arguments)
    digest, has_nested_user_function = _hash_trace(function, arguments)
    if not has_nested_user_function:
        return Fingerprint(digest, is_stale)
    with _trace_context(object()):  # several times slower, since all of jax.numpy is traced again
        current_digest, _ = _hash_trace(function, arguments)
    return Fingerprint(current_digest, is_stale or current_digest != digest)


def _hash_trace(function: Callable[..., Any], arguments: tuple) -> tuple[str, bool]:
    arrays, static = split_arrays(arguments)
    result_structure = []

    def call(arrays: list[Any]) -> list[Any]:
        result_arrays, result_static = split_arrays(function(*join_arrays(arrays, static)))
        result_structure.append(result_static)
        return result_arrays

    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    with jax.default_matmul_precision("highest"):  # as in the filters, whose inner traces it shares
        jaxpr = jax.make_jaxpr(call)(shapes)
    hasher = _JaxprHasher()
    return _hash_text(hasher.format_value([jaxpr, result_structure])), hasher.has_user_function


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class _JaxprHasher:
    def __init__(self) -> None:
        self.has_user_function = False
        self._digests: dict[int, str] = {}  # by id: the outermost jaxpr keeps each one alive

    def format_value(self, value: Any) -> str:
        """Return text that identifies a constant, or a parameter of an equation."""
        if value is None or isinstance(value, str | int | float | complex | np.dtype):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.format_value, value))})"
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if id(value) not in self._digests:
                self._digests[id(value)] = _hash_text("\n".join(self._format_jaxpr(value)))
            return self._digests[id(value)]
        if isinstance(value, jax.core.Tracer):  # of an enclosing transformation
            return f"tracer {id(value)}"
        if hasattr(value, "__array__") and not isinstance(value, type):
            return _hash_array(value)
        if isinstance(value, Mapping):
            return self.format_value(sorted(map(self.format_value, value.items())))
        if isinstance(value, set | frozenset):
            return self.format_value(sorted(map(self.format_value, value)))
        if callable(value) or hasattr(value, "call_wrapped"):  # such as a custom derivative
            return "function"
        return _ADDRESS_OR_POSITION.sub("", repr(value))

    def _format_jaxpr(self, closed: Any) -> Iterator[str]:
        jaxpr = getattr(closed, "jaxpr", closed)
        if filename := jaxpr.debug_info.func_filename:
            self.has_user_function |= not filename.startswith(_LIBRARY_DIRECTORIES)
        variable_indices: dict[Any, int] = {}

        def format_atom(atom: Any) -> str:
            if isinstance(atom, Literal):
                return f"{_hash_array(atom.val)}:{atom.aval}"
            return str(variable_indices.setdefault(atom, len(variable_indices)))

        yield self.format_value(getattr(closed, "consts", ()))
        yield from (f"{format_atom(v)}:{v.aval}" for v in (*jaxpr.constvars, *jaxpr.invars))
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            yield from map(format_atom, (*equation.invars, *equation.outvars))
            for name in sorted(equation.params.keys() - _IGNORED_PARAMETERS):
                yield f"{name}={self.format_value(equation.params[name])}"
            if equation.primitive.name == "pure_callback":
                yield _probe_callback(equation)
        yield from map(format_atom, jaxpr.outvars)


def _hash_array(value: Any) -> str:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype.str}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _probe_callback(equation: JaxprEqn) -> str:
    """Hash the results of a host function, which has no jaxpr, for fixed arguments."""

    def evaluate() -> str:
        generator = np.random.default_rng(0)
        avals: list[Any] = [atom.aval for atom in equation.invars]
        values = [np.asarray(generator.uniform(0.1, 0.9, a.shape), a.dtype) for a in avals]
        try:
            with jax.core.eval_context():
                return " ".join(map(_hash_array, equation.params["callback"](*values)))
        except Exception as error:  # the arguments are outside its domain
            return type(error).__name__

    return digest if (digest := evaluate()) == evaluate() else "nondeterministic"
