"""From block means to the three errors of an interval, for many points at once.

The estimate has two levels. A few chains run the fine pair of filters, which also measures their
bias. Many more, the first of them on the same data, run a coarse filter. That serves only as a
control variate for the fine pair, so its own bias cancels.
"""

import dataclasses
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from jaxsmc.rates.adaptive.jobs import SCORED_BLOCKS
from jaxsmc.rates.adaptive.samples import Moments, Samples

_MAX_UNSEEN_COUNT = 3
"""Rule of three: if no event is observed, the 95% upper limit on its expected count is 3."""
_GAUSSIAN_EVENT_BITS = 4
"""The loss in a rare error or cycle slip in Gaussian noise, where most errors are near misses."""
_INITIAL_STATE_BITS = 1.0
"""The least information assumed in the true initial state. A slow random walk has 1/2 bit."""
_ROUNDING_BITS = 2e-6  # of a float32 increment
_MAX_CONTROL_Z_SCORE = 5
_CONTROL_MEAN_ERROR = 5e-7
"""Several float32 roundings of a number of order 1, as the stated mean of a control variate is."""

# The number of chains is chosen from their variance, so a run tends to stop when that is too low.
# Half the degrees of freedom make up for it.
_QUANTILES = stdtrit(np.maximum(np.arange(4096) - 1, 1) / 2, 0.975)


def _get_quantile(num_chains: np.ndarray) -> np.ndarray:
    return _QUANTILES[np.minimum(num_chains, len(_QUANTILES) - 1).astype(int)]


def _discount_for_bias(half_width: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return what a 95% interval needs for the noise, on top of the bound `bias`.

    The bias can lie on one side only, so the other tail misses less often. The exact factor is a
    quantile of the folded normal distribution. This bound on it falls from 1 to 1.645 / 1.96.
    """
    with np.errstate(divide="ignore"):
        return half_width * (0.84 + 0.16 * np.exp(-6.2 * bias / half_width))


@dataclasses.dataclass
class ErrorBudget:
    """Each field is an array over points. Errors are in bits per symbol."""

    bits: np.ndarray
    term_biases: np.ndarray
    """Bounds on the error of finite particles or bins, with axes [point, term]."""
    fine_variance: np.ndarray
    """Of one chain's fine estimate, minus the part that the coarse one explains."""
    coarse_variance: np.ndarray
    """Of the part that it explains."""
    num_fine: np.ndarray
    num_coarse: np.ndarray
    """Numbers of chains."""
    chain_length: np.ndarray
    """Scored symbols in a chain."""
    start_bias: np.ndarray
    """A bound on the error of the filters' initial state."""
    burn_in_bias: np.ndarray
    """A bound on the error of a channel that has not reached its stationary distribution."""
    lag_bias: np.ndarray
    """A bound on what a fixed-lag smoother loses."""
    regime_bits: np.ndarray
    """How far off the rate could be in a regime that no chain has visited."""
    regime_steps: np.ndarray
    """How long such a regime may last."""
    fade_steps: np.ndarray
    """The same for fades: one that holds a fraction s of the time lasts sqrt(s) times as long."""
    has_particles: np.ndarray
    """If not, the coarse filter observes the same rare events as the fine one."""
    has_gaussian_tails: np.ndarray
    """Whether every rare event comes from the tail of a Gaussian variable."""

    @classmethod
    def zeros(cls, num_points: int, num_terms: int = 2) -> Self:
        fields = {field.name: np.zeros(num_points) for field in dataclasses.fields(cls)}
        return cls(**fields | {"term_biases": np.zeros((num_points, num_terms))})

    def __getitem__(self, index: Any) -> Self:
        return type(self)(**{name: array[index] for name, array in vars(self).items()})

    def __setitem__(self, index: Any, other: Self) -> None:
        for name, array in vars(self).items():
            array[index] = getattr(other, name)

    @property
    def filter_bias(self) -> np.ndarray:
        return self.term_biases.sum(-1) + _ROUNDING_BITS

    @property
    def initialization_bias(self) -> np.ndarray:
        return self.start_bias + self.burn_in_bias + self.lag_bias

    @property
    def stderr(self) -> np.ndarray:
        return np.sqrt(self.fine_variance / self.num_fine + self.coarse_variance / self.num_coarse)

    @property
    def sampling_error(self) -> np.ndarray:
        return self.predict_sampling_error(self.num_fine, self.num_coarse)

    @property
    def half_width(self) -> np.ndarray:
        return self.sampling_error + self.filter_bias + self.initialization_bias

    def predict_sampling_error(self, num_fine: np.ndarray, num_coarse: np.ndarray) -> np.ndarray:
        """Return the 95% half-width from sampling. The points are along the last axis."""
        fine = _get_quantile(num_fine) ** 2 * self.fine_variance / num_fine
        coarse = _get_quantile(num_coarse) ** 2 * self.coarse_variance / num_coarse
        events = self.predict_event_error(np.where(self.has_particles, num_fine, num_coarse))
        unseen = events**2 + self.predict_regime_error(num_coarse) ** 2
        bias = self.filter_bias + self.initialization_bias
        return np.sqrt(_discount_for_bias(np.sqrt(fine + coarse), bias) ** 2 + unseen)

    def predict_event_error(self, num_chains: np.ndarray) -> np.ndarray:
        """Return the effect of the likeliest brief events that `num_chains` could all miss.

        In general an event of probability 3 / n costs about log2(n) bits, besides its symbol.
        """
        num_symbols = num_chains * self.chain_length
        general_bits = np.log2(num_symbols) + self.regime_bits
        event_bits = np.where(self.has_gaussian_tails, _GAUSSIAN_EVENT_BITS, general_bits)
        return _MAX_UNSEEN_COUNT * event_bits / num_symbols

    def predict_regime_error(self, num_coarse: np.ndarray) -> np.ndarray:
        """Return the effect of the likeliest regime that `num_coarse` chains could all miss."""
        probability = _MAX_UNSEEN_COUNT / num_coarse
        regime, fade = self.regime_steps / self.chain_length, self.fade_steps / self.chain_length
        fades = np.minimum(probability * np.minimum(fade, 1), (probability * fade) ** 2)
        return self.regime_bits * np.maximum(probability * np.minimum(regime, 1), fades)


def compute_min_start_bias(block_length: Any, memory: Any) -> np.ndarray:
    """Return the minimum allowance for starting at the true state, in bits per scored symbol.

    The information in that state decays with time constant `memory` over one block of warm-up.
    """
    remaining_bits = _INITIAL_STATE_BITS * np.exp(-block_length / np.maximum(memory, 1))
    return remaining_bits / (SCORED_BLOCKS * block_length)


def compute_min_lag_bias(lag: Any, memory: Any) -> np.ndarray:
    """Return the minimum allowance for the information on one symbol in outputs beyond `lag`.

    It is at most that in the state there, which is spread over the symbols before it
    with some time constant. This takes the worst one that `memory` allows.
    """
    time_constant = np.maximum(np.minimum(memory, lag), 1)
    return _INITIAL_STATE_BITS * np.exp(-lag / time_constant) / time_constant


def compute_restart_bias(changes: Samples) -> np.ndarray:
    """Return the bias of a chain's start. A restart before each block adds all of it to each."""
    return np.abs(changes.compute_mean()[:, 0]) / SCORED_BLOCKS


def _compute_mean_and_stderr(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    moments = samples.compute_moments()
    return moments.mean[:, 0], np.sqrt(moments.chain_covariance[:, 0, 0] / moments.num_chains)


def compute_drift(changes: Samples) -> np.ndarray:
    """Return a bound on the effect of another start, from the `changes` on the same noise.

    Where the state forgets its start, the two runs agree, or differ only by noise from block to
    block. A change counts if it is significant on average, or lasts through any one chain.
    """
    mean, stderr = _compute_mean_and_stderr(changes)
    error, blocks = stdtrit(changes.num_chains - 1, 0.975) * stderr, changes.values[..., 0]
    block_stderr = blocks.std(2, ddof=1) / np.sqrt(SCORED_BLOCKS)
    is_persistent = np.abs(blocks.mean(2)) > 8 * block_stderr + 1e-3
    is_significant = (np.abs(mean) > 1.5 * error) | (changes.sum_jobs(is_persistent.sum(1)) > 0)
    return np.where(is_significant, np.abs(mean) + error, 0)


def compute_lag_gain(gains: Samples) -> np.ndarray:
    """Return what the later half of the lag added, beyond one standard error."""
    mean, stderr = _compute_mean_and_stderr(gains)
    return np.maximum(mean - stderr, 0)


def _apply_bilinear_form(left: np.ndarray, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, None] @ matrix @ right[..., None])[:, 0, 0]


def _has_zero_mean(mean: np.ndarray, variance: np.ndarray, num_chains: np.ndarray) -> np.ndarray:
    """A mean far from 0 is rounding, or comes from events that this run has not observed."""
    return mean**2 * num_chains[:, None] < _MAX_CONTROL_Z_SCORE**2 * variance  # False for NaN


def regress_on_control_variates(moments: Moments) -> np.ndarray:
    """Return the slopes of column 0 on the other columns, whose true means are 0.

    A control variate whose sample mean is far from 0 gets the slope 0, and so does such a linear
    combination of the rest. So do those that are collinear but disagree about the mean: one of them
    is wrong, and no sample tells which.
    """
    variances = moments.chain_covariance.diagonal(0, 1, 2)[:, 1:]
    is_valid = _has_zero_mean(moments.mean[:, 1:], variances, moments.num_chains)
    slopes, is_contradicted = _fit_slopes(moments, is_valid)
    if len(points := np.flatnonzero(is_contradicted.any(1))):
        subset = Moments(*(array[points] for array in moments))
        slopes[points] = _fit_slopes(subset, (is_valid & ~is_contradicted)[points])[0]
    return slopes


def _fit_slopes(moments: Moments, is_valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes, and which control variates are in a constant combination that is not 0."""
    mean, chain_covariance = moments.mean[:, 1:], moments.chain_covariance[:, 1:, 1:]
    are_valid = is_valid[:, None] & is_valid[..., None]
    mean, chain_covariance = np.where(is_valid, mean, 0), np.where(are_valid, chain_covariance, 0)
    # The rounding of a mean is noise that more blocks do not average out. As a ridge, it shrinks
    # the slope of a control variate that varies by little more than that rounding.
    num_blocks = SCORED_BLOCKS * moments.num_chains
    ridge = num_blocks[:, None, None] * _CONTROL_MEAN_ERROR**2 * np.eye(mean.shape[1])
    covariance = np.where(are_valid, moments.block_covariance[:, 1:, 1:] + ridge, 0)
    scale = 1 / np.sqrt(np.where(is_valid, covariance.diagonal(0, 1, 2), 1))
    values, vectors = np.linalg.eigh(covariance * scale[:, None] * scale[..., None])
    is_kept = values > 1e-6 * values[:, -1:]
    # The columns of `basis` are uncorrelated combinations of unit variance.
    basis = vectors * (scale * is_valid)[..., None] / np.sqrt(np.where(is_kept, values, 1))[:, None]
    variances = (chain_covariance @ basis * basis).sum(1)
    offsets = ((mean * scale)[:, None] @ vectors)[:, 0]
    is_offset = (values < 1e-5) & (offsets**2 * num_blocks[:, None] > 0.01)
    is_kept &= _has_zero_mean((mean[:, None] @ basis)[:, 0], variances, moments.num_chains)
    products = np.where(is_valid, moments.block_covariance[:, 0, 1:], 0)
    slopes = (basis @ (products[:, None] @ basis * is_kept[:, None]).mT)[..., 0]
    return slopes, ((abs(vectors) > 0.05) & is_offset[:, None]).any(2)


def compute_error_budget(
    first: Samples, second: Samples, coarse: Samples, is_bracket: np.ndarray
) -> ErrorBudget:
    """Return the estimate, the filter bias and the variances. The other fields are 0.

    An unconditional particle filter is too low on average and a conditional one too high, so the
    truth lies between them. Otherwise the second filter is the finer, and its distance from the
    first far exceeds its error.

    Args:
        first, second: the terms under the two filters of the fine pair, on the same chains.
        coarse: for those chains and more, the information density and then the control variates.
        is_bracket: for each point and term, whether `first` is unconditional.
    """
    is_bracket = first.repeat_for_jobs(is_bracket)
    with np.errstate(invalid="ignore"):  # filters whose particles all have zero weight
        spreads = (first.values - second.values) * np.where(is_bracket, 0.5, 1)
        center = (second.values + spreads * is_bracket).sum(-1, keepdims=True)
        term_biases = first.with_values(spreads).compute_mean()
        spread = (spreads * first.repeat_for_jobs(np.sign(term_biases))).sum(-1, keepdims=True)
    shared = coarse.take_first_jobs(first.num_jobs).values
    fine_moments = first.with_values(np.concatenate([shared, center, spread], -1)).compute_moments()
    coarse_moments = coarse.compute_moments()
    slopes = regress_on_control_variates(coarse_moments)
    budget = _combine_levels(fine_moments, coarse_moments, slopes)
    is_finite = np.isfinite(term_biases)
    budget.term_biases[:, : term_biases.shape[1]] = np.where(is_finite, abs(term_biases), np.inf)
    budget.bits = np.where(is_finite.all(1), budget.bits, coarse_moments.mean[:, 0])
    return budget


def _combine_levels(fine: Moments, coarse: Moments, slopes: np.ndarray) -> ErrorBudget:
    """`fine` has the columns of `coarse`, and then the center and the spread of the pair."""
    fine, coarse = (
        Moments(*(np.where(np.isfinite(array), array, 0) for array in moments))
        for moments in (fine, coarse)
    )
    # Each quantity is a linear form in the columns. All have the control variates subtracted.
    num_points, num_controls = slopes.shape
    unit = np.eye(num_controls + 3)
    explained = np.hstack([np.zeros((num_points, 1)), slopes, np.zeros((num_points, 2))])
    shared, center, spread = unit[0] - explained, unit[-2] - explained, unit[-1]
    density = shared[:, :-2]

    # The slope is shrunk towards 1, so that events seen only by the coarse chains still count.
    prior = (
        0.1 * np.maximum(_apply_bilinear_form(density, coarse.block_covariance, density), 0)
        + 1e-300
    )
    covariance, variance = (
        _apply_bilinear_form(a, fine.block_covariance, shared) for a in (center, shared)
    )
    slope = np.clip((covariance + prior) / (np.maximum(variance, 0) + prior), 0, 1)
    residual = center - slope[:, None] * shared
    overlap = np.maximum(
        2 * slope * _apply_bilinear_form(residual, fine.chain_covariance, shared), 0
    )
    ends = residual - spread, residual + spread
    fine_variance = np.maximum(
        *(_apply_bilinear_form(end, fine.chain_covariance, end) for end in ends)
    )
    coarse_variance = (
        slope**2 * _apply_bilinear_form(density, coarse.chain_covariance, density) + overlap
    )
    # The slopes were fitted to these same blocks.
    inflation = (
        1 - np.minimum((num_controls + 1) / (SCORED_BLOCKS * coarse.num_chains), 0.9)
    ) ** -2

    budget = ErrorBudget.zeros(num_points)
    budget.bits = (residual * fine.mean).sum(1) + slope * (density * coarse.mean).sum(1)
    budget.fine_variance = inflation * np.maximum(fine_variance, 0)
    budget.coarse_variance = inflation * np.maximum(coarse_variance, 0)
    budget.num_fine, budget.num_coarse = 1.0 * fine.num_chains, 1.0 * coarse.num_chains
    return budget
