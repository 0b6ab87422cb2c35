"""Circular convolution of a grid's probabilities with the distribution of an angle's step.

On few bins it is a matrix product. On many, a narrow step uses a band of that matrix, and a wide
step its first Fourier modes. An FFT serves where the step's width is traced or neither fits. It is
the last choice, because concurrent FFTs can deadlock XLA's thread pool on a CPU.
"""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.devices import on_cpu
from jaxsmc.filters.circle import TURN
from jaxsmc.filters.gaussian import product
from jaxsmc.filters.primitives import once

MIN_PROBABILITY = 1e-30
"""Of a step to any one bin, which keeps bins from underflowing for good."""

_MAX_UNROLLED_BINS = 32  # a CPU takes longer to call a matrix product than to add this many rows
_MAX_MATRIX_BINS = 128
_MAX_STEP_STDS = math.sqrt(-2 * math.log(MIN_PROBABILITY))
_MAX_MODE_STDS = math.sqrt(-2 * math.log(1e-8))  # a higher mode is below the rounding of float32
_WIDTHS = 32, 64, 128, 256, 512  # of a band or a basis; each is a program of its own
_MAX_BASIS_SIZE = 2**22


class StepScale(NamedTuple):
    """All that the choice of a convolution reads of the step's standard deviation."""

    max_bands: int
    """Into how many bands the circle can be cut, each wider than the longest step."""
    min_rank: int
    """How many sines and cosines represent the step's distribution."""


class ConvolutionPlan(NamedTuple):
    """For the whole circle. At most one field is not 0."""

    band_width: int = 0
    rank: int = 0


def get_step_scale(std: float) -> StepScale:
    """Return powers of two, so that many values of `std` share their programs."""
    std = max(std, 1e-9)
    max_bands = 2 ** math.floor(math.log2(TURN / (_MAX_STEP_STDS * std)))
    min_rank = 2 ** math.ceil(math.log2(2 * _MAX_MODE_STDS / std))
    return StepScale(max_bands if max_bands > 3 else 0, max(min_rank, _WIDTHS[0]))


def plan_convolution(scale: StepScale, num_bins: int, is_exact: bool) -> ConvolutionPlan:
    """Return the cheapest plan. With `is_exact`, it keeps probabilities far below the largest."""
    if num_bins <= _MAX_MATRIX_BINS:
        return ConvolutionPlan()
    costs = {
        ConvolutionPlan(band_width=width): 3 * width
        for width in _WIDTHS
        if 3 * width < num_bins <= width * scale.max_bands and num_bins % width == 0
    }
    max_rank = min(num_bins / 2, _MAX_BASIS_SIZE / num_bins, _WIDTHS[-1])
    if scale.min_rank <= max_rank and not is_exact:
        costs[ConvolutionPlan(rank=scale.min_rank)] = 2 * scale.min_rank
    return min(costs, key=costs.__getitem__, default=ConvolutionPlan())


class MatrixConvolution(eqx.Module):
    matrix: Array

    def __init__(self, steps: Array):
        index = jnp.arange(len(steps))
        self.matrix = steps[index - index[:, None]]

    def __call__(self, probabilities: Array) -> Array:
        if len(self.matrix) > _MAX_UNROLLED_BINS or not on_cpu():
            return product(probabilities, self.matrix)
        return _add_rows(probabilities, self.matrix)


@jax.custom_jvp
def _add_rows(weights: Array, matrix: Array) -> Array:
    """Return `weights @ matrix` as one elementwise expression."""
    size, weights = len(matrix), once(weights)
    terms = (weights[..., index, None] * matrix[index] for index in range(size))
    return once(functools.reduce(jnp.add, terms))


_add_rows.defjvps(
    lambda tangent, _, weights, matrix: product(tangent, matrix),
    lambda tangent, _, weights, matrix: product(weights, tangent),
)


class BandedConvolution(eqx.Module):
    """Each block of bins draws on itself and its two neighbours."""

    block: Array

    def __init__(self, steps: Array, width: int):
        self.block = steps[jnp.arange(width) - jnp.arange(-width, 2 * width)[:, None]]

    def __call__(self, probabilities: Array) -> Array:
        blocks = probabilities.reshape(*probabilities.shape[:-1], -1, self.block.shape[1])
        blocks = jnp.concatenate([jnp.roll(blocks, 1, -2), blocks, jnp.roll(blocks, -1, -2)], -1)
        return product(blocks, self.block).reshape(probabilities.shape)


def _make_basis(num_bins: int, num_modes: int) -> Array:
    """Return the cosines and then the sines, with axes [bin, function]."""
    angles = TURN / num_bins * np.outer(np.arange(num_bins), np.arange(num_modes))
    return jnp.asarray(np.hstack([np.cos(angles), np.sin(angles)]), float)


class LowRankConvolution(eqx.Module):
    """All filters of a batch share the basis, so each of its two products is one large one."""

    gains: Array

    def __init__(self, steps: Array, num_modes: int):
        spectrum = product(steps, _make_basis(len(steps), num_modes)[:, :num_modes])
        self.gains = jnp.tile(spectrum * np.where(np.arange(num_modes), 2, 1) / len(steps), 2)

    def __call__(self, probabilities: Array) -> Array:
        basis = _make_basis(probabilities.shape[-1], len(self.gains) // 2)
        return product(product(probabilities, basis) * self.gains, basis.T)


class FFTConvolution(eqx.Module):
    spectrum: Array

    def __init__(self, steps: Array):
        self.spectrum = jnp.fft.rfft(steps).real

    def __call__(self, probabilities: Array) -> Array:
        return jnp.fft.irfft(jnp.fft.rfft(probabilities) * self.spectrum, probabilities.shape[-1])


Convolution = MatrixConvolution | BandedConvolution | LowRankConvolution | FFTConvolution


def make_convolution(steps: Array, fold: int, plan: ConvolutionPlan, is_exact: bool) -> Convolution:
    """`steps` holds the probability of moving 0, 1, ... bins along 1 / `fold` of the circle."""
    num_bins, width = len(steps), plan.band_width
    if width and num_bins > 3 * width and num_bins % width == 0:
        return BandedConvolution(steps, width)
    if plan.rank and num_bins > _MAX_UNROLLED_BINS and not is_exact:
        return LowRankConvolution(steps, math.ceil(plan.rank / 2 / fold))
    if is_exact or num_bins <= max(_MAX_MATRIX_BINS, 3 * width):
        return MatrixConvolution(steps)
    return FFTConvolution(steps)
