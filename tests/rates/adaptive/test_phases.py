"""The controller's decisions, on synthetic error budgets."""

import numpy as np
import pytest

from jaxsmc.rates.adaptive import phases
from jaxsmc.rates.adaptive.error_budget import ErrorBudget, compute_min_start_bias
from jaxsmc.rates.adaptive.phases import ChainLengths, JobCosts
from jaxsmc.rates.adaptive.programs import CHAINS_PER_JOB


def make_budget(num_points, **fields):
    budget = ErrorBudget.zeros(num_points)
    for name, value in ({"num_fine": 16, "num_coarse": 16, "chain_length": 1e6} | fields).items():
        getattr(budget, name)[:] = value
    return budget


def test_first_block_length_follows_the_tolerance_the_memory_and_the_limits():
    min_length, max_length = np.array([16, 16, 16, 16, 100]), np.array([1e9, 1e9, 1e9, 40, 1])
    memory = np.array([0, 0, np.inf, np.inf, 0])
    tol = np.array([0.005, 0.001, 0.005, 0.005, 0.005])
    lengths = phases.choose_first_block_length(min_length, max_length, memory, tol, np.True_)
    assert lengths.tolist() == [32, 256, 128, 32, 128]
    assert compute_min_start_bias(128, np.inf) <= 0.005 / 4 < compute_min_start_bias(64, np.inf)


def test_a_fading_channel_outlasts_its_memory_where_that_is_affordable():
    min_length, memory = np.full(3, 64), np.array([10, 100, 1000])
    lengths = phases.choose_first_block_length(min_length, 1e9, memory, 0.005, np.False_)
    assert lengths.tolist() == [64, 256, 128]


def test_first_lag_grows_with_the_memory_and_stays_zero_without_a_smoother():
    lags = phases.choose_first_lag(np.array([0, 16, 16, 16]), np.array([9, 1, 10, 1e9]), 0.005)
    assert lags.tolist() == [0, 16, 64, 256]


def test_terms_grow_if_they_carry_an_excessive_bias_or_cost_little():
    biases = [[1e-3, 1e-3], [1e-5, 1e-2], [0.1, 0.01], [np.inf, 0], [1e-3, 1e-3]]
    budget = make_budget(5, term_biases=biases, has_particles=[1, 1, 1, 1, 0])
    growth, target = np.array([[4, 4]] * 4 + [[2, 2]]), np.full(5, 0.005)
    term_work, is_settled = np.array([[1, 1], [99, 99], [9, 99], [9, 9], [9, 9]]), np.zeros(5, bool)
    preferred, smallest = phases.choose_filter_size(budget, growth, term_work, target, is_settled)
    assert preferred.tolist() == [[1, 1], [1, 4], [16, 1], [4, 4], [2, 2]]
    assert smallest.tolist() == [[1, 1], [1, 4], [4, 1], [4, 4], [2, 2]]


def test_each_initialization_bias_lengthens_its_own_part_of_the_chain():
    budget = make_budget(
        6,
        burn_in_bias=[0, 0.01, 0, 0, 0, 0],
        lag_bias=[0, 0.01, 0.01, 0, 0, 0],
        start_bias=[0.001, 0.01, 0, 0.01, 0.01, 0],
    )
    lengths = ChainLengths(np.full(6, 64), np.full(6, 2048), np.full(6, 32))
    max_length, required_chains = np.array([1024] * 4 + [64, 1024]), np.array([10] * 5 + [1e6])
    chosen = phases.choose_chain_length(budget, lengths, max_length, 0.005, required_chains)
    assert chosen.block.tolist() == [64, 64, 128, 256, 64, 256]
    assert chosen.burn_in.tolist() == [2048, 8192, 2048, 2048, 2048, 2048]
    assert chosen.lag.tolist() == [32, 32, 64, 32, 32, 32]


def test_coarse_level_is_the_cheapest_that_still_tracks_the_fine_one():
    """A filter of a tenth of the cost is worthless if it leaves most of the variance."""
    fine_variance = np.array([0.8, 0.01, 0.001, 0.001, 0.001])
    budgets = make_budget(5, fine_variance=fine_variance, coarse_variance=1 - fine_variance)
    costs = JobCosts(np.full(5, 200.0), np.array([1.0, 10, 100, 100, 10]))
    rows = phases.choose_coarse_level(budgets, costs, np.full(5, 0.01), np.array([3, 2]))
    assert rows.tolist() == [1, 4]


def test_allocation_meets_the_allowance_near_the_least_work():
    budget = make_budget(1, fine_variance=0.002, coarse_variance=0.05, num_fine=64, num_coarse=512)
    costs, allowance, ample = (
        JobCosts(*np.array([[10.0], [1.0]])),
        np.array([0.01]),
        np.array([1e9]),
    )
    fine, coarse = phases.allocate_chains(budget, costs, allowance, ample, ample)
    assert budget.predict_sampling_error(fine * CHAINS_PER_JOB, coarse * CHAINS_PER_JOB) <= 0.01
    least_work = (1.96 * (np.sqrt(0.002 * 10) + np.sqrt(0.05)) / 0.01) ** 2 / CHAINS_PER_JOB
    assert least_work < 10 * fine + coarse < 1.25 * least_work
    remaining = phases.estimate_remaining_work(budget, costs, allowance)
    assert remaining == pytest.approx(least_work - (640 + 512) / CHAINS_PER_JOB, rel=0.1)


def test_chains_for_unseen_regimes_are_not_run_with_the_fine_filters():
    budget = make_budget(1, fine_variance=1e-4, regime_bits=1, regime_steps=np.inf)
    costs, ample = JobCosts(np.array([20.0]), np.array([1.0])), np.array([1e9])
    fine, coarse = phases.allocate_chains(budget, costs, np.array([1e-3]), ample, ample)
    assert fine <= 4 and coarse >= 29


def test_allocation_stays_within_the_available_work_and_goes_part_of_the_way():
    budget = make_budget(3, coarse_variance=1)
    costs, available = JobCosts(np.ones(3), np.ones(3)), np.array([0, 5, 1e9])
    fine, coarse = phases.allocate_chains(budget, costs, np.full(3, 1e-3), available, np.full(3, 4))
    assert fine.tolist() == [2, 2, 2] and coarse.tolist() == [2, 6, 15]
