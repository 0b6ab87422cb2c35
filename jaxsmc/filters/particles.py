"""The particle filter: many copies of a one-particle kernel, weighted and resampled.

The product of the mean weights is an unbiased estimate of the likelihood, so its logarithm is too
low on average. Given the simulated path, the same filter can keep that path alive in one particle
(conditional SMC), and the logarithm is then too high. The two bracket the truth.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.filters.kalman import Belief
from jaxsmc.filters.kernel import Observation, Posterior
from jaxsmc.filters.lookahead import Spawn
from jaxsmc.filters.moves import Move, Particle
from jaxsmc.filters.primitives import (
    flatten_pairs,
    from_columns,
    frozen,
    once,
    take,
    tangent_only,
    to_columns,
)
from jaxsmc.filters.propagation import (
    Branching,
    Cloud,
    Direct,
    Matching,
    Offspring,
    Parents,
    family,
)
from jaxsmc.filters.resampling import Resampled, Resampling
from jaxsmc.filters.schemes import Kept
from jaxsmc.filters.streams import particle_keys, spare_key, two_keys
from jaxsmc.filters.weights import Weights, equal_weights, gained, normalise
from jaxsmc.model import State

_SCORE_TAG = 2**31 - 1


class Population(NamedTuple):
    """Particles after weighting and before resampling."""

    stored: Any
    weights: Weights
    kept: Array  # the slot of the simulated path, in a conditional filter
    step: Array  # how many steps it has taken
    age: Array  # and how many since it was resampled
    log_scores: Array | None  # of the outputs ahead, if it looks there

    @property
    def particles(self) -> Particle:
        return from_columns(self.stored)

    def with_particles(self, particles: Particle) -> "Population":
        return self._replace(stored=_store(particles))


def _store(particles: Particle) -> Particle:
    """A Kalman filter's arithmetic is on whole arrays, so a `Belief` is left as it is."""
    state = particles.state
    return (
        particles if isinstance(state, Belief) else particles._replace(state=to_columns(state, 1))
    )


def _with_keys(function: Callable[[Spawn], Any]) -> Any:
    try:
        return function(lambda *request: once(particle_keys(*request)))
    except NotImplementedError:  # jax.random.poisson accepts JAX's default keys only
        return function(jax.random.split)


class Report(NamedTuple):
    """What inference needs of a step, besides the new population."""

    ancestors: Array
    resampled: Array
    family: Cloud | None  # every child, where that gives better estimates than those drawn
    depth: Array | None


class ParticleFilter(eqx.Module):
    kernel: Move
    resampling: Resampling
    num_particles: int = eqx.field(static=True)
    propagation: Direct | Branching | Matching = eqx.field(default_factory=Direct)
    forecasts: bool = eqx.field(static=True, default=False)  # resample by the coming output

    @property
    def looks_ahead(self) -> bool:
        branching = self.propagation
        return bool(
            self.resampling.lookahead or (isinstance(branching, Branching) and branching.lookahead)
        )

    def _fresh(self, particles: Particle, kept: Array) -> Population:
        size, zero = self.num_particles, jnp.int32(0)
        log_scores = jnp.zeros(size) if self.looks_ahead else None
        return Population(_store(particles), equal_weights(size), kept, zero, zero, log_scores)

    def init(self, key: Array) -> Population:
        def begin(key: Array) -> tuple[Particle, Array]:
            return self.kernel.init(key), tangent_only(self.kernel.log_start(key))

        particles, scores = _with_keys(
            lambda spawn: jax.vmap(begin)(spawn(key, self.num_particles))
        )
        population = self._fresh(particles, jnp.int32(0))
        weights = population.weights._replace(unnormalised_log=scores)
        return population._replace(weights=weights)

    def start(self, key: Array, model_state: State, memory: Array | None = None) -> Population:
        size, particle = self.num_particles, self.kernel.start(model_state, memory)
        particles = jax.tree.map(lambda a: jnp.broadcast_to(a, (size, *a.shape)), particle)
        kept = jax.random.bits(spare_key(key), dtype=jnp.uint32) % size
        return self._fresh(particles, kept.astype(jnp.int32))

    def posterior(self, state: Population) -> Posterior:
        return self.kernel.posterior(state.particles, jnp.exp(state.weights.log))

    def step(
        self, key: Array, state: Population, observation: Observation
    ) -> tuple[Population, Array]:
        return self.advance(key, state, observation, lists_family=False)[:2]

    def advance(
        self, key: Array, state: Population, observation: Observation, lists_family: bool
    ) -> tuple[Population, Array, Report]:
        return _with_keys(lambda spawn: self._advance(spawn, key, state, observation, lists_family))

    def _advance(
        self,
        spawn: Spawn,
        key: Array,
        state: Population,
        observation: Observation,
        lists_family: bool,
    ) -> tuple[Population, Array, Report]:
        ancestors, log_weights, kept, due = self._resample(spawn, key, state, observation)
        particles = from_columns(jax.tree.map(lambda leaf: take(leaf, ancestors), state.stored))
        parents = Parents(particles, log_weights, state.kept if kept is None else kept, key, spawn)
        offspring = self._propagate(parents, observation, lists_family)
        particles, log_weights, log_scores = offspring.drawn
        # On a GPU too: fused with a reduction, a move is split into kernels with many temporaries.
        weights, increment = normalise(jax.lax.optimization_barrier(log_weights))
        is_plain = self.resampling.equalises and not (self.looks_ahead or self.resampling.priority)
        if observation.missing is not None and is_plain:  # the total is 1 but for rounding
            is_rounding = observation.missing & jnp.isfinite(increment)
            increment -= jnp.where(is_rounding, jax.lax.stop_gradient(increment), 0)
        if offspring.parents is not None:
            ancestors = take(ancestors, offspring.parents)
        age = jnp.where(due, 1, state.age + 1)
        return (
            Population(_store(particles), weights, offspring.kept, state.step + 1, age, log_scores),
            increment,
            Report(ancestors, due, offspring.family, offspring.depth),
        )

    def _resample(
        self, spawn: Spawn, key: Array, state: Population, observation: Observation
    ) -> Resampled:
        log_scores, truth = state.log_scores, observation.truth
        move, particles, seen = frozen((self.kernel, state.particles, observation))
        if self.forecasts and log_scores is None:
            keys = spawn(jax.random.fold_in(key, _SCORE_TAG), self.num_particles)
            seen = seen._replace(truth=None)
            log_scores = jax.vmap(move.forecast, (0, 0, None))(keys, particles, seen)
        if priority := self.resampling.priority:
            states = move.posterior(particles, state.weights.relative).states
            asked = jax.vmap(lambda s: priority(s, state.step), axis_size=self.num_particles)
            own = jnp.asarray(asked(states), float)
            if own.ndim != 1:
                raise ValueError(f"priority must return one number; got shape {own.shape[1:]}")
            log_scores = own if log_scores is None else own + log_scores
        return self.resampling(
            two_keys(spare_key(key))[0],
            state.weights,
            truth and Kept(state.kept, truth.keep),
            log_scores=log_scores,
            step=state.step,
            age=state.age,
        )

    def _propagate(
        self, parents: Parents, observation: Observation, lists_family: bool
    ) -> Offspring:
        offspring = self.propagation(self.kernel, parents, observation)
        if lists_family and offspring.family is None:
            children, gains, _ = family(self.kernel, parents, observation)
            everyone = flatten_pairs(Cloud(children, gained(parents.log_weights, gains)))
            offspring = offspring._replace(family=everyone)
        if (lookahead := self.resampling.lookahead) is None:
            return offspring
        drawn, key = offspring.drawn, jax.random.fold_in(parents.key, _SCORE_TAG)
        log_scores, depth = lookahead.explore(
            self.kernel, key, parents.spawn, drawn.particles, parents.size, observation
        )
        return offspring._replace(
            drawn=drawn._replace(log_scores=log_scores),
            family=offspring.family and offspring.family._replace(log_scores=None),
            depth=depth,
        )


class SingleFilter(eqx.Module):
    """One particle that draws nothing is an exact filter: it follows the state, or its law."""

    kernel: Move

    def init(self, key: Array) -> Particle:
        return self.kernel.init(key)

    def start(self, key: Array, model_state: State, memory: Array | None = None) -> Particle:
        return self.kernel.start(model_state, memory)

    def posterior(self, state: Particle) -> Posterior:
        return self.kernel.posterior(jax.tree.map(lambda leaf: leaf[None], state), jnp.ones(1))

    def step(self, key: Array, state: Particle, observation: Any) -> tuple[Particle, Array]:
        return self.kernel.step(key, state, observation._replace(truth=None))
