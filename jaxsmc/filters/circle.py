"""Angles: wrapping, sines and cosines, and the wrapped normal density."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.devices import on_cpu

TURN = 2 * math.pi

NARROWEST = 1e-9
"""Densities take a smaller standard deviation as this one, so that ratios stay finite at 0."""


def wrap(angle: Array) -> Array:
    """The same angle in [-pi, pi]. Unlike `mod`, this leaves small angles exact."""
    return angle - TURN * jnp.round(angle / TURN)


def sum_taylor_series(x: Array, first: int) -> Array:
    """The sine if `first` is 1 and the cosine if it is 0, to 1e-8 for |x| <= pi / 2."""
    terms = [(-1) ** n / math.factorial(first + 2 * n) for n in range(6, -1, -1)]
    return functools.reduce(lambda total, term: total * (x * x) + term, terms) * x**first


@jax.custom_jvp
def _expand_half_angle(angle: Array) -> tuple[Array, Array]:
    cos, sin = (sum_taylor_series(0.5 * wrap(angle), first) for first in (0, 1))
    return (cos - sin) * (cos + sin), 2 * sin * cos


@_expand_half_angle.defjvp
def _(angles: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    cos, sin = _expand_half_angle(*angles)
    return (cos, sin), (-sin * tangents[0], cos * tangents[0])


def compute_cos_sin(angle: Array) -> tuple[Array, Array]:
    """Return the cosine and the sine, to 5e-7 or better within [-pi, pi].

    On a CPU in float32, series of the half angle are faster than XLA's functions.
    """
    if on_cpu() and jnp.result_type(angle) == jnp.float32:
        return jax.jit(_expand_half_angle)(angle)
    return jnp.cos(angle), jnp.sin(angle)


def log_normal(deviation: Array, std: Array) -> Array:
    std = jnp.maximum(std, NARROWEST)
    return -0.5 * (deviation / std) ** 2 - jnp.log(std * math.sqrt(TURN))


def log_wrapped_normal(deviation: Array, std: Array) -> Array:
    """The log density of N(0, std^2) wrapped on the circle, to a relative error of 1e-7."""
    deviation = wrap(deviation)
    # Narrow: the nearest image and its two neighbours. Wide: three terms of the Fourier series.
    rate = TURN / jnp.maximum(std, NARROWEST) ** 2
    images = jnp.exp(-rate * (math.pi - deviation)) + jnp.exp(-rate * (math.pi + deviation))
    narrow = log_normal(deviation, std) + jnp.log1p(images)
    q, c = jnp.exp(-0.5 * jnp.maximum(std, 1.5) ** 2), jnp.cos(deviation)
    series = 1 + 2 * (q * c + q**4 * (2 * c**2 - 1) + q**9 * (4 * c**2 - 3) * c)
    return jnp.where(std < 1.5, narrow, jnp.log(series / TURN))
