"""The controller's decisions. Each is a pure function of arrays over points.

The half-width of an interval is the sum of three errors, and each has its own remedy. The filter
bias falls with more particles or bins, the initialization bias with longer chains, and the
sampling error with more chains. The first two are settled on a few chains. The third is then
reduced at the least cost.
"""

from typing import NamedTuple

import numpy as np

from jaxsmc.rates.adaptive.error_budget import (
    ErrorBudget,
    compute_min_lag_bias,
    compute_min_start_bias,
)
from jaxsmc.rates.adaptive.programs import CHAINS_PER_JOB

# The fractions of the tolerance that each error may take.
_GRID_BIAS_FRACTION = 0.15
_PARTICLE_BIAS_FRACTION = 0.5
_START_BIAS_FRACTION = 0.25
_LAG_BIAS_FRACTION = 0.3
_BURN_IN_BIAS_FRACTION = 0.06
_UNCHECKED_BIAS_FRACTION = 0.03

_NOMINAL_BLOCK_LENGTH = 2e-4  # over tol^2, so that a typical point needs about 100 chains
_MIN_BLOCK_BITS = 0.1  # over tol: two jobs then nearly cover the allowance for unseen events
_MAX_FIRST_BLOCK_LENGTH = 1024  # so that a first interval comes soon, however small the tolerance
_SMALL_TERM_WORK = 64  # of one symbol: little beside simulating it and planning its point
_MAX_FIRST_LAG = 256
_MAX_BURN_IN_STEPS = 2**26
_MAX_CHAINS = 2**13  # beyond which longer chains keep the samples small
_MAX_GROWTH = 16  # in one round: a variance from a few chains is too rough to rely on further
_TARGET_FRACTION = 0.97  # of the sampling error, so that most points need no further round


class ChainLengths(NamedTuple):
    """In steps. Each is a power of two, or 0."""

    block: np.ndarray
    burn_in: np.ndarray
    lag: np.ndarray


class JobCosts(NamedTuple):
    """The work of one more job at each level."""

    fine: np.ndarray
    coarse: np.ndarray


def choose_first_lag(min_lag: np.ndarray, memory: np.ndarray, tol: np.ndarray) -> np.ndarray:
    """Return the shortest lag whose minimum bias fits `tol`; 0 where `min_lag` is 0."""
    lag = min_lag
    while True:
        is_short = compute_min_lag_bias(lag, memory) > _LAG_BIAS_FRACTION * tol
        if not (is_short := is_short & (lag > 0) & (lag < _MAX_FIRST_LAG)).any():
            return lag
        lag = np.where(is_short, 2 * lag, lag)


def choose_first_block_length(
    min_length: np.ndarray,
    max_length: np.ndarray,
    memory: np.ndarray,
    tol: np.ndarray,
    is_homogeneous: np.ndarray,
) -> np.ndarray:
    """Return the shortest power of two that suits `tol` and `memory`, within the two limits.

    A channel that is not homogeneous needs many symbols in any case. Its blocks are longer, if that
    removes the bias of the start and so leaves more of `tol` to the sampling error.
    """
    length = 2 ** np.ceil(np.log2(min_length)).astype(int)
    max_length = np.minimum(max_length, _MAX_FIRST_BLOCK_LENGTH)
    has_short_memory = ~is_homogeneous & (memory * tol**2 < 16 * _NOMINAL_BLOCK_LENGTH)
    preferred_length = np.where(has_short_memory, 2 * memory, 0)
    while True:
        bias = compute_min_start_bias(length, memory)
        is_short = bias > _START_BIAS_FRACTION * tol
        is_short |= (length * tol**2 < _NOMINAL_BLOCK_LENGTH) | (length * tol < _MIN_BLOCK_BITS)
        is_short |= (length < preferred_length) & (bias > _START_BIAS_FRACTION * tol / 8)
        if not (is_short := is_short & (2 * length <= max_length)).any():
            return length
        length = np.where(is_short, 2 * length, length)


def needs_size_check(bias_bounds: np.ndarray, tol: np.ndarray) -> np.ndarray:
    """Return whether each bound on a filter bias is too large to go unmeasured."""
    return bias_bounds > _UNCHECKED_BIAS_FRACTION * tol


def compute_target_error(budget: ErrorBudget, tol: np.ndarray, max_jobs: np.ndarray) -> np.ndarray:
    """Return `tol`, or more where the whole work budget could not sample as finely."""
    variance = (budget.fine_variance + budget.coarse_variance) / CHAINS_PER_JOB
    return np.maximum(tol, np.sqrt(variance / max_jobs) / 2)


def compute_sampling_allowance(budget: ErrorBudget, tol: np.ndarray) -> np.ndarray:
    """Return what the biases leave of `tol`. If that is little, return a third of the biases."""
    biases = budget.filter_bias + budget.initialization_bias
    return np.where(biases < 0.85 * tol, tol - biases, biases / 3)


def choose_filter_size(
    budget: ErrorBudget,
    growth: np.ndarray,
    term_work: np.ndarray,
    target: np.ndarray,
    is_settled: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the preferred and the smallest factors on the filter sizes, with axes [point, term].

    If the filter bias is too large, each term with a tenth of it or more grows by its `growth`.
    Every pair of sizes is compiled. So a term of little `term_work` grows with it, and
    particles skip a size whose bias, at 1 / N, would still be too large.
    A size that `is_settled` holds many samples, and is kept up to a slightly larger bias.
    """
    fraction = np.where(budget.has_particles, _PARTICLE_BIAS_FRACTION, _GRID_BIAS_FRACTION)
    allowed = fraction * np.where(is_settled, 1.2, 1) * target
    # An initialization bias that longer chains will not reduce leaves less for the filters.
    is_final = budget.initialization_bias < (0.35 + _LAG_BIAS_FRACTION) * target
    allowed = np.minimum(allowed, 0.8 * target - is_final * budget.initialization_bias)
    biases, total = budget.term_biases, budget.filter_bias[:, None]

    def add_cheap_terms(is_chosen: np.ndarray) -> np.ndarray:
        chosen_work = (term_work * is_chosen).max(1, keepdims=True)
        is_cheap = term_work <= np.maximum(chosen_work / 4, _SMALL_TERM_WORK)
        is_cheap |= (term_work <= 1.5 * chosen_work) & (biases >= total / 50)
        return is_chosen | (is_cheap & (chosen_work > 0))

    grows = (total > allowed[:, None]) & (biases >= total / 10) & (growth > 1)
    skips = grows & np.isfinite(biases) & (biases > 16 * allowed[:, None])
    factors = np.where(add_cheap_terms(grows), growth, 1)
    return np.where(add_cheap_terms(skips) & (factors == 4), 16, factors), factors


def choose_chain_length(
    budget: ErrorBudget,
    lengths: ChainLengths,
    max_block_length: np.ndarray,
    target: np.ndarray,
    required_chains: np.ndarray,
) -> ChainLengths:
    """Return `lengths`, with the first one that is too short made longer."""
    block, burn_in, lag = lengths
    scale = np.maximum(target, budget.filter_bias)
    has_drift = (budget.burn_in_bias > _BURN_IN_BIAS_FRACTION * target) & (burn_in > 0)
    has_short_lag = (budget.lag_bias > _LAG_BIAS_FRACTION * scale) & (4 * lag <= max_block_length)
    has_short_lag &= ~has_drift
    # The margin keeps a block that was chosen for its minimum bias.
    has_short_block = budget.start_bias > 1.2 * _START_BIAS_FRACTION * scale
    has_short_block |= (required_chains > _MAX_CHAINS) & (block < _MAX_FIRST_BLOCK_LENGTH)
    has_short_block &= (block < max_block_length) & ~has_drift & ~has_short_lag
    return ChainLengths(
        np.where(has_short_block, 4 * block, np.maximum(block, 4 * lag * has_short_lag)),
        np.where(has_drift, np.minimum(4 * burn_in, _MAX_BURN_IN_STEPS), burn_in),
        np.where(has_short_lag, 2 * lag, lag),
    )


def estimate_required_chains(
    budget: ErrorBudget, costs: JobCosts, allowance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return about how many fine and coarse chains the variances call for, at the least work."""
    fine_cost = np.maximum(costs.fine, 1)
    scale = np.sqrt(budget.fine_variance * fine_cost)
    scale = (scale + np.sqrt(budget.coarse_variance * costs.coarse)) * (2 / allowance) ** 2
    num_fine = scale * np.sqrt(budget.fine_variance / fine_cost)
    return num_fine, np.maximum(scale * np.sqrt(budget.coarse_variance / costs.coarse), num_fine)


def estimate_remaining_work(
    budget: ErrorBudget, costs: JobCosts, allowance: np.ndarray
) -> np.ndarray:
    """Return about how much more work brings the sampling error within `allowance`."""
    num_fine, num_coarse = estimate_required_chains(budget, costs, allowance)
    for_events = budget.num_coarse * budget.predict_event_error(budget.num_coarse) / allowance
    for_regimes = budget.num_coarse * budget.predict_regime_error(budget.num_coarse) / allowance
    num_fine = np.maximum(np.hypot(num_fine, for_events * budget.has_particles), budget.num_fine)
    num_coarse = np.hypot(num_coarse, np.hypot(for_events, for_regimes))
    num_coarse = np.maximum(np.maximum(num_coarse, num_fine), budget.num_coarse)
    fine_work = (num_fine - budget.num_fine) * costs.fine
    return (fine_work + (num_coarse - budget.num_coarse) * costs.coarse) / CHAINS_PER_JOB


def predict_remaining_work(budget: ErrorBudget, costs: JobCosts, tol: np.ndarray) -> np.ndarray:
    """Return about how much more work meets `tol`, if larger filters remove any excess bias."""
    biases = budget.filter_bias + budget.initialization_bias
    allowance = np.maximum(tol - biases, (1 - _PARTICLE_BIAS_FRACTION) * tol)
    work = estimate_remaining_work(budget, costs, allowance)
    done_work = (budget.num_fine * costs.fine + budget.num_coarse * costs.coarse) / CHAINS_PER_JOB
    growth = np.where(biases > tol, biases / (_PARTICLE_BIAS_FRACTION * tol), 0)  # at 1 / size
    return work + 2 * growth * done_work


def choose_coarse_level(
    budgets: ErrorBudget, costs: JobCosts, allowance: np.ndarray, num_candidates: np.ndarray
) -> np.ndarray:
    """Return for each point the row of the candidate that leaves the least work.

    The other arguments have `num_candidates` consecutive rows for each point.
    """
    work = estimate_remaining_work(budgets, costs, allowance)
    points = np.repeat(np.arange(len(num_candidates)), num_candidates)
    return np.lexsort((work, points))[num_candidates.cumsum() - num_candidates]


_FINE_FACTORS = np.geomspace(1, _MAX_GROWTH, 9)[:, None, None]
_COARSE_FACTORS = np.geomspace(1, _MAX_GROWTH, 33)[:, None]


def allocate_chains(
    budget: ErrorBudget,
    costs: JobCosts,
    allowance: np.ndarray,
    available_work: np.ndarray,
    spent_work: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of fine and of coarse jobs to have after the next round.

    They reach `allowance` with the least work. If one round cannot, they come within 10% of the
    least error in reach, again with the least work.
    """
    fine_jobs, coarse_jobs = budget.num_fine / CHAINS_PER_JOB, budget.num_coarse / CHAINS_PER_JOB
    fine = np.round(fine_jobs * _FINE_FACTORS)
    coarse = np.maximum(np.round(coarse_jobs * _COARSE_FACTORS), fine)
    error = budget.predict_sampling_error(fine * CHAINS_PER_JOB, coarse * CHAINS_PER_JOB)
    work = (fine - fine_jobs) * costs.fine + (coarse - coarse_jobs) * costs.coarse
    is_enough = (work <= available_work) & (error <= _TARGET_FRACTION * allowance)
    is_in_reach = work <= np.minimum(available_work, 4 * spent_work)
    is_near_best = is_in_reach & (error <= 1.1 * np.where(is_in_reach, error, np.inf).min((0, 1)))
    cost = np.where(np.where(is_enough.any((0, 1)), is_enough, is_near_best), work, np.inf)
    best = cost.reshape(-1, len(allowance)).argmin(0)
    row, column = np.divmod(best, len(_COARSE_FACTORS))
    points = np.arange(len(best))
    return fine[row, 0, points].astype(int), coarse[row, column, points].astype(int)
