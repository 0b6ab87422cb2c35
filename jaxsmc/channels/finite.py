"""Channels with finitely many inputs, states and outputs, all numbered from 0."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import check_range, check_stochastic, is_traced
from jaxsmc.filters.branches import draw_fine_uniform, pick_index, safe_log
from jaxsmc.model import Model
from jaxsmc.sources.alphabet import draw_index
from jaxsmc.sources.constellation import check_probabilities

MAX_ENTRIES = 2**26


class Move(NamedTuple):
    """The output depends on both ends of the last step."""

    previous: Array
    now: Array


def _number(value: Any) -> Array:
    if value is None or jnp.shape(value):
        raise ValueError(
            "a finite-state channel takes and gives one whole number at each step; give it a "
            "source such as symbols(2), or inputs"
        )
    return jnp.real(value).astype(jnp.int32)


class FiniteStateChannel(Model):
    """A channel given by `law[s, x, s_next, y]`, the probability of s_next and y given s and x.

    Feed it `symbols(M)`, `rll(d, k)` or a `MarkovSource`. `initial` is the law of the first state,
    uniform by default. `simulate` and `run_filter` start from it. A rate starts from the long-run
    distribution under its source, which depends on `initial` only if the chain is reducible.

    >>> import jax, jaxsmc as smc
    >>> bsc = smc.FiniteStateChannel([[[[0.89, 0.11]], [[0.11, 0.89]]]])
    >>> round(smc.information_rate(jax.random.key(0), smc.symbols(2), bsc, progress=False).bits, 1)
    0.5
    """

    moves: Array  # [s, x, s_next]
    emissions: Array  # [s, x, s_next, y], given the first three
    first: Array

    def __init__(self, law: Any, initial: Any = None):
        xp: Any = jnp if is_traced(law) else np
        law = xp.asarray(law)
        valid = law.ndim == 4 and law.shape[0] == law.shape[2] and law.dtype.kind in "biuf"
        if not valid or not 0 < law.size <= MAX_ENTRIES:
            raise ValueError(
                "law must be probabilities of shape (states, inputs, states, outputs), at most "
                f"{MAX_ENTRIES:,} in all; got {law.dtype} of shape {law.shape}"
            )
        law = check_stochastic("law", law.astype(float), 2)
        moves = law.sum(3, keepdims=True)
        self.moves, self.emissions = moves[..., 0], law / xp.where(moves > 0, moves, 1)
        self.first = check_probabilities(initial, len(law), "law's first axis", "initial")

    @property
    def law(self) -> Array:
        return self.moves[..., None] * self.emissions

    def inputs(self) -> np.ndarray:
        return np.arange(self.moves.shape[1], dtype=np.int32)

    def initial(self, key: Array) -> Move:
        now = draw_index(key, self.first).astype(jnp.int32)
        return Move(now, now)

    def initial_branches(self) -> tuple[Move, Array]:
        states = jnp.arange(len(self.first), dtype=jnp.int32)
        return Move(states, states), safe_log(self.first)

    def transition(self, key: Array, state: Move, x: Array) -> Move:
        now = pick_index(draw_fine_uniform(key), self.moves[state.now, _number(x)])
        return Move(state.now, now.astype(jnp.int32))

    def branches(self, state: Move, x: Array) -> tuple[Move, Array]:
        states = jnp.arange(len(self.first), dtype=jnp.int32)
        moved = Move(jnp.full_like(states, state.now), states)
        return moved, safe_log(self.moves[state.now, _number(x)])

    def emit(self, key: Array, state: Move, x: Array) -> Array:
        return draw_index(key, self.emissions[state.previous, _number(x), state.now])

    def log_likelihood(self, state: Move, x: Array, y: Array) -> Array:
        is_output = (_number(y) == y) & (y >= 0) & (y < self.emissions.shape[3])
        probability = self.emissions[state.previous, _number(x), state.now, _number(y)]
        return safe_log(jnp.where(is_output, probability, 0))

    def moments(self, states: Move, weights: Array) -> tuple[Array, Array]:
        """The probability of each state, and the variance of its indicator."""
        probabilities = jnp.zeros(len(self.first)).at[states.now].add(weights)
        return probabilities, probabilities * (1 - probabilities)


class GilbertElliott(FiniteStateChannel):
    """A binary symmetric channel that switches between a good state, 0, and a bad one, 1.

    Args:
        good_to_bad, bad_to_good: the probabilities of switching at each step.
        good_error, bad_error: the crossover probability in each state.
    """

    stationary: ClassVar[bool] = True

    def __init__(
        self,
        good_to_bad: float,
        bad_to_good: float,
        good_error: float = 0.0,
        bad_error: float = 0.5,
    ):
        values = good_to_bad, bad_to_good, good_error, bad_error
        for name, value in zip(
            ("good_to_bad", "bad_to_good", "good_error", "bad_error"), values, strict=True
        ):
            if np.shape(value):
                raise ValueError(f"{name} must be one number; got {value!r}")
            check_range(name, value, 0, 1)
        xp: Any = jnp if is_traced(values) else np
        if xp is np and good_to_bad + bad_to_good == 0:
            raise ValueError("good_to_bad and bad_to_good are both 0, so the channel is reducible")
        switches = xp.array([[1 - good_to_bad, good_to_bad], [bad_to_good, 1 - bad_to_good]])
        errors = xp.array([good_error, bad_error])[:, None]
        crossovers = xp.where(np.eye(2, dtype=bool)[:, None], 1 - errors, errors)  # [x, state, y]
        first = xp.array([bad_to_good, good_to_bad]) / (good_to_bad + bad_to_good)
        super().__init__(switches[:, None, :, None] * crossovers, first)

    def memory(self) -> float:
        switches = np.asarray(self.moves, float)[:, 0]
        return 1 / max(1 - abs(1 - switches[0, 1] - switches[1, 0]), 1e-12)

    def controls(self, previous: Move, state: Move, x: Array, y: Array) -> Array:
        expected = 1 - self.emissions[state.previous, 0, state.now, 0]
        # The probability of leaving keeps its digits, and that of staying does not.
        leaving = self.moves[state.previous, 0, 1 - state.previous]
        switched = (1 - 2 * state.previous) * ((state.now != state.previous) - leaving)
        error = (x != y) - expected
        return jnp.stack([state.now - self.first[1], switched, error, error * state.now])
