"""The Kalman filter and smoother on factored covariances.

A distribution is kept as z = mean + columns u, where the sources u are independent. Each step only
changes the basis of u, by Householder reflections that preserve its variances. No variance is
subtracted from another, and no matrix is inverted, so singular covariances need no special case.
Reflections pivot on the largest term, which keeps a wide prior in columns of its own. The variances
are stored apart from the columns, so that gradients exist where they are 0.

For smoothing, the previous step's sources are appended to z as further rows. The backward step is
then a substitution, which cannot amplify rounding errors as the Rauch-Tung-Striebel gain does.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmc.filters.gaussian import divide, dot, factor, log_gaussian, product, raise_variances
from jaxsmc.filters.primitives import once
from jaxsmc.filters.systems import LinearSystem, mask_missing_elements

_CANCELLATION_ULPS = 32  # a sum this small, relative to its terms, is rounding error
_MIN_VARIANCE = 2**10  # in units of the smallest normal number; its reciprocal must not overflow
_MAX_NULL_COLUMN = 2.0**20  # a source of variance 0 may otherwise grow until it overflows
_MAX_UNROLLED_SIZE = 2


class FactoredGaussian(NamedTuple):
    """z = mean + correction + columns u, where u_j has `variances[j]` in each real dimension.

    `correction` is the rounding error of `mean`. Without it, updates below one ulp would be lost.
    """

    mean: Array
    correction: Array
    columns: Array
    variances: Array

    @classmethod
    def from_moments(cls, mean: Array, covariance: Array, for_smoothing: bool) -> Self:
        lower, _, variances = factor(covariance)
        prior = cls(mean, jnp.zeros_like(mean), lower, variances)
        padding = (0, len(mean) * for_smoothing)
        return jax.tree.map(lambda leaf: jnp.pad(leaf, padding), prior)

    def get_rows(self, rows: slice) -> Self:
        """Return the marginal distribution of these elements."""
        return type(self)(
            self.mean[rows], self.correction[rows], self.columns[rows], self.variances
        )

    @property
    def covariance(self) -> Array:
        return product(self.columns * self.variances, self.columns.conj().T)


def find_roots(filter_state: Any) -> Array | None:
    """Return a stack of roots of the covariances in a filter's state, if it keeps them factored."""
    nodes = jax.tree.leaves(filter_state, lambda node: isinstance(node, FactoredGaussian))
    for law in (node for node in nodes if isinstance(node, FactoredGaussian)):
        roots = law.columns * raise_variances(law.variances, 0.5)[..., None, :]
        return roots if roots.ndim == 3 else roots[None]
    return None


def _flush_cancellation(value: Array, magnitude: Array) -> Array:
    """Set `value` to 0, keeping its gradient, where it is rounding error of terms of `magnitude`.

    Multiplied by a wide prior, such an error would pass for information.
    """
    threshold = _CANCELLATION_ULPS * jnp.finfo(value.dtype).eps * stop_gradient(magnitude)
    return value - stop_gradient(jnp.where(jnp.abs(value) < threshold, value, 0))


def _multiply(left: Array, right: Array) -> Array:
    """Return the matrix product, with exact zeros where its terms cancel."""
    return _flush_cancellation(product(left, right), product(jnp.abs(left), jnp.abs(right)))


def _compute_energies(coefficients: Array, variances: Array) -> Array:
    # The square of a coefficient alone can overflow.
    return ((variances * coefficients) * coefficients.conj()).real


def _is_zero(variance: Array) -> Array:
    return variance <= _MIN_VARIANCE * jnp.finfo(variance.dtype).tiny


def _isolate_source(
    columns: Array, variances: Array, coefficients: Array, is_free: Array
) -> tuple[Array, Array, Array]:
    """Change the basis of the free sources, so that `coefficients` . u becomes one of them.

    Return the new columns and variances, and a mask of that source. `coefficients` is 0 outside
    `is_free`. If the combination has variance 0, the basis stays, and any free source is masked.
    """
    energies = _compute_energies(coefficients, variances)
    total = energies.sum()
    is_null = _is_zero(total)
    scores = jnp.where(is_null, jnp.abs(coefficients), energies)
    is_pivot = jnp.arange(len(scores)) == jnp.where(is_free, scores, -1).argmax()
    pivot, pivot_variance = (
        jnp.where(is_null, 1, jnp.where(is_pivot, values, 0).sum())
        for values in (coefficients, variances)
    )
    ratios = divide(jnp.where(is_null, is_pivot, coefficients), pivot)
    duals = divide(jnp.where(is_null, 0, variances * ratios.conj()), pivot_variance)
    norm = jnp.sqrt(jnp.where(is_null, 1, (duals * ratios).real.sum()))
    is_pivot, ratios, duals, norm = once((is_pivot, ratios, duals, norm))

    projections = once((columns * duals).sum(1, keepdims=True))
    pivot_column = once(jnp.where(is_pivot, columns, 0).sum(1, keepdims=True))
    shifts = (projections + norm * pivot_column) / (norm * (norm + 1)) * ratios
    reflected = _flush_cancellation(columns - shifts, jnp.abs(columns) + jnp.abs(shifts))
    reflected = jnp.where(is_pivot, divide(projections, norm**2 * pivot), reflected)
    return (
        jnp.where(is_null, columns, reflected),
        jnp.where(is_pivot & ~is_null, total, variances),
        is_pivot,
    )


def _triangularize(columns: Array, variances: Array, size: int) -> tuple[Array, Array]:
    """Change the basis so that the first `size` rows depend only on the first `size` sources."""
    row_indices = jnp.arange(len(columns))

    def eliminate_row(carry: Any, step: Array) -> tuple[Any, None]:
        columns, variances, is_pending, pivot_steps = carry
        is_free = pivot_steps == size
        free_columns = jnp.where(is_free, columns[:size], 0)
        energies = _compute_energies(free_columns, variances).sum(1)
        is_row = row_indices == jnp.where(is_pending[:size], energies, -1).argmax()
        coefficients = once(jnp.where(is_row[:size, None], free_columns, 0).sum(0))
        columns, variances, is_pivot = _isolate_source(columns, variances, coefficients, is_free)
        columns = jnp.where(is_row[:, None] & is_free & ~is_pivot, 0, columns)
        pivot_steps = jnp.where(is_pivot, step, pivot_steps)
        return once((columns, variances, is_pending & ~is_row, pivot_steps)), None

    start = columns, variances, row_indices < size, jnp.full(len(variances), size, jnp.int32)
    (columns, variances, _, pivot_steps), _ = jax.lax.scan(
        eliminate_row, start, jnp.arange(size, dtype=jnp.int32), unroll=size <= _MAX_UNROLLED_SIZE
    )
    is_left = pivot_steps == size
    positions = jnp.where(is_left, size - 1 + is_left.cumsum(), pivot_steps)
    width = size if len(columns) == size else len(variances)
    permutation = (positions[:, None] == jnp.arange(width)).astype(variances.dtype)
    return product(columns, permutation), product(variances, permutation)


def compress(law: FactoredGaussian, size: int) -> FactoredGaussian:
    """Return the same distribution with one source for each row, the first `size` being z's."""
    if size == 0:
        return law._replace(columns=law.columns[:, :0], variances=law.variances[:0])
    columns, variances = law.columns, law.variances
    if len(variances) > size or len(columns) > size:
        columns, variances = _triangularize(columns, variances, size)
    if len(columns) > size:
        rest, rest_variances = columns[size:, size:], variances[size:]
        if len(rest_variances) > size:
            rest, rest_variances = _triangularize(rest, rest_variances, size)
        padding = (0, size - len(rest_variances))
        columns = jnp.hstack([columns[:, :size], jnp.pad(rest, ((size, 0), padding))])
        variances = jnp.concatenate([variances[:size], jnp.pad(rest_variances, padding)])
    is_runaway = (variances == 0) & (jnp.abs(columns).max(0) > _MAX_NULL_COLUMN)
    return once(law._replace(columns=jnp.where(is_runaway, 0, columns), variances=variances))


def _shift_mean(law: FactoredGaussian, shift: Array) -> FactoredGaussian:
    """Add `shift` to the mean, by Knuth's error-free sum."""
    shift = once(law.correction + shift)
    mean = once(law.mean + shift)
    added = mean - law.mean
    error = (law.mean - (mean - added)) + (shift - added)
    return law._replace(mean=mean, correction=stop_gradient(error))


def predict(law: FactoredGaussian, system: LinearSystem) -> FactoredGaussian:
    """Return the next step's distribution. It has further sources, until `compress`."""
    dynamics, noise, size = system.dynamics, system.noise, len(system.dynamics)
    mean, correction, columns, variances = law.get_rows(slice(size))
    columns = jnp.hstack([_multiply(dynamics, columns[:, :size]), noise])
    variances = jnp.concatenate([variances[:size], jnp.ones(noise.shape[1], variances.dtype)])
    # An element that persists is only incremented, so that a small increment is not rounded away.
    persists = (jnp.diagonal(dynamics).real > 0.5).astype(variances.dtype)
    increment = dot(dynamics - jnp.diag(persists), mean) + system.drift
    predicted = FactoredGaussian(persists * mean, dot(dynamics, correction), columns, variances)
    predicted = _shift_mean(predicted, increment)
    if len(law.mean) == size:
        return once(predicted)
    mean, correction = (jnp.pad(vector, (0, size)) for vector in predicted[:2])
    columns = jnp.vstack([columns, jnp.eye(size, len(variances), dtype=columns.dtype)])
    return once(FactoredGaussian(mean, correction, columns, variances))


def _update_scalar(
    law: FactoredGaussian, row: Array, gain: Array, y: Array, noise: Array, is_complex: bool
) -> tuple[FactoredGaussian, Array]:
    """Condition on y = gain (row . z) + v. Return the posterior and the log density of y."""
    state = law.get_rows(slice(len(row)))
    coefficients = once(_multiply(row, state.columns))
    variance = _compute_energies(coefficients, law.variances).sum()
    error = y - gain * dot(row, state.mean) - gain * dot(row, state.correction)
    error = error if is_complex else error.real
    total = (gain.real**2 + gain.imag**2) * variance + noise

    # An output of variance 0 is known already: it has probability 1 if it is that value, or else 0.
    is_known = _is_zero(total)
    magnitude = jnp.abs(y) + jnp.abs(gain * row).sum() * jnp.abs(state.mean).max(initial=0)
    is_impossible = jnp.abs(error) > jnp.finfo(total.dtype).eps ** 0.5 * magnitude
    total = jnp.where(is_known, 1, total)
    log_density = log_gaussian(jnp.zeros(()), total, is_complex)
    log_density -= 0.5 * divide((error * error.conj()).real, total)
    log_density = jnp.where(is_known, jnp.where(is_impossible, -jnp.inf, 0), log_density)

    steps = divide(law.variances * coefficients.conj(), total)
    shift = (law.columns * steps).sum(1) * jnp.where(is_known, 0, gain.conj() * error)
    is_free = jnp.ones(len(steps), bool)
    columns, variances, is_pivot = _isolate_source(
        law.columns, law.variances, coefficients, is_free
    )
    is_measured = is_pivot & ~is_known & ~_is_zero(variance)
    variances = jnp.where(is_measured, noise * divide(variance, total), variances)
    return _shift_mean(law, shift)._replace(columns=columns, variances=variances), log_density


def _condition(
    law: FactoredGaussian, system: LinearSystem, y: Array, noise: Array
) -> tuple[FactoredGaussian, Array]:
    """Condition on y, whose NaN elements are missing. Return the posterior and log p(y)."""
    is_complex, gain, y = jnp.iscomplexobj(y), jnp.asarray(system.gain), y - system.offset
    if system.row.ndim == 1:
        return _update_scalar(law, system.row, gain, y, noise, is_complex)
    rows = system.row
    if gain.ndim:
        rows, gain = gain[:, None] * rows, jnp.ones(())
    is_observed, y, noise = mask_missing_elements(y, noise)
    decorrelated = factor(noise)
    rows = _multiply(decorrelated.inverse, jnp.where(is_observed[:, None], rows, 0))
    # An element that repeats others must come out as exactly 0 to be accepted.
    is_redundant = (decorrelated.variances == 0) & (rows == 0).all(1)
    y = jnp.where(is_redundant, _multiply(decorrelated.inverse, y), dot(decorrelated.inverse, y))

    def update_element(
        law: FactoredGaussian, element: tuple[Array, Array, Array]
    ) -> tuple[FactoredGaussian, Array]:
        return _update_scalar(law, element[0], gain, *element[1:], is_complex)

    law, log_densities = jax.lax.scan(update_element, law, (rows, y, decorrelated.variances))
    return law, log_densities.sum()


def log_forecast(law: FactoredGaussian, system: LinearSystem, y: Array, noise: Array) -> Array:
    """Return the log density of y, for the output noise covariance `noise`."""
    return _condition(law, system, y, noise)[1]


def update(law: FactoredGaussian, system: LinearSystem, y: Array, noise: Array) -> FactoredGaussian:
    """Return the distribution given y, for the output noise covariance `noise`."""
    return _condition(law, system, y, noise)[0]


def smooth(filtered: FactoredGaussian, later: FactoredGaussian) -> FactoredGaussian:
    """Return a step's smoothed distribution, given the next step's in `later`."""
    size = len(filtered.mean) // 2
    sources = compress(later.get_rows(slice(size, None)), size)
    columns = filtered.columns[:, :size]
    return _shift_mean(filtered, dot(columns, sources.mean))._replace(
        columns=jnp.hstack([_multiply(columns, sources.columns), filtered.columns[:, size:]]),
        variances=jnp.concatenate([sources.variances, filtered.variances[size:]]),
    )
