"""Self-avoiding walks on the square lattice, grown one step at a time.

Every step changes both x + y and x - y by 1, up or down, so a walk is two strings of bits. Counting
the 1s among the last k gives the way back to the kth site before the head, with no grid to copy.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import population_count

from jaxsmc.checks import check_count, check_key
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.lookahead import Lookahead
from jaxsmc.filters.particle_methods import Guided
from jaxsmc.filters.primitives import once
from jaxsmc.filters.resampling import Resampling
from jaxsmc.filters.run import run_filter
from jaxsmc.growth import Growth

_WORD = 32
MAX_STEPS = 2**14  # keeps squared distances and the codes of sites within int32

# A step with the bits (u, v) has the heading 4 u + v. Flipping one bit is a turn.
_TURNS = np.array([0, 1, 4], np.uint32)
_HEADINGS = np.uint32(0b110011)  # a bit for each


class Walk(NamedTuple):
    """The state of a `SelfAvoidingWalk`."""

    bits: Array
    """Shape (2, words): whether each step raised x + y, and x - y. The newest is the lowest bit."""
    length: Array
    """In steps."""
    avoids: Array
    """False once it has met itself."""
    blocked: Array
    """One bit for each heading, other than straight back, that leads to a monomer."""
    num_contacts: Array
    """The pairs of monomers that are neighbours on the lattice but not along the chain."""

    @property
    def square_extension(self) -> Array:
        """The squared distance from end to end."""
        diagonals = 2 * _count(self.bits).sum(-1) - self.length[..., None]
        return (diagonals**2).sum(-1) // 2


def _count(bits: Array) -> Array:
    return population_count(bits).astype(jnp.int32)


def _surroundings(walk: Walk) -> Array:
    """Bit 4 i + j is set if two steps whose bits sum to (i, j) end on a monomer behind the head.

    One pass thus serves all three children. Only monomers an even number of steps back can be met.
    """

    def read(so_far: tuple, words: Array) -> tuple[tuple, None]:
        mask, start, ones = so_far
        for back in range(2, _WORD + 1, 2):
            latest, distance = np.uint32(2**back - 1), start + back
            # Unsigned, so that what is below 0 is large.
            i, j = (
                distance // 2 + 1 - ones[axis] - population_count(words[axis] & latest)
                for axis in (0, 1)
            )
            is_near = (jnp.maximum(i, j) < 3) & (distance <= walk.length.astype(jnp.uint32))
            mask |= jnp.where(is_near, np.uint32(1) << (4 * i + j), 0)
        ones = tuple(ones[axis] + population_count(words[axis]) for axis in (0, 1))
        return (mask, start + _WORD, ones), None

    zero = jnp.uint32(0)
    return once(jax.lax.scan(read, (zero, zero, (zero, zero)), walk.bits.T)[0][0])


class SelfAvoidingWalk(Growth):
    """Target k is 1 on each self-avoiding walk of k steps, so the `log_likelihood` is log c_k.

    The first step is always from (0, 0) to (0, 1), and counts 4 times. Each later one goes left,
    right or straight on. A trapped walk gets the weight 0 and stays in the average. A particle
    holds 2 bits for each step, and a step costs O(num_steps).

    Args:
        num_steps: the most that a walk can hold. Growing it further gives NaN.
        foresight: weigh each shorter walk by its free next steps. That is `Lookahead(1)` at no
            cost, but only the estimates at `num_steps` are then of the uniform law.

    >>> import jax, jax.numpy as jnp, jaxsmc as smc
    >>> result = smc.run_filter(
    ...     jax.random.key(0), smc.models.SelfAvoidingWalk(3), num_steps=3, method=smc.Guided(1000),
    ...     statistic=lambda walk: walk.square_extension,
    ... )
    >>> [round(float(count)) for count in jnp.exp(result.increments.cumsum())], result.mean.shape
    ([4, 12, 36], (3,))
    """

    num_steps: int
    foresight: bool

    def __init__(self, num_steps: int, *, foresight: bool = False):
        self.num_steps = check_count("num_steps", num_steps, most=MAX_STEPS)
        self.foresight = bool(foresight)

    def initial(self, key: Array) -> Walk:
        bits = jnp.zeros((2, -(-self.num_steps // _WORD)), jnp.uint32)
        return Walk(bits, jnp.int32(0), jnp.array(True), jnp.uint32(0), jnp.int32(0))

    def extensions(self, walk: Walk) -> Walk:
        bits, surroundings, is_first = walk.bits, _surroundings(walk), walk.length == 0
        shifted = bits << 1 | jnp.pad(bits[:, :-1] >> (_WORD - 1), ((0, 0), (1, 0)))
        ahead = jnp.where(is_first, 4, 4 * (bits[0, 0] & 1) + (bits[1, 0] & 1))

        def child(turn: Array) -> Walk:
            heading = ahead ^ turn
            step = heading >> np.array([[2], [0]], np.uint32) & 1
            is_free = jnp.where(is_first, turn == 0, walk.blocked >> heading & 1 == 0)
            blocked = surroundings >> heading & _HEADINGS
            return Walk(
                shifted | step * (np.arange(bits.shape[1]) == 0),
                walk.length + 1,
                walk.avoids & is_free,
                blocked,
                walk.num_contacts + _count(blocked),
            )

        return jax.vmap(child)(jnp.asarray(_TURNS))

    def log_target(self, walk: Walk) -> Array:
        log_value: Any = math.log(4)
        if self.foresight:
            taken = jnp.where(walk.length < self.num_steps, _count(walk.blocked), 2)
            cases = [taken == count for count in range(3)]
            log_value += jnp.select(cases, [math.log(3), math.log(2), 0.0], -jnp.inf)
        log_value = jnp.where(walk.avoids, jnp.where(walk.length > 0, log_value, 0), -jnp.inf)
        return jnp.where(walk.length > self.num_steps, jnp.nan, log_value)

    def sites(self, walk: Walk) -> Array:
        """The x and y of each monomer, from (0, 0). A short walk repeats its head to the end."""
        back = walk.length - 1 - jnp.arange(self.num_steps, dtype=jnp.int32)
        bits = walk.bits[:, back // _WORD] >> (back % _WORD).astype(jnp.uint32) & 1
        u, v = jnp.where(back >= 0, 2 * bits.astype(jnp.int32) - 1, 0).cumsum(1)
        return jnp.pad(jnp.stack([u + v, u - v], 1) // 2, ((1, 0), (0, 0)))


class WalkCount(NamedTuple):
    """What `count_walks` returns."""

    log_count: Array
    """log c_n. Its exponential is unbiased. It is -inf if every walk was trapped."""
    mean_square_extension: Array
    """The mean squared distance from end to end; NaN if every walk was trapped."""


def grow(key: Array, model: SelfAvoidingWalk, method: Guided) -> tuple[Array, Walk, Array]:
    """The log count, the walks and their weights. Under jit, no other estimate is computed."""
    result = run_filter(key, model, num_steps=model.num_steps, method=method)
    walks = result.posterior.states
    return result.log_likelihood, walks, jnp.where(walks.avoids, result.posterior.weights, 0)


def guided(num_particles: Any, resampling: Any, lookahead: Any) -> Guided:
    num_particles = check_count("num_particles", num_particles)
    return Guided(num_particles, resampling=resampling, lookahead=lookahead)


def count_walks(
    key: Array,
    num_steps: int,
    num_particles: int,
    *,
    resampling: Resampling | None = None,
    lookahead: Lookahead | None = None,
) -> WalkCount:
    """Estimate c_n = 4, 12, 36, 100, ..., the number of self-avoiding walks of n steps.

    A pure function: map it over keys for a standard error. It costs O(num_particles num_steps^2).

    Args:
        resampling: as for `Guided`. A `priority` is given a `Walk`.
        lookahead: beyond the one step that it always looks ahead.

    >>> import jax, jax.numpy as jnp, jaxsmc as smc
    >>> walks = smc.models.count_walks(jax.random.key(0), 10, 100_000)
    >>> round(float(jnp.exp(walks.log_count)), -3), round(float(walks.mean_square_extension))
    (44000.0, 26)
    """
    model = SelfAvoidingWalk(num_steps, foresight=True)
    return _count_walks(check_key(key), model, guided(num_particles, resampling, lookahead))


@jit_bounded
def _count_walks(key: Array, model: SelfAvoidingWalk, method: Guided) -> WalkCount:
    log_count, walks, weights = grow(key, model, method)
    return WalkCount(log_count, (weights * walks.square_extension).sum() / weights.sum())
