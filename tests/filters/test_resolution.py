"""Data and parameters that float32 cannot resolve are refused, and ordinary ones are not."""

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxsmc as smc
from tests.linear_oracle import LinearProblem

STEP_STD, OUTPUT_STD, NUM_STEPS = 3e-5, 7e-4, 64
PROBLEM = LinearProblem(*np.array([1, STEP_STD, 1, OUTPUT_STD, 1]).reshape(5, 1, 1))
CENTRED = PROBLEM.sample_outputs(np.random.default_rng(0), NUM_STEPS)[:, 0]
EXPECTED = PROBLEM.compute_posterior(CENTRED)[0]
REMEDY = "float32 rounds.*Subtract the offset.*jax_enable_x64"


def make_level(offset, scale=1.0):
    return smc.models.LinearGaussian(
        1, scale * STEP_STD, 1, scale * OUTPUT_STD, mean=offset, covariance=scale**2
    )


def compute_log_likelihood(model, y, **options):
    options = {"method": smc.Exact()} | options
    return float(smc.run_filter(jax.random.key(0), model, y, **options).log_likelihood)


@pytest.mark.parametrize("offset", [1e3, 1e5, 1e7, -1e9])
def test_unresolved_outputs_are_refused(offset):
    with pytest.raises(ValueError, match=f"y has values near.*{REMEDY}"):
        compute_log_likelihood(make_level(offset), offset + CENTRED)


def test_both_remedies_give_the_exact_likelihood():
    y = 1e7 + CENTRED
    assert compute_log_likelihood(make_level(0), y - 1e7) == pytest.approx(EXPECTED, abs=0.01)
    with jax.enable_x64():
        assert compute_log_likelihood(make_level(1e7), y) == pytest.approx(EXPECTED, abs=0.01)


@pytest.mark.parametrize(("offset", "scale"), [(50, 1), (1e7, 1e5), (0, 1e-8)])
def test_resolved_outputs_are_accepted(offset, scale):
    actual = compute_log_likelihood(make_level(offset, scale), offset + scale * CENTRED)
    assert actual == pytest.approx(EXPECTED - NUM_STEPS * np.log(scale), abs=0.1)


def test_variation_far_below_the_noise_is_accepted():
    model = make_level(5, 1e3)
    expected = compute_log_likelihood(model, np.full(NUM_STEPS, 5.0))
    assert compute_log_likelihood(model, 5 + 1e-9 * CENTRED) == expected


def test_integers_beyond_int32_do_not_wrap():
    y = np.round(1e11 * CENTRED + 1e10).astype(np.int64)
    actual = compute_log_likelihood(make_level(10**10, 1e11), y)
    assert actual == pytest.approx(EXPECTED - NUM_STEPS * np.log(1e11), abs=0.1)
    with pytest.raises(ValueError, match=REMEDY):
        compute_log_likelihood(make_level(1e11, 1e4), 10**11 + np.round(1e4 * CENTRED).astype(int))


def test_online_filter_refuses_one_unresolved_step(key):
    online = smc.OnlineFilter(key, make_level(1e7), method=smc.Exact())
    with pytest.raises(ValueError, match=REMEDY):
        online.step(1e7 + 1e-3)
    assert online.num_steps == 0


class Regression(smc.Model):
    """y = x - offset, in noise."""

    offset: jax.Array

    def initial(self, key):
        return ()

    def transition(self, key, state, x):
        return ()

    def emit(self, key, state, x):
        return x - self.offset + OUTPUT_STD * jax.random.normal(key)

    def log_likelihood(self, state, x, y):
        return norm.logpdf(y, x - self.offset, OUTPUT_STD)


def test_unresolved_inputs_are_refused():
    with pytest.raises(ValueError, match=f"inputs has values near.*{REMEDY}"):
        compute_log_likelihood(Regression(1e7), CENTRED, inputs=1e7 + CENTRED)


def test_noise_on_a_large_signal_is_refused():
    x = np.float32(1e7 * np.random.default_rng(0).normal(size=NUM_STEPS))
    with pytest.raises(ValueError, match=f"y has values near.*{REMEDY}"):
        compute_log_likelihood(Regression(0.0), x + 1e-3 * CENTRED, inputs=x)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32])
def test_integer_outputs_do_not_overflow_in_the_likelihood(dtype):
    std = np.iinfo(dtype).max ** 0.75

    class Noise(Regression):
        def emit(self, key, state, x):
            return std * jax.random.normal(key)

        def log_likelihood(self, state, x, y):
            return -(y**2) / (2 * std**2) - np.log(std * np.sqrt(2 * np.pi))

    y = np.linspace(0, std, NUM_STEPS).astype(dtype)
    expected = float(norm.logpdf(y.astype(float), 0, std).sum())
    assert compute_log_likelihood(Noise(0.0), y) == pytest.approx(expected, abs=0.01)


def test_unresolved_parameters_are_refused():
    with pytest.raises(ValueError, match=f"offset has values near.*{REMEDY}"):
        Regression(1e7 + np.array([0, 1e-3]))
    with pytest.raises(ValueError, match=REMEDY):
        smc.models.LinearGaussian(1, STEP_STD, 1, OUTPUT_STD, mean=1e7 + 0.125, covariance=0)
