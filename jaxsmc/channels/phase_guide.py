"""A proposal for a phase with a Gaussian prior, given one symbol and its noisy, rotated copy.

The likelihood of the phase is a von Mises curve. Taking the prior N(mean, std^2) for one too, the
posterior is a third, found by adding two vectors; the proposal is a Gaussian with its mode and
curvature. A small share of draws comes from the prior instead, which bounds the weights.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from jaxsmc.filters import branches
from jaxsmc.filters.circle import NARROWEST, TURN, compute_cos_sin, wrap
from jaxsmc.filters.primitives import once
from jaxsmc.filters.streams import two_keys
from jaxsmc.sources.alphabet import energy

_SHARES = [0.99, 0.01]  # of the peak and of the prior
_WIDEST = 1.8  # up to this width, three images give a wrapped normal density to 1e-6
_EDGE = 1 - 2**-24


class PhaseGuide(NamedTuple):
    """A law on the circle for the phase less its prior mean. It carries no gradient."""

    prior_std: Array
    mode: Array
    std: Array
    log_evidence: Array
    """About log p(y | x), less log N(y; 0, N0)."""

    def _parts(self) -> list[tuple[Array, Array]]:
        parts = (self.mode, self.std), (jnp.zeros(()), self.prior_std)
        return [(mean, jnp.minimum(std, _WIDEST)) for mean, std in parts]

    @jax.jit
    def _images(self, deviation: Array) -> tuple[list[Array], list[Array]]:
        """The terms of the density, and the standard normal draw that each one stands for."""
        terms, noises = [], []
        for share, (mean, std) in zip(_SHARES, self._parts(), strict=True):
            scale, nearest = 1 / jnp.maximum(std, NARROWEST), wrap(deviation - mean)
            for turn in (0, -TURN, TURN):
                noises.append((nearest + turn) * scale)
                terms.append(share * TURN**-0.5 * scale * jnp.exp(-0.5 * noises[-1] ** 2))
        return terms, noises

    def draw(self, key: Array, level: Array | None) -> Array:
        """A draw from one of the two parts, at the quantile `level` of that part."""
        choice_key, level_key = two_keys(key)
        level = jax.random.uniform(level_key) if level is None else level
        noise = once(math.sqrt(2) * jax.lax.erf_inv(once(jnp.clip(2 * level - 1, -_EDGE, _EDGE))))
        shares = list(map(jnp.asarray, _SHARES))
        mean, std = branches.pick(jax.random.uniform(choice_key), shares, self._parts())
        return once(wrap(mean + std * noise))

    def level(self, key: Array, deviation: Array) -> Array:
        """A level drawn from its law given that `draw` returned `deviation`."""
        return ndtr(branches.pick(jax.random.uniform(key), *self._images(deviation)))

    def log_density(self, deviation: Array) -> Array:
        return jnp.log(once(sum(self._images(jax.lax.stop_gradient(deviation))[0])))

    # A phase that is not wrapped also needs its number of turns, of which y says nothing. It is
    # the one nearest to a logistic draw, whose scale gives two rivals their odds under the prior.

    def _turn_scale(self) -> Array:
        return jnp.clip(self.prior_std**2 / TURN, 1e-3, 0.6 * self.prior_std + 1e-3)

    def unwrap(self, key: Array, deviation: Array) -> Array:
        uniform = jax.random.uniform(key, minval=2**-24)
        target = self._turn_scale() * jnp.log(uniform / (1 - uniform))
        return once(deviation + TURN * jnp.round((target - deviation) / TURN))

    def log_turn_probability(self, deviation: Array) -> Array:
        rate, distance = 1 / self._turn_scale(), jnp.abs(jax.lax.stop_gradient(deviation))
        near, far = jnp.exp((distance - math.pi) * rate), jnp.exp(-(distance + math.pi) * rate)
        return -jnp.log(once((1 + near) * (1 + far))) + jnp.log(-jnp.expm1(-TURN * rate))


def derotate(y: Array, phase: Array) -> tuple[Array, Array]:
    """The real and imaginary parts of y exp(-j phase)."""
    cos, sin = once(compute_cos_sin(phase))
    return y.real * cos + y.imag * sin, y.imag * cos - y.real * sin


@jax.jit  # a step calls it for each symbol, and traces it once
def phase_guide(mean: Array, std: Array, x: Array, y: Array, n0: Array) -> PhaseGuide:
    mean, std, x, y, n0 = jax.lax.stop_gradient((mean, std, x, y, n0))
    real, imag = derotate(y, mean)
    along = (real * x.real + imag * x.imag).sum() * (2 / n0)
    across = (imag * x.real - real * x.imag).sum() * (2 / n0)
    # The sum of the prior's vector and the likelihood's, in units of the prior's concentration.
    a, b = 1 + std**2 * along, std**2 * across
    length = jnp.sqrt(a**2 + b**2)
    precision = jnp.maximum(length, 0.5)
    gain = (2 * along + std**2 * (along**2 + across**2)) / (length + 1)
    return PhaseGuide(
        prior_std=std,
        mode=once(
            2 * jnp.arctan(b / (jnp.maximum(length + a, 0) + 1e-12))
        ),  # arctan2, but vectorised
        std=once(std / jnp.sqrt(precision)),
        log_evidence=once(gain - energy(x) * (1 / n0) - 0.5 * jnp.log(precision)),
    )
