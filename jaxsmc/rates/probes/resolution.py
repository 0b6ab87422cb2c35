"""Whether floating-point numbers resolve a model's noise and its log-likelihood."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxsmc.channels.awgn import AWGN
from jaxsmc.channels.colored import ColoredNoise
from jaxsmc.channels.fading import ARMAFading, GaussMarkovFading
from jaxsmc.channels.finite import FiniteStateChannel, GilbertElliott
from jaxsmc.channels.isi import ISI, Filtered
from jaxsmc.channels.mixture import MixtureNoise
from jaxsmc.channels.phase import ARMAPhaseNoise, WienerPhaseNoise
from jaxsmc.defaults import MAX_ROUNDING_BITS
from jaxsmc.errors import USE_X64, ModelError
from jaxsmc.filters.scores import is_discrete
from jaxsmc.model import Model
from jaxsmc.rates.goals import can_score
from jaxsmc.rates.link import BITS_PER_NAT, Link, Place, step_shapes
from jaxsmc.rates.probes import ensemble
from jaxsmc.source import Source

_MAX_SAFE_POWER_RATIO = 1e10  # at which float32 changes a rate by about 1e-5 bit
_ULP_VARIANCE_RATIO = 12  # of an error of one ulp to that of rounding to the nearest
_ADDITIVE_CHANNELS = (
    *(AWGN, MixtureNoise, ColoredNoise),
    *(WienerPhaseNoise, ARMAPhaseNoise, GaussMarkovFading, ARMAFading),
)


class ResolutionError(ModelError):
    """Floating-point rounding would change a model's rate by more than `MAX_ROUNDING_BITS`."""


def estimate_rounding_bits(rounding_errors: np.ndarray, is_difference: bool = True) -> float:
    """Return the effect on a rate of the `rounding_errors` of `ensemble.evaluate_states`.

    An error e in a log-likelihood costs e^2 / 2, as a mismatched receiver's does. Its mean cancels
    if the rate `is_difference` of two terms of the same model, and otherwise counts in full.
    """
    errors = np.nan_to_num(rounding_errors.astype(float), nan=0).clip(-1e6, 1e6)
    errors /= math.sqrt(_ULP_VARIANCE_RATIO)
    nats = np.minimum(errors**2 / 2, 1).mean()
    if not is_difference:
        means = errors.clip(-1, 1).mean(1)
        sampling_variance = errors.clip(-1, 1).var(1).mean() / errors.shape[1]
        nats += math.sqrt(max((means**2).mean() - sampling_variance, 0))
    return float(nats * BITS_PER_NAT)


def is_clearly_resolved(channel: Any, peak_energy: float) -> bool:
    """Return whether the parameters of a built-in channel make `check_resolution` needless."""
    if type(channel) in (Filtered, ISI):
        gain = np.abs(np.asarray(channel.taps, complex)).sum() ** 2
        return is_clearly_resolved(channel.channel, gain * peak_energy)
    if type(channel) not in _ADDITIVE_CHANNELS:
        return type(channel) in (FiniteStateChannel, GilbertElliott)
    noise = 10 ** (-float(channel.snr_db) / 10)
    if mixture := getattr(channel, "mixture", None) or getattr(channel, "noise", None):
        noise *= np.asarray(mixture.variances, float).min()
    if type(channel) is ColoredNoise:  # the part that its past does not predict
        noise *= (np.asarray(channel.process.row) @ np.asarray(channel.process.noise)).item() ** 2
    return bool(peak_energy <= _MAX_SAFE_POWER_RATIO * noise)


def check_resolution(link: Link, is_difference: bool, chains: Place | None = None) -> float:
    """Return about how many bits rounding can change a rate of `link`, or raise ValueError.

    Args:
        is_difference: as for `estimate_rounding_bits`.
        chains: typical states, if those of `link.begin` are not.
    """
    if not can_score(link.channel):
        return 0.0
    chains = ensemble.initialize_chains(link) if chains is None else chains
    if any(jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key) for a in jax.tree.leaves(chains)):
        return 0.0  # NumPy cannot hold such a state
    features = ensemble.evaluate_states(link, ensemble.repeat_as_snapshots(chains))
    is_finite = np.isfinite(features.statistics[..., 0])  # the rate's own chains report the others
    bits = estimate_rounding_bits(np.where(is_finite, features.rounding_errors, 0), is_difference)
    if bits > MAX_ROUNDING_BITS:
        raise ResolutionError(
            f"float{64 if jax.config.jax_enable_x64 else 32} cannot resolve "
            f"{type(link.channel).__name__} with this input: rounding can change the result by "
            f"{bits:.2g} bit or more, because the noise is too small beside the output or the "
            f"state, or log_likelihood subtracts large terms. {_describe_remedy(link)}"
        )
    return bits


def _describe_remedy(link: Link) -> str:
    if all(is_discrete(step_shapes(link.source, link.channel)[1])):
        return (
            "Approximate a large count by a Gaussian output with its mean subtracted: "
            "jax.random.poisson computes in float32 even with jax_enable_x64"
        )
    remedy = "Subtract any offset, scale the signal down or raise the smallest noise variance"
    return remedy if jax.config.jax_enable_x64 else f"{remedy}, or {USE_X64}"


@contextlib.contextmanager
def diagnose_rounding(source: Source | None, channel: Model) -> Iterator[None]:
    """Replace a `ModelError` with a `ResolutionError`, if rounding explains why a check failed."""
    try:
        yield
    except ModelError as error:
        try:
            check_resolution(Link(source, channel), is_difference=True)
        except ResolutionError as cause:
            raise cause from error
        except Exception:  # the model is too faulty to simulate, and `error` says why
            raise error from error.__cause__
        raise
