"""The score-function term: the gradient that discrete draws in the simulation would hide.

A drawn symbol or state does not move when its probability does. Its effect on the mean density is
the gradient of its log probability, times the densities in a window of the steps that it affects.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.checks import is_traced
from jaxsmc.filters import contract
from jaxsmc.filters.branches import safe_log
from jaxsmc.filters.primitives import tangent_only
from jaxsmc.filters.scores import is_discrete, log_first
from jaxsmc.rates.horizons import CHUNK_LENGTH, MAX_BLOCKS, has_input_driven_state, measure_horizons
from jaxsmc.rates.link import Link, Path, Place, step_shapes

_PROBE_CHAINS = 16, 64
_MAX_CHUNKS_PER_BLOCK = 16


class Window(NamedTuple):
    """For how many steps a draw is taken to affect the density."""

    min_steps: int
    measures_input: bool = False
    """Whether the window of a symbol grows to the measured input horizon."""
    measures_state: bool = False
    """Whether the window of the channel's draws grows to the measured state horizon."""


def select_window(link: Link, min_steps: int, is_source_traced: bool) -> Window:
    """Return the window for `link`, which is measured only where a draw can have a long effect."""
    source: Any = link.source
    x = step_shapes(source, link.channel)[0]
    has_scored_state = link.holds_state or any(is_discrete(contract.state_shape(link.channel, x)))
    is_input_driven = has_input_driven_state(link.channel, x)
    return Window(
        min_steps,
        is_source_traced and (is_input_driven or source.automaton() is not None),
        is_input_driven
        or (has_scored_state and is_traced(link.channel) and not link.channel.homogeneous),
    )


def log_step_draws(link: Link, start: Place, path: Path) -> Array:
    """Return the log probabilities of each step's symbol, and of all its discrete draws."""
    symbols = jax.vmap(link.log_sent)(path.sent)
    return jnp.stack([symbols, link.log_draws(start.state, path)])


def log_initial_draws(link: Link, start: Place) -> Array:
    """Return the same two for the states from which a chain starts."""
    automaton = link.source and link.source.automaton()
    source_term = safe_log(automaton.stationary[start.cursor.memory]) if automaton else 0.0
    channel_term: Any = 0.0
    if link.state_table is not None:
        row = tuple(0 if index is None else index for index in start.cursor[::-1])
        channel_term = safe_log(link.state_table[*row, start.state.now])
    elif link.channel.stationary or not link.lead:  # the state still has its initial distribution
        channel_term = log_first(link.channel, start.state)
    return jnp.array([source_term, source_term + channel_term], float)


def compute_window_lengths(
    key: Array, link: Link, window: Window, num_chains: int, num_steps: int
) -> tuple[Any, Any]:
    """Return the window length of a symbol, and that of the channel's draws."""
    is_measured = window.measures_input, window.measures_state
    if not any(is_measured) or num_steps <= max(window.min_steps, 2 * CHUNK_LENGTH):
        return window.min_steps, window.min_steps
    num_chunks = num_steps // CHUNK_LENGTH
    chunks_per_block = min(-(-num_chunks // MAX_BLOCKS), _MAX_CHUNKS_PER_BLOCK)
    num_blocks = min(num_chunks // chunks_per_block, MAX_BLOCKS)
    count = min(max(num_chains, _PROBE_CHAINS[0]), _PROBE_CHAINS[1])
    # The probe has its own key, so that the window is independent of the sample that it weighs.
    key = jax.random.fold_in(key, 2**31 - 1)
    horizons = measure_horizons(key, link, count, num_blocks, chunks_per_block)
    lengths = jnp.clip(jnp.stack(horizons[:2]), window.min_steps, num_steps).astype(int)
    symbol, state = (lengths[i] if is_measured[i] else window.min_steps for i in range(2))
    return symbol, state


def compute_score_function_term(
    values: Array, is_scored: Array, log_draws: Array, lengths: tuple[Any, Any], two_sided: bool
) -> Array:
    """Return zero for each row, with the gradient of the draws' effects on that row's sum.

    Args:
        values: the densities, with axes [chain, row, step]; 0 where not `is_scored[chain, step]`.
        log_draws: with axes [chain, 2, step], as from `log_step_draws`.
        lengths: as from `compute_window_lengths`.
        two_sided: whether a draw affects earlier steps too, as in smoothing.
    """
    values = jax.lax.stop_gradient(jnp.where(jnp.isfinite(values), values, 0))
    totals, counts = values.sum(2), is_scored.sum(1, keepdims=True, dtype=float)
    if len(values) > 1:  # a baseline from the other chains is independent of this one's draws
        totals, counts = totals.sum(0) - totals, counts.sum() - counts
    centred = values - (totals / counts)[..., None] * is_scored[:, None]
    steps = jnp.arange(values.shape[2])

    def sum_windows(length: Any) -> Array:
        if isinstance(length, int) and length == 1:
            return centred
        sums = jnp.cumsum(jnp.pad(centred, ((0, 0), (0, 0), (1, 0))), 2)
        ends = steps - (length - 1) * two_sided, steps + length
        first, last = (jnp.take(sums, end, 2, mode="clip") for end in ends)
        return last - first

    log_draws = jnp.where(jnp.isfinite(log_draws), log_draws, 0)
    symbols, all_draws = log_draws[:, :1], log_draws[:, 1:]
    returns = sum_windows(lengths[1])
    terms = returns * all_draws
    if lengths[0] is not lengths[1]:
        terms += (sum_windows(lengths[0]) - returns) * symbols
    return tangent_only(terms.sum((0, 2)))
