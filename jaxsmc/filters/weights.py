"""The weights of a population, in the forms that the filter and the resampler read."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.devices import on_cpu
from jaxsmc.filters.kernel import select
from jaxsmc.filters.primitives import once, tangent_only

Sums = tuple[Array, Array, Array]  # the `peak`, `total` and `square_total` of some particles


class Weights(NamedTuple):
    """Log weights and their sums. Read `log` for a gradient.

    The normalised weights are derived where they are read, which saves a pass over the particles.
    """

    unnormalised_log: Array
    peak: Array  # the log weight whose `relative` weight is 1
    total: Array  # of `relative`; 0 or NaN after a failed step
    square_total: Array
    stored_relative: Array | None  # None on a GPU, where an exponential costs less than a load

    @property
    def size(self) -> int:
        return self.unnormalised_log.shape[-1]

    @property
    def is_valid(self) -> Array:
        return self.total > 0

    @property
    def log_total(self) -> Array:
        """The logarithm of the sum of the unnormalised weights, if `is_valid`."""
        return self.peak + jnp.log(jnp.where(self.is_valid, self.total, 1))

    @property
    def log(self) -> Array:
        """Normalised. They are equal after a failed step."""
        normalised = self.unnormalised_log - self.log_total[..., None]
        return jnp.where(self.is_valid[..., None], normalised, -math.log(self.size))

    @property
    def relative(self) -> Array:
        if self.stored_relative is not None:
            return self.stored_relative
        return jax.lax.stop_gradient(jnp.exp(self.unnormalised_log - self.peak[..., None]))

    @property
    def ess(self) -> Array:
        """It is N after a failed step, so that no resampling reads its relative weights."""
        return jnp.where(self.is_valid, self.total**2 / self.square_total, self.size)


def equal_weights(size: int) -> Weights:
    count, relative = jnp.asarray(size, float), jnp.ones(size) if on_cpu() else None
    return Weights(jnp.zeros(size), jnp.zeros(()), count, count, relative)


def gained(log_weights: Array, gains: Array) -> Array:
    """Their sum. A particle of no weight may hold any state, so its gain, even NaN, is ignored."""
    return log_weights + jnp.where(log_weights == -jnp.inf, 0, gains)


def _clamp_to_finite(log_weights: Array) -> Array:
    """Candidates for the peak, which must be finite even if every weight is zero."""
    return jnp.maximum(jax.lax.stop_gradient(log_weights), jnp.finfo(log_weights.dtype).min)


def _sum_in_two_passes(log_weights: Array) -> Weights:
    peak = _clamp_to_finite(jax.lax.stop_gradient(log_weights).max())
    relative = once(jnp.exp(log_weights - peak))
    stored = jax.lax.stop_gradient(relative)
    return Weights(log_weights, peak, relative.sum(), (stored**2).sum(), stored)


def _merge_sums(left: Sums, right: Sums) -> Sums:
    is_left_higher = left[0] > right[0]
    high, low = select(is_left_higher, (left, right), (right, left))
    ratio = jnp.exp(low[0] - high[0])
    return high[0], high[1] + ratio * low[1], high[2] + ratio**2 * low[2]


def _sum_in_one_pass(log_weights: Array) -> Weights:
    """One reduction, which rescales its partial sums whenever it finds a higher peak."""
    peaks = _clamp_to_finite(log_weights)
    terms = jnp.where(log_weights < jnp.inf, log_weights > -jnp.inf, jnp.nan).astype(peaks.dtype)
    zero = np.zeros((), peaks.dtype)
    empty = jnp.finfo(log_weights.dtype).min, zero, zero
    peak, total, square_total = jax.lax.reduce((peaks, terms, terms), empty, _merge_sums, (0,))
    total += tangent_only(jnp.exp(log_weights - peak).sum())
    return Weights(log_weights, peak, total, square_total, None)


def normalise(log_weights: Array) -> tuple[Weights, Array]:
    """The weights, and the logarithm of their sum.

    That is -inf if every particle died, and NaN if any weight is NaN or infinite. The filter then
    goes on with equal weights, so that one failure does not hide the later steps.
    """
    weights = (_sum_in_two_passes if on_cpu() else _sum_in_one_pass)(log_weights)
    log_failure = jnp.where(weights.total == 0, -jnp.inf, jnp.nan)
    return weights, jnp.where(weights.is_valid, weights.log_total, log_failure)


def log_tilt(log_weights: Array, log_scores: Array, floor: Array) -> Array:
    """The log of floor + (1 - floor) score / (the weighted mean score), along the first axis.

    A score that is NaN counts as 0. If all are 0, they count as equal.
    """
    log_scores = jnp.where(jnp.isnan(log_scores), -jnp.inf, log_scores)
    log_mean = jax.nn.logsumexp(log_weights + log_scores, 0) - jax.nn.logsumexp(log_weights, 0)
    return log_floored(jnp.where(jnp.isfinite(log_mean), log_scores - log_mean, 0), floor)


def log_floored(log_ratios: Array, floor: Array) -> Array:
    return jnp.logaddexp(jnp.log(floor), jnp.log1p(-floor) + log_ratios)
