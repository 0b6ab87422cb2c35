"""MI and GMI of a capture that is taken for an AWGN channel, with no phase tracking."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.capture.batches import Tally, batch_rate, merged, tally
from jaxsmc.capture.carrier import Sums, peak_frequency
from jaxsmc.capture.recording import Correction, Recording
from jaxsmc.capture.symbols import CHUNK, chunks, rows
from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.rates.link import BITS_PER_NAT
from jaxsmc.rates.rate import Rate
from jaxsmc.source import Source
from jaxsmc.sources.alphabet import log_noise
from jaxsmc.workers import run_all

_CACHED = 2**16  # likelihoods at a time


def memoryless_rates(
    recording: Recording, sums: Sums | None = None, tol: float = math.inf, progress: bool = False
) -> tuple[Rate, Rate | None]:
    """With the gain and the noise that fit the whole capture best, as other tools take them.

    If a frequency was removed from `sums`, what is left of it is removed too.
    """
    sums = sums or Sums(recording, Correction())
    data, length = recording.source.marginal, len(recording)
    correction, z = sums.correction, sums.z
    if correction.frequency:
        rest = peak_frequency(z) / sums.block
        centres = sums.block * np.arange(len(z)) + (sums.block - 1) / 2
        z = z * np.exp(-1j * rest * centres)[:, None]
        correction = correction._replace(frequency=correction.frequency + rest)
    gains = z.sum(0) / np.maximum(sums.x_energy, 1e-300)
    noises = np.maximum(sums.y_energy - np.abs(gains) ** 2 * sums.x_energy, 1e-8 * sums.y_energy)
    scales = np.sqrt(noises / length * (1 if recording.y.dtype.kind == "c" else 2)) + 1e-300
    size = min(CHUNK, 1 << (length - 1).bit_length())
    if recording.numbers is not None:
        points, log_priors = data.alphabet()
        table = (rows(points) * gains / scales).view(float), log_priors, data.labels

    def run(part: slice) -> list[Tally]:
        places = np.minimum(part.start + np.arange(size), length - 1)
        y = rows(recording.outputs(places, correction))
        if recording.numbers is None:
            n0 = np.mean(scales**2 / np.maximum(np.abs(gains) ** 2, 1e-12 * scales**2))
            y = y / np.where(gains == 0, 1, gains)
            shape = size, *recording.y.shape[1:]
            bits = _continuous(data, recording.inputs(places), y.reshape(shape), jnp.asarray(n0))
        else:
            bits = _finite(*table, (y * (1 / scales)).view(float), recording.numbers[places])
        counted = np.where(recording.is_pilot(places), 0, bits)[:, : part.stop - part.start]
        return [tally(row, places[: len(row)], recording.period) for row in counted]

    results = run_all("memoryless", [functools.partial(run, p) for p in chunks(length)], progress)
    most = data.entropy * float(recording.source.data_share)
    excess = recording.excess if recording.memories is None else 0
    mi, *gmi = (
        batch_rate(merged(parts), excess, most, tol, "memoryless")
        for parts in zip(*results, strict=True)
    )
    return mi, gmi[0] if gmi else None


@functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
def _finite(points: Array, log_priors: Array, labels: Array, y: Array, numbers: Array) -> Array:
    """Rows of symbol-wise and bit-wise densities. Points and y are real vectors, with N0 = 1."""
    sides = jnp.vstack([labels.T, 1 - labels.T]).astype(float)

    def block(part: tuple[Array, Array]) -> Array:
        y, numbers = part
        scores = log_priors[:, None] - sum(
            (column[:, None] - row) ** 2 for column, row in zip(points.T, y.T, strict=True)
        )
        peak = scores.max(0)
        weights = jnp.exp(scores - peak)
        ones, zeros = jnp.split(jnp.matmul(sides, weights, precision="highest"), 2)
        total = ones[0] + zeros[0] if len(ones) else weights.sum(0)
        right = jnp.where(labels[numbers].T == 1, ones, zeros) / total
        symbol = -((y - points[numbers]) ** 2).sum(1) - peak - jnp.log(total)
        return jnp.stack([symbol, jnp.log(right + 1e-30).sum(0) - log_priors[numbers]])

    size = min(len(y), 2 ** max(int(math.log2(_CACHED / len(points))), 4))
    nats = jax.lax.map(block, (y.reshape(-1, size, y.shape[1]), numbers.reshape(-1, size)))
    return nats.swapaxes(0, 1).reshape(2, -1) * BITS_PER_NAT


@eqx.filter_jit
def _continuous(source: Source, x: Any, y: Any, n0: Array) -> Array:
    def density(x: Array, y: Array) -> Array:
        return log_noise((y - x).real, (y - x).imag, n0) - source.log_density(y.real, y.imag, n0)

    return jax.vmap(density)(x, y)[None] * BITS_PER_NAT
