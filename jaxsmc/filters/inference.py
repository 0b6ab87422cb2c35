"""A filter together with the estimates that are asked of it, as one kernel."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.fields import replaced
from jaxsmc.filters.kalman import KalmanMove
from jaxsmc.filters.kernel import Observation, Posterior, drive
from jaxsmc.filters.particles import ParticleFilter, Report, SingleFilter
from jaxsmc.filters.primitives import joined, rows_of
from jaxsmc.filters.resampling import Resampling
from jaxsmc.filters.smoothing import (
    Entry,
    scored_weights,
    smoother_for,
    with_hindsight,
    with_inputs,
)
from jaxsmc.filters.summaries import Summariser, Summary
from jaxsmc.filters.tracing import reads
from jaxsmc.source import Source

FULL = "full"
_PREDICTION_TAG = 2**31 - 2
_SMOOTHING_TAG = 2**31 - 3
_SCOUT_TAG = 2**31 - 4


class History(NamedTuple):
    """Every step's posterior, taken before resampling."""

    posterior: Posterior
    ancestors: Array | None
    """The slot of each particle's parent in the step before; None without particles."""


class Row(NamedTuple):
    """The output of one step."""

    increment: Array
    filtered: Summary
    resampled: Array
    depth: Array | None
    predicted: Summary | None
    smoothed: Summary | None  # of the step that lies `lag` back
    history: History | None
    entry: Entry | None  # for full smoothing


class Carry(NamedTuple):
    state: Any
    step: Array
    tape: Entry | None = None  # the last `lag` steps, the newest first


class Wanted(eqx.Module):
    summarise: Summariser
    lag: Any = eqx.field(static=True)  # None, a number of steps, or FULL
    horizon: int = eqx.field(static=True)
    history: bool = eqx.field(static=True)


def _never_resampling(kernel: ParticleFilter | SingleFilter) -> ParticleFilter:
    size = kernel.num_particles if isinstance(kernel, ParticleFilter) else 1
    return ParticleFilter(kernel.kernel, Resampling(threshold=0), size)


def _with_smoothing(kernel: ParticleFilter, summarise: Summariser) -> ParticleFilter:
    """Return the filter whose Kalman particles can be smoothed, if the estimates read their z."""
    move = kernel.kernel
    if not isinstance(move, KalmanMove):
        return kernel
    posterior = jax.eval_shape(lambda: kernel.posterior(kernel.init(jax.random.key(0))))
    return replaced(kernel, kernel=replaced(move, smooths=summarise.reads_z(posterior)))


class Inference(eqx.Module):
    filter: Any
    source: Source | None
    wanted: Wanted
    averages: bool = eqx.field(static=True)  # over all children, drawn or not

    def __init__(self, kernel: Any, source: Source | None, wanted: Wanted, averages: bool):
        has_line = isinstance(kernel, SingleFilter) and wanted.lag is not None
        kernel = _never_resampling(kernel) if has_line else kernel
        if isinstance(kernel, ParticleFilter) and wanted.lag is not None:
            kernel = _with_smoothing(kernel, wanted.summarise)
        self.filter = kernel
        self.source, self.wanted, self.averages = source, wanted, averages

    def begin(self, key: Array, first: Observation) -> Carry:
        state, lag, slots = self.filter.init(key), self.wanted.lag, None
        if isinstance(self.filter, ParticleFilter):
            slots = jnp.arange(self.filter.num_particles, dtype=jnp.int32)
            if lag:
                state = state.with_particles(with_inputs(self.filter.kernel, state.particles))
        if lag in (None, 0, FULL):
            return Carry(state, jnp.int32(0))
        entry = _entry(state, first, slots)
        tape = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (lag, *leaf.shape)), entry)
        return Carry(state, jnp.int32(0), tape)

    def step(self, key: Array, carry: Carry, observation: Observation) -> tuple[Carry, Row]:
        kernel, wanted = self.filter, self.wanted
        if isinstance(kernel, ParticleFilter):
            state, increment, report = kernel.advance(key, carry.state, observation, self.averages)
        else:
            state, increment = kernel.step(key, carry.state, observation)
            report = Report(None, jnp.array(False), None, None)  # type: ignore[arg-type]
        posterior, family = kernel.posterior(state), report.family
        ess = 1 / (posterior.weights**2).sum()

        def over_family(log_scores: Array | None) -> Summary:
            weights = scored_weights(family.log_weights, log_scores)  # type: ignore[union-attr]
            return wanted.summarise(kernel.kernel.posterior(family.particles, weights), ess, family)  # type: ignore[union-attr]

        filtered = over_family(None) if family else wanted.summarise(posterior, ess, state)
        entry, tape, smoothed = _entry(carry.state, observation, report.ancestors), None, None
        if carry.tape is not None:
            tape = joined(rows_of(entry, None), rows_of(carry.tape, slice(-1)))
        is_delayed = wanted.lag not in (None, FULL)
        if wanted.lag == 0 and report.depth is None:
            smoothed = filtered
        elif is_delayed and report.depth is not None and wanted.summarise.reads_z(posterior):
            scout_key = jax.random.fold_in(key, _SCOUT_TAG)
            informed = with_hindsight(kernel.kernel, scout_key, state, observation, report.depth)
            smoothed = self.look_back(key, informed, tape, wanted.lag, every_step=False)
        elif wanted.lag == 0 and family and family.log_scores is not None:
            smoothed = over_family(family.log_scores)
        elif is_delayed:
            smoothed = self.look_back(key, state, tape, wanted.lag, every_step=False)
        row = Row(
            increment,
            filtered,
            report.resampled,
            report.depth,
            self._predict(key, state, carry.step, observation) if wanted.horizon else None,
            smoothed,
            History(posterior, report.ancestors) if wanted.history else None,
            entry if wanted.lag == FULL else None,
        )
        return Carry(state, carry.step + 1, tape), row

    def look_back(
        self,
        key: Array,
        state: Any,
        tape: Any,
        count: int,
        every_step: bool,
        step_count: Any = None,
    ) -> Summary:
        """The law `count` steps back; or of every step from there to now, the oldest first."""
        reads_z = self.wanted.summarise.reads_z(self.filter.posterior(state))
        smoother = smoother_for(self.filter, self.wanted.lag == FULL, reads_z)

        def summarise(message: Any) -> Summary:
            posterior, ess = smoother.law(message)
            return self.wanted.summarise(posterior, ess, message)

        oldest = now = smoother.last(state)
        earlier = []
        if count:
            tape, key = rows_of(tape, slice(count)), jax.random.fold_in(key, _SMOOTHING_TAG)
            record = summarise if every_step else lambda message: None
            oldest, _, rows = drive(smoother, key, now, tape, jnp.arange(count), record, step_count)
            earlier = [rows_of(rows, slice(None, None, -1))]
        if not every_step:
            return summarise(oldest)
        return joined(*earlier, rows_of(summarise(now), None))

    def _predict(self, key: Array, state: Any, step: Array, observation: Observation) -> Summary:
        """Go on as if the next outputs were missing."""
        kernel, horizon, source = self.filter, self.wanted.horizon, self.source
        if isinstance(kernel, ParticleFilter):
            kernel, state = _never_resampling(kernel), state._replace(log_scores=None)
        x = jax.tree.map(lambda leaf: leaf[:horizon], observation.future and observation.future.x)
        y = jax.tree.map(lambda a: jnp.broadcast_to(a, (horizon, *a.shape)), observation.y)
        pilots = source.pilot_flags(step + 1, horizon) if source else None
        unseen = Observation(x, y, jnp.ones(horizon, bool), pilot=pilots)
        key = jax.random.fold_in(key, _PREDICTION_TAG)
        state = drive(kernel, key, state, unseen, jnp.arange(horizon))[0]
        summary = self.wanted.summarise(kernel.posterior(state), origin=state)
        if x is None or not reads(self.wanted.summarise.model, observation.x, observation.y).x:
            return summary
        return jax.tree.map(lambda a: jnp.where(observation.reach < horizon, jnp.nan, a), summary)


def _entry(before: Any, observation: Observation, ancestors: Array | None) -> Entry:
    """Its `missing` is always there, so that every part of a sequence has one kind of tape."""
    missing = jnp.array(False) if observation.missing is None else observation.missing
    return Entry(before, observation._replace(missing=missing, future=None, reach=None), ancestors)
