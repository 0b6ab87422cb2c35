"""Gaussian laws on small arrays, in forms that allow a singular covariance and that XLA fuses."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.filters.primitives import SHORT

_UNROLLED = 4


def product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def dot(a: Array, b: Array) -> Array:
    """The sum of a b over the last axis. Written out, a short one fuses with its neighbours."""
    if not 0 < b.shape[-1] <= SHORT:
        return (a * b).sum(-1)
    return functools.reduce(jnp.add, (a[..., i] * b[..., i] for i in range(b.shape[-1])))


@jax.custom_jvp
def divide(numerator: Array, denominator: Array) -> Array:
    """Return the quotient. Its gradient does not square `denominator`, which could underflow."""
    return numerator / denominator


@divide.defjvp
def _differentiate_quotient(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    quotient = divide(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def affine(offset: Any, *terms: tuple[Array, Array]) -> Array:
    """The offset plus the sum of each matrix times its vector.

    Each element of a short result is an expression of its own. If only its elements are read, XLA
    never builds the vector, and its loops run along the particles.
    """
    first = terms[0][0]
    if first.ndim == 1 or not 0 < len(first) <= SHORT:
        return sum((dot(*term) for term in terms), offset)
    offsets = enumerate(jnp.broadcast_to(offset, len(first)))
    return jnp.stack([sum((dot(rows[i], v) for rows, v in terms), own) for i, own in offsets])


def log_gaussian(error: Array, variance: Array, is_complex: bool) -> Array:
    """The log density of an error with this variance in each real dimension that it has."""
    energy = error.real**2 + error.imag**2 if is_complex else error.real**2
    return -0.5 * energy / variance - (1 if is_complex else 0.5) * jnp.log(math.tau * variance)


def raise_variances(variances: Array, exponent: float) -> Array:
    """Return `variances ** exponent`, and 0 with a finite gradient where they are 0."""
    positive = variances > 0
    return jnp.where(positive, jnp.where(positive, variances, 1) ** exponent, 0)


class Factors(NamedTuple):
    """covariance = lower diag(variances) lower^H, where `lower` has a unit diagonal."""

    lower: Array
    inverse: Array  # of `lower`: it turns a vector into independent parts with those variances
    variances: Array

    @property
    def root(self) -> Array:
        return self.lower * raise_variances(self.variances, 0.5)

    @property
    def whitener(self) -> Array:
        """An inverse of `root` on its range."""
        return raise_variances(self.variances, -0.5)[:, None] * self.inverse

    @property
    def precision(self) -> Array:
        """An inverse of the covariance on its range."""
        return product(self.whitener.conj().T, self.whitener)


def factor(covariance: Array) -> Factors:
    """Cholesky's elimination. A pivot that is negative, or only rounding, counts as 0."""
    size = len(covariance)
    if size == 0:
        return Factors(covariance, covariance, jnp.zeros(0))
    unit = jnp.eye(size, dtype=covariance.dtype)
    rounding = 4 * size * jnp.finfo(covariance.dtype).eps * jnp.diagonal(covariance).real

    def eliminate(matrices: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], tuple]:
        rest, inverse = matrices
        pivot = rest[row, row].real
        is_zero = pivot <= jnp.maximum(rounding[row], 0)
        below = (jnp.arange(size) > row) & ~is_zero
        column = jnp.where(below, divide(rest[:, row], jnp.where(is_zero, 1, pivot)), 0)
        matrices = rest - column[:, None] * rest[row], inverse - column[:, None] * inverse[row]
        return matrices, (column, pivot - jax.lax.stop_gradient(jnp.where(is_zero, pivot, 0)))

    (_, inverse), (columns, variances) = jax.lax.scan(
        eliminate, (covariance, unit), jnp.arange(size), unroll=size <= _UNROLLED
    )
    return Factors(unit + columns.T, inverse, variances)
