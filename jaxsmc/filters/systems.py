"""One step of a linear Gaussian model, and the density of its output."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.errors import ModelError
from jaxsmc.filters.gaussian import affine, dot, factor, log_gaussian


class LinearState(NamedTuple):
    """The two parts of a conditionally linear model's state."""

    regime: Any
    z: Array


class LinearSystem(NamedTuple):
    """z_k = dynamics z_{k-1} + drift + noise w_k, and y_k = offset + gain (row . z_k) + v_k.

    Each real dimension of w is standard normal. Each real dimension of v has the variance
    `variances[j]`, with the probability exp(`log_shares[j]`). Keeping the complex `gain` apart
    lets a real `dynamics`, `noise` and `row` keep the covariance real.

    For a vector y, `row` is a matrix, and `variances` is a covariance matrix or a stack of them.
    One number stands for that multiple of the identity.
    """

    dynamics: Array
    noise: Array
    row: Array
    gain: Any = 1.0
    offset: Any = 0.0
    variances: Any = 0.0
    log_shares: Any = 0.0
    drift: Any = 0.0

    @property
    def components(self) -> tuple[Array, Array]:
        variances, log_shares = jnp.asarray(self.variances), jnp.asarray(self.log_shares, float)
        if self.row.ndim == 1 or not jnp.iscomplexobj(variances):
            variances = variances.astype(float)
        if self.row.ndim == 2 and variances.ndim == 0:
            variances *= jnp.eye(len(self.row))
        return variances.reshape(-1, *self.row.shape[:-1] * 2), log_shares.reshape(-1)

    def move(self, z: Array, w: Array) -> Array:
        return affine(self.drift, (self.dynamics, z), (self.noise, w))

    def signal(self, z: Array) -> Array:
        return self.offset + self.gain * dot(self.row, z)


class Explanation(NamedTuple):
    """One account of an output: what the system's own y was, and what noise was in it."""

    y: Array
    noise: Array
    log_weight: Array
    seen: Array | None = None  # false if the output holds nothing from the system


def explanations(system: LinearSystem, y: Any, associations: Any) -> Explanation:
    """All of them, stacked: one for each noise component, or for each of `associations(y)`."""
    variances, log_shares = system.components
    if associations is None:
        if jnp.shape(y) != (shape := system.row.shape[:-1]):
            raise ModelError(
                f"each step of y must have the shape {shape}, as the model's output does; got "
                f"{jnp.shape(y)}"
            )
        return Explanation(jnp.broadcast_to(y, (len(variances), *y.shape)), variances, log_shares)
    values, log_weights = associations(y)
    values = jnp.concatenate([values[:1], values])
    variances = jnp.broadcast_to(variances, (len(values), *variances.shape[1:]))
    return Explanation(values, variances, log_weights, jnp.arange(len(values)) > 0)


def mask_missing_elements(y: Array, covariance: Array) -> tuple[Array, Array, Array]:
    """Return a mask of where `y` is not NaN, and both arguments with zeros elsewhere."""
    is_observed = ~jnp.isnan(y)
    covariance = jnp.where(is_observed[:, None] & is_observed, covariance, 0)
    return is_observed, jnp.where(is_observed, y, 0), covariance


def log_components(system: LinearSystem, z: Array, explained: Explanation) -> Array:
    """log p(y, explanation j | z) for each j."""
    signal = system.signal(z)

    def score(y: Array, noise: Array) -> Array:
        if not noise.ndim:
            return log_gaussian(y - signal, noise, jnp.iscomplexobj(y))
        is_observed, y, noise = mask_missing_elements(y, noise)
        parts = factor(noise + jnp.diag(~is_observed))
        errors = dot(parts.inverse, jnp.where(is_observed, y - signal, 0))
        log_densities = log_gaussian(errors, parts.variances, jnp.iscomplexobj(y))
        return jnp.where(is_observed, log_densities, 0).sum()

    scores = jax.vmap(score)(explained.y, explained.noise)
    seen = explained.seen
    return explained.log_weight + (scores if seen is None else jnp.where(seen, scores, 0))
