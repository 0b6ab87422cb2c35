"""Error budgets from synthetic block means."""

import numpy as np
import pytest
from scipy.stats import norm

from jaxsmc.rates.adaptive import error_budget
from jaxsmc.rates.adaptive.jobs import SCORED_BLOCKS
from jaxsmc.rates.adaptive.programs import CHAINS_PER_JOB
from jaxsmc.rates.adaptive.samples import Samples

JOB = CHAINS_PER_JOB, SCORED_BLOCKS


def make_samples(*columns, num_points=1):
    values = np.stack(columns, -1)
    return Samples(values, np.full(num_points, len(values) // num_points))


def test_moments_of_each_point_equal_numpys_and_ignore_the_other_points():
    values = np.random.default_rng(0).normal(3, 1, size=(10, *JOB, 4))
    moments = Samples(values, np.array([1, 6, 3])).compute_moments()
    own = values[1:7]
    np.testing.assert_allclose(moments.mean[1], own.mean((0, 1, 2)))
    np.testing.assert_allclose(moments.block_covariance[1], np.cov(own.reshape(-1, 4).T))
    np.testing.assert_allclose(moments.chain_covariance[1], np.cov(own.mean(2).reshape(-1, 4).T))
    for together, alone in zip(moments, Samples(own, np.array([6])).compute_moments(), strict=True):
        np.testing.assert_array_equal(together[1], alone[0])


def test_regression_is_least_squares_and_skips_degenerate_control_variates():
    rng, shape = np.random.default_rng(0), (8, *JOB)
    controls = rng.normal(size=(*shape, 3)) @ rng.normal(size=(3, 3))
    density = 2 + controls @ [1, -2, 0.5] + rng.normal(size=shape)
    design = np.column_stack([controls.reshape(-1, 3), np.ones(density.size)])
    expected = controls @ np.linalg.lstsq(design, density.ravel())[0][:3]
    degenerate = controls[..., 0], np.zeros(shape), np.full(shape, np.nan), np.full(shape, np.inf)
    samples = make_samples(density, *np.moveaxis(controls, -1, 0), *degenerate)
    (slopes,) = error_budget.regress_on_control_variates(samples.compute_moments())
    assert (slopes[4:] == 0).all()
    np.testing.assert_allclose(samples.values[..., 1:5] @ slopes[:4], expected, atol=1e-9)


def test_two_control_variates_are_not_fitted_to_each_other():
    """Each is near its mean. Their difference is not, for lack of an event that no chain saw."""
    common, own, noise = np.random.default_rng(0).normal(size=(3, 50 * 8, *JOB))
    samples = make_samples(common + noise, common, common + 0.004 * own - 0.05, num_points=50)
    moments = samples.compute_moments()
    slopes = error_budget.regress_on_control_variates(moments)
    residual_means = moments.mean[:, 0] - (slopes * moments.mean[:, 1:]).sum(1)
    assert (abs(residual_means) < 6 / np.sqrt(8 * np.prod(JOB))).all()


def test_two_levels_cancel_the_coarse_bias_and_state_the_true_standard_error():
    num_points, num_fine, num_coarse = 1000, 2, 16
    rng = np.random.default_rng(0)
    signal, control, coarse_noise, fine_noise = rng.normal(size=(4, num_points * num_coarse, *JOB))
    density = 1 + signal + 2 * control
    coarse = make_samples(density - 0.3 + 0.2 * coarse_noise, control, num_points=num_points)
    fine = make_samples(density + 0.1 * fine_noise, num_points=num_points)
    fine = fine.take_first_jobs(np.full(num_points, num_fine))
    low, high = fine.with_values(fine.values - 0.01), fine.with_values(fine.values + 0.01)
    budget = error_budget.compute_error_budget(low, high, coarse, np.ones((num_points, 1), bool))
    spread = budget.bits.std()
    assert abs(budget.bits.mean() - 1) < 5 * spread / np.sqrt(num_points)
    assert np.sqrt((budget.stderr**2).mean()) == pytest.approx(spread, rel=0.12)
    assert spread < 1.4 / np.sqrt(num_coarse * np.prod(JOB))  # 2.2 with no control variate
    np.testing.assert_allclose(budget.term_biases, [[0.01, 0]] * num_points, atol=1e-12)


def test_a_grid_reports_the_finer_value_and_the_whole_difference():
    density = np.random.default_rng(0).normal(size=(2, *JOB))
    first, second = make_samples(density + 0.02), make_samples(density)
    coarse = make_samples(density + 0.02, np.zeros_like(density))
    budget = error_budget.compute_error_budget(first, second, coarse, np.zeros((1, 1), bool))
    assert budget.bits == pytest.approx([density.mean()])
    assert budget.filter_bias == pytest.approx([0.02], abs=1e-5)


def test_a_filter_with_zero_likelihood_has_an_infinite_bias_and_spares_other_points():
    density = np.random.default_rng(0).normal(size=(4, *JOB))
    failed = density.copy()
    failed[0, 0, 0] = -np.inf
    first, second = make_samples(failed, num_points=2), make_samples(density, num_points=2)
    coarse = make_samples(density, np.zeros_like(density), num_points=2)
    budget = error_budget.compute_error_budget(first, second, coarse, np.ones((2, 1), bool))
    assert budget.filter_bias == pytest.approx([np.inf, 0], abs=1e-5)
    assert budget.bits == pytest.approx([density[:2].mean(), density[2:].mean()])


def test_drift_counts_a_mean_change_or_a_lasting_one_but_not_noise():
    changes = np.random.default_rng(0).normal(0, 1e-4, size=(6, *JOB))
    changes[:2] -= changes[:2].mean()
    changes[2:4] += 0.01
    changes[4, 0] += 0.5
    drift = error_budget.compute_drift(make_samples(changes, num_points=3))
    assert drift[0] == 0 and drift[1] == pytest.approx(0.01, rel=0.02) and drift[2] > 0.5 / 16


def test_an_interval_covers_95_percent_at_the_largest_bias_and_little_more():
    bias = np.geomspace(1e-3, 10, 50)
    budget = error_budget.ErrorBudget.zeros(len(bias))
    budget.start_bias[:], budget.chain_length[:] = bias, 1e9
    budget.num_fine[:] = budget.num_coarse[:] = budget.coarse_variance[:] = 1e9  # stderr = 1
    coverage = norm.cdf(budget.half_width - bias) - norm.cdf(-budget.half_width - bias)
    assert coverage.min() >= 0.95 and coverage.max() < 0.955


@pytest.mark.parametrize("has_exact_control", [False, True])
@pytest.mark.parametrize("scale", [2e-7, 1])
def test_control_variate_with_a_rounded_mean_does_not_shift_the_estimate(scale, has_exact_control):
    """The density is the indicator of a state that no chain leaves, and so are the controls."""
    state = np.broadcast_to(np.arange(400).reshape(50, -1, 1) % 2 - 0.5, (50, *JOB))
    rounded = scale * state + (0.04 * scale if scale < 1 or has_exact_control else 0)
    exact = state * has_exact_control
    moments = make_samples(state, exact, rounded).compute_moments()
    slopes = error_budget.regress_on_control_variates(moments)
    assert abs(slopes @ moments.mean[0, 1:]) < 1e-3
