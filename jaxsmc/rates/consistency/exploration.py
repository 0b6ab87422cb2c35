"""Finds the states at which the members of a model are checked."""

import jax
import numpy as np

from jaxsmc.rates.consistency.features import find_distinct_lanes
from jaxsmc.rates.consistency.sampler import BatchSampler, Chains, Step, take_lanes
from jaxsmc.rates.link import Link
from jaxsmc.rates.probes import ensemble

_NUM_ROUNDS = 6
_STEPS_PER_ROUND = 4
_MAX_LATE_STEP = 4096
_NUM_LATE_TIMES = ensemble.NUM_SNAPSHOTS + 3  # as in `probe_mixing`, whose program it shares
_MAX_GROWTH = 256  # of a late state over the early ones; a linear trend has 170


def explore_states(sampler: BatchSampler) -> Step:
    """Return a step from varied states. Lanes 2i and 2i + 1 have the same previous state.

    Half of the lanes restart from the distinct states in equal numbers, which finds rare regimes.
    """
    chains, lanes = sampler.start(), np.arange(sampler.num_lanes)
    for _ in range(_NUM_ROUNDS if sampler.has_state else 0):
        chains = sampler.advance(chains, _STEPS_PER_ROUND)
        distinct = find_distinct_lanes(chains.state, sampler.num_lanes)
        restarts = sampler.rng.choice(distinct, sampler.num_lanes)
        chains = take_lanes(chains, np.where(lanes % 4 < 2, lanes, restarts))
    if sampler.has_state and sampler.has("emit") and not sampler.has("stationary"):
        chains = _insert_late_states(sampler, chains)
    return sampler.step(take_lanes(chains, lanes & ~1))[1]


def _insert_late_states(sampler: BatchSampler, early: Chains) -> Chains:
    """Replace half of the lanes with states from as long after `initial` as a rate's chains are.

    A state that has grown without bound is left out, since its rounding would pass for a fault.
    """
    link, lanes = Link(sampler.source, sampler.model), np.arange(sampler.num_lanes)
    times = np.sort(np.append(sampler.rng.integers(_MAX_LATE_STEP, size=_NUM_LATE_TIMES), 0))
    initial = ensemble.initialize_chains(link)
    path = ensemble.advance_chains(link, initial, times.astype(np.int32), np.int32(0))
    index = sampler.rng.integers([_NUM_LATE_TIMES, ensemble.NUM_CHAINS], size=(len(lanes), 2))
    late = take_lanes(Chains(path.cursor, path.state), tuple(index.T))
    is_late = lanes % 8 < 4
    for before, after in zip(*map(jax.tree.leaves, (early.state, late.state)), strict=True):
        if before.dtype.kind in "fc":
            limit = _MAX_GROWTH * (np.abs(before).max(initial=0) or 1)
            is_late &= (np.abs(after) <= limit).reshape(len(lanes), -1).all(1)
    both = jax.tree.map(lambda *leaves: np.concatenate(leaves), early, late)
    return take_lanes(both, lanes + len(lanes) * is_late)
