"""Sequences padded to one of a few lengths, so that a new length seldom compiles a new program.

Padding and truncation run on the host, because each device operation compiles for each shape.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

from jaxsmc.devices import on_cpu

_MIN_LENGTH = 16
_MAX_DOUBLING_LENGTH = 256
_BUCKETS_PER_OCTAVE = 16
_MAX_PADDING_BYTES = 2**24

with jax.core.eval_context():
    _EagerTrace = type(find_top_trace(()))


def get_padded_length(length: int, step_bytes: float = 0) -> int | None:
    """Return the length to compile for, or None to compile for `length` with no padding.

    Nothing is padded under a JAX transformation, on an accelerator, or if the padding would take
    more than `_MAX_PADDING_BYTES` at `step_bytes` for each step.
    """
    if not (isinstance(find_top_trace(()), _EagerTrace) and on_cpu()):
        return None
    power_of_two = max(1 << (length - 1).bit_length(), _MIN_LENGTH)
    bucket_width = power_of_two // 2 // _BUCKETS_PER_OCTAVE
    multiple = max(min(power_of_two, _MAX_DOUBLING_LENGTH), bucket_width)
    padded_length = -(-length // multiple) * multiple
    return padded_length if (padded_length - length) * step_bytes <= _MAX_PADDING_BYTES else None


def pad_sequence(sequence: Any, padded_length: int) -> Any:
    """Repeat the last step of each array, up to `padded_length` steps."""

    def pad(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        return np.concatenate([array, array[-1:].repeat(padded_length - len(array), 0)])

    return jax.tree.map(pad, sequence)


def select_steps(sequence: Any, steps: slice) -> Any:
    """Index the first axis of each device array."""

    def select(leaf: jax.Array) -> jax.Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):  # NumPy cannot hold a key
            return leaf[steps]
        return jax.device_put(np.asarray(leaf)[steps], leaf.sharding if leaf.committed else None)

    return jax.tree.map(select, sequence)
