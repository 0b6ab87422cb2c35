"""Flat fading that the receiver must learn from the outputs: Y_k = H_k X_k + N_k."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chndtrix, j0, ndtr

from jaxsmc.channels.awgn import check_snr, check_symbol, noise_power
from jaxsmc.channels.coherent import awgn_rate
from jaxsmc.channels.mixture import Mixture
from jaxsmc.channels.process import MAX_ORDER, Process
from jaxsmc.checks import check_count, check_range, is_traced
from jaxsmc.defaults import MAX_ROUNDING_BITS
from jaxsmc.errors import USE_X64
from jaxsmc.filters.systems import LinearState, LinearSystem
from jaxsmc.linear import LinearModel
from jaxsmc.source import Source
from jaxsmc.sources.alphabet import energy

_SCORES = np.linspace(-5.5, 5.5, 45)  # normal scores of |H|^2, for the trapezoidal rule
_DEPTHS = 1, 6, 36, 216  # of the fades that the control variates follow, as 1 / |H|^2
_RAREST_FADE = 1e-3  # the least mean of such a control
_LOADING = 1e-6  # white power added to a Doppler spectrum, which has no AR model without it


class _Fading(LinearModel):
    """H_k has unit power: a steady part of K / (K + 1), and a complex Gaussian process."""

    snr_db: float
    k_factor: float | None  # None for Rayleigh fading
    noise: Mixture | None
    stationary: ClassVar[bool] = True

    if TYPE_CHECKING:

        @property
        def process(self) -> Process: ...

    def __check_init__(self) -> None:
        check_snr(self.snr_db)
        if self.k_factor is not None:
            check_range("k_factor", self.k_factor, 0, 1e6)
        if not isinstance(self.noise, Mixture | None):
            raise ValueError(f"noise must be a Mixture(weights, variances); got {self.noise!r}")

    @property
    def rotation_invariant(self) -> bool:  # type: ignore[override]
        return self.k_factor is None

    @property
    def brief_fades(self) -> bool:  # type: ignore[override]
        """By Rice's formula for the time below a level. A Rician fade may last longer."""
        return self.k_factor is None

    def linear_prior(self) -> tuple[Array, Array]:
        return self.process.prior()

    def _amplitudes(self) -> tuple[Any, Any]:
        """Of the steady part, and of each real dimension of the rest."""
        if (k := self.k_factor) is None:
            return 0.0, math.sqrt(0.5)
        return jnp.sqrt(k / (k + 1)), jnp.sqrt(0.5 / (k + 1))

    def linear_system(self, regime: Any, x: Array) -> LinearSystem:
        check_symbol(x, vectors=False)
        process, (steady, scattered) = self.process, self._amplitudes()
        noise = self.noise.components(self.snr_db) if self.noise else [noise_power(self.snr_db) / 2]
        return LinearSystem(
            process.dynamics, process.noise, process.row, scattered * x, steady * x, *noise
        )

    def gain(self, state: LinearState) -> Array:
        """H_k."""
        steady, scattered = self._amplitudes()
        return steady + scattered * (self.process.row * state.z).sum()

    def phase(self, state: LinearState) -> Array:
        return jnp.angle(self.gain(state))

    @property
    def equalize(self) -> Callable[..., Any] | None:
        return None if self.noise else self._equalize

    def _equalize(self, state: LinearState, y: Array) -> tuple[Array, ...]:
        gain = self.gain(state)
        power = energy(gain) + 1e-12
        matched = y * gain.conj() / power
        return matched.real, matched.imag, noise_power(self.snr_db) / power, -jnp.log(power)

    def memory(self) -> float:
        return self.process.memory()

    def pilot_memory(self, period: int) -> float:
        noise = (1 + float(self.k_factor or 0)) * 10 ** (-float(self.snr_db) / 10)
        return self.process.tracker_memory(period, noise)

    def coherent_rate(self, source: Source) -> float:
        if self.noise:
            return math.nan
        k = float(self.k_factor or 0)
        powers = chndtrix(ndtr(_SCORES), 2, 2 * k) / (2 * k + 2)
        rates = [awgn_rate(source, float(self.snr_db) + 10 * math.log10(p)) for p in powers]
        return float(np.average(rates, weights=np.exp(-0.5 * _SCORES**2)))

    def controls(self, previous: LinearState, state: LinearState, x: Array, y: Array) -> Array:
        process, gain = self.process, self.gain(state)
        step = energy(state.z - (process.dynamics * previous.z).sum(1)) - 2 * energy(process.noise)
        noise = (y - gain * x) / jnp.sqrt(noise_power(self.snr_db))
        along = (noise * (gain * x).conj()).real
        fades = [self._fade(gain, depth) for depth in _DEPTHS]
        return jnp.stack([energy(gain) - 1, step, energy(noise) - 1, along, *fades])

    def _fade(self, gain: Array, depth: float) -> Array:
        """exp(-depth |H|^2) less its mean. A few of these fit the rate as a function of |H|.

        It is 0 for a depth that Rician fading hardly reaches. Two controls that only the same one
        fade has moved would be fitted to each other, and could shift the rate by many stderrs.
        """
        steady, scattered = self._amplitudes()
        spread = 1 + 2 * depth * scattered**2
        mean = jnp.exp(-depth * steady**2 / spread) / spread
        return jnp.where(mean > _RAREST_FADE, jnp.exp(-depth * energy(gain)) - mean, 0)


def _rician(k_factor: Any) -> Any:
    return k_factor if is_traced(k_factor) or np.any(k_factor != 0) else None


def _check_rho_rounding(rho: Any, snr_db: Any) -> None:
    """Require that the rounding of `rho` leaves the cost of tracking the gain as it is."""
    if not (isinstance(rho, float) and 0.9999 < abs(rho) < 1) or is_traced(snr_db):
        return
    check_snr(snr_db)
    rounded = float(np.asarray(rho, jnp.result_type(float)))
    # With known inputs, the Kalman filter loses 2 asinh(sqrt(q SNR) / 2) nats for steps of power q.
    ratios = (1 - np.array([rho, rounded]) ** 2) * 10 ** (np.max(snr_db) / 10)
    if (bits := 2 * np.ptp(np.arcsinh(ratios**0.5 / 2)) / math.log(2)) > MAX_ROUNDING_BITS:
        raise ValueError(
            f"float32 rounds rho={rho!r} to {rounded:.9f}, which at snr_db={snr_db} can change a "
            f"rate by {bits:.2g} bit; use ARMAFading([rho], [1], snr_db), or {USE_X64}"
        )


class GaussMarkovFading(_Fading):
    """Y_k = H_k X_k + N_k, with H_k = rho H_{k-1} + W_k complex Gaussian and of unit power.

    The receiver knows the law of H but not its values. The state's `z[0]` is sqrt(2) H_k.

    Args:
        snr_db: the mean Es/N0; the noise has variance N0 / 2 in each real dimension.
        k_factor: the power of a steady part over that of the fading one; 0 is Rayleigh fading.
        noise: a `Mixture`, in place of Gaussian noise.
    """

    rho: float

    def __init__(
        self, rho: float, snr_db: float, *, k_factor: float = 0.0, noise: Mixture | None = None
    ):
        self.rho, self.snr_db, self.k_factor, self.noise = rho, snr_db, _rician(k_factor), noise
        _check_rho_rounding(rho, snr_db)

    def __check_init__(self) -> None:
        check_range("rho", self.rho, -1, 1)

    @property
    def process(self) -> Process:
        return Process.first_order(self.rho)


class ARMAFading(_Fading):
    """Fading with the spectrum of H_k = sum a_l H_{k-l} + sum b_l W_{k-l}, scaled to unit power.

    `ar` is (a_1, ...) and `ma` is (b_0, ...), with up to 64 of each. The other arguments are those
    of `GaussMarkovFading`, and `gain(state)` is H_k.

    >>> import jaxsmc as smc
    >>> smc.ARMAFading.butterworth(cutoff=0.1, snr_db=20).process.row.shape
    (4,)
    """

    process: Process

    def __init__(
        self,
        ar: Any,
        ma: Any,
        snr_db: float,
        *,
        k_factor: float = 0.0,
        noise: Mixture | None = None,
    ):
        self.process = Process.from_arma(ar, ma)
        self.snr_db, self.k_factor, self.noise = snr_db, _rician(k_factor), noise

    @classmethod
    def butterworth(
        cls,
        cutoff: float,
        snr_db: float,
        *,
        order: int = 3,
        k_factor: float = 0.0,
        noise: Mixture | None = None,
    ) -> Self:
        """White noise through a Butterworth filter, whose `cutoff` is a fraction of Nyquist."""
        from scipy.signal import butter

        check_range("cutoff, a fraction of half the symbol rate,", cutoff, 1e-4, 0.99)
        order = check_count("order", order, most=16)
        if cutoff**order < 1e-12:
            raise ValueError(
                f"order={order} is too high for cutoff={cutoff:g} in float64; lower it"
            )
        numerator, denominator = butter(order, float(cutoff))
        return cls(-denominator[1:], numerator, snr_db, k_factor=k_factor, noise=noise)

    @classmethod
    def from_doppler(
        cls,
        doppler: float,
        snr_db: float,
        *,
        order: int = 4,
        k_factor: float = 0.0,
        noise: Mixture | None = None,
    ) -> Self:
        """The autoregression that has Clarke's correlation J0(2 pi doppler n) up to lag `order`.

        `doppler` is the largest shift times the symbol period. The rate is that of the fit.
        """
        from scipy.linalg import solve_toeplitz

        check_range("doppler, the largest shift over the symbol rate,", doppler, 1e-5, 0.5)
        lags = np.arange(check_count("order", order, most=MAX_ORDER) + 1)
        correlation = j0(math.tau * float(doppler) * lags) + _LOADING * (lags == 0)
        ar = solve_toeplitz(correlation[:-1], correlation[1:])
        return cls(ar, (1,), snr_db, k_factor=k_factor, noise=noise)
