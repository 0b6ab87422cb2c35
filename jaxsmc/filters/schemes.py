"""Four ways to draw N ancestors, each of which gives particle i N alpha_i copies on average.

Each lays N teeth over the cumulative priorities, and counts the teeth before the end of each
particle's share. Priorities are whole numbers. Integer sums are exact in any order, so the
running sum is monotone, a dead particle is never drawn, and every device agrees.

A conditional filter keeps one particle alive. One tooth then falls uniformly inside its share, and
the others are drawn given that one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.devices import on_cpu
from jaxsmc.filters.prefix_sums import LARGEST_TERM, count_at_most, running_sum
from jaxsmc.filters.primitives import once, take
from jaxsmc.filters.streams import two_keys

_LONGEST_GAP = 17  # of an exponential draw in float32
_ROUNDING = 1 + 2.0**-21  # so that equal weights give one copy each


class Kept(NamedTuple):
    """The particle that follows the simulated path. If `alive`, it is sure of a copy."""

    slot: Array
    alive: Array


Drawn = tuple[Array, Any]  # the ancestors in rising order, and the kept particle's new slot


def as_shares(priorities: Array, total: Array) -> Array:
    """Priorities of at most 1, as the largest whole numbers that `running_sum` adds exactly."""
    return jnp.round(priorities * jnp.minimum(LARGEST_TERM, 2**30 / total))


def systematic(key: Array, shares: Array, kept: Kept | None) -> Drawn:
    """Evenly spaced teeth."""
    return comb(jax.random.uniform(key), shares, kept)


def comb(offset: Array, shares: Array, kept: Kept | None) -> Drawn:
    edges, is_last = _edges(shares)
    slot = None
    if kept is not None:
        slot, own = _kept_tooth(offset, edges, kept)
        offset = once(jnp.where(kept.alive, own, offset))
    ends = jnp.maximum(jnp.ceil(edges - offset).astype(jnp.int32), 0)
    return _fill(jnp.where(is_last, shares.size, ends), kept, slot)


def stratified(key: Array, shares: Array, kept: Kept | None) -> Drawn:
    """One tooth, drawn uniformly, in each of N equal strata."""
    edges, is_last = _edges(shares)
    strata = edges.astype(jnp.int32)
    teeth_key, kept_key = two_keys(key)
    offsets = jax.vmap(lambda j: jax.random.uniform(jax.random.fold_in(teeth_key, j)))(strata)
    slot = None
    if kept is not None:
        slot, own = _kept_tooth(jax.random.uniform(kept_key), edges, kept)
        offsets = jnp.where(kept.alive & (strata == slot), own, offsets)
    return _fill(jnp.where(is_last, shares.size, strata + (offsets < edges - strata)), kept, slot)


def multinomial(key: Array, shares: Array, kept: Kept | None) -> Drawn:
    """Independent teeth."""
    return _with_independent(key, jnp.zeros(shares.size, jnp.int32), shares, kept, 0.0)


def residual(key: Array, shares: Array, kept: Kept | None) -> Drawn:
    """The whole part of N alpha_i for certain, and independent teeth over the fractions."""
    expected = shares * (shares.size / shares.astype(jnp.int32).sum().astype(shares.dtype))
    whole = once(jnp.floor(expected * _ROUNDING))
    fractions = jnp.maximum(expected - whole, 0)
    certainty = kept and whole[kept.slot] / jnp.maximum(expected[kept.slot], 1)
    rest = as_shares(fractions, jnp.maximum(fractions.sum(), 1))
    return _with_independent(key, running_sum(whole), rest, kept, certainty)


SCHEMES = {scheme.__name__: scheme for scheme in (systematic, stratified, residual, multinomial)}


def _edges(shares: Array) -> tuple[Array, Array]:
    """Where each share ends on a scale of 0 to N, and whether no later one has any length."""
    cumulative = running_sum(shares)
    if on_cpu():
        total = cumulative[-1]
        return cumulative * (shares.size / total.astype(shares.dtype)), cumulative == total
    # A GPU would launch a kernel for the last element and its reciprocal.
    total = shares.astype(jnp.int32).sum(dtype=jnp.int32)
    return cumulative.astype(shares.dtype) * shares.size / total, cumulative == total


def _kept_tooth(uniform: Array, edges: Array, kept: Kept) -> tuple[Array, Array]:
    """The stratum of a tooth that is uniform in the kept share, and its offset there."""
    start = jnp.where(kept.slot > 0, edges[kept.slot - 1], 0)
    tooth = start + uniform * (edges[kept.slot] - start)
    return once((jnp.clip(tooth.astype(jnp.int32), 0, edges.size - 1), tooth - jnp.floor(tooth)))


def _fill(ends: Array, kept: Kept | None, slot: Any) -> Drawn:
    """Particle i fills the slots before ends[i], so an ancestor is the number of ends passed."""
    ancestors = count_at_most(ends)
    if kept is None:
        return ancestors, None
    return jnp.where(kept.alive & (jnp.arange(ends.size) == slot), kept.slot, ancestors), slot


def _with_independent(
    key: Array, certain: Array, shares: Array, kept: Kept | None, certainty: Any
) -> Drawn:
    """Complete the cumulative `certain` copies. The kept one is among them with `certainty`."""
    size, (key, kept_key) = shares.size, two_keys(key)
    if kept is not None:
        chance, place = jax.random.uniform(kept_key, (2,))
        certain += (kept.alive & (chance >= certainty)) & (jnp.arange(size) >= kept.slot)
    count = jnp.maximum(size - certain[-1], 0)
    ends = once(jnp.minimum(certain + _teeth_before(key, shares, count), size))
    slot = kept and _kept_tooth(place, ends.astype(shares.dtype), kept)[0]
    return _fill(ends, kept, slot)


def _teeth_before(key: Array, shares: Array, count: Array) -> Array:
    """How many of `count` independent teeth fall before the end of each share."""
    size, (key, last_key) = shares.size, two_keys(key)
    edges, is_last = _edges(shares)
    # Exponential gaps give the teeth in order.
    scale = min(LARGEST_TERM / _LONGEST_GAP, 2**30 / (size + _LONGEST_GAP))
    gaps = -jnp.log(1 - jax.random.uniform(key, (size,), jnp.float32))
    sums = running_sum(jnp.round(gaps * scale).astype(shares.dtype))
    length = sums[count - 1] + jax.random.exponential(last_key) * scale + 1
    teeth = once(jnp.where(jnp.arange(size) < count, sums * (size / length), size))
    # Start from the teeth in earlier strata. One stratum in 10^13 holds more than 15.
    earlier = count_at_most(teeth.astype(jnp.int32) + 1)
    found = take(earlier, jnp.clip(edges.astype(jnp.int32), 0, size - 1))
    for stride in (8, 4, 2, 1):
        tooth = take(teeth, jnp.minimum(found + stride, size) - 1)
        found += jnp.where((tooth < edges) & (found + stride <= count), stride, 0)
    return jnp.where(is_last, count, found)
