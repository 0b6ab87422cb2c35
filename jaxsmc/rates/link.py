"""A source and the channel that it feeds: the simulated side of a rate."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.errors import ModelError
from jaxsmc.fields import Plain, replaced
from jaxsmc.filters import contract
from jaxsmc.filters.inputs import can_sum_inputs, log_likelihood_summed
from jaxsmc.filters.kernel import step_keys
from jaxsmc.filters.scores import is_discrete, log_moved
from jaxsmc.filters.simulation import continue_path
from jaxsmc.filters.tracing import by_shapes
from jaxsmc.model import Model, State, defines, draw_initial, optional
from jaxsmc.source import Cursor, Sent, Source

BITS_PER_NAT = 1 / math.log(2)
SIMULATION_WORK = 16  # of one symbol, in steps of one bootstrap particle
_LONG_AGO = -(2**31)  # the number of the first step of the lead-in, before any burn-in


class Keys(NamedTuple):
    inputs: Array
    path: Array
    filters: Array


class Place(NamedTuple):
    """Where a chain stands between two steps."""

    cursor: Cursor
    state: State
    shadow: State = None


class Path(NamedTuple):
    states: State
    sent: Sent
    y: Any

    @property
    def x(self) -> Any:
        return self.sent.x


@by_shapes
def step_shapes(source: Source | None, channel: Model) -> tuple[Any, Any]:
    """The shapes of one input and one output. It refuses a channel that cannot be simulated."""
    key = jax.eval_shape(jax.random.key, 0)
    x = source and eqx.filter_eval_shape(lambda source, key: source.draw(key), source, key)
    state = contract.state_shape(channel, x)
    y = eqx.filter_eval_shape(lambda model, *rest: model.emit(*rest), channel, key, state, x)
    if y is None:
        raise ModelError(f"{type(channel).__name__}.emit returns None; it must return y")
    return x, y


class Link(Plain):
    source: Source | None
    channel: Model
    lead: int = eqx.field(static=True, default=0)
    """The steps that it runs before a chain starts, so that its state holds real inputs."""
    shadow: Model | None = None
    """An auxiliary model that the inputs alone drive. It runs along, so as to stay in step."""
    holds_state: bool = eqx.field(static=True, default=False)
    """Whether the gradient of the state's moves comes from their score."""
    state_table: Array | None = None
    """From `compute_state_table`. It replaces the initial distribution of the channel."""

    @property
    def is_stationary(self) -> bool:
        """Whether `begin` draws from the stationary distribution."""
        return self.state_table is not None or bool(self.channel.stationary)

    def begin(self, key: Array, index: Array) -> tuple[Keys, Place]:
        """The keys and the first place of chain number `index`."""
        initial_key, *keys = jax.random.split(jax.random.fold_in(key, index), 4)
        cursor = (
            self.source.begin(jax.random.fold_in(keys[0], 2**31 - 1)) if self.source else Cursor()
        )
        shadow = self.shadow and draw_initial(self.shadow, initial_key)
        channel = self.channel
        if self.state_table is not None:
            row = tuple(0 if each is None else each for each in (cursor.clock, cursor.memory))
            channel = replaced(channel, first=jnp.asarray(self.state_table)[row])
        place = Place(cursor, draw_initial(channel, initial_key), shadow)
        if self.lead:
            place = self.simulate(Keys(*keys), place, _LONG_AGO + jnp.arange(self.lead))[0]
        return Keys(*keys), place

    def simulate(self, keys: Keys, place: Place, steps: Array) -> tuple[Place, Path]:
        cursor, sent = place.cursor, Sent(None)
        if self.source:
            cursor, sent = self.source.stream(step_keys(keys.inputs, steps), cursor)
        last, states, y = continue_path(
            keys.path, self.channel, place.state, sent.x, steps, self.holds_state
        )
        shadow = (
            self.shadow and continue_path(keys.path, self.shadow, place.shadow, sent.x, steps)[0]
        )
        return Place(cursor, last, shadow), Path(states, sent, y)

    def coherent_rate(self) -> float:
        """The mean of the first control; NaN if that is not known."""
        if not (self.source and (rate := optional(self.channel, "coherent_rate"))):
            return math.nan
        return rate(self.source.marginal) * float(self.source.data_share)

    def controls(self, first: State, path: Path) -> Array:
        """For each step after `first`, quantities of known mean that move with the density.

        Column 0 is the density for a receiver that knows the state. The others have mean 0.
        """
        source, channel = self.source, self.channel
        controls = optional(channel, "controls")

        def of_input(source: Source, state: State, sent: Sent, y: Any) -> Array:
            coherent = jnp.zeros(())
            if optional(channel, "coherent_rate") and can_sum_inputs(channel, source):
                summed = log_likelihood_summed(channel, source.marginal, state, y)
                coherent = (channel.log_likelihood(state, sent.x, y) - summed) * BITS_PER_NAT
            columns = [coherent, source.controls(sent.x)]
            if sent.log_probability is not None:
                columns.append(sent.log_probability + _entropy(source))
            if sent.pilot is None:
                return jnp.hstack(columns)
            return jnp.append(jnp.hstack(columns) * ~sent.pilot, ~sent.pilot - source.data_share)

        def at_step(previous: State, state: State, sent: Sent, y: Any) -> Array:
            own = controls(previous, state, sent.x, y) if controls else jnp.zeros(0)
            return jnp.hstack([of_input(source, state, sent, y) if source else 0.0, own])

        return jax.vmap(at_step)(_previous(first, path), *path)

    def log_sent(self, sent: Sent) -> Array:
        """The log probability of the discrete part of one input, given the earlier ones."""
        symbol: Any = sent.log_probability
        if symbol is None:
            symbol = self.source.log_drawn(sent.x) if self.source else 0.0
        return jnp.where(sent.pilot is not None and sent.pilot, 0.0, symbol)

    def log_draws(self, first: State, path: Path) -> Array:
        """For each step after `first`, the log probability of its draws that have no gradient."""
        channel = self.channel

        def at_step(previous: State, state: State, sent: Sent, y: Any) -> Array:
            total = self.log_sent(sent)
            total += log_moved(channel, previous, sent.x, state, self.holds_state)
            if own := optional(channel, "log_draws"):
                return total + own(previous, state, sent.x, y)
            is_scored = all(is_discrete(y)) and defines(channel, "log_likelihood")
            return total + (channel.log_likelihood(state, sent.x, y) if is_scored else 0)

        return jax.vmap(at_step)(_previous(first, path), *path)


def _previous(first: State, path: Path) -> State:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b[:-1]]), first, path.states)


def _entropy(source: Source) -> Array:
    """Of a data symbol given the past, in nats."""
    automaton = source.automaton()
    logs = automaton.log_probabilities if automaton else source.alphabet()[1]
    entropies = jax.scipy.special.entr(jnp.exp(logs)).sum(-1)
    return (automaton.stationary * entropies).sum() if automaton else entropies
