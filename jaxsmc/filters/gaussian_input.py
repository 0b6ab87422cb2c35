"""Integrate a CN(0, 1) input out of a likelihood that has no closed form for it.

One Newton step from x = 0 gives a Gaussian guess at p(x | y, state), which is exact if the channel
is linear in x with Gaussian noise. One draw from the guess and one from the prior are combined by
multiple importance sampling, so the estimate is unbiased, and a poor guess does little harm.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.filters import branches
from jaxsmc.filters.kernel import Truth, select
from jaxsmc.filters.primitives import once
from jaxsmc.filters.streams import normal

Point = tuple[Array, Array]  # the real and imaginary parts of x
_LOG_SHARES = math.log(0.99), math.log(0.01)  # of the guess and of the prior


class _Gaussian:
    """A law on the plane, from its precision matrix [[a, b], [b, c]] and the gradient at 0."""

    def __init__(self, a: Array, b: Array, c: Array, gradient: Point):
        determinant = a * c - b**2
        g, h = gradient
        self.mean = once(((c * g - b * h) / determinant, (a * h - b * g) / determinant))
        self.root = once((jnp.sqrt(a), b / jnp.sqrt(a), jnp.sqrt(determinant / a)))

    def draw(self, key: Array) -> Point:
        p, q, r = self.root
        first, second = (normal(jax.random.fold_in(key, i)) for i in range(2))
        return self.mean[0] + (first - q * second / r) / p, self.mean[1] + second / r

    def log_density(self, point: Point) -> Array:
        p, q, r = self.root
        u, v = point[0] - self.mean[0], point[1] - self.mean[1]
        return jnp.log(p * r / (2 * math.pi)) - ((p * u + q * v) ** 2 + (r * v) ** 2) / 2


def _newton_guess(score: Callable[[Array, Array], Array]) -> _Gaussian:
    zero = jnp.zeros(())
    along_real, along_imag = jax.jacfwd(score, 0), jax.jacfwd(score, 1)
    g, aa = jax.jvp(lambda u: along_real(u, zero), (zero,), (zero + 1,))
    h, cc = jax.jvp(lambda v: along_imag(zero, v), (zero,), (zero + 1,))
    a, b, c = 2 - aa, -jax.jacfwd(along_real, 1)(zero, zero), 2 - cc
    a, b, c, g, h = once(jax.lax.stop_gradient((a, b, c, g, h)))
    usable = jnp.isfinite(a + b + c + g + h) & (a > 1) & (a * c - b**2 > 1 + 1e-5 * a * c)
    a, b, c, g, h = select(usable, (a, b, c, g, h), (2.0, 0.0, 2.0, 0.0, 0.0))
    return _Gaussian(a, b, c, (g, h))


def log_marginal(
    key: Array, log_likelihood: Callable[[Array], Array], truth: Truth | None
) -> Array:
    """The log of an unbiased estimate of E[p(y | x)]. A kept particle includes the true x."""

    def score(real: Array, imag: Array) -> Array:
        return jnp.asarray(log_likelihood(jax.lax.complex(real, imag)), float)

    zero = jnp.zeros(())
    laws = _newton_guess(score), _Gaussian(zero + 2, zero, zero + 2, (zero, zero))

    def log_terms(point: Point) -> list[Array]:
        return [s + law.log_density(point) for s, law in zip(_LOG_SHARES, laws, strict=True)]

    points = [law.draw(jax.random.fold_in(key, i)) for i, law in enumerate(laws)]
    if truth is not None:
        true_point = truth.x.real, truth.x.imag
        owner, _ = branches.draw(jax.random.fold_in(key, 2), log_terms(true_point), [0, 1])
        points = [select(truth.keep & (owner == i), true_point, p) for i, p in enumerate(points)]
    return branches.log_sum(
        [
            once(share + laws[1].log_density(p) + score(*p) - branches.log_sum(log_terms(p)))
            for share, p in zip(_LOG_SHARES, once(points), strict=True)
        ]
    )
