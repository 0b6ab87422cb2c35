"""The Kalman filter on full covariance matrices, for a scalar output.

It is faster than `square_root`, and as accurate only while the covariance is well conditioned.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsmc.filters.gaussian import dot, log_gaussian, product
from jaxsmc.filters.primitives import once
from jaxsmc.filters.systems import LinearSystem


class Gaussian(NamedTuple):
    """The law of z, with this covariance in each real dimension."""

    mean: Array
    covariance: Array


class Prediction(NamedTuple):
    """The law of z_k given the past, and of the reading row . z_k."""

    law: Gaussian
    cross: Array  # of z with the reading
    reading: Array
    variance: Array


def predict(law: Gaussian, system: LinearSystem) -> Prediction:
    dynamics, noise, row = system[:3]
    spread = product(product(dynamics, law.covariance), dynamics.conj().T)
    mean = dot(dynamics, law.mean) + system.drift
    law = once(Gaussian(mean, spread + product(noise, noise.conj().T)))
    cross = once(dot(law.covariance, row.conj()))
    return Prediction(law, cross, *once((dot(row, law.mean), jnp.maximum(dot(row, cross).real, 0))))


def log_forecast(predicted: Prediction, system: LinearSystem, y: Array, noise: Array) -> Array:
    """The log density of y."""
    return log_gaussian(*_forecast(predicted, system, y, noise), jnp.iscomplexobj(y))


def _forecast(
    predicted: Prediction, system: LinearSystem, y: Array, noise: Array
) -> tuple[Array, Array]:
    """The error of y's forecast, and its variance."""
    gain = jnp.asarray(system.gain)
    variance = (gain.real**2 + gain.imag**2) * predicted.variance + noise
    return y - system.offset - gain * predicted.reading, variance


def _trace(covariance: Array) -> Array:
    return dot(jnp.diagonal(covariance).real, jnp.ones(len(covariance)))


def update(predicted: Prediction, system: LinearSystem, y: Array, noise: Array) -> Gaussian:
    """Joseph's form, which keeps a small variance where P - K H P would round it to 0."""
    error, total = _forecast(predicted, system, y, noise)
    gain, before = jnp.asarray(system.gain), predicted.law
    step, energy = once((predicted.cross / total, gain.real**2 + gain.imag**2))
    reduced = once(before.covariance - energy * step[:, None] * predicted.cross.conj())
    left = once(dot(reduced, system.row.conj()) - noise * step)
    covariance = once(reduced - energy * left[:, None] * step.conj())
    # Where noiseless outputs fix the state, what is left is rounding, and would grow if negative.
    rounding = 100 * jnp.finfo(total.dtype).eps * _trace(before.covariance)
    covariance = jnp.where((noise == 0) & (_trace(covariance) < rounding), 0, covariance)
    mean = before.mean + step * once(gain.conj() * (error if jnp.iscomplexobj(y) else error.real))
    return Gaussian(mean, (covariance + covariance.conj().T) / 2)
