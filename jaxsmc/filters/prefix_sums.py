"""The exact integer prefix sums and counts of resampling, along the last axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.filters.platforms import define_operation
from jaxsmc.filters.primitives import flatten_indices

_MAX_BLOCK_WIDTH = 40
_MAX_MASKED_BLOCKS = 32
_MAX_COMPARED_SIZE = 32  # up to this n, one kernel of n^2 comparisons replaces a histogram's three

LARGEST_TERM = 2**24 // _MAX_BLOCK_WIDTH
"""The largest term for which `running_sum` is exact: a block of them still fits a float32."""


def _sum_by_blocks(terms: Array) -> Array:
    """On a CPU, products with a triangular matrix are faster than `cumsum`."""
    *batch_shape, size = terms.shape
    width = min((32, *range(_MAX_BLOCK_WIDTH, 15, -1)), key=lambda width: size % width > 0)
    width = min(width, size)
    padding = [(0, 0)] * len(batch_shape) + [(0, -size % width)]
    blocks = jnp.pad(terms, padding).reshape(*batch_shape, -(-size // width), width)
    upper = jnp.tri(width, dtype=terms.dtype).T
    within = jnp.matmul(blocks, upper, precision="highest").astype(jnp.int32)
    totals = within[..., -1]
    if (block_count := totals.shape[-1]) <= _MAX_MASKED_BLOCKS:
        is_earlier = jnp.tri(block_count, k=-1, dtype=bool)
        before = jnp.where(is_earlier, totals[..., None, :], 0).sum(-1, jnp.int32)
    else:
        before = jnp.cumsum(totals, -1) - totals
    sums = jax.lax.optimization_barrier(within + before[..., None])
    return jax.lax.collapse(sums, len(batch_shape))[..., :size]


def _sum_by_scan(terms: Array) -> Array:
    """Without the barrier, XLA repeats the scan for each kernel that reads it."""
    return jax.lax.optimization_barrier(jnp.cumsum(terms.astype(jnp.int32), -1))


running_sum = define_operation(
    "running_sum", cpu=_sum_by_blocks, accelerator=_sum_by_scan, dtype=jnp.int32
)
"""The cumulative sum, as int32, of floats that hold whole numbers up to `LARGEST_TERM`."""


def _count_by_histogram(values: Array, dtype: Any = float) -> Array:
    size = values.shape[-1]
    flat = jnp.where(values < size, flatten_indices(values, size), values.size).reshape(-1)
    zeros = jnp.zeros(values.size, dtype)
    counts = zeros.at[flat].add(1, mode="drop", wrap_negative_indices=False)
    return running_sum(counts.reshape(values.shape))


def _count_on_accelerator(values: Array) -> Array:
    """A GPU adds integers atomically, but sorts the updates of a deterministic float scatter."""
    size = values.shape[-1]
    if size > _MAX_COMPARED_SIZE:
        return _count_by_histogram(values, jnp.int32)
    return (values[..., None, :] <= jnp.arange(size)[:, None]).sum(-1, jnp.int32)


count_at_most = define_operation(
    "count_at_most", cpu=_count_by_histogram, accelerator=_count_on_accelerator, dtype=jnp.int32
)
"""For n non-negative int32 values: how many are at most 0, 1, ..., n - 1."""
