"""The long-run distribution of a finite-state channel's state under a given source."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmc.channels.finite import FiniteStateChannel
from jaxsmc.checks import is_traced
from jaxsmc.model import Model
from jaxsmc.source import Source

MAX_JOINT_STATES = 1024
"""Of the source and the channel together. A matrix product costs its cube."""

_MAX_TABLE_SIZE = 2**20
_MAX_SQUARINGS = 140  # 2^140 steps outlast the smallest float32 probability


def compute_state_table(source: Source | None, channel: Model) -> Any:
    """Return P(channel state | pilot clock, source memory) in the long run, with that axis order.

    It is the time average of the chain that starts from `channel.initial`, so it is also defined
    for a periodic or a reducible chain.

    Returns:
        None if `channel` is no `FiniteStateChannel`, is already stationary, or is too large.
    """
    if not (source and source.num_points and has_own_dynamics(channel)) or channel.stationary:
        return None
    automaton, points = source.automaton(), source.sendable()
    memories: Any
    if automaton is None:
        log_priors, memories = source.alphabet()[1][None], np.ones(1)
        successors = np.zeros(log_priors.shape, int)
    else:
        log_priors, successors, memories = automaton
    model: Any = channel
    period = 1 if source.pilot is None else source.period  # type: ignore[attr-defined]
    num_states = len(memories) * len(model.first)
    if is_traced(period) or num_states > min(MAX_JOINT_STATES, _MAX_TABLE_SIZE / int(period)):
        return None

    arrays = log_priors, memories, points.real, model.moves, model.first
    xp: Any = jnp if is_traced(arrays) else np
    log_priors, memories, points, moves, first = (xp.asarray(a, float) for a in arrays)
    moves = moves[:, points.astype(int)]
    follows = successors[..., None] == np.arange(len(memories))  # [memory, symbol, next memory]
    with jax.default_matmul_precision("highest"):
        symbol_steps = xp.exp(log_priors)[..., None] * follows
        data_moves = moves[:, : source.num_points]
        data_step = xp.einsum("mxn,sxt->msnt", symbol_steps, data_moves).reshape(num_states, -1)
        first_step = data_step
        if source.pilot is not None:  # the source waits
            first_step = xp.kron(xp.eye(len(memories)), moves[:, -1])
        start = xp.outer(memories, first).ravel()
        table = _compute_phase_distributions(start, first_step, data_step, int(period), xp)
    table = table.reshape(int(period), len(memories), -1)
    totals = table.sum(-1, keepdims=True)
    table = xp.where(totals > 0, table / xp.where(totals > 0, totals, 1), first)
    return table.astype(model.first.dtype)


def has_own_dynamics(channel: Model) -> bool:
    """Return whether `moves` and `first` describe the state, which a subclass may have changed."""
    return isinstance(channel, FiniteStateChannel) and all(
        getattr(type(channel), name) is getattr(FiniteStateChannel, name)
        for name in ("initial", "transition", "observe")
    )


def _compute_phase_distributions(
    start: Any, first_step: Any, other_step: Any, period: int, xp: Any
) -> Any:
    """Return the long-run distribution before each step of a cycle of `period` transition matrices.

    The chain has the distribution `start` at a uniformly random step of the cycle.
    """

    def apply_steps(distribution: Any) -> Any:
        """Return `distribution` after 0, ..., period - 1 of `other_step`, by doubling."""
        rows, power = distribution[None], other_step
        while len(rows) < period:
            rows, power = xp.vstack([rows, rows @ power]), _normalize_rows(power @ power)
        return rows[:period]

    cycle = first_step @ _compute_power(other_step, period - 1, xp)
    # A chain that starts at step 0 is there already; the others get there by `other_step` alone.
    at_first_step = apply_steps(start).mean(0) @ compute_cesaro_limit(cycle, xp)
    return xp.vstack([at_first_step, apply_steps(at_first_step @ first_step)[:-1]])


def _normalize_rows(matrix: Any) -> Any:
    return matrix / matrix.sum(1, keepdims=True)


def _compute_power(matrix: Any, exponent: int, xp: Any) -> Any:
    return _normalize_rows(xp.linalg.matrix_power(_normalize_rows(matrix), exponent))


def compute_cesaro_limit(matrix: Any, xp: Any) -> Any:
    """Return the limit of the mean of the first n powers of a stochastic `matrix`.

    The lazy chain has the same limit and no period. Squaring it subtracts nothing, so probabilities
    far below the rounding of 1 keep their digits.
    """
    lazy = _normalize_rows(matrix + xp.eye(len(matrix)))
    if xp is jnp:
        return jax.lax.fori_loop(0, _MAX_SQUARINGS, lambda _, m: _normalize_rows(m @ m), lazy)
    for _ in range(_MAX_SQUARINGS):
        previous, lazy = lazy, _normalize_rows(lazy @ lazy)
        lazy[lazy < 1e-150] = 0  # products of these would be slow subnormal numbers
        if np.allclose(lazy, previous, rtol=1e-9, atol=0):
            break
    return lazy
