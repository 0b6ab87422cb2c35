"""A stationary Gaussian process of unit power, in coordinates that float32 can hold."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.channels.arma import check_stable, coefficients, minimum_phase
from jaxsmc.checks import is_traced
from jaxsmc.errors import USE_X64

MAX_ORDER = 64
_RICCATI_STEPS = 1000
_SLOW_POLE_DISTANCE = 1e-3  # from the unit circle, beyond which rounding changes no power
_MAX_POWER_ERROR = 2e-3
_MAX_REFLECTIONS = 4096

_System = tuple[np.ndarray, np.ndarray, np.ndarray]  # the fields of a `Process`, in float64


class Process(eqx.Module):
    """row . z_k, with z_k = dynamics z_{k-1} + noise w_k.

    The stationary covariance of z is the identity. Rounding then moves a pole by about 1e-8,
    whereas the coefficients of a narrow filter can turn unstable.
    """

    dynamics: Array
    noise: Array
    row: Array

    @classmethod
    def first_order(cls, rho: Any) -> Self:
        rho = jnp.asarray(rho, float).reshape(1, 1)
        return cls(rho, jnp.sqrt((1 - rho) * (1 + rho)), jnp.ones(1))

    @classmethod
    def from_arma(cls, ar: Any, ma: Any) -> Self:
        """The process with the spectrum of Z_k = sum a_l Z_{k-l} + sum b_l W_{k-l}."""
        numerator, denominator = unit_filter(ar, ma)
        size = max(len(denominator) - 1, len(numerator))
        system = _realize_filter(numerator, denominator, size)
        distance = 1 - np.abs(np.roots(denominator)).max(initial=0)
        if distance < _SLOW_POLE_DISTANCE and _compute_power_error(*system) > _MAX_POWER_ERROR:
            system = _reflect_coordinates(*_realize_filter(numerator, denominator, max(size, 3)))
            if _compute_power_error(*system) > _MAX_POWER_ERROR:
                raise ValueError(
                    f"ar has a pole within {distance:.1g} of the unit circle, and float32 rounding "
                    f"would change the power of the process; move the pole inward, or {USE_X64}"
                )
        return cls(*map(jnp.asarray, system))

    def memory(self) -> float:
        radius = np.abs(np.linalg.eigvals(np.asarray(self.dynamics, float))).max()
        return len(self.row) + 1 / max(1 - radius, 1e-12)

    def tracker_memory(self, period: int, noise: float) -> float:
        """The time constant of a Kalman filter that reads the process in noise once a `period`."""
        step = np.linalg.matrix_power(np.asarray(self.dynamics, float), period)
        row, unit = np.asarray(self.row, float), np.eye(len(step))
        covariance = unit
        for _ in range(_RICCATI_STEPS):
            loop = step @ (
                unit - np.outer(covariance @ row, row) / (row @ covariance @ row + noise)
            )
            covariance = loop @ covariance @ step.T + unit - step @ step.T
        return period / max(1 - np.abs(np.linalg.eigvals(loop)).max(), 1e-12)

    def prior(self) -> tuple[Array, Array]:
        return jnp.zeros(len(self.row), complex), jnp.eye(len(self.row))


def unit_filter(ar: Any, ma: Any) -> tuple[np.ndarray, np.ndarray]:
    """The checked numerator, in its minimum-phase form, and the denominator."""
    if is_traced((ar, ma)):
        raise ValueError("ar and ma are designed in float64 on the host: close over them in jit")
    ar, ma = coefficients("ar", ar, np, MAX_ORDER), coefficients("ma", ma, np, MAX_ORDER)
    if not ma.any():
        raise ValueError(f"ma needs a b that is not 0, as in ma=(1,); got {tuple(ma.tolist())}")
    check_stable(ar)
    return minimum_phase(np.trim_zeros(ma)), np.r_[1.0, -np.trim_zeros(ar, "b")]


def _realize_filter(numerator: np.ndarray, denominator: np.ndarray, size: int) -> _System:
    """Return the filter with `size` states, scaled to unit power."""
    dynamics, noise = _lattice(np.pad(denominator, (0, size + 1 - len(denominator))))
    # The row that gives the filter's response, also at the peaks where its poles are.
    angles = np.r_[np.linspace(0, np.pi, 8 * size), np.angle(np.roots(denominator))]
    # Just off the unit circle: on it, rounding would turn the phase of a very sharp peak.
    delays = np.exp(-1j * angles - 1e-4)
    basis = np.linalg.solve(np.eye(size) - delays[:, None, None] * dynamics, noise)[..., 0]
    response = np.polyval(numerator[::-1], delays) / np.polyval(denominator[::-1], delays)
    row = np.linalg.lstsq(np.r_[basis.real, basis.imag], np.r_[response.real, response.imag])[0]
    return dynamics, noise, row / np.linalg.norm(row)


def _round_to_working_precision(array: np.ndarray) -> np.ndarray:
    return array.astype(jnp.result_type(float)).astype(float)


def _compute_observability_gramian(dynamics: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Return W such that a state z, left alone, gives outputs of total energy z' W z."""
    gramian = np.outer(row, row)
    with np.errstate(all="ignore"):  # an unstable filter overflows
        for _ in range(40):
            gramian, dynamics = gramian + dynamics.T @ gramian @ dynamics, dynamics @ dynamics
    return gramian


def _compute_power_error(dynamics: np.ndarray, noise: np.ndarray, row: np.ndarray) -> float:
    """Return how far from 1 the stationary power is once `dynamics` is rounded."""
    gramian = _compute_observability_gramian(_round_to_working_precision(dynamics), row)
    return abs((noise.T @ gramian @ noise).item() - 1) if np.isfinite(gramian).all() else np.inf


def _reflect_coordinates(dynamics: np.ndarray, noise: np.ndarray, row: np.ndarray) -> _System:
    """Return the same filter in coordinates where the rounding errors of `dynamics` cancel.

    Every reflection keeps the process and the identity covariance, and rounds differently. The
    best of many keeps a pole that is closer to 1 than any float32 number is.
    """
    size = len(row)
    count = int(np.clip(2**24 // size**3, 256, _MAX_REFLECTIONS))
    normals = np.random.default_rng(0).normal(size=(count, size, 1))
    reflections = np.eye(size) - 2 * normals @ normals.mT / (normals.mT @ normals)
    gradient = _compute_observability_gramian(dynamics, row) @ dynamics  # of half the power
    candidates, gradients = (reflections @ each @ reflections for each in (dynamics, gradient))
    changes = (gradients * (_round_to_working_precision(candidates) - candidates)).sum((1, 2))
    best = np.abs(changes).argmin()
    return candidates[best], reflections[best] @ noise, reflections[best] @ row


def _lattice(denominator: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normalised lattice filter with these poles: a product of rotations, one for each."""
    size = len(denominator) - 1
    unit = np.eye(size + 1)  # each signal is a row over (z_{k-1}, w_k)
    forward, rows = unit[size], np.zeros((size + 1, size + 1))
    for stage in range(size, 0, -1):
        sin = denominator[-1]
        if not abs(sin) < 1:
            raise ValueError("ar has poles too near the unit circle for float64; lower its order")
        cos = np.sqrt(1 - sin**2)
        denominator = (denominator - sin * denominator[::-1])[:-1] / cos**2
        rows[stage] = sin * forward + cos * unit[stage - 1]
        forward = cos * forward - sin * unit[stage - 1]
    rows[0] = forward
    return rows[:size, :size], rows[:size, size:]
