"""Intersymbol interference: a linear filter in front of any other channel."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxsmc.channels.arma import minimum_phase
from jaxsmc.channels.awgn import AWGN, MAX_SNR_DB, check_symbol
from jaxsmc.filters.contract import check_model
from jaxsmc.filters.systems import LinearState, LinearSystem
from jaxsmc.linear import LinearModel
from jaxsmc.model import Model, State, optional
from jaxsmc.sources.constellation import finite_array

MAX_TAPS = 1024
NAMED_TAPS = {
    "dicode": (1, -1),
    "pr4": (1, 0, -1),
    "epr4": (1, 1, -1, -1),
    "e2pr4": (1, 2, 0, -2, -1),
    "ch6": (0.19, 0.35, 0.46, 0.5, 0.46, 0.35, 0.19),
}
_FREQUENCIES = 2**18


class Line(NamedTuple):
    """The filter's last inputs, the newest first, and its output; each as real and imaginary."""

    real: Array
    imag: Array
    output: tuple[Array, Array]


class FilteredState(NamedTuple):
    line: Line
    inner: State


def _inner(member: str) -> Callable[[Callable[..., Any]], Any]:
    """Offer an optional method only if the inner channel has `member`."""
    return lambda method: property(
        lambda self: method.__get__(self) if optional(self.channel, member) else None
    )


def _taps(taps: Any) -> Array:
    if isinstance(taps, str):
        if (named := NAMED_TAPS.get(re.sub(r"[-_^\s]", "", taps.lower()))) is None:
            raise ValueError(
                f"taps must be numbers, or one of {', '.join(NAMED_TAPS)}; got {taps!r}"
            )
        taps = np.divide(named, np.linalg.norm(named) if isinstance(named[0], int) else 1)
    return jnp.asarray(finite_array("taps", taps, most=MAX_TAPS))


class Filtered(Model):
    """`channel`, fed with sum_j taps[j] X_{k-j}. Before the first symbol the filter is at rest."""

    taps: Any
    channel: Any

    def __init__(self, taps: Any, channel: Model):
        check_model(channel, "channel")
        if optional(channel, "inputs"):
            raise ValueError(f"{type(channel).__name__} takes only whole numbers, so no taps")
        self.taps, self.channel = _taps(taps), channel

    @property
    def snr_db(self) -> Array:
        return self.channel.snr_db

    @property
    def stationary(self) -> bool:  # type: ignore[override]
        return self.channel.stationary

    @property
    def rotation_invariant(self) -> bool:  # type: ignore[override]
        return self.channel.rotation_invariant

    @property
    def homogeneous(self) -> bool:  # type: ignore[override]
        return self.channel.homogeneous

    @property
    def brief_fades(self) -> bool:  # type: ignore[override]
        return self.channel.brief_fades

    @property
    def handles_missing_elements(self) -> bool:  # type: ignore[override]
        return self.channel.handles_missing_elements

    def lead_in(self) -> int:
        inner = optional(self.channel, "lead_in")
        return len(self.taps) - 1 + (inner() if inner else 0)

    @_inner("memory")
    def memory(self) -> float:
        return 4.0 * (len(self.taps) - 1) + self.channel.memory()

    @_inner("pilot_memory")
    def pilot_memory(self, period: int) -> float:
        """The data's echoes blur the pilots, so it is taken as twice the inner channel's."""
        return 4.0 * (len(self.taps) - 1) + 2 * self.channel.pilot_memory(period)

    def _push(self, line: Line, x: Array) -> Line:
        check_symbol(x, vectors=False)
        taps, pasts = self.taps, (line.real, line.imag)
        real, imag = map(
            jnp.append, (jnp.asarray(x.real, float), jnp.asarray(x.imag, float)), pasts
        )

        def convolve(taps: Array, new: Array, past: Array) -> Array:
            return taps[0] * new + (taps[1:] * past).sum()  # the sum is the same for every symbol

        output = convolve(taps.real, x.real, pasts[0]), convolve(taps.real, x.imag, pasts[1])
        if jnp.iscomplexobj(taps):
            output = (
                output[0] - convolve(taps.imag, x.imag, pasts[1]),
                output[1] + convolve(taps.imag, x.real, pasts[0]),
            )
        return Line(real[:-1], imag[:-1], output)

    def _signal(self, line: Line, x: Array) -> Array:
        is_complex = jnp.iscomplexobj(x) or jnp.iscomplexobj(self.taps)
        return jax.lax.complex(*line.output) if is_complex else line.output[0]

    def _coming(self, state: FilteredState, x: Array) -> tuple[State, Array]:
        """The inner state, and the input that it is about to get."""
        return state.inner, self._signal(self._push(state.line, x), x)

    def _at_rest(self) -> Line:
        zeros = jnp.zeros(len(self.taps) - 1)
        return Line(zeros, zeros, (jnp.zeros(()), jnp.zeros(())))

    def initial(self, key: Array) -> FilteredState:
        return FilteredState(self._at_rest(), self.channel.initial(key))

    def transition(self, key: Array, state: FilteredState, x: Array) -> FilteredState:
        line = self._push(state.line, x)
        return FilteredState(line, self.channel.transition(key, state.inner, self._signal(line, x)))

    def emit(self, key: Array, state: FilteredState, x: Array) -> Any:
        return self.channel.emit(key, state.inner, self._signal(state.line, x))

    def log_likelihood(self, state: FilteredState, x: Array, y: Any) -> Array:
        return self.channel.log_likelihood(state.inner, self._signal(state.line, x), y)

    def observe(self, state: FilteredState, x: Array, y: Any) -> FilteredState:
        return state._replace(
            inner=self.channel.observe(state.inner, self._signal(state.line, x), y)
        )

    def moments(self, states: FilteredState, weights: Array) -> tuple[State, State]:
        parts = super().moments(states.line, weights), self.channel.moments(states.inner, weights)
        mean, variance = map(FilteredState, *parts)
        return mean, variance

    # The rest passes on what the inner channel offers.

    @property
    def exact_proposal(self) -> bool:  # type: ignore[override]
        return self.channel.exact_proposal

    @property
    def inner_model(self) -> Model:
        return self.channel

    @_inner("controls")
    def controls(self, previous: FilteredState, state: FilteredState, x: Array, y: Any) -> Array:
        return self.channel.controls(previous.inner, state.inner, self._signal(state.line, x), y)

    @_inner("log_draws")
    def log_draws(self, previous: FilteredState, state: FilteredState, x: Array, y: Any) -> Array:
        return self.channel.log_draws(previous.inner, state.inner, self._signal(state.line, x), y)

    @_inner("phase")
    def phase(self, state: FilteredState) -> Array:
        return self.channel.phase(state.inner)

    @_inner("initial_branches")
    def initial_branches(self) -> tuple[FilteredState, Array]:
        states, log_probabilities = self.channel.initial_branches()
        return _copies(self._at_rest(), states, log_probabilities)

    @_inner("branches")
    def branches(self, state: FilteredState, x: Array) -> tuple[FilteredState, Array]:
        return _copies(self._push(state.line, x), *self.channel.branches(*self._coming(state, x)))

    @_inner("propose")
    def propose(self, key: Array, state: FilteredState, x: Array, y: Any, **level: Array) -> State:
        inner = self.channel.propose(key, *self._coming(state, x), y, **level)
        return FilteredState(self._push(state.line, x), inner)

    @_inner("log_proposal")
    def log_proposal(self, state: FilteredState, x: Array, y: Any, moved: FilteredState) -> Array:
        return self.channel.log_proposal(*self._coming(state, x), y, moved.inner)

    @_inner("log_transition")
    def log_transition(self, state: FilteredState, x: Array, moved: FilteredState) -> Array:
        return self.channel.log_transition(*self._coming(state, x), moved.inner)

    @_inner("log_predictive")
    def log_predictive(self, state: FilteredState, x: Array, y: Any) -> Array:
        return self.channel.log_predictive(*self._coming(state, x), y)

    @_inner("proposal_level")
    def proposal_level(self, key: Array, state: Any, x: Array, y: Any, moved: Any) -> Array:
        return self.channel.proposal_level(key, *self._coming(state, x), y, moved.inner)

    def linear_prior(self) -> tuple[Array, Array]:
        return self.channel.linear_prior()

    def linear_parts(self, state: FilteredState) -> LinearState:
        regime, z = self.channel.linear_parts(state.inner)
        return LinearState(FilteredState(state.line, regime), z)

    def initial_regime(self, key: Array) -> FilteredState:
        return FilteredState(self._at_rest(), self.channel.initial_regime(key))

    @_inner("initial_regime_branches")
    def initial_regime_branches(self) -> tuple[FilteredState, Array]:
        return _copies(self._at_rest(), *self.channel.initial_regime_branches())

    @_inner("regime_branches")
    def regime_branches(self, regime: FilteredState, x: Array) -> tuple[FilteredState, Array]:
        inner = self.channel.regime_branches(*self._coming(regime, x))
        return _copies(self._push(regime.line, x), *inner)

    @_inner("associations")
    def associations(self, y: Any) -> tuple[Array, Array]:
        return self.channel.associations(y)

    def next_regime(self, key: Array, regime: FilteredState, x: Array) -> FilteredState:
        inner = self.channel.next_regime(key, *self._coming(regime, x))
        return FilteredState(self._push(regime.line, x), inner)

    @_inner("linear_system")
    def linear_system(self, regime: FilteredState, x: Array) -> LinearSystem:
        return self.channel.linear_system(regime.inner, self._signal(regime.line, x))

    @_inner("additive_noise")
    def absorb_gaussian_input(self) -> LinearModel:
        return _GaussianDriven(self.taps, self.channel)

    @_inner("noise_filter")
    def gaussian_rate(self) -> float:
        """The integral of log2(1 + SNR(f))."""
        numerator, denominator = self.channel.noise_filter()
        whitened = np.convolve(np.asarray(self.taps), denominator)
        signal, noise = (np.abs(np.fft.fft(h, _FREQUENCIES)) ** 2 for h in (whitened, numerator))
        # The noise may have a null, so its own term comes from Jensen's formula.
        return float(np.log2(signal + noise + 1e-300).mean() - 2 * math.log2(abs(numerator[0])))

    @_inner("noise_filter")
    def equivalent(self) -> Model:
        """The minimum-phase channel in white noise, whose symbols show soonest in its output."""
        numerator, denominator = self.channel.noise_filter()
        taps = np.trim_zeros(np.convolve(np.asarray(self.taps), denominator))
        snr_db = -20 * math.log10(abs(numerator[0]))
        if len(numerator) > 1 or not 0 < len(taps) <= MAX_TAPS or not -100 <= snr_db <= MAX_SNR_DB:
            return self
        return ISI(minimum_phase(taps), snr_db)


def _copies(line: Line, states: State, log_probabilities: Any) -> tuple[FilteredState, Array]:
    lines = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], len(log_probabilities), 0), line)
    return FilteredState(lines, states), log_probabilities


class _GaussianDriven(LinearModel):
    """A CN(0, 1) input through `taps`, in additive Gaussian noise, as a model with no input."""

    taps: Any
    channel: Any

    def linear_prior(self) -> tuple[Array, Array]:
        size, others = len(self.taps), len(self.channel.additive_noise().row)
        variances = jnp.append(jnp.zeros(size), jnp.ones(others))
        return jnp.zeros(size + others, complex), jnp.diag(variances).astype(self.taps.dtype)

    def linear_system(self, regime: Any, x: None) -> LinearSystem:
        noise, size = self.channel.additive_noise(), len(self.taps)
        return LinearSystem(
            block_diag(jnp.eye(size, k=-1), noise.dynamics),
            block_diag(math.sqrt(0.5) * jnp.eye(size, 1), noise.noise),
            jnp.append(self.taps, noise.gain * noise.row),
            variances=noise.variances,
        )

    def absorb_state(self, state: State) -> LinearState:
        if not isinstance(state, FilteredState):  # of the noise alone, under one tap
            return LinearState((), jnp.append(0j, state.z))
        inputs = jnp.append(jax.lax.complex(state.line.real, state.line.imag), 0)
        return LinearState((), jnp.append(inputs, state.inner.z) if state.inner else inputs)


class ISI(Filtered):
    """Y_k = sum_j taps[j] X_{k-j} + N_k, with white noise of N0 / 2 in each real dimension.

    Args:
        taps: real or complex, used as given. Or a name: "dicode", "pr4", "epr4" and "e2pr4" are
            scaled to unit energy, and "ch6" is (.19, .35, .46, .5, .46, .35, .19).
        snr_db: Es/N0 at the input, with Es = 1.

    >>> import jax, jaxsmc as smc
    >>> rate = smc.information_rate(jax.random.key(0), smc.gaussian(), smc.ISI("dicode", 10))
    >>> round(rate.bits, 3)
    2.962
    """

    def __init__(self, taps: Any, snr_db: float):
        super().__init__(taps, AWGN(snr_db))


def with_isi(channel: Model, taps: Any) -> Filtered:
    """`channel` behind a linear filter: its input is sum_j taps[j] X_{k-j}.

    `taps` is as for `ISI`. Any channel will do: phase noise, fading, coloured noise, or your own.

    >>> import jaxsmc as smc
    >>> smc.with_isi(smc.WienerPhaseNoise(sigma_w=0.1, snr_db=10), "dicode").taps.shape
    (2,)
    """
    return Filtered(taps, channel)
