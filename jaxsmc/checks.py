"""Checks of arguments. Value checks skip tracers, so everything works under jit and grad."""

import math
import numbers
from typing import Any

import jax
import numpy as np

from jaxsmc.devices import device_memory
from jaxsmc.keys import as_typed_key

MAX_RELATIVE_SPACING = 0.05
"""The largest accepted ratio of float32's spacing to the scale that it must resolve."""

FLOAT64_REMEDY = 'or call jax.config.update("jax_enable_x64", True) before making the model'


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_array(value: Any) -> jax.Array:
    """Return `jnp.asarray(value)`, as floats if its integers would overflow JAX's integer type."""
    if not (isinstance(value, jax.Array | np.ma.MaskedArray) or is_traced(value)):
        array = np.asarray(value)
        if array.dtype.kind in "iu" and array.size:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
            if array.min() < limits.min or array.max() > limits.max:
                value = array = array.astype(float)
        if array.ndim and array.dtype.kind in "biufc":
            return jax.device_put(array.copy())  # `jnp.asarray` compiles a program for each shape
    return jax.numpy.asarray(value)


def compute_spacing(values: np.ndarray) -> np.ndarray:
    """Return the spacing of JAX's floats at each of `values` that they round, and 0 elsewhere."""
    dtype = jax.dtypes.canonicalize_dtype(complex if values.dtype.kind == "c" else float)
    if np.can_cast(values.dtype, dtype) or values.dtype.kind not in "iufc":
        return np.zeros(values.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(dtype)
        return np.where(np.abs(rounded - values) > 0, np.spacing(np.abs(rounded)), 0)


def check_range(name: str, value: Any, low: float, high: float = math.inf) -> None:
    """Require finite real numbers in [low, high]."""
    if is_traced(value):
        return
    array = np.asarray(value)
    values = array[()]  # a scalar, if it can be one, compares ten times faster
    is_real = array.dtype.kind in "iuf"
    if not (is_real and np.all((low <= values) & (values <= high) & (abs(values) < math.inf))):
        limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a finite number, {limits}; got {value!s}")


def _as_float(value: Any) -> float:
    """The value of one real number of any kind, and NaN for anything else."""
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else math.nan


def check_number(name: str, value: Any) -> float:
    """Require one positive, finite number."""
    if not 0 < (number := _as_float(value)) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}")
    return number


def check_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Require a whole number known before tracing; 1e5 counts as one."""
    if is_traced(value):
        raise ValueError(f"{name} sets an array size: mark it static in jax.jit, or close over it")
    number = _as_float(value)
    if not (number.is_integer() and number >= least):
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}")
    if number > most:
        raise ValueError(f"{name} must be at most {most:,}; got {int(number):,}")
    return int(number)


def check_function(name: str, value: Any, arguments: str) -> Any:
    """Require a function, or None."""
    if not (value is None or callable(value)):
        raise ValueError(f"{name} must be a function of {arguments}; got {value!r}")
    return value


def check_key(key: Any) -> jax.Array:
    """Require one PRNG key, and return it typed."""
    if (typed := as_typed_key(key)) is not None:
        return typed
    raise ValueError(
        f"key, the first argument, must be one PRNG key such as jax.random.key(0); got {key!r}"
    )


def check_memory(num_bytes: float, request: str, remedy: str) -> None:
    if num_bytes > (available := device_memory()):
        raise ValueError(
            f"{request} would need about {num_bytes / 1e9:,.1f} GB, and the device has "
            f"{available / 1e9:,.1f} GB; {remedy}"
        )


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_stochastic(name: str, law: Any, num_axes: int) -> Any:
    """Require probabilities that sum to 1 over the last `num_axes` axes; return them rescaled."""
    sums, axes = law.sum(tuple(range(-num_axes, 0))), "axis" if num_axes == 1 else "two axes"
    if not is_traced(law):
        for values, verb, faults in (
            (law, "is", ~(law >= 0)),
            (sums, "sums to", abs(sums - 1) > 1e-4),
        ):
            if faults.any():
                place = np.argwhere(faults)[0].tolist()
                raise ValueError(
                    f"{name} is not stochastic: {name}{place} {verb} {values[tuple(place)]:.6g}. "
                    f"It must hold probabilities that sum to 1 over its last {axes}"
                )
    return law / sums.reshape(*sums.shape, *[1] * num_axes)
