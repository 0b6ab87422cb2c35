"""Kernels for one particle: how it moves, and what weight the move earns.

With a `source` the input is unknown and the weight accounts for it: the filter estimates p(y).
Without one the input is the observation's: the filter estimates p(y | x).
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmc.filters import branches
from jaxsmc.filters.choices import Choices, Moved, Options, listed, unless_missing
from jaxsmc.filters.inputs import distances
from jaxsmc.filters.kernel import Observation, Posterior, select
from jaxsmc.filters.laplace import guide_of
from jaxsmc.filters.primitives import from_columns, frozen, once, tangent_only, to_columns
from jaxsmc.filters.scores import (
    hold_state,
    holds_still,
    is_discrete,
    is_discrete_draw,
    log_first,
    log_moved,
)
from jaxsmc.filters.streams import two_keys
from jaxsmc.filters.tracing import reads
from jaxsmc.model import Model, State, defines, draw_initial, optional
from jaxsmc.source import Source

_TRIALS = 4  # moves for a forecast, where the model offers none
_IMPUTE_TAG = 2**31 - 1


class Past(NamedTuple):
    """What a smoother keeps of the last steps, the newest first. It leaves the rest None."""

    state: State = None
    symbol: Array | None = None
    phase: Array | None = None


class Particle(NamedTuple):
    state: State
    memory: Array | None = None  # the source's
    past: Past | None = None
    x: Any = None  # the input that it drew, if a smoother needs that


def stored(state: State) -> State:
    return from_columns(once(to_columns(state, 0)))


def _push(new: Array, old: Array) -> Array:
    return jnp.concatenate([new[None], old[:-1]])


def follows_truth(observation: Observation, condition: Any) -> Observation:
    """The observation for a particle that keeps the simulated path only under `condition`."""
    truth = observation.truth
    return observation._replace(truth=truth and truth._replace(keep=truth.keep & condition))


def kept(observation: Observation, field: str, drawn: Any) -> Any:
    """What was drawn, or the truth in the particle that follows the simulated path."""
    truth = observation.truth
    return drawn if truth is None else select(truth.keep, getattr(truth, field), drawn)


def log_drawn(law: Source | None, x: Any) -> Any:
    return law.log_drawn(x) if law else 0.0


def sums_inputs(model: Model, source: Source, x: Any, y: Any) -> bool:
    """Whether the symbols are independent given the states, so that none need be drawn."""
    return source.automaton() is None and not reads(model, x, y).x


class Move(eqx.Module):
    model: Any
    source: Source | None
    draws_inputs: bool = eqx.field(static=True, default=False)  # even where they could be summed
    imputes: bool = eqx.field(static=True, default=True)  # a missing output that the state keeps

    @property
    def guide(self) -> Any:
        """What proposes the next state; None if the transition does."""
        return None

    @property
    def stratified(self) -> bool:
        """Whether `step` reads the observation's `level`."""
        return False

    def init(self, key: Array) -> Particle:
        memory = self.source.begin(jax.random.fold_in(key, 1)).memory if self.source else None
        return Particle(self._initial(key), memory)

    def log_start(self, key: Array) -> Array:
        """The log probability of the discrete draws that `init` makes with this key."""
        value, memory = log_first(self.model, draw_initial(self.model, key)), self.init(key).memory
        if memory is not None:
            value += branches.safe_log(self.source.automaton().stationary[memory])  # type: ignore[union-attr]
        return jnp.asarray(value, float)

    def start(self, state: State, memory: Array | None) -> Particle:
        """The particle that is certain of the model's state and the source's memory."""
        return Particle(state, memory if self.source else None)

    def posterior(self, particles: Particle, weights: Array) -> Posterior:
        return Posterior(particles.state, weights)

    def look_back(self, state: State, later: State, x: Any) -> State:
        """A particle's state, given that of its descendant one step `later`."""
        return state

    def step(
        self, key: Array, particle: Particle, observation: Observation
    ) -> tuple[Particle, Array]:
        moved = self._move(key, particle.state, self._law(particle, observation), observation)
        return self._follow(particle, moved, observation), moved.log_weight

    def choices(self, key: Array, particle: Particle, observation: Observation) -> Choices:
        return self._choices(key, particle.state, self._law(particle, observation), observation)

    def children(
        self, key: Array, particle: Particle, observation: Observation
    ) -> tuple[Particle, Array]:
        """Every child and its log weight, stacked."""
        choices = self.choices(key, particle, observation)

        def child(index: Array) -> tuple[Particle, Array]:
            moved = choices.child(index)
            return self._follow(particle, moved, observation), moved.log_weight

        return jax.vmap(child)(jnp.arange(choices.size))

    def forecast(self, key: Array, particle: Particle, observation: Observation) -> Array:
        """About log p(y | particle), before it moves."""
        law, y = self._law(particle, observation), observation.y
        predictive = optional(guide_of(self.model), "log_predictive")
        if predictive and (law is None or law.num_points):
            symbols = self._symbols(key, law, observation)
            scores = branches.each(
                lambda i: symbols.log_prior(i) + predictive(particle.state, symbols.value(i), y),
                branches.spread(jnp.arange(symbols.size)),
            )
        else:
            keys = jax.random.split(key, 1 if optional(self.model, "branches") else _TRIALS)
            scores = jax.vmap(self.step, (0, None, None))(keys, particle, observation)[1]
        return unless_missing(observation, branches.log_sum(scores), 0.0)

    def independent(self, key: Array, observation: Observation) -> tuple[State, Any, Array]:
        """A state and an input that owe nothing to the past, and their weight but for that."""
        model, y, (input_key, key) = self.model, observation.y, two_keys(key)
        x = self._input(input_key, law := self._law(Particle(None), observation), observation)
        state = frozen(kept(observation, "state", model.propose_independent(key, x, y)))
        log_proposal = stop_gradient(model.log_independent(x, y, state))
        log_weight = model.log_likelihood(state, x, y) - log_proposal
        return state, x, log_weight + tangent_only(log_drawn(law, x))

    def join(self, parent: Particle, state: State, x: Any, observation: Observation) -> Particle:
        """The particle that such a state makes of `parent`."""
        moved = Moved(self.model.observe(state, x, observation.y), jnp.zeros(()), x)
        return self._follow(parent, moved, observation)

    def true_level(self, key: Array, particle: Particle, observation: Any) -> Array:
        """The level at which the proposal would have drawn the simulated step from `particle`."""
        truth = observation.truth
        return self.model.proposal_level(key, particle.state, truth.x, observation.y, truth.state)

    def _initial(self, key: Array) -> State:
        return draw_initial(self.model, key)

    def _law(self, particle: Particle, observation: Observation) -> Source | None:
        return self.source and self.source.given(particle.memory, observation.pilot)

    def _follow(self, particle: Particle, moved: Moved, observation: Observation) -> Particle:
        source: Any = self.source
        (_, memory, past, x), pilot = particle, observation.pilot
        if memory is not None or past is not None:
            symbol = distances(source.alphabet()[0], moved.x).argmin().astype(jnp.int32)
        if past is not None:
            phase = None if past.phase is None else self.model.phase(moved.state)
            newest = zip((moved.state, symbol, phase), past, strict=True)
            past = Past(
                *(None if old is None else jax.tree.map(_push, new, old) for new, old in newest)
            )
        if memory is not None:
            following = jnp.asarray(source.automaton().successors)[memory, symbol]
            memory = following if pilot is None else jnp.where(pilot, memory, following)
        return Particle(moved.state, memory, past, x if x is None else moved.x.astype(x.dtype))

    def _move(
        self, key: Array, state: State, law: Source | None, observation: Observation
    ) -> Moved:
        """One step, for an input that is known or has the given law."""
        raise NotImplementedError

    def _input(self, key: Array, law: Source | None, observation: Observation) -> Any:
        return observation.x if law is None else kept(observation, "x", law.draw(key))

    def _symbols(self, key: Array, law: Source | None, observation: Observation) -> Options:
        """The alphabet; or the one input that is known, or drawn from a continuous law."""
        if law is None or law.num_points is None:
            x = self._input(key, law, observation)
            return Options(1, lambda _: x, lambda _: tangent_only(log_drawn(law, x)), 0)
        return listed(law.alphabet(), observation.truth and observation.truth.x)

    def _choices(
        self, key: Array, state: State, law: Source | None, observation: Observation
    ) -> Choices:
        model, truth = self.model, observation.truth
        input_key, state_key, truth_key = (jax.random.fold_in(key, i) for i in range(3))
        symbols = self._symbols(input_key, law, observation)
        lists: Any = None if self.guide else optional(model, "branches")

        def successors(symbol: Any) -> Options:
            return listed(lists(state, symbols.value(symbol)), truth and truth.state, truth_key)

        width = successors(0).size if lists else 1

        def child(index: Any) -> Moved:
            symbol, branch = divmod(index, width)
            key, x = jax.random.fold_in(state_key, index), symbols.value(symbol)
            log_prior = symbols.log_prior(symbol)
            if lists:
                options = successors(symbol)
                log_prior += options.log_prior(branch)
                reached = options.value(branch)
                log_weight = model.log_likelihood(reached, x, observation.y)
                moved = self._settle(key, reached, x, log_weight, observation)
            else:
                seen = follows_truth(observation, symbol == symbols.true)
                moved = self._under(key, state, x, seen, self.guide)
            # An impossible child may have any state, and so a likelihood that is NaN.
            log_weight = log_prior + jnp.where(log_prior > -jnp.inf, moved.log_weight, 0)
            return moved._replace(log_weight=log_weight)

        true = symbols.true * width + (successors(symbols.true).true if lists and truth else 0)
        count = symbols.size * width
        return Choices(count, count, child, lambda index: child(index).log_weight, true)

    def _under(
        self, key: Array, state: State, x: Any, observation: Observation, guide: Any = None
    ) -> Moved:
        """Move one particle under the input x, by the guide's proposal or by the transition."""
        model, y = self.model, observation.y
        moved = model.transition(key, state, x)
        if guide:
            level = {} if observation.level is None else {"level": observation.level}
            both = to_columns((guide.propose(key, state, x, y, **level), moved), 0)
            moved = from_columns(unless_missing(observation, *both))
        # A proposal's own draws have no gradient to give if they are whole numbers.
        is_held = holds_still(model) or bool(guide and is_discrete_draw(model, moved))
        is_held &= not guide or bool(optional(guide, "log_proposal"))
        moved = stored(kept(observation, "state", hold_state(model, moved) if is_held else moved))
        if guide and model.exact_proposal and not is_held:
            log_weight = model.log_predictive(state, x, y)
        elif guide:
            log_proposal = guide.log_proposal(state, x, y, moved)
            log_weight = model.log_likelihood(moved, x, y) + model.log_transition(state, x, moved)
            log_weight -= stop_gradient(log_proposal) if is_held else log_proposal
        else:
            log_weight = model.log_likelihood(moved, x, y)
        result = self._settle(key, moved, x, log_weight, observation)
        if guide and observation.missing is None and not any(is_discrete(moved)):
            return result
        score = log_moved(model, state, x, moved, is_held)
        return scored(result, unless_missing(observation, 0.0, score) if guide else score)

    def _settle(
        self, key: Array, state: State, x: Any, log_weight: Array, observation: Observation
    ) -> Moved:
        model, y = self.model, observation.y
        if observation.missing is not None and defines(model, "observe") and reads(model, x, y).y:
            # The state keeps its outputs, so one that is missing is drawn, or else left unknown.
            if self.imputes and defines(model, "emit"):
                guess = model.emit(jax.random.fold_in(key, _IMPUTE_TAG), state, x)
            else:
                guess = jax.tree.map(lambda leaf: jnp.full(leaf.shape, jnp.nan), y)
            y = unless_missing(observation, y, jax.tree.map(_cast_like, guess, y))
        return Moved(model.observe(state, x, y), unless_missing(observation, log_weight, 0.0), x)


def scored(moved: Moved, log_probability: Any) -> Moved:
    return moved._replace(log_weight=moved.log_weight + tangent_only(log_probability))


def _cast_like(value: Any, example: Array) -> Array:
    return jnp.asarray(value).astype(example.dtype)


class BootstrapMove(Move):
    """Draw the symbol and the state from their priors, and weigh by the likelihood."""

    def _move(
        self, key: Array, state: State, law: Source | None, observation: Observation
    ) -> Moved:
        input_key, state_key = two_keys(key)
        x = self._input(input_key, law, observation)
        return scored(self._under(state_key, state, x, observation), log_drawn(law, x))
