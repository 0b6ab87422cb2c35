"""Detects that user code computes something else than in an earlier call, and clears the caches.

JAX and jaxsmc find their traces by the classes and static fields of the arguments. Those stay equal
when a global, a closure, a class attribute or a NumPy array that a method reads is edited. So each
entry point compares the fingerprint of the user's code with that of the last call. Built-in models
and sources are not traced.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax

from jaxsmc.caches import clear_caches, limit_memory_maps
from jaxsmc.filters import members
from jaxsmc.filters.contract import one_step
from jaxsmc.filters.fingerprint import Fingerprint, compute_fingerprint
from jaxsmc.filters.tracing import (
    by_shapes,
    find_user_code,
    get_signature,
    join_arrays,
    split_arrays,
)
from jaxsmc.model import Model
from jaxsmc.source import Source

_MAX_RECORDS = 512


class _Call(NamedTuple):
    """A function with the structure and shapes of its arguments."""

    function: Callable[..., Any]
    static: Hashable
    shapes: tuple
    is_x64: bool

    def compute_fingerprint(self) -> Fingerprint:
        arrays = [jax.ShapeDtypeStruct(*shape) for shape in self.shapes]
        try:
            return compute_fingerprint(self.function, *join_arrays(arrays, self.static))
        except Exception as error:  # the checks that follow report it, with a remedy
            return Fingerprint(type(error).__name__, False)


# These outlive `clear_caches`, since work that is already planned compiles again with no new check.
_digests: dict[_Call, str] = {}
_latest_calls: dict[Hashable, _Call] = {}  # by user class or function, and precision


def track_function(function: Callable[..., Any], *arguments: Any) -> str:
    """Return the fingerprint of `function(*arguments)`, and clear the caches if it has changed.

    `function` is defined at module level, and the user's code is in `arguments`. If they hold none,
    the result is empty. The values of their arrays do not enter it.
    """
    limit_memory_maps()
    arrays, static = split_arrays(arguments)
    if not (owners := find_user_code(static)):
        return ""
    call = _Call(function, static, *get_signature(arrays))
    owner_keys = [(owner, call.is_x64) for owner in owners]
    digest, is_edited = call.compute_fingerprint()
    if call in _digests:
        is_edited |= _digests[call] != digest
    else:  # it can still share traces with other calls of the same classes
        for earlier in set(map(_latest_calls.get, owner_keys)) - {None}:
            is_edited |= _update_digest(earlier)
    if is_full := len(_digests) >= _MAX_RECORDS:
        _digests.clear()
        _latest_calls.clear()
    if is_edited or is_full:
        clear_caches()
        digest, _ = call.compute_fingerprint()  # with no outdated copy of a NumPy array
    _digests[call] = digest
    _latest_calls.update(dict.fromkeys(owner_keys, call))
    return digest


def _update_digest(call: Any) -> bool:
    """Record the current digest of an earlier call, and return whether it has changed."""
    previous = _digests.get(call)
    _digests[call], is_stale = call.compute_fingerprint()
    return is_stale or _digests[call] != previous


@by_shapes
def _get_input_shape(source: Source) -> Any:
    return eqx.filter_eval_shape(lambda source: source.draw(jax.random.key(0)), source)


def track_model(model: Model, source: Source | None = None, x: Any = None, y: Any = None) -> str:
    """Return the fingerprint of the user code in `model` and `source`, as `track_function` does.

    `x` and `y` are the shapes of one input and one output. By default they are those that `source`
    and `model` draw.
    """
    source_digest = track_function(members.call_source_members, source)
    if not find_user_code(split_arrays(model)[1]):
        return source_digest
    if x is None and isinstance(source, Source):
        x = _get_input_shape(source)
    return source_digest + track_function(members.call_model_members, model, x, y)


def track_method(method: Any, model: Model) -> str:
    """Return the fingerprint of the `rule` and the `priority` of `method`, if it has either."""
    resampling = getattr(method, "resampling", None)
    if not find_user_code(split_arrays(resampling)[1]):
        return ""
    return track_function(members.call_resampling_members, resampling, model)


def track_filter(model: Model, source: Source | None, x: Any, y: Any, statistic: Any) -> None:
    """Track the user code of a filter over the sequences `x` and `y`."""
    track_model(model, source, *one_step((x, y)))
    if statistic is not None:
        track_function(members.call_statistic, statistic, model)
