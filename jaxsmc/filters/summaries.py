"""From a weighted set of states to the means, variances and quantiles that a user asked for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.devices import on_cpu
from jaxsmc.filters.gaussian import factor, product
from jaxsmc.filters.kernel import Posterior
from jaxsmc.filters.primitives import flatten_pairs, once, rows_of
from jaxsmc.filters.square_root import find_roots
from jaxsmc.filters.systems import LinearState
from jaxsmc.filters.tracing import touched
from jaxsmc.model import Model, State

_POINTS = 2048  # pairs of points for all the Gaussians of a mixture, or one pair for each
_MOST_BISECTED = 8  # levels; for more, one sort is faster


class Summary(NamedTuple):
    """Of the state, or of the `statistic`, element by element. Each array has a row per step."""

    mean: Any
    variance: Any
    quantiles: Any
    """With one column for each level that was asked for; else None."""
    ess: Array
    """The effective number of distinct particles behind the estimate."""


class Summariser(eqx.Module):
    model: Model
    statistic: Callable[[State], Any] | None
    levels: Array | None

    def __call__(
        self, posterior: Posterior, ess: Array | None = None, origin: Any = None
    ) -> Summary:
        """`origin` is the filter state behind `posterior`, whose factors are more accurate."""
        ess = 1 / (posterior.weights**2).sum() if ess is None else ess
        states, weights, covariances = posterior = _without_the_dead(posterior)
        if self.statistic is not None or self.levels is not None:
            values, shares, _ = self._values(posterior, find_roots(origin))
        if self.statistic is not None:
            mean, variance = Model.moments(self.model, values, shares)
        elif covariances is None:
            mean, variance = self.model.moments(states, weights)
        else:
            is_own = isinstance(jax.eval_shape(self.model.initial, jax.random.key(0)), LinearState)
            moments = type(self.model).moments if is_own else Model.moments
            mean, variance = moments(self.model, states, weights)
            within = jnp.diagonal(covariances, axis1=1, axis2=2).real
            variance = variance._replace(z=variance.z + product(weights, within))
        quantiles = None
        if self.levels is not None:
            quantiles = jax.tree.map(lambda leaf: _quantiles(leaf, shares, self.levels), values)
        return Summary(mean, variance, quantiles, ess)

    def reads_z(self, posterior: Posterior) -> bool:
        """Whether the estimates depend on the Gaussians of a mixture."""
        if posterior.covariances is None or self.statistic is None:
            return posterior.covariances is not None
        state = jax.eval_shape(lambda states: rows_of(states, 0), posterior.states)
        return touched(self.statistic, state)[0].z

    def _values(self, posterior: Posterior, roots: Array | None) -> Posterior:
        is_mixture = posterior.covariances is not None
        states, weights, _ = _points(posterior, roots) if is_mixture else posterior
        if self.statistic is not None:
            states = jax.vmap(self.statistic, axis_size=len(weights))(states)
        return _without_the_dead(Posterior(jax.tree.map(lambda a: 1.0 * a, states), weights))


def _without_the_dead(posterior: Posterior) -> Posterior:
    """A state of no weight may hold anything, and NaN times 0 is NaN."""
    states, weights, covariances = posterior

    def masked(leaf: Array) -> Array:
        is_dead = (weights == 0).reshape(-1, *[1] * (leaf.ndim - 1))
        return jnp.where(is_dead, 0, leaf) if eqx.is_inexact_array(leaf) else leaf

    states, covariances = jax.tree.map(masked, (states, covariances))
    return Posterior(states, weights, covariances)


def _quantiles(values: Array, weights: Array, levels: Any) -> Array:
    if jnp.iscomplexobj(values):
        raise ValueError("quantiles need real values; pass a statistic, such as abs of the state")
    if on_cpu() and len(levels) <= _MOST_BISECTED:
        of_columns = jax.vmap(_bisect, (1, None, None), 1)
        found = of_columns(values.reshape(len(values), -1), weights, levels)
        return found.reshape(len(levels), *values.shape[1:])
    weights = jnp.broadcast_to(weights.reshape(-1, *[1] * (values.ndim - 1)), values.shape)
    return jnp.quantile(values, levels, 0, method="inverted_cdf", weights=weights)


def _bisect(values: Array, weights: Array, levels: Array) -> Array:
    """The least values whose cumulative weights reach the levels, found bit by bit with no sort."""
    whole = jnp.iinfo(f"int{8 * values.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), whole.dtype)
    ranks = once(jnp.where(bits < 0, bits ^ whole.max, bits))  # integers in the values' order
    targets = jnp.maximum(levels * weights.sum(), jnp.finfo(weights.dtype).tiny)

    def refine(bounds: Array, bit: Array) -> tuple[Array, None]:
        trials = bounds + (1 << bit)  # the first wraps round to 0
        is_short = jnp.where(ranks < trials[:, None], weights, 0).sum(1) < targets
        return jnp.where(is_short, trials, bounds), None

    lowest = jnp.full(len(levels), whole.min, whole.dtype)
    bounds = jax.lax.scan(refine, lowest, jnp.arange(whole.bits, dtype=whole.dtype), reverse=True)[
        0
    ]
    found = jnp.where((ranks <= bounds[:, None]) & (weights > 0), values, -jnp.inf).max(1)
    return jnp.where(jnp.isnan(values).any(), jnp.nan, found)


@functools.cache
def _normal_points(size: int) -> np.ndarray:
    """Evenly spread points whose second moments are exactly those of a standard normal vector."""
    from scipy.stats import norm, qmc

    points = norm.ppf(qmc.Sobol(size, seed=0).random(_POINTS))
    return np.linalg.solve(np.linalg.cholesky(points.T @ points / _POINTS), points.T).T


def _points(mixture: Any, roots: Any) -> Posterior:
    """Each Gaussian as pairs of opposite points, so that a linear statistic has no error."""
    (regimes, means), weights, covariances = mixture
    (count, size), is_complex = means.shape, jnp.iscomplexobj(means)
    table = _normal_points(size * (1 + is_complex))
    table = (table[:, :size] + 1j * table[:, size:]) / np.sqrt(2) if is_complex else table
    pairs = max(_POINTS // count, 1)
    noise = jnp.asarray(table)[jnp.arange(count * pairs).reshape(count, pairs) % _POINTS]
    if roots is None:
        roots = jax.vmap(lambda matrix: factor(matrix).root)(covariances)
    elif is_complex:
        roots = 2**0.5 * roots  # they are for each real dimension
    offsets = product(noise, roots[:, :size, :size].mT)
    z = flatten_pairs(means[:, None] + jnp.concatenate([offsets, -offsets], 1))
    regimes, weights = jax.tree.map(lambda a: jnp.repeat(a, 2 * pairs, 0), (regimes, weights))
    return Posterior(LinearState(regimes, z), weights / (2 * pairs))
