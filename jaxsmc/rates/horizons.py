"""For how many steps a draw affects a link, measured by simulation.

A horizon is about four time constants. It comes from the correlation between the means of adjacent
blocks of steps, which shows a slow component even where a fast one has most of the variance.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from jaxsmc.channels.finite import FiniteStateChannel
from jaxsmc.channels.isi import Filtered
from jaxsmc.checks import is_traced
from jaxsmc.compilation import QUICK_COMPILER_OPTIONS
from jaxsmc.fields import replaced
from jaxsmc.filters import contract
from jaxsmc.filters.primitives import frozen
from jaxsmc.filters.tracing import by_shapes, join_arrays, split_arrays
from jaxsmc.model import Model
from jaxsmc.rates.link import Link, Place
from jaxsmc.rates.stationary import has_own_dynamics

CHUNK_LENGTH = 16
MAX_BLOCKS = 128
_MAX_FEATURES = 32  # of one array of the state
_MIN_OVERLAP = 0.2  # of the rows of a transition matrix that forgets within `CHUNK_LENGTH` steps
_MIN_Z_SCORE = 5.0
_MIN_CORRELATION = 0.1
_ROUNDING_POWER = 1e-9  # of a difference, relative to the power of the feature


class Horizons(NamedTuple):
    """In steps; 0 if below `CHUNK_LENGTH`, and infinite for a state that never changed."""

    input: Array
    """Of the effect of one symbol on later symbols and states."""
    state: Array
    """Of the effect of any draw on later states."""
    transient: Array
    """After which the outputs no longer show the distribution of the initial state."""


def has_input_driven_state(channel: Model, x: Any) -> bool:
    """Return whether `x` may have a lasting effect on the state, apart from an ISI delay line."""
    if isinstance(channel, Filtered):
        dtype = jnp.result_type(x.dtype, channel.taps.dtype, float)
        return has_input_driven_state(channel.channel, jax.ShapeDtypeStruct((), dtype))
    if isinstance(channel, FiniteStateChannel) and has_own_dynamics(channel):
        if is_traced(channel):
            return True
        moves = np.asarray(channel.moves)
        is_fast = moves.min(0).sum(-1).min() > _MIN_OVERLAP  # Doeblin's condition, for every input
        return not (is_fast or (moves == moves[:, :1]).all())
    return not channel.homogeneous and _reads_input(channel, x)


@by_shapes
def _reads_input(channel: Model, x: Any) -> bool:
    def advance(x: Any, channel: Model, key: Array, state: Any) -> Any:
        state = channel.transition(key, state, x)
        return channel.observe(state, x, channel.emit(key, state, x))

    key, state = jax.eval_shape(jax.random.key, 0), contract.state_shape(channel, x)
    program = eqx.filter_make_jaxpr(advance)(x, channel, key, state)[0].jaxpr
    is_used = dce_jaxpr(program, True)[1]
    first = len(is_used) - len(program.invars)
    return any(is_used[first : first + len(jax.tree.leaves(x))])


def _average_features(sequence: Any) -> Array:
    """Return the means over time of the elements of `sequence`, and of their squares."""
    columns = []
    for leaf in jax.tree.leaves(sequence):
        leaf = leaf.reshape(len(leaf), -1)
        if (size := leaf.shape[1]) > _MAX_FEATURES:
            leaf = leaf[:, np.linspace(0, size - 1, _MAX_FEATURES).astype(int)]
        columns += [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]
    values = jnp.concatenate(columns, 1, dtype=float)
    return jnp.concatenate([values.mean(0), (values**2).mean(0)])


def _estimate_horizon(deviations: Array, power: Array, block_length: Any) -> Array:
    """`deviations[chain, block, feature]` have mean 0; `power` is that of each raw feature."""
    is_resolved = (deviations**2).mean((0, 1)) > _ROUNDING_POWER * power
    count = deviations.shape[1]
    indices = jnp.arange(count)

    def analyze_scale(blocks: Array, scale: Array) -> tuple[Array, Array]:
        """The first count // scale of `blocks` are means over `scale` of the original ones."""
        is_pair = (indices[1:] < count // scale)[:, None]
        earlier, later = (jnp.where(is_pair, part, 0) for part in (blocks[:, :-1], blocks[:, 1:]))
        products = earlier * later
        moments = jnp.stack([products, products**2, (earlier - later) ** 2]).sum((1, 2))
        merged = sum(jnp.take(blocks, 2 * indices + i, 1, mode="clip") for i in range(2)) / 2
        return merged, moments  # type: ignore[return-value]

    scales = 2 ** np.arange(count.bit_length() - 1)
    moments = jax.lax.scan(analyze_scale, deviations, jnp.asarray(scales))[1]
    products, squares, changes = moments.swapaxes(0, 1)
    # The ratio is rho / (1 - rho): 3 tau / (2 block length) for short blocks of an AR(1).
    ratios = 2 * products / changes
    is_significant = products > _MIN_Z_SCORE * jnp.sqrt(squares)
    is_correlated = is_resolved & is_significant & (ratios > _MIN_CORRELATION)
    steps = block_length * scales[:, None] * jnp.maximum(3 * ratios, 1)
    return jnp.where(is_correlated, steps, 0).max()


def _estimate_transient(outputs: Array, block_length: Any) -> Array:
    """Compare blocks [n, 2n) of `outputs[chain, block, feature]` with the last half of them."""
    num_chains, count, _ = outputs.shape
    starts = 2 ** np.arange(max(count // 2, 2).bit_length() - 1)
    ranges = [(start, 2 * start) for start in starts.tolist()] + [(count // 2, count)]
    weights = np.float32([np.isin(range(count), range(a, b)) / (b - a) for a, b in ranges])
    means = jnp.einsum("rb,cbf->crf", weights, outputs, precision="highest")
    changes = means[:, :-1] - means[:, -1:]
    limit = _MIN_Z_SCORE * changes.std(0) / num_chains**0.5 + 1e-4 * abs(means[:, -1].mean(0))
    has_changed = (abs(changes.mean(0)) > limit).any(1)
    return jnp.where(has_changed, 4.0 * starts * block_length, 0).max()


def measure_horizons(
    key: Array, link: Link, num_chains: int, num_blocks: int, chunks_per_block: Any
) -> Horizons:
    """Simulate pairs of chains that share the channel's noise and differ in their inputs.

    The difference within a pair is the part of the state that the input drives. No filter runs.
    """
    link = frozen(replaced(link, lead=0, shadow=None))
    channel = link.channel

    def simulate_blocks(index: Array, input_index: Array) -> tuple[Array, Array]:
        (keys, own), (other_keys, other) = (link.begin(key, i) for i in (index, input_index))
        keys = keys._replace(inputs=other_keys.inputs)

        def simulate_chunk(position: Place, chunk_index: Any) -> tuple[Place, Any]:
            steps = chunk_index * CHUNK_LENGTH + jnp.arange(CHUNK_LENGTH)
            position, path = link.simulate(keys, position, steps)
            log_likelihoods = jax.vmap(channel.log_likelihood)(path.states, path.x, path.y)
            parts = (path.states, path.x), (path.y, log_likelihoods)
            return position, tuple(map(_average_features, parts))

        def add_chunk(chunk_index: Array, carry: Any) -> Any:
            position, means = simulate_chunk(carry[0], chunk_index)
            return position, jax.tree.map(lambda a, b: a + b / chunks_per_block, carry[1], means)

        first = own._replace(cursor=other.cursor)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(simulate_chunk, first, 0)[1])

        def simulate_block(position: Place, block_index: Array) -> Any:
            start = block_index * chunks_per_block
            return jax.lax.fori_loop(start, start + chunks_per_block, add_chunk, (position, zeros))

        return jax.lax.scan(simulate_block, first, jnp.arange(num_blocks))[1]

    indices = jnp.arange(2 * num_chains)
    states, outputs = jax.vmap(simulate_blocks)(indices % num_chains, indices)
    reference, paired = states[:num_chains], states[num_chains:]
    deviations = jnp.stack([reference - paired, reference - reference.mean(0)])
    power, block_length = (states**2).mean((0, 1)), CHUNK_LENGTH * chunks_per_block
    horizons = jax.vmap(_estimate_horizon, (0, None, None))(deviations, power, block_length)
    transient = _estimate_transient(outputs[:num_chains], block_length)
    return Horizons(horizons[0], horizons.max(), transient)


def run_horizon_probe(key: Array, link: Link, num_chains: int, chunks_per_block: int) -> Horizons:
    """Return `measure_horizons` over `MAX_BLOCKS` blocks, from one program for every length."""
    arrays, static = split_arrays(link)
    return _run_probe(static, num_chains, arrays, key, np.int32(chunks_per_block))


@partial(jax.jit, static_argnums=(0, 1), compiler_options=QUICK_COMPILER_OPTIONS)
def _run_probe(static: Any, num_chains: int, arrays: Any, key: Array, count: Array) -> Horizons:
    return measure_horizons(key, join_arrays(arrays, static), num_chains, MAX_BLOCKS, count)
