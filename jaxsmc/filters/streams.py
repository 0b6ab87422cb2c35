"""Cheap random keys for the particles of one step.

A key per particle costs JAX's default generator more than all the rest of a particle filter.
Here each step's key, from the caller's generator, seeds a tree of counters, each passed through the
MurmurHash3 finaliser, which vectorises to a few instructions a draw. The keys are ordinary typed
keys, so models call `jax.random` as usual. Simulated data never uses them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

from jaxsmc.filters.circle import sum_taylor_series
from jaxsmc.filters.primitives import SHORT, once

GOLDEN = (5**0.5 - 1) / 2
"""Its multiples spread evenly over [0, 1), and fall in step with no period."""

_STRIDE = np.uint32(0x9E3779B9)  # 2^32 over the golden ratio, odd


def _mix(word: Array) -> Array:
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _entries(key: Array, index: Array) -> Array:
    """Entries of the key's own sequence: even ones are drawn from, odd ones are its children."""
    return _mix(key[0] + (index + 1) * _STRIDE)


def _indices(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _child(key: Array, index: Any) -> Array:
    return _entries(key, 2 * index.astype(jnp.uint32) + 1)[..., None]


def _bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    if bit_width == 64:
        high, low = _bits(key, 32, (2, *shape)).astype(jnp.uint64)
        return (high << 32) | low
    return _entries(key, 2 * _indices(shape)).astype(f"uint{bit_width}")


_STREAM = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: jax.random.bits(jax.random.key(seed), (1,), jnp.uint32),
    split=lambda key, shape: _child(key, _indices(shape)),
    random_bits=_bits,
    fold_in=_child,
    name="jaxsmc_stream",
    tag="smc",
)


def _heavy_tailed_child(key: Array, index: Any) -> Array:
    word = _child(key, index)
    return jnp.concatenate([word, jnp.broadcast_to(key[1], word.shape)], -1)


def _heavy_tailed_bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    bits, level = _bits(key, bit_width, shape), _mix(_entries(key, 2 * _indices(shape)))
    extreme = jnp.where(level & 1, jnp.zeros_like(bits), ~jnp.zeros_like(bits))
    return jnp.where(level < key[1], extreme, bits)


_HEAVY_TAILED_STREAM = define_prng_impl(
    key_shape=(2,),  # a word of `_STREAM`, and the probability of an extreme value times 2^32
    seed=lambda seed: jnp.stack([_mix(seed.astype(jnp.uint32)), jnp.uint32(0)]),
    split=lambda key, shape: _heavy_tailed_child(key, _indices(shape)),
    random_bits=_heavy_tailed_bits,
    fold_in=_heavy_tailed_child,
    name="jaxsmc_heavy_tailed_stream",
    tag="smch",
)


def make_heavy_tailed_key(seed: Array, is_enabled: Any) -> Array:
    """Return a cheap key. If `is_enabled`, one draw in eight has all its bits 0, or all 1."""
    words = jnp.stack([_mix(seed), jnp.where(is_enabled, jnp.uint32(2**29), jnp.uint32(0))])
    return jax.random.wrap_key_data(words, impl=_HEAVY_TAILED_STREAM)


def particle_keys(key: Array, count: int) -> Array:
    """`count` cheap keys, from a well-mixed key such as one that `split` or `fold_in` made."""
    words = jax.random.key_data(key)
    return jax.random.wrap_key_data(_child(words, _indices((count,))) ^ words[-1], impl=_STREAM)


def spare_key(key: Array) -> Array:
    """One more cheap key, unrelated to those."""
    return jax.random.wrap_key_data(_mix(jax.random.key_data(key)[-1:]), impl=_STREAM)


def two_keys(key: Array) -> tuple[Array, Array]:
    """`split`, without the array of pairs that the compiler would store for every particle."""
    return jax.random.fold_in(key, 0), jax.random.fold_in(key, 1)


def _polar(key: Array) -> tuple[Array, Array, Array]:
    """Box and Muller's radius, an angle in a half circle, and a sign for the other half."""
    if jax.random.key_impl(key) == _STREAM:  # the same words, with no array of pairs
        words = [_entries(jax.random.key_data(key), jnp.uint32(index)) for index in (0, 2)]
    else:
        words = list(jax.random.bits(key, (2,), jnp.uint32))
    level, turn = (((word >> 1).astype(jnp.int32) + 0.5) * 2.0**-31 for word in words)
    sign = 1.0 - 2 * (words[1] & 1).astype(jnp.int32)
    return jnp.sqrt(-2 * jnp.log(level)), math.pi * (turn - 0.5), sign


def normal(key: Array) -> Array:
    """One standard normal draw. With no range to reduce, a series beats XLA's sine and erf."""
    radius, angle, _ = _polar(key)
    return once(radius * sum_taylor_series(angle, 1))


def normals(key: Array, size: int) -> Array:
    if size > SHORT or not size:
        return jax.vmap(normal)(jax.random.split(key, size))
    draws, key = [], once(key)
    for index in range(0, size, 2):
        radius, angle, sign = _polar(jax.random.fold_in(key, index))
        radius, angle = once((radius * sign, angle))
        draws += [radius * sum_taylor_series(angle, 1), radius * sum_taylor_series(angle, 0)]
    return jnp.stack(once(draws[:size]))
