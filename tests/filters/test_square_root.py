"""The Kalman filter and smoother in float32, against a float64 oracle and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jaxsmc as smc
from tests.linear_oracle import LinearProblem

TREND = np.array([[1.0, 1], [0, 1]])
NUM_STEPS = 60


def make_problem(dynamics, noise, readout, output_noise, prior_std):
    arrays = (np.array(array, float) for array in (dynamics, noise, readout))
    output_noise = np.atleast_2d(output_noise).astype(float)
    return LinearProblem(*arrays, output_noise, prior_std * np.eye(len(dynamics)))


def make_model(problem):
    covariance = problem.prior_root @ problem.prior_root.T
    return smc.models.LinearGaussian(*problem[:4], covariance=covariance)


def make_trend(prior_std, output_std=0.1, noise=(1e-2, 1e-3)):
    return make_problem(TREND, np.diag(noise), [1, 0], output_std, prior_std)


def make_arma(ma, prior_std):
    return make_problem([[0.7, 1], [0, 0]], [[1, 0], [ma, 0]], [1, 0], 0, prior_std)


def make_sensors(prior_std, output_noise=((0.3, 0, 0), (0.2, 0.1, 0), (0, -0.1, 0.4))):
    readout = [[1, 0], [1, 0.5], [-0.3, 1]]
    return make_problem(TREND, [[0.2, 0], [0.1, 0.05]], readout, output_noise, prior_std)


def sample_outputs(problem, missing_fraction=0.2, num_steps=NUM_STEPS):
    rng = np.random.default_rng(0)
    y = problem.sample_outputs(rng, num_steps)
    return np.where(rng.random(y.shape) < missing_fraction, np.nan, y)


def assert_moments(mean, variance, expected_mean, expected_root):
    expected_variance = (abs(expected_root) ** 2).sum(-1)
    np.testing.assert_allclose(variance, expected_variance, rtol=2e-3, atol=1e-12)
    tolerance = 0.01 * expected_variance**0.5 + 1e-6 * abs(expected_mean).max()
    np.testing.assert_array_less(abs(mean - expected_mean), tolerance)


def assert_smoother(key, problem, y, model=None, method=None):
    log_likelihood, means, roots = problem.compute_posterior(y)
    model, method = model or make_model(problem), method or smc.Exact()
    result = smc.run_filter(key, model, y, method=method, lag="full")
    assert float(result.log_likelihood) == pytest.approx(log_likelihood, abs=5e-3)
    assert_moments(result.smoothed.mean.z, result.smoothed.variance.z, means, roots)


TWO_STATE_PROBLEMS = {
    **{f"prior_{std**2:g}": make_trend(std) for std in (1, 1e2, 1e3, 1e6, 1e12)},
    "known_start": make_trend(0),
    "no_process_noise": make_trend(1e4, noise=(0, 0)),
    "no_output_noise": make_trend(1e4, output_std=0, noise=(0, 0.01)),
    **{f"arma_{ma}_{std:g}": make_arma(ma, std) for ma in (0.1, 0.9, 2.5) for std in (1, 1e4)},
    "unidentified": make_problem(np.eye(2), 0.01 * np.eye(2), [1, 0.3], 0.1, 1e5),
    "singular_dynamics": make_problem([[0.5, 0.4], [0.5, 0.4]], np.eye(2), [1, 0.3], 0.01, 1e6),
}


@pytest.mark.parametrize("name", TWO_STATE_PROBLEMS)
def test_smoother_matches_the_oracle(key, name):
    assert_smoother(key, TWO_STATE_PROBLEMS[name], sample_outputs(TWO_STATE_PROBLEMS[name]))


@pytest.mark.parametrize(("prior_std", "output_std"), [(1e2, 0.011), (1e3, 0), (1e6, 0.011)])
def test_seasonal_smoother_matches_the_oracle(key, prior_std, output_std):
    dynamics = linalg.block_diag(TREND, linalg.companion(np.ones(12)))
    noise, readout = np.eye(13, 3) * [0.026, 1e-3, 0.008], np.eye(13)[0] + np.eye(13)[2]
    problem = make_problem(dynamics, noise, readout, output_std, prior_std)
    assert_smoother(key, problem, sample_outputs(problem))


@pytest.mark.parametrize("output_noise", [np.diag([0.3, 0, 0.1]), np.outer([1, 2, 3], [0.1, 0, 0])])
def test_partly_missing_rows_with_singular_output_noise(key, output_noise):
    problem = make_sensors(1e4, output_noise)
    assert_smoother(key, problem, sample_outputs(problem, 0.4))


def test_filter_without_noise_columns_matches_the_oracle(key):
    problem = make_trend(1e5)._replace(noise=np.zeros((2, 0)))
    y = sample_outputs(problem)
    log_likelihood, means, roots = problem.compute_posterior(y)
    result = smc.run_filter(key, make_model(problem), y, method=smc.Exact())
    assert float(result.log_likelihood) == pytest.approx(log_likelihood, abs=5e-3)
    assert_moments(result.mean.z[-1], result.variance.z[-1], means[-1], roots[-1])


def test_partly_missing_rows_match_statsmodels(key):
    problem = make_sensors(30)
    y, (dynamics, noise, readout, output_noise, root) = sample_outputs(problem, 0.4), problem
    reference = KalmanSmoother(
        3,
        2,
        design=readout,
        obs_cov=output_noise @ output_noise.T,
        transition=dynamics,
        selection=noise,
        state_cov=np.eye(2),
    )
    reference.bind(y)
    reference.initialize_known(np.zeros(2), dynamics @ root**2 @ dynamics.T + noise @ noise.T)
    expected = reference.smooth()
    result = smc.run_filter(key, make_model(problem), y, method=smc.Exact(), lag="full")
    np.testing.assert_allclose(result.increments, expected.llf_obs, atol=1e-3)
    np.testing.assert_allclose(result.mean.z, expected.filtered_state.T, atol=1e-4)
    np.testing.assert_allclose(result.smoothed.mean.z, expected.smoothed_state.T, atol=1e-4)
    variances = expected.smoothed_state_cov.diagonal()
    np.testing.assert_allclose(result.smoothed.variance.z, variances, rtol=1e-3)


def test_redundant_noiseless_output_has_probability_one_or_zero(key):
    single = make_sensors(1e3, np.diag([0, 0.1, 0]))
    y = sample_outputs(single)
    y[:, 2] = np.nan
    model = make_model(single._replace(readout=np.array([[1, 0], [1, 0.5], [0.3, 0]])))
    expected = single.compute_posterior(y)[0]
    y[:, 2] = 0.3 * y[:, 0]
    result = smc.run_filter(key, model, y, method=smc.Exact(), lag="full")
    assert float(result.log_likelihood) == pytest.approx(expected, abs=5e-3)
    y[5] = 1.0
    assert smc.run_filter(key, model, y, method=smc.Exact(), lag="full").failed_step == 5


@pytest.mark.long
@pytest.mark.parametrize("method", [smc.Guided(4000), smc.Bootstrap(40_000)], ids=str)
def test_particles_use_partly_missing_rows(key, method):
    problem = make_sensors(0.3)
    y = sample_outputs(problem, 0.4, num_steps=10)
    result = smc.run_filter(key, make_model(problem), y, method=method)
    assert float(result.log_likelihood) == pytest.approx(problem.compute_posterior(y)[0], abs=0.4)


class Sensors(smc.Model):
    """Two readings of a constant 0, in unit noise."""

    def initial(self, key):
        return ()

    def transition(self, key, state, x):
        return ()

    def log_likelihood(self, state, x, y):
        return jnp.nansum(jax.scipy.stats.norm.logpdf(y))


def test_other_models_use_partly_missing_rows_or_warn(key):
    class DeclaredSensors(Sensors):
        handles_missing_elements = True

    y, expected = np.array([[np.nan, 2], [np.nan, np.nan]]), -2 - np.log(2 * np.pi) / 2
    result = smc.run_filter(key, DeclaredSensors(), y, method=smc.Exact())
    np.testing.assert_allclose(result.increments, [expected, 0], rtol=1e-6)
    channel = smc.with_isi(DeclaredSensors(), [1.0, 0.5])
    result = smc.run_filter(key, channel, y, inputs=np.ones(2), method=smc.Exact())
    np.testing.assert_allclose(result.increments, [expected, 0], rtol=1e-6)
    with pytest.warns(smc.AccuracyWarning, match="step 0.*handles_missing_elements"):
        assert smc.run_filter(key, Sensors(), y, method=smc.Exact()).log_likelihood == 0


class ComplexModel(smc.LinearModel):
    problem: LinearProblem

    def linear_prior(self):
        return jnp.zeros(2, complex), jnp.asarray(self.problem.prior_root**2, complex)

    def linear_system(self, regime, x):
        dynamics, noise, readout, root, _ = map(jnp.asarray, self.problem)
        return smc.LinearSystem(dynamics, noise, readout, variances=root @ root.conj().T)


@pytest.mark.long
def test_complex_smoother_matches_the_oracle(key):
    real = make_sensors(1e4)
    rng = np.random.default_rng(1)
    rotated = (matrix * np.exp(6j * rng.random(matrix.shape)) for matrix in real[:4])
    problem = LinearProblem(*rotated, real.prior_root)
    assert_smoother(key, problem, sample_outputs(problem), ComplexModel(problem))


@pytest.mark.long
def test_mixture_of_equal_regimes_matches_the_oracle(key):
    problem = make_trend(1e4)
    model = smc.models.ConditionalLinear([make_model(problem)] * 2, [0.3, 0.7])
    assert_smoother(key, problem, sample_outputs(problem), model, smc.MixtureKalman(4))


@pytest.mark.long
def test_online_fixed_lag_matches_the_oracle(key):
    problem, lag = make_trend(1e4), 3
    y = sample_outputs(problem, num_steps=8)
    smoothed = (
        smc.OnlineFilter(key, make_model(problem), method=smc.Exact(), lag=lag).feed(y).smoothed
    )
    for step in range(len(y) - lag):
        _, means, roots = problem.compute_posterior(y[: step + lag + 1])
        assert_moments(smoothed.mean.z[step], smoothed.variance.z[step], means[step], roots[step])


def test_statistic_keeps_a_small_variance_beside_a_wide_prior(key):
    problem = make_problem(np.eye(2), 0.01 * np.eye(2), [1, 0.3], 0.1, 1e3)
    y, readout = sample_outputs(problem, 0, num_steps=5), problem.readout
    _, means, roots = problem.compute_posterior(y)
    result = smc.run_filter(
        key, make_model(problem), y, method=smc.Exact(), statistic=lambda state: readout @ state.z
    )
    assert_moments(result.mean[-1], result.variance[-1], readout @ means[-1], readout @ roots[-1])


@jax.jit
def compute_gradient(problem, y):
    def compute_log_likelihood(problem):
        model = make_model(problem)
        return smc.run_filter(jax.random.key(0), model, y, method=smc.Exact()).log_likelihood

    return jax.grad(compute_log_likelihood)(problem)


@pytest.mark.parametrize(
    "name", ["prior_1e+12", "known_start", "no_process_noise", "no_output_noise", "arma_0.1_1"]
)
def test_gradient_at_singular_covariances_matches_the_oracle(name):
    problem, step = TWO_STATE_PROBLEMS[name], 1e-7
    y, rng = sample_outputs(problem, 0), np.random.default_rng(2)
    for index, gradient in enumerate(compute_gradient(problem, y)):
        direction = rng.normal(size=gradient.shape) * max(abs(problem[index]).max(), 0.01)
        lower, upper = (
            problem._replace(
                **{problem._fields[index]: problem[index] + sign * step * direction}
            ).compute_posterior(y)[0]
            for sign in (-1, 1)
        )
        expected = (upper - lower) / (2 * step)
        assert float((gradient * direction).sum()) == pytest.approx(expected, rel=0.01, abs=0.05)


def test_mean_accumulates_updates_below_one_ulp(key):
    y = (1000 + np.random.default_rng(0).normal(size=100_000) + np.linspace(0, 1, 100_000)) / 10
    model = smc.models.LinearGaussian(1, 0, 1, 0.1, mean=1e4, covariance=1e6)
    y = y.astype(np.float32) + np.float32(1e4)
    mean = smc.run_filter(key, model, y, method=smc.Exact()).mean.z[-1, 0]
    assert float(mean) == pytest.approx(y.mean(dtype=float), abs=1e-3)
