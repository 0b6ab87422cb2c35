"""The auxiliary-channel bound on one stretch of a capture.

A filter that knows x runs through a warm-up, and picks a state. Both filters start there, so the
sum of log q(y | x) - log q(y) over the stretch is log r(x | y, the past) - log p(x) for a
normalised law r. By the chain rule its mean is a lower bound, for any q and any length.

Free particles would estimate log q(y) too low, and lift it. So a path of states is drawn from the
filter that knows x, and the other filter keeps that path and x alive (conditional SMC). The ratio
of the two estimates then has the mean r / p, with r the law of the symbols that a free filter would
draw. By Jensen's inequality the bound holds for any number of particles.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.forward import ForwardFilter
from jaxsmc.filters.grid import GridFilter
from jaxsmc.filters.kernel import Observation, Posterior, Truth, drive
from jaxsmc.filters.methods import Method
from jaxsmc.filters.particles import ParticleFilter, Population
from jaxsmc.filters.primitives import joined, rows_of
from jaxsmc.filters.systems import LinearState
from jaxsmc.model import Model, draw_initial, optional
from jaxsmc.rates.link import BITS_PER_NAT, Path
from jaxsmc.source import Source


class Scorer(eqx.Module):
    model: Model
    source: Source
    known: Method
    unknown: Method
    conditional: bool = eqx.field(static=True)
    warmup: int = eqx.field(static=True)
    length: int = eqx.field(static=True)


class Scores(NamedTuple):
    bits: Array
    """Of each step after the warm-up."""
    phases: Array | None
    """At each step of the path, from the symbols before it; None if the model has no phase."""
    states: Any
    """States with about those phases."""


class _Genealogy(eqx.Module):
    """A kernel whose output is the increment and each particle's parent."""

    kernel: Any

    def step(self, key: Array, state: Any, observation: Observation) -> tuple[Any, Any]:
        if not isinstance(self.kernel, ParticleFilter):
            state, nats = self.kernel.step(key, state, observation)
            return state, (nats, jnp.zeros(1, jnp.int32))
        state, nats, report = self.kernel.advance(key, state, observation, lists_family=False)
        return state, (nats, report.ancestors)


def _pick(key: Array, state: Any, weights: Array) -> Array:
    """The weights of resampled particles say little of the mode, so one of those is drawn."""
    if isinstance(state, Population):
        return jax.random.categorical(key, state.weights.log).astype(jnp.int32)
    return weights.argmax().astype(jnp.int32)


def _in_own_form(model: Any, states: Any) -> Any:
    """Undo `linear_parts`, by which a Kalman filter regroups the leaves of a model's state."""
    if not (isinstance(states, LinearState) and optional(model, "linear_parts")):
        return states
    shapes, form = jax.tree.flatten(eqx.filter_eval_shape(draw_initial, model, jax.random.key(0)))
    numbered = jax.tree.unflatten(form, range(len(shapes)))
    numbers = jax.tree.leaves(model.linear_parts(numbered))
    leaves = dict(zip(numbers, jax.tree.leaves(states), strict=True))
    return jax.tree.map(leaves.get, numbered)


def _lineage(states: Any, ancestors: Array, last: Array) -> Any:
    def back(index: Array, step: Any) -> tuple[Array, Any]:
        return step[1][index].astype(index.dtype), rows_of(step[0], index)

    return jax.lax.scan(back, last, (states, ancestors), reverse=True)[1]


@partial(jit_bounded, compiler_options=COMPILER_OPTIONS)
@eqx.filter_vmap(in_axes=(None, 0, 0, 0))
def score(scorer: Scorer, key: Array, path: Path, memory: Array | None) -> Scores:
    """For each chain. `memory` is the source's state after the warm-up."""
    model: Any = scorer.model
    known, unknown = scorer.known.build(model, None), scorer.unknown.build(model, scorer.source)
    keys, has_phase = iter(jax.random.split(key, 9)), optional(model, "phase")

    def readable(state: Any) -> Any:
        if isinstance(known, ForwardFilter) and state.edges is None:
            return state._replace(edges=jnp.zeros(known.symbol.shape))
        return state

    def posterior(state: Any) -> Posterior:
        law = known.posterior(state)
        return law._replace(states=_in_own_form(model, law.states))

    def track(state: Any) -> Any:
        if not has_phase:
            return None
        states, weights, _ = posterior(state)
        phases = jax.vmap(model.phase)(states)
        mean = jnp.arctan2((weights * jnp.sin(phases)).sum(), (weights * jnp.cos(phases)).sum())
        if isinstance(known, GridFilter):
            return mean, mean
        return mean, rows_of(states, jnp.cos(phases - mean).argmax())

    def record(state: Any) -> Any:
        return track(state), posterior(state).states if scorer.conditional else None

    head, steps = rows_of(path, slice(scorer.warmup)), jnp.arange(scorer.warmup)
    state = readable(known.init(next(keys)))
    state, _, early = drive(known, next(keys), state, Observation(head.x, head.y), steps, track)
    states, weights, _ = posterior(state)
    first = rows_of(states, _pick(next(keys), state, weights))
    if isinstance(known, GridFilter):  # this state is a bin's centre, and is to stay one
        first -= known.offset

    steps = jnp.arange(scorer.length)
    body = rows_of(path, slice(scorer.warmup, scorer.warmup + scorer.length))
    state, seen = readable(known.start(next(keys), first)), Observation(body.x, body.y)
    state, (given, ancestors), (late, states) = drive(
        _Genealogy(known), next(keys), state, seen, steps, record
    )
    truth = None
    if scorer.conditional:
        last = _pick(next(keys), state, posterior(state).weights)
        truth = Truth(_lineage(states, ancestors, last), body.x, jnp.ones(len(steps), bool))
    seen = Observation(None, body.y, truth=truth, pilot=body.sent.pilot)
    blind = drive(unknown, next(keys), unknown.start(next(keys), first, memory), seen, steps)[1]

    before = jnp.clip(jnp.arange(len(path.y)) - 1, 0, scorer.warmup + scorer.length - 1)
    tracked = rows_of(joined(early, late), before) if has_phase else (None, None)
    return Scores(jnp.where(given == -jnp.inf, given, given - blind) * BITS_PER_NAT, *tracked)
