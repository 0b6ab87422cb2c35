"""The bit-wise receiver on a stretch of a capture."""

import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.channels.phase import WienerPhaseNoise
from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.filters.circle import TURN
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.inputs import symbol_law
from jaxsmc.filters.methods import Grid, Method
from jaxsmc.rates.choice import energies
from jaxsmc.rates.goals import Request
from jaxsmc.rates.link import Path
from jaxsmc.rates.receivers.detector import Detector
from jaxsmc.rates.receivers.fixed_lag import FixedLag
from jaxsmc.rates.receivers.forward_backward import ForwardBackward
from jaxsmc.rates.receivers.setup import make_detector
from jaxsmc.sources.shortcuts import Factors

_MOST_PARTICLES = 256


class Windowed(ForwardBackward):
    """Sums over only the bins near the likeliest phase, and over each polarisation by itself."""

    reach: int = eqx.field(static=True)
    cells: Array | None  # of each point, in the table of pairs of a source that is a product

    def _from_bins(self, angles: Array, repeats: int, weights: Array, step: Path) -> Array:
        sector = len(angles) // repeats
        if 2 * self.reach >= sector:
            return super()._from_bins(angles, repeats, weights, step)
        centre = weights.reshape(repeats, -1).sum(0).argmax()
        window = sector * jnp.arange(repeats)[:, None] + jnp.arange(-self.reach, self.reach)
        bins = (centre + window.ravel()) % len(angles)
        law = super()._from_bins(angles[bins], repeats, weights[bins], step)
        left_out = jnp.maximum(weights.sum() - weights[bins].sum(), 0)
        return law + left_out * jnp.exp(self.source.alphabet()[1])

    def law_given(self, states: Any, weights: Array, y: Array) -> Array:
        if self.cells is None:
            return super().law_given(states, weights, y)
        component = self.source.marginal.shortcut.component

        def law(state: Array, y: Array) -> Array:
            return symbol_law(self.channel, component, state[None], jnp.ones(1), y[None])

        first, second = (jax.vmap(law)(states, y[:, side]) for side in (0, 1))
        return jnp.matmul(first.T * weights, second, precision="highest").ravel()[self.cells]


def mean_snr(source: Any, channel: Any) -> float:
    """The mean energy of a symbol, over N0."""
    return energies(source)[1] * 10 ** (float(channel.snr_db) / 10)


def choose_detector(request: Request, method: Method | None, longest_lag: int) -> Detector:
    detector = make_detector(request, method, "bit", sector_known=True)
    chosen, channel = detector.terms[0].method, request.channel
    if isinstance(detector, FixedLag):
        size = min((method and method.size) or _MOST_PARTICLES, _MOST_PARTICLES)
        return detector.resized((size,), min(detector.shortest_lag(), longest_lag))
    if not (isinstance(chosen, Grid) and type(channel) is WienerPhaseNoise):
        return detector
    data, step = detector.source.marginal, float(channel.sigma_w)
    spread = 5 * math.sqrt(step) * (2 * mean_snr(data, channel)) ** -0.25 + 3 * step
    reach = 8 * max(math.ceil(spread * chosen.required_size() / TURN / 8), 1)
    cells = None
    if isinstance(data.shortcut, Factors) and data.shortcut.size == 2:
        values, numbers = np.unique(np.asarray(data.points), return_inverse=True)
        cells = jnp.asarray(numbers.reshape(data.points.shape) @ [len(values), 1])
    parts = detector.link, detector.terms, detector.labels, detector.turned, detector.sector_known
    return Windowed(*parts, reach, cells)


@partial(jit_bounded, compiler_options=COMPILER_OPTIONS)
@eqx.filter_vmap(in_axes=(None, 0, 0))
def detect(detector: Detector, key: Array, path: Path) -> Array:
    """The bits of each step of each chain, for a receiver that starts blind."""
    keys, place = detector.link.begin(key, jnp.int32(0))
    filters, steps = detector.start(keys, place), jnp.arange(len(path.y))
    if path.states is None:  # then no sector is asked for
        states = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(steps), *a.shape)), place.state)
        path = path._replace(states=states)
    if isinstance(detector, FixedLag):
        return jnp.roll(detector.score(keys, filters, path, steps)[1][0], -detector.lag)
    nothing_later = jax.tree.map(jnp.zeros_like, filters)
    return detector.look_back(keys, filters, path, steps, nothing_later)[1][0]
