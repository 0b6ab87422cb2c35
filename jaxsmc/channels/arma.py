"""A stationary Gaussian ARMA process: Z_k = sum_l a_l Z_{k-l} + sum_l b_l W_{k-l}."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import is_traced
from jaxsmc.errors import USE_X64
from jaxsmc.filters.tracing import by_values

MAX_ORDER = 256
_MAX_VARIANCE_ERROR = 0.02  # relative, from rounding `ar`


class ARMAState(NamedTuple):
    value: Array
    """Z_k."""
    memory: tuple[Array, ...]
    """What the past adds to Z_{k+1}, Z_{k+2}, ... directly: the transposed direct form II."""


class ARMA(eqx.Module):
    """The coefficients, and a square root of the state's stationary covariance for Var W = 1.

    `ma` is stored in its minimum-phase form. That is the same process in law, and W_k is then the
    whole of what is new in Z_k, which is what a particle filter can draw in the light of y_k.
    """

    ar: Array
    ma: Array
    root: Array

    def __init__(self, ar: Any, ma: Any):
        traced = is_traced((ar, ma))
        xp: Any = jnp if traced else np
        ar, ma = coefficients("ar", ar, xp), coefficients("ma", ma, xp)
        if ma.size == 0:
            raise ValueError("ma needs at least b_0; pass ma=(1,) for a pure autoregression")
        design = _design_filter if traced else _design_filter_cached
        self.ar, self.ma, self.root = map(jnp.array, design(ar, ma, xp, jnp.result_type(float)))

    def memory(self) -> float:
        """A time constant in steps, from the slowest pole or zero: a tracker's lies below it."""
        return len(self.root) + 1 / max(1 - _find_largest_root(self.ar, self.ma), 1e-12)

    def initial(self, key: Array, std: Array) -> ARMAState:
        noise = jax.random.normal(key, self.root.shape[1:])
        value, *memory = std * jnp.matmul(self.root, noise, precision="highest")
        return ARMAState(value, tuple(memory))

    def advance(self, state: ARMAState, innovation: Array) -> ARMAState:
        """The next state, whose value exceeds its prediction `state.memory[0]` by `innovation`."""
        ar, ma = _padded(self.ar, self.ma, jnp)
        value = state.memory[0] + innovation
        gains = ma[1:] / jnp.where(ma[0] == 0, 1, ma[0])
        older = (*state.memory[1:], 0)
        memory = (m + a * value + g * innovation for m, a, g in zip(older, ar, gains, strict=True))
        return ARMAState(value, tuple(memory))


def _design_filter(ar: Any, ma: Any, xp: Any, dtype: Any) -> tuple[Any, Any, Any]:
    """Return `ar`, the minimum-phase `ma` and the covariance's root, for a filter in `dtype`."""
    ma = xp.roll(ma, -xp.argmax(ma != 0))  # leading zeros are only a delay
    if xp is not np:
        return ar, ma, _stationary_root(*_padded(ar, ma, xp), xp)
    check_stable(ar)
    check_stable(ar, dtype)
    ma, rounded = minimum_phase(ma), ar.astype(dtype).astype(float)
    # The filter that runs is the rounded one, so the state starts from its covariance.
    root, exact_root = (_stationary_root(*_padded(each, ma, np), np) for each in (rounded, ar))
    if (
        abs(error := (root[0] @ root[0]) / (exact_root[0] @ exact_root[0]) - 1)
        > _MAX_VARIANCE_ERROR
    ):
        raise ValueError(
            f"ar={tuple(ar.tolist())} has poles so near the unit circle that float32 rounding "
            f"changes the variance by {error:+.0%}; {USE_X64}"
        )
    return ar, ma, root


_design_filter_cached = by_values(_design_filter)


@by_values
def _find_largest_root(ar: Array, ma: Array) -> float:
    roots = np.r_[np.roots(np.r_[1.0, -np.asarray(ar)]), np.roots(np.asarray(ma))]
    return np.abs(roots).max(initial=0)


def coefficients(name: str, values: Any, xp: Any, most: int = MAX_ORDER) -> Any:
    array = xp.atleast_1d(xp.asarray(values))
    valid = array.ndim == 1 and array.dtype.kind in "iuf"
    if not valid or (xp is np and not np.isfinite(array).all()):
        raise ValueError(f"{name} must be a sequence of finite real numbers; got {values!r}")
    if array.size > most:
        raise ValueError(f"{name} may have at most {most} coefficients; got {array.size}")
    return array.astype(float)


def _padded(ar: Any, ma: Any, xp: Any) -> tuple[Any, Any]:
    order = max(len(ar), len(ma) - 1, 1)
    return xp.pad(ar, (0, order - len(ar))), xp.pad(ma, (0, order + 1 - len(ma)))


def check_stable(ar: np.ndarray, rounding: Any = None) -> None:
    radius = np.abs(np.roots(np.r_[1.0, -ar.astype(rounding or float)])).max(initial=0)
    if radius > 1 - 1e-9:
        remedy = "Z_k = +a_1 Z_{k-1} + ... sets the signs; a phase that walks is WienerPhaseNoise"
        if rounding:
            remedy = f"float32 rounding moved it: {USE_X64}"
        raise ValueError(
            f"ar={tuple(ar.tolist())} is unstable: it has a pole of modulus {radius:.6g}, and "
            f"all must be below 1. {remedy}"
        )


def minimum_phase(ma: np.ndarray) -> np.ndarray:
    """The polynomial of the same length and spectrum, with no zero outside the unit circle."""
    zeros = np.roots(ma)
    # Dividing the outer zeros out one at a time stays accurate at high orders; np.poly does not.
    reflected = ma.astype(complex)
    for zero in zeros[np.abs(zeros) > 1 + 1e-6]:
        quotient = np.polydiv(reflected[::-1], [-zero, 1])[0][::-1]
        reflected = np.convolve(quotient, [abs(zero), -zero / abs(zero)])
    return reflected if np.iscomplexobj(ma) else reflected.real


def _stationary_root(ar: Any, ma: Any, xp: Any) -> Any:
    """By doubling: if L is a root of n terms of the covariance, [L, F^n L] is one of 2n."""
    size = len(ma)
    feedback = xp.concatenate([xp.zeros(1), ar])
    transition = xp.eye(size, k=1) + xp.outer(feedback, xp.eye(size)[1])
    # A trace of noise in every direction keeps the gradient of the QR factors finite.
    root = xp.hstack([(ma + feedback * ma[0])[:, None], 1e-9 * xp.eye(size)])
    with jax.default_matmul_precision("highest"):
        for _ in range(36 if xp is np else 20):
            root = xp.linalg.qr(xp.hstack([root, transition @ root]).T)[1].T
            transition = transition @ transition
    return root
