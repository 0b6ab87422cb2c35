"""Conversions of the PRNG key that the caller passes."""

import functools
from typing import Any

import jax
import numpy as np

_THREEFRY = "threefry2x32"
_BATCH_DEPENDENT_IMPLS = ("rbg", "unsafe_rbg")


def as_typed_key(key: Any) -> jax.Array | None:
    """Return `key` as a typed scalar key, or None if it is not exactly one key."""
    if not isinstance(key, jax.Array | np.ndarray):
        return None
    if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return jax.numpy.asarray(key) if key.shape == () else None
    if key.dtype != np.uint32 or key.ndim != 1:
        return None
    words = jax.numpy.asarray(key)
    try:
        return jax.random.wrap_key_data(words)
    except TypeError:  # not the shape of `jax_default_prng_impl`
        return jax.random.wrap_key_data(words, impl=_THREEFRY) if key.shape == (2,) else None


def normalize_key(key: Any) -> Any:
    """Return a typed key that is committed to no device, which would move all work there.

    Tracers and invalid values are returned unchanged, for the caller to reject.
    """
    if isinstance(key, jax.core.Tracer) or (typed := as_typed_key(key)) is None:
        return key
    if isinstance(typed, jax.core.Tracer) or not typed.committed:
        return typed
    words: Any = np.asarray(jax.random.key_data(typed))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(typed))


def as_batchable_key(key: jax.Array) -> jax.Array:
    """Return a key whose draws do not depend on the batch.

    Under `jax.vmap`, an rbg generator draws the whole batch from the first key, so a threefry key
    is derived from it.
    """
    if jax.random.key_impl(key) not in _BATCH_DEPENDENT_IMPLS:
        return key
    words: Any = np.asarray(jax.random.key_data(key))
    return functools.reduce(jax.random.fold_in, words, jax.random.key(0, impl=_THREEFRY))
