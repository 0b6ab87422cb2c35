"""Whether a model's state forgets `initial`, and how long a burn-in that takes.

The burn-in check of a rate sees only what changes within its own length. This probe looks at the
state itself, in chains that run with no filter for up to 2^20 steps. Each element of it must

- vary within short stretches of each chain about as much as over all chains and times;
- or be constant, with no discrete decision that could change it later;
- or be a clock whose period the burn-in can cover;
- or not matter, as an unwrapped phase does not: moving it far along its path changes nothing.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsmc.defaults import MAX_ROUNDING_BITS
from jaxsmc.filters.contract import state_shape
from jaxsmc.filters.tracing import by_shapes, find_user_code, join_arrays, reads, split_arrays
from jaxsmc.model import Model, State, optional
from jaxsmc.rates.link import Link, Place, step_shapes
from jaxsmc.rates.probes import clocks, ensemble
from jaxsmc.rates.probes.ensemble import NUM_CHAINS, NUM_SNAPSHOTS
from jaxsmc.rates.probes.jaxprs import find_jump_sources
from jaxsmc.rates.probes.resolution import estimate_rounding_bits

MIN_BURN_IN_STEPS = 2048

_HORIZONS = 2**14, 2**16, 2**18, 2**20  # the snapshots of each span its last three quarters
_BURN_INS_PER_HORIZON = _HORIZONS[0] // MIN_BURN_IN_STEPS  # as long as a rate's burn-in check
_NUM_FORCED_STEPS = 512
_RECORDING_STEPS = 4096
_NUM_CLOCK_SAMPLES = 8  # for each snapshot of each chain
_NUM_SEGMENTS = 3
_MAX_SLOW_VARIANCE_FRACTION = 0.5  # a random walk or a trend has 0.67 to 0.9
_MODULUS_ROUNDING = 1e-7  # relative, in each step of a complex number that only rotates
_EXTRAPOLATION_RANGES = (
    (1, 16),
    (16, 256),
    (256, 4096),
    (4096, 65536),
)  # multiples of a displacement
_MAX_STATISTIC_CHANGE = 0.005
_MAX_Z_SCORE = 5


class Mixing(NamedTuple):
    burn_in_steps: int
    """The least that a rate's chains need; 0 if none is needed."""
    fault: str = ""
    """Why the state is not shown to have mixed; empty if it is."""
    chains: Place | None = None
    """States after the shortest burn-in, if any were simulated."""
    period: int = 1
    """Of the state's clocks, whose phases the burn-in must cover equally."""


class _Elements:
    """Converts states to and from real float64 arrays with a last axis over their elements.

    A complex number is its modulus and its angle, so that a phasor is a constant and a phase.
    """

    def __init__(self, shapes: State):
        with_paths, self._structure = jax.tree.flatten_with_path(shapes)
        self._shapes = [shape for _, shape in with_paths]
        self.names = [f"state{jax.tree_util.keystr(path)}" for path, _ in with_paths]
        kinds = np.array([shape.dtype.kind for shape in self._shapes])
        sizes = [shape.size * (1 + (shape.dtype.kind == "c")) for shape in self._shapes]
        self.leaf_index = np.repeat(np.arange(len(sizes)), sizes)
        self.is_continuous = np.isin(kinds, ["f", "c"])[self.leaf_index]
        is_complex = (kinds == "c")[self.leaf_index]
        self.is_modulus = is_complex & (is_complex.cumsum() % 2 == 1)

    def flatten(self, states: State) -> np.ndarray:
        columns = []
        for leaf, shape in zip(jax.tree.leaves(states), self._shapes, strict=True):
            leading = leaf.shape[: leaf.ndim - shape.ndim]
            if shape.dtype.kind == "c":
                leaf = np.stack([np.abs(leaf), np.angle(leaf)], -1)
            columns.append(leaf.reshape(*leading, -1).astype(float))
        return np.concatenate(columns, -1)

    def unflatten_mask(self, mask: np.ndarray) -> list[np.ndarray]:
        """Return a mask for each leaf. A complex number is masked if either of its parts is."""
        return [
            mask[self.leaf_index == index].reshape(*shape.shape, -1 if shape.size else 0).any(-1)
            for index, shape in enumerate(self._shapes)
        ]

    def flatten_mask(self, masks: list[np.ndarray]) -> np.ndarray:
        pairs = zip(masks, self._shapes, strict=True)
        return np.hstack([np.repeat(mask, 1 + (shape.dtype.kind == "c")) for mask, shape in pairs])

    def unflatten(self, values: np.ndarray) -> State:
        leaves = []
        for index, shape in enumerate(self._shapes):
            leaf: Any = values[..., self.leaf_index == index]
            if shape.dtype.kind == "c":
                leaf = leaf[..., ::2] * np.exp(1j * leaf[..., 1::2])
            elif shape.dtype.kind in "iu":  # with room for the steps that follow
                limits = np.iinfo(shape.dtype)
                if limits.bits > 16:  # clipping would give all of a counter's values one phase
                    leaf = np.fmod(leaf, min(limits.max, 2**53) - 8)
                leaf = leaf.round().clip(limits.min, limits.max)
            leaves.append(leaf.reshape(*values.shape[:-1], *shape.shape).astype(shape.dtype))
        return jax.tree.unflatten(self._structure, leaves)


@by_shapes
def _find_state_jump_sources(model: Model, x: Any) -> list[frozenset[int]]:
    """Return for each leaf of the state what reaches it through a discrete decision.

    The leaves of the previous state have their own indices. Higher ones are noise and input.
    """
    arrays, structure = split_arrays(model)
    key, state = jax.eval_shape(jax.random.key, 0), state_shape(model, x)

    def advance(state: State, key: Any, x: Any, arrays: list[Any]) -> State:
        return ensemble.advance_state(join_arrays(arrays, structure), key, key, state, x)

    num_variables = len(jax.tree.leaves((state, key, x)))
    sources = find_jump_sources(advance, state, key, x, arrays)
    return [frozenset(index for index in each if index < num_variables) for each in sources]


class _Window(NamedTuple):
    """The chains over the last three quarters of `horizon` steps."""

    horizon: int
    snapshots: Place
    values: np.ndarray
    """The elements of their states, with axes [snapshot, chain, element]."""
    has_moved: np.ndarray
    """For each element, whether it was ever seen away from its initial value."""
    earliest: Place
    """Chains with no forced noise, at the start of the first window."""


def _has_fixed_user_start(link: Link) -> bool:
    """A fixed start is stationary only if the state never moves, whatever the model declares."""
    channel = link.channel
    if link.state_table is not None or optional(channel, "lead_in"):
        return False
    if not find_user_code(split_arrays(channel)[1]):
        return False
    return not reads(channel, *step_shapes(link.source, channel)).initial_key


def probe_mixing(link: Link) -> Mixing:
    """Return the burn-in that the channel of `link` needs, or why none is known to be enough."""
    if link.is_stationary and not _has_fixed_user_start(link):
        return Mixing(0)
    x = step_shapes(link.source, link.channel)[0]
    shapes = state_shape(link.channel, x)
    if not sum(leaf.size for leaf in jax.tree.leaves(shapes)):
        return Mixing(0)
    if any(jax.dtypes.issubdtype(a.dtype, jax.dtypes.extended) for a in jax.tree.leaves(shapes)):
        return Mixing(MIN_BURN_IN_STEPS, "its state holds a PRNG key, which cannot be compared")
    elements, jump_sources = _Elements(shapes), _find_state_jump_sources(link.channel, x)
    initial = ensemble.initialize_chains(link)
    mixing = Mixing(MIN_BURN_IN_STEPS, "its state overflows or becomes NaN")
    for window in _simulate_windows(link, elements, initial):
        is_slow = _find_slow_elements(elements, window)
        is_latent = _find_latent_elements(link, elements, window, jump_sources)
        if link.is_stationary and not window.has_moved.any():
            return Mixing(0)
        is_clock = clocks.find_clocks(window.values)
        trajectory = _record_clocks(link, elements, initial, is_clock, window.horizon)
        period = clocks.find_period(trajectory[window.horizon // 4 :]) if is_clock.any() else None
        if period:
            is_slow, is_clock, trajectory = is_slow & ~is_clock, is_clock & False, trajectory[:, :0]
        elif is_clock.any():
            responses = _record_responses(link, elements, window, is_clock, trajectory)
            period = clocks.find_response_period(responses)
        suspects = _Suspects(is_slow, is_latent, is_clock, trajectory, period or 1)
        is_suspect = is_slow | is_latent | is_clock
        if not is_suspect.any() or _are_irrelevant(link, elements, window, suspects):
            return Mixing(window.horizon // _BURN_INS_PER_HORIZON, "", window.earliest, period or 1)
        index = np.argmax(is_latent if is_latent.any() else is_slow if is_slow.any() else is_clock)
        cause = "could jump but never did in" if is_latent[index] else "was still drifting after"
        fault = f"{elements.names[elements.leaf_index[index]]} {cause} {window.horizon:,} steps"
        mixing = Mixing(MIN_BURN_IN_STEPS, fault, window.earliest)
    return mixing


def _simulate_windows(link: Link, elements: _Elements, chains: Place) -> Iterator[_Window]:
    """Yield a window for each horizon, as long as the states stay finite."""
    first, earliest = elements.flatten(chains.state), None
    has_moved = np.zeros(first.shape[1], bool)
    rng = np.random.default_rng(0)
    for horizon in _HORIZONS:
        # Jittered times fall in step with no period.
        fractions = (np.arange(NUM_SNAPSHOTS) + rng.random(NUM_SNAPSHOTS)) / NUM_SNAPSHOTS
        start = horizon // 4
        lead = [start] * 3 if earliest else [0, _NUM_FORCED_STEPS, start]
        times = np.r_[lead, start + 3 * start * fractions, horizon].astype(np.int32)
        path = ensemble.advance_chains(link, chains, times, np.int32(_NUM_FORCED_STEPS))
        values = elements.flatten(path.state)
        # Forced noise may overflow a state, and such a chain is replaced by its neighbor.
        is_lost = (~np.isfinite(values) & np.isfinite(first)).any((0, 2))
        if is_lost[::2].any():
            return
        rows = np.arange(NUM_CHAINS) - is_lost
        values, first = values[:, rows], first[rows]
        earliest, chains = earliest or _index(path, (1, rows & ~1)), _index(path, (-1, rows))
        has_moved = has_moved | (values != first).any((0, 1))
        values = np.nan_to_num(values[2:-1], posinf=0, neginf=0)
        yield _Window(horizon, _index(path, (slice(2, -1), rows)), values, has_moved, earliest)


def _record_clocks(
    link: Link, elements: _Elements, initial: Place, is_clock: np.ndarray, num_steps: int
) -> np.ndarray:
    """Return the elements for which `is_clock` at every step, with axes [step, element]."""
    chain, parts = _index(initial, slice(1)), [np.zeros((0, is_clock.sum()))]
    for start in range(0, num_steps * bool(is_clock.any()), _RECORDING_STEPS):
        times = start + np.arange(_RECORDING_STEPS + 1, dtype=np.int32)
        path = ensemble.advance_chains(link, chain, times, np.int32(0))
        parts.append(elements.flatten(path.state)[:, 0, is_clock])
        chain = _index(path, -1)
    return np.concatenate(parts)


def _record_responses(
    link: Link, elements: _Elements, window: _Window, is_clock: np.ndarray, trajectory: np.ndarray
) -> np.ndarray:
    """Return the outputs of one state with its clocks at each late step of `trajectory`."""
    places = _index(window.snapshots, (0, np.zeros(_RECORDING_STEPS, int)))
    values, parts = elements.flatten(places.state), []
    late = trajectory[window.horizon // 4 :][: 2 * clocks.MAX_PERIOD]
    for part in np.split(late, len(late) // _RECORDING_STEPS):
        values[:, is_clock] = part
        states = elements.unflatten(values)
        parts.append(ensemble.compute_responses(link, places._replace(state=states)))
    return np.concatenate(parts)


def _index(places: Place, index: Any) -> Place:
    return jax.tree.map(lambda leaf: leaf[index], places)


def _find_slow_elements(elements: _Elements, window: _Window) -> np.ndarray:
    """Return which elements vary too slowly, by Gelman and Rubin's criterion on split chains."""
    values, num_steps = window.values, window.horizon
    rounding = elements.is_modulus * _MODULUS_ROUNDING * np.abs(values).max(0)
    is_constant = (np.ptp(values, axis=0) <= num_steps * rounding).all(0)
    differs = (np.ptp(values[-1], axis=0) > 2 * num_steps * rounding) & is_constant
    if differs.any():  # a random constant may give each chain a distribution of its own
        values = values - values.mean(0) * elements.is_continuous
    within = values.reshape(_NUM_SEGMENTS, -1, *values.shape[1:]).var(1).mean((0, 1))
    return ~is_constant & (within < (1 - _MAX_SLOW_VARIANCE_FRACTION) * values.var((0, 1)))


def _find_latent_elements(
    link: Link, elements: _Elements, window: _Window, jump_sources: list[frozenset[int]]
) -> np.ndarray:
    """Return which elements are constant, though a rare event or a long count could change them.

    One that has moved, and has come to the same value in all chains, has settled.
    """
    values, has_moved = window.values, window.has_moved.copy()
    is_constant = (values == values[0]).all((0, 1))
    moduli = np.flatnonzero(elements.is_modulus)
    is_constant[moduli] = is_constant[moduli + 1] = is_constant[moduli] & is_constant[moduli + 1]
    constant_leaves = set(range(len(jump_sources))) - set(elements.leaf_index[~is_constant])
    can_jump = np.array([bool(sources - constant_leaves) for sources in jump_sources])
    has_moved[moduli] = has_moved[moduli + 1] = has_moved[moduli] | has_moved[moduli + 1]
    is_settled = has_moved & (values[0] == values[0, 0]).all(0)
    is_latent = is_constant & can_jump[elements.leaf_index] & ~is_settled
    if is_latent.any():  # the test of each element needs a compilation
        place, varies = _index(window.snapshots, (0, 0)), elements.unflatten_mask(~is_constant)
        is_latent &= elements.flatten_mask(ensemble.find_jumping_states(link, place, varies))
    return is_latent


class _Suspects(NamedTuple):
    """The elements that are not shown to have mixed."""

    is_slow: np.ndarray
    is_latent: np.ndarray
    is_clock: np.ndarray
    """Of clocks with no known period."""
    trajectory: np.ndarray
    """From `_record_clocks`."""
    period: int
    """Of the effect of those clocks on the outputs; 1 if none was found."""


def _are_irrelevant(link: Link, elements: _Elements, window: _Window, suspects: _Suspects) -> bool:
    """Return whether the outputs keep their statistics at later values of the `suspects`.

    A slow element is moved by multiples of its displacement over the window: of the part that all
    chains share, and of the random rest. A latent element is moved by multiples of its own size.
    """
    (is_slow, is_latent, is_clock, trajectory, period), values = suspects, window.values
    displacements = (values[-1] - values[0]) * is_slow
    moves_steadily = (displacements != 0).mean(0) > 0.75
    if (is_slow & ~moves_steadily).any() or (is_latent & ~elements.is_continuous).any():
        return False
    rng, shape = np.random.default_rng(0), values.shape[:2]
    drift, spread = displacements.mean(0), displacements.std(0) * ~is_clock
    drift *= abs(drift) > _MAX_Z_SCORE * spread / math.sqrt(NUM_CHAINS)
    spread += is_latent * (np.abs(values).max((0, 1)) + 1)
    fractions, noise = rng.random((*shape, 1)), rng.normal(size=values.shape)

    def evaluate(values: np.ndarray) -> ensemble.StateFeatures:
        with np.errstate(over="ignore"):
            states = elements.unflatten(values)
        return ensemble.evaluate_states(link, window.snapshots._replace(state=states))

    def set_clocks(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        values = values.copy()
        values[..., is_clock] = trajectory[steps]
        return values

    def list_futures(present: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield later values, and whether they are distant.

        Each changes one kind of element, so that a random phase adds no noise to a counter's test.
        """
        for low, high in _EXTRAPOLATION_RANGES:
            spans = low + (high - low) * fractions
            if drift.any():
                yield np.where(drift != 0, values[-1] + spans * drift, present), low > 1
            if spread.any():
                yield present + spans * spread * noise, low > 1

    present = np.where(drift != 0, values[-1] - fractions * drift, values)
    if is_clock.any():
        burn_in_steps = period * math.ceil(window.horizon / _BURN_INS_PER_HORIZON / period)
        many = _NUM_CLOCK_SAMPLES, *shape
        scored_steps = clocks.draw_scored_steps(rng, burn_in_steps, many)
        all_steps = rng.integers(len(trajectory) // period * period, size=many)
        samples = (
            np.stack([evaluate(set_clocks(present, each)).statistics for each in steps])
            for steps in (scored_steps, all_steps)
        )
        if _have_different_means(*samples):
            return False
        present = set_clocks(present, scored_steps[0])
    statistics = evaluate(present).statistics
    for future, is_distant in list_futures(present):
        features = evaluate(future)
        if is_distant and estimate_rounding_bits(features.rounding_errors) > MAX_ROUNDING_BITS:
            continue  # so far from 0, rounding would change any statistic
        if _have_different_means(statistics, features.statistics):
            return False
    return True


def _have_different_means(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether paired samples, with a last axis over statistics, differ significantly."""
    with np.errstate(invalid="ignore"):
        changes = (second.astype(float) - first).reshape(-1, first.shape[-1])
        limit = _MAX_STATISTIC_CHANGE + _MAX_Z_SCORE * changes.std(0) / math.sqrt(len(changes))
        return not (abs(changes.mean(0)) <= limit).all()  # True for NaN
