"""The compiled programs of the probes, which simulate a link with no filter.

They run on the host with fixed seeds, so that a verdict depends on the link alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.devices import on_host
from jaxsmc.filters.contract import state_shape
from jaxsmc.filters.primitives import rows_of
from jaxsmc.filters.streams import make_heavy_tailed_key
from jaxsmc.filters.tracing import by_shapes, join_arrays, split_arrays
from jaxsmc.model import Model, State, defines
from jaxsmc.rates.goals import can_score
from jaxsmc.rates.link import Link, Place, step_shapes
from jaxsmc.rates.probes.jaxprs import evaluate_with_rounding_noise, find_jumping_elements
from jaxsmc.source import Cursor
from jaxsmc.sources.alphabet import energy

NUM_CHAINS = 128
NUM_SNAPSHOTS = 48
"""Of each chain. `evaluate_states` takes states with axes [snapshot, chain]."""

_NUM_RESPONSE_STEPS = 4  # in which the other parts of a state respond to one that was changed


class StateFeatures(NamedTuple):
    """Of one simulated step from each state, with axes [snapshot, chain]."""

    statistics: np.ndarray
    """Along a last axis, numbers whose means change if the rate does."""
    rounding_errors: np.ndarray
    """The change in the log-likelihood from an error of one ulp in each operation, in nats."""


def _compile_on_host(optimization_level: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile `function(link, *arrays)` to take and return NumPy arrays."""
    options = COMPILER_OPTIONS | {"xla_backend_optimization_level": optimization_level}

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @partial(jax.jit, static_argnums=0, compiler_options=options)
        def run_probe(structure: Any, arrays: list[Array], *arguments: Any) -> Any:
            return function(join_arrays(arrays, structure), *arguments)

        def call(link: Link, *arguments: Any) -> Any:
            arrays, structure = split_arrays(link)
            with on_host():
                return jax.device_get(run_probe(structure, jax.device_get(arrays), *arguments))

        return call

    return decorate


def advance_state(model: Model, key: Array, output_key: Array, state: State, x: Any) -> State:
    """Return the state after one step. The output is drawn only if `observe` may read it."""
    state = jax.tree.map(jnp.asarray, model.transition(key, state, x))
    if not defines(model, "observe"):
        return state
    return model.observe(state, x, model.emit(output_key, state, x))


@by_shapes
def _accepts_any_generator(link: Link) -> bool:
    """Return False for samplers that need JAX's default generator, as `jax.random.poisson` does."""
    x = step_shapes(link.source, link.channel)[0]
    arrays, structure = split_arrays(link)

    def draw(arrays: list[Array], state: State) -> Any:
        link, key = join_arrays(arrays, structure), make_heavy_tailed_key(jnp.uint32(0), False)
        x = link.source and link.source.draw(key)
        return link.channel.transition(key, state, x), link.channel.emit(key, state, x)

    try:
        jax.eval_shape(draw, arrays, state_shape(link.channel, x))
    except NotImplementedError:
        return False
    return True


def _make_key(link: Link, seed: Array, stream: int, is_heavy_tailed: Any = False) -> Array:
    """Return the key of one of four streams. `seed` is below 2^30."""
    if _accepts_any_generator(link):
        return make_heavy_tailed_key(4 * seed + stream, is_heavy_tailed)
    return jax.random.key(4 * seed + stream)


def _draw_input(link: Link, seed: Array, cursor: Cursor) -> tuple[Cursor, Any]:
    if link.source is None:
        return cursor, None
    cursor, sent = link.source.stream(_make_key(link, seed, 0)[None], cursor)
    return cursor, sent.x[0]


def _step(link: Link, place: Place, seed: Array, is_heavy_tailed: Any) -> Place:
    cursor, x = _draw_input(link, seed, place.cursor)
    keys = _make_key(link, seed, 1, is_heavy_tailed), _make_key(link, seed, 2)
    return Place(cursor, advance_state(link.channel, *keys, place.state, x))


@_compile_on_host(0)
def initialize_chains(link: Link) -> Place:
    return jax.vmap(partial(link.begin, jax.random.key(0)))(jnp.arange(NUM_CHAINS))[1]


@_compile_on_host(2)
def advance_chains(link: Link, chains: Place, times: Array, num_forced_steps: Array) -> Place:
    """Return the chains at each of `times[1:]`, from `chains` at `times[0]`.

    Before step `num_forced_steps`, the odd chains draw from a generator whose extreme values are
    frequent, and so make the transitions that are otherwise too rare to be observed.
    """
    indices = jnp.arange(len(jax.tree.leaves(chains)[0]), dtype=jnp.uint32)

    def step(time: Array, chains: Place) -> Place:
        is_forced = (time < num_forced_steps) & (indices % 2 == 1)
        seeds = time.astype(jnp.uint32) * NUM_CHAINS + indices
        return jax.vmap(partial(_step, link))(chains, seeds, is_forced)

    def run_interval(chains: Place, interval: tuple[Array, Array]) -> tuple[Place, Place]:
        chains = jax.lax.fori_loop(*interval, step, chains)
        return chains, chains

    return jax.lax.scan(run_interval, chains, (times[:-1], times[1:]))[1]


@_compile_on_host(0)
def evaluate_states(link: Link, places: Place) -> StateFeatures:
    """Each index has the same noise in every call, and each snapshot its own rounding errors."""
    model = link.channel

    def evaluate(place: Place, index: Array, signs: Any) -> tuple[Any, Any]:
        def step(place: Place, seed: Array) -> tuple[Place, Any]:
            cursor, x = _draw_input(link, seed, place.cursor)
            keys = jnp.stack([_make_key(link, seed, 1), _make_key(link, seed, 3)])
            successors = jax.vmap(model.transition, (0, None, None))(keys, place.state, x)
            state = jax.tree.map(lambda leaf: leaf[0], successors)
            y = model.emit(_make_key(link, seed, 2), state, x)
            return Place(cursor, model.observe(state, x, y)), (successors, x, y)

        seeds = _NUM_RESPONSE_STEPS * index + jnp.arange(_NUM_RESPONSE_STEPS, dtype=jnp.uint32)
        successors, inputs, y = jax.lax.scan(step, place, seeds)[1]
        state, x, y = rows_of(successors, -1, 0), rows_of(inputs, -1), rows_of(y, -1)
        if not can_score(model):
            return jnp.log1p(sum(energy(1.0 * leaf) for leaf in jax.tree.leaves(y)))[None], 0.0
        score, noisy = evaluate_with_rounding_noise(
            lambda state, y: model.log_likelihood(state, x, y), signs, state, y
        )
        # How well y tells the input from an earlier one, and the state from another successor.
        others = (
            model.log_likelihood(state, rows_of(inputs, 0), y),
            model.log_likelihood(rows_of(successors, -1, 1), x, y),
        )
        contrasts = jnp.clip(score - jnp.stack(others), -1e12, 1e12)
        return jnp.append(score, jnp.sign(contrasts) * jnp.log1p(abs(contrasts))), noisy - score

    shape = NUM_SNAPSHOTS, NUM_CHAINS
    signs = np.random.default_rng(0).integers(2**32, size=NUM_SNAPSHOTS, dtype=np.uint32)
    places = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), places)
    indices = jnp.arange(np.prod(shape), dtype=jnp.uint32)
    statistics, errors = jax.vmap(evaluate)(places, indices, signs.repeat(NUM_CHAINS))
    return StateFeatures(statistics.reshape(*shape, -1), errors.reshape(shape))


@_compile_on_host(0)
def compute_responses(link: Link, places: Place) -> Array:
    """Return the next outputs of each place, on common noise, with axes [place, number]."""
    model = link.channel

    def step(place: Place, seed: Array) -> tuple[Place, Array]:
        cursor, x = _draw_input(link, seed, place.cursor)
        state = jax.tree.map(
            jnp.asarray, model.transition(_make_key(link, seed, 1), place.state, x)
        )
        y = model.emit(_make_key(link, seed, 2), state, x)
        numbers = jnp.concatenate([jnp.ravel(1.0 * leaf) for leaf in jax.tree.leaves(y)])
        numbers = jnp.concatenate([numbers.real, numbers.imag])
        return Place(cursor, model.observe(state, x, y)), numbers[:: len(numbers) // 4 + 1]

    seeds = jnp.arange(_NUM_RESPONSE_STEPS, dtype=jnp.uint32)
    return jax.vmap(lambda place: jax.lax.scan(step, place, seeds)[1].ravel())(places)


@_compile_on_host(0)
def find_jumping_states(link: Link, place: Place, varies: list[Array]) -> list[Array]:
    """Return `find_jumping_elements` of one step. `varies` masks each leaf of the state."""
    key, x = jax.random.key(0), _draw_input(link, jnp.uint32(0), place.cursor)[1]

    def advance(state: State, key: Array, x: Any) -> State:
        return advance_state(link.channel, key, key, state, x)

    masks = varies, True, jax.tree.map(lambda _: True, x)
    return find_jumping_elements(advance, (place.state, key, x), masks)


def repeat_as_snapshots(chains: Place) -> Place:
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (NUM_SNAPSHOTS, *leaf.shape)), chains)
