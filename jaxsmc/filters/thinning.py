"""Resampling for particles whose moves are finite choices, after Fearnhead and Clifford.

Copies of such a particle have the same children, and so add nothing. Instead all N M children are
weighed, and up to N different ones go on: child i with the chance p_i = min(w_i / t, 1), and then
with the weight w_i / p_i. The likelihood stays unbiased for any threshold t.

Each child has a whole number of shares, and a comb with a tooth every `unit` shares picks them. In
a conditional filter one tooth falls uniformly inside the true child's shares.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxsmc.filters.kernel import DRAWN, Observation
from jaxsmc.filters.moves import Move, Particle
from jaxsmc.filters.prefix_sums import LARGEST_TERM, running_sum
from jaxsmc.filters.primitives import once, rows_of, take
from jaxsmc.filters.propagation import Cloud, Direct, Offspring, Parents
from jaxsmc.filters.resampling import Resampled, Resampling
from jaxsmc.filters.schemes import Kept
from jaxsmc.filters.streams import two_keys
from jaxsmc.filters.weights import Weights, gained

_ROUNDS = 2  # of lowering the threshold; stopping early only leaves slots empty
_SLACK = 1e-3  # of the slots, so that rounding cannot push a child past the last tooth


class Skipped(Resampling):
    """Leaves the particles as they are, for `Thinned` to choose among their children."""

    def __init__(self) -> None:
        super().__init__(threshold=0)

    @property
    def equalises(self) -> bool:
        return False

    def __call__(
        self, key: Array, weights: Weights, kept: Kept | None = None, **_: Any
    ) -> Resampled:
        slots = jnp.arange(weights.size, dtype=jnp.int32)
        return Resampled(slots, weights.log, None, jnp.array(False))


class Thinned(Direct):
    """For a move that draws nothing but its choice, and has no two choices of the same input."""

    def __call__(self, move: Move, parents: Parents, observation: Observation) -> Offspring:
        size, (key, comb_key) = parents.size, two_keys(parents.shared_key())
        unaided = observation._replace(truth=None)

        def scores(particle: Particle) -> Array:
            choices = move.choices(key, particle, unaided)
            return jax.vmap(choices.score)(jnp.arange(choices.size))

        def child(particle: Particle, index: Array) -> tuple[Particle, Array]:
            moved = move.choices(key, particle, unaided).child(index)
            return move._follow(particle, moved, unaided), moved.log_weight

        # By choice and then by parent. In the other order, the comb would give all copies of the
        # first particle the same child.
        log_weights = gained(parents.log_weights, jax.vmap(scores, out_axes=1)(parents.particles))
        kept = None
        if (truth := observation.truth) is not None:
            true = move.choices(key, rows_of(parents.particles, parents.kept), observation).true
            kept = Kept(true * size + parents.kept, truth.keep)
        drawn = thin(comb_key, jax.lax.stop_gradient(log_weights), kept)
        chosen, log_factors, slot = jax.tree.map(lambda a: checkpoint_name(a, DRAWN), drawn)
        indices, ancestors = divmod(chosen, size)
        old, log_old = jax.tree.map(lambda leaf: take(leaf, ancestors), parents[:2])
        particles, gains = jax.vmap(child)(old, indices)
        cloud = Cloud(particles, gained(log_old + log_factors, gains))
        return Offspring(cloud, parents.kept if slot is None else slot, parents=ancestors)


def _unit(size: int) -> int:
    """The shares of a sure child: the largest power of two that `running_sum` adds exactly."""
    return 1 << min(LARGEST_TERM, 2**30 // size).bit_length() - 1


def can_thin(size: int, choices: int) -> bool:
    """Every child has a share at least, and those must leave most of the slots free."""
    return 1 < choices <= _unit(size) // 4


def thin(key: Array, log_weights: Array, kept: Kept | None) -> tuple[Array, Array, Any]:
    """From weights [choice, parent]: each slot's flat index and -log p, and the kept child's slot.

    An empty slot has -inf in place of -log p.
    """
    (choices, size), log_weights = log_weights.shape, once(log_weights)
    unit, peak = _unit(size), log_weights.max()
    room = size * (1 - choices / unit) * (1 - _SLACK)
    weights = once(jnp.exp(log_weights - jnp.where(peak == -jnp.inf, 0, peak)))
    total = weights.sum()
    threshold = total / room
    for _ in range(_ROUNDS):
        is_sure = weights >= threshold
        vacant = jnp.maximum(room - is_sure.sum(dtype=float), _SLACK / 2)
        threshold = jnp.maximum(jnp.where(is_sure, 0, weights).sum() / vacant, 1e-30)
    shares = jnp.clip(jnp.ceil(weights * (unit / threshold)), 1, unit)
    shares = once(jnp.where(log_weights > -jnp.inf, shares, 0)).ravel()
    ends = running_sum(shares)
    bits = jax.random.bits(key, dtype=jnp.uint32)
    offset, slot = (bits % unit).astype(jnp.int32), None
    if kept is not None:
        within = bits % jnp.maximum(shares[kept.slot], 1).astype(jnp.uint32)
        own = ends[kept.slot] - 1 - within.astype(jnp.int32)
        offset, slot = jnp.where(kept.alive, own % unit, offset), jnp.maximum(own, 0) // unit
    teeth = once(offset) + unit * jnp.arange(size, dtype=jnp.int32)
    chosen = jnp.minimum(jnp.searchsorted(ends, teeth, side="right"), len(ends) - 1)
    log_factors = jnp.where(teeth < ends[-1], math.log(unit) - jnp.log(shares[chosen]), -jnp.inf)
    return chosen.astype(jnp.int32), jnp.where(jnp.isnan(total), jnp.nan, log_factors), slot
