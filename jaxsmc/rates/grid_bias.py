"""A bound on the bias of a phase grid, which spares the comparison with a finer one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsmc.channels.phase import WienerPhaseNoise
from jaxsmc.filters.circle import TURN
from jaxsmc.filters.grid import MIN_SAMPLED_VARIANCE
from jaxsmc.filters.methods import Grid
from jaxsmc.rates.chain import Chain
from jaxsmc.rates.choice import energies

_SAFETY_FACTOR = 4  # over the a^2 nats that the expansion gives, with the conversion to bits


def _has_bound(chain: Chain) -> bool:
    source = chain.link.source
    if type(chain.link.channel) is not WienerPhaseNoise or chain.starts_blind:
        return False
    if source is None or not source.num_points or source.pilot is not None:
        return False
    return all(isinstance(term.method, Grid) and term.auxiliary is None for term in chain.terms)


def compute_grid_bias_bounds(chain: Chain, channels: Sequence[Any]) -> np.ndarray:
    """Return a bound in bits on the bias of `chain` with each channel; inf if none is known.

    The grid is the trapezoidal rule over the path of the phase. Its relative error in one step is
    2 a cos(u) for a uniform u, where a = exp(-2 pi^2 v / w^2) for bins of width w, and v is the
    posterior variance of the phase or of its increment. The logarithm of that has the mean -a^2.
    Both variances are least when every symbol is known and has the peak energy.
    """
    if not _has_bound(chain):
        return np.full(len(channels), np.inf)
    sigma_w, snr_db = np.array([(float(c.sigma_w), float(c.snr_db)) for c in channels]).T
    width = TURN / min(term.method.required_size() for term in chain.terms)
    is_sampled = sigma_w**2 >= MIN_SAMPLED_VARIANCE * width**2
    step_variance = np.where(is_sampled, sigma_w**2, 1)
    peak_snr = energies(chain.link.source)[0] * 10 ** (snr_db / 10)
    precision = 2 * (peak_snr + np.sqrt(peak_snr))  # for an output larger than most
    phase_variance = (precision**2 + 4 * precision / step_variance) ** -0.5
    variances = np.array([phase_variance, step_variance * (1 - precision * phase_variance)])
    term_bias = _SAFETY_FACTOR * np.exp(-((TURN / width) ** 2) * variances).sum(0)
    return np.where(is_sampled, len(chain.terms) * term_bias, np.inf)
