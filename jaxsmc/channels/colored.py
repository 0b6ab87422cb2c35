"""Additive Gaussian noise with an ARMA spectrum."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.channels.awgn import check_snr, check_symbol, noise_power
from jaxsmc.channels.isi import Filtered
from jaxsmc.channels.process import Process, unit_filter
from jaxsmc.errors import USE_X64
from jaxsmc.filters.gaussian import log_gaussian
from jaxsmc.filters.systems import LinearState, LinearSystem
from jaxsmc.linear import LinearModel
from jaxsmc.model import Model


def _check_invertible(numerator: np.ndarray) -> None:
    """Filters recover W from N, and a deep null in the spectrum magnifies their rounding."""
    from scipy.signal import lfilter

    inverse = lfilter([1], numerator / np.linalg.norm(numerator), np.eye(1, 10_000)[0])
    if np.linalg.norm(inverse) * jnp.finfo(jnp.result_type(float)).eps > 1e-4:
        raise ValueError(
            "ma gives the noise a spectral null too deep for this precision, as repeated zeros on "
            f"or near the unit circle do; move them inward, or {USE_X64}"
        )


class ColoredNoise(LinearModel):
    """Y_k = X_k + N_k, with the spectrum of N_k = sum a_l N_{k-l} + sum b_l W_{k-l}.

    The noise is scaled to a variance of N0 / 2 in each real dimension, and is real for a real
    input. `ar` is (a_1, ...) and `ma` is (b_0, ...), with up to 64 of each.

    >>> import jax, jaxsmc as smc
    >>> channel = smc.ColoredNoise(ar=(0.8,), ma=(1,), snr_db=0)
    >>> round(smc.information_rate(jax.random.key(0), smc.gaussian(), channel).bits, 3)
    2.152
    """

    process: Process
    snr_db: float
    _filter: Any  # the numerator and the denominator, in float64
    stationary: ClassVar[bool] = True
    homogeneous: ClassVar[bool] = True

    def __init__(self, ar: Any, ma: Any, snr_db: float):
        self.process, self.snr_db = Process.from_arma(ar, ma), snr_db
        self._filter = unit_filter(ar, ma)
        _check_invertible(self._filter[0])

    def __check_init__(self) -> None:
        check_snr(self.snr_db)

    def linear_prior(self) -> tuple[Array, Array]:
        return self.process.prior()

    def linear_system(self, regime: Any, x: Any) -> LinearSystem:
        process, std = self.process, jnp.sqrt(noise_power(self.snr_db) / 2)
        return LinearSystem(process.dynamics, process.noise, process.row, std, x, variances=0.0)

    # With no white part, y has no density given z_k. So the state stays at z_{k-1} until y_k is
    # known, which then tells what was new in the noise.

    def _forecast(self, state: LinearState, x: Array) -> tuple[Array, Array, Array]:
        """Of z_k and of y_k, and the signed standard deviation of y_k in each real dimension."""
        check_symbol(x, vectors=False)
        system = self.linear_system((), x)
        z = (system.dynamics * state.z).sum(1)
        std = system.gain * (system.row * system.noise[:, 0]).sum()
        return z, x + system.gain * (system.row * z).sum(), std

    def transition(self, key: Array, state: LinearState, x: Array) -> LinearState:
        return state

    def emit(self, key: Array, state: LinearState, x: Array) -> Array:
        _, mean, std = self._forecast(state, x)
        y = mean + std * jax.lax.complex(*jax.random.normal(key, (2,)))
        return y if jnp.iscomplexobj(x) else y.real

    def log_likelihood(self, state: LinearState, x: Array, y: Array) -> Array:
        check_symbol(x, y)
        _, mean, std = self._forecast(state, x)
        return log_gaussian(y - mean, std**2, jnp.iscomplexobj(y))

    def observe(self, state: LinearState, x: Array, y: Array) -> LinearState:
        z, mean, std = self._forecast(state, x)
        error = y - mean if jnp.iscomplexobj(y) else y - mean.real
        return LinearState((), z + self.process.noise[:, 0] * error / std)

    def memory(self) -> float:
        zeros = np.abs(np.roots(np.asarray(self._filter[0], float))).max(initial=0)
        return max(self.process.memory(), 1 / max(1 - zeros, 1e-12))

    def controls(self, previous: LinearState, state: LinearState, x: Array, y: Array) -> Array:
        _, mean, std = self._forecast(state, x)
        noise = (y - mean) / std
        return jnp.stack([noise.real**2 - 1, (noise.real * x.real)]) + (
            jnp.stack([noise.imag**2 - 1, noise.imag * x.imag]) if jnp.iscomplexobj(y) else 0
        )

    def additive_noise(self) -> LinearSystem:
        return self.linear_system((), 0.0)

    def noise_filter(self) -> tuple[np.ndarray, np.ndarray]:
        numerator, denominator = (np.asarray(part, float) for part in self._filter)
        first = float(self.process.row @ self.process.noise[:, 0])
        return numerator * first / numerator[0] * 10 ** (-float(self.snr_db) / 20), denominator

    def absorb_gaussian_input(self) -> LinearModel:
        return Filtered([1.0], self).absorb_gaussian_input()

    def gaussian_rate(self) -> float:
        return Filtered([1.0], self).gaussian_rate()

    def equivalent(self) -> Model:
        return Filtered([1.0], self).equivalent() if len(self._filter[0]) == 1 else self
