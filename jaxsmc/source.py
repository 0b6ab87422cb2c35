"""The law of a channel's input, as the filters and the simulator see it.

A source has up to three layers. Data symbols come from an alphabet or from a continuous law. Their
probabilities may depend on a `memory`, the state of a finite automaton that the symbols drive. And
a clock that the receiver knows may put pilots between them. A layer that is absent is None.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.caches import limit_memory_maps
from jaxsmc.checks import check_count, check_key, is_traced
from jaxsmc.fields import Plain
from jaxsmc.padding import get_padded_length, select_steps


class Cursor(NamedTuple):
    """Where a source stands between two symbols."""

    memory: Array | None = None
    clock: Array | None = None  # symbols since the last pilot was due


class Sent(NamedTuple):
    """A sequence of inputs."""

    x: Any
    symbol: Array | None = None  # its number in the alphabet
    log_probability: Array | None = None  # given the past
    pilot: Array | None = None


class Automaton(NamedTuple):
    """A source's memory. In state s, symbol m has `log_probabilities[s, m]`.

    It leads to the state `successors[s, m]`, which is -1 if the symbol is forbidden.
    """

    log_probabilities: Array
    successors: np.ndarray
    stationary: Array


class Source(Plain):
    """The base class, which describes independent data symbols with no pilots."""

    def draw(self, key: Array) -> Array:
        """One data symbol, from its marginal law."""
        raise NotImplementedError

    def log_drawn(self, x: Any) -> Any:
        """The log probability of the discrete part of `draw`'s result."""
        return 0.0

    def sample(self, key: Array, n: int) -> Array:
        """`n` symbols of the stationary source. If it has pilots, the first symbol is one."""
        key, n = check_key(key), check_count("n", n, least=0)
        cursor = self.begin(jax.random.fold_in(key, n))
        if cursor.clock is not None:
            cursor = cursor._replace(clock=jnp.int32(0))
        limit_memory_maps()
        # Only this generator gives the same first `n` keys when it is asked for more.
        is_threefry = jax.random.key_impl(key) == "threefry2x32"
        padded_length = (
            is_threefry and jax.config.jax_threefry_partitionable and get_padded_length(n)
        )
        x = self.stream(jax.random.split(key, padded_length or n), cursor)[1].x
        return select_steps(x, slice(n)) if padded_length else x

    def begin(self, key: Array) -> Cursor:
        """A cursor from the stationary law."""
        return Cursor()

    def stream(self, keys: Array, cursor: Cursor, held: Any = None) -> tuple[Cursor, Sent]:
        """One symbol for each key. Steps that are `held` leave the memory as it is."""
        return cursor, Sent(jax.vmap(self.draw)(keys))

    def given(self, memory: Array | None, pilot: Array | None) -> "Source":
        """The law of the next symbol."""
        return self

    @property
    def marginal(self) -> "Source":
        """Independent symbols, each with the law of one data symbol."""
        return self

    def automaton(self) -> Automaton | None:
        return None

    @property
    def pilot(self) -> Array | None:
        """The pilot symbol."""
        return None

    def pilot_flags(self, clock: Any, num_steps: int) -> Array | None:
        """Which of the next steps carry a pilot."""
        return None

    @property
    def data_share(self) -> Any:
        """The fraction of symbols that are not pilots."""
        return 1.0

    def time_constant(self) -> float:
        """The number of symbols within which the source forgets."""
        return 0.0

    @property
    def num_points(self) -> int | None:
        """The size of the alphabet; None for a continuous input."""
        return None

    @property
    def is_gaussian(self) -> bool:
        """Whether the symbols are independent, scalar and CN(0, 1)."""
        return False

    def alphabet(self) -> tuple[Array, Array]:
        """The points and their log probabilities, if there are finitely many."""
        raise NotImplementedError

    def sendable(self) -> Any:
        """The points, and the pilot after them if there is one; on the host, unless traced."""
        points, pilots = self.alphabet()[0], [] if self.pilot is None else [self.pilot]
        xp: Any = jnp if is_traced((points, pilots)) else np
        return xp.concatenate([xp.asarray(points), *(xp.asarray(pilot)[None] for pilot in pilots)])

    def log_density(self, real: Array, imag: Array, n0: Array, tilt: Array | None = None) -> Array:
        """The log density of X + CN(0, N0) at real + j imag. `tilt` adds to the log priors."""
        raise NotImplementedError

    @property
    def density_terms(self) -> int:
        """About how many exponentials `log_density` costs."""
        return self.num_points or 1

    def tuned(self) -> "Source":
        """The same law, with any shortcut that its present values allow."""
        return self

    def controls(self, x: Array) -> Array:
        """Functions of one data symbol whose mean is 0, to serve as control variates."""
        raise NotImplementedError

    @property
    def entropy(self) -> float:
        """The entropy rate H(X) in bits per channel use; infinite for a continuous input."""
        return math.inf

    def rotational_symmetry(self, roughly: bool = False) -> int:
        """The largest K for which turning all symbols by 1 / K is known to keep the law.

        `roughly` overlooks differences such as the rounding of printed points.
        """
        return 1
