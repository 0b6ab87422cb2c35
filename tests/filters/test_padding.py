"""Sequences of similar lengths share their programs, and the padding changes no result."""

import jax
import numpy as np
import pytest

import jaxsmc as smc
from tests.models import Level

QPSK, CHANNEL = smc.psk(4), smc.WienerPhaseNoise(0.3, 10)


def assert_same_under_jit(function):
    """Under `jax.jit` nothing is padded."""

    def compare(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)

    jax.tree.map(compare, function(), jax.jit(function)())


def test_new_lengths_compile_nothing(key, compilations):
    def run_pipeline(length):
        x = QPSK.sample(key, length)
        y = np.array(smc.simulate(key, CHANNEL, inputs=x)[1], complex)
        y[5] = np.nan
        assert smc.run_filter(key, CHANNEL, y, inputs=x, method=smc.Grid(8)).mean.shape == (length,)

    run_pipeline(300)
    compilations.clear()
    for length in 257, 400, 512:
        run_pipeline(length)
    assert not compilations


def test_padding_changes_no_simulated_sequence(key):
    source = smc.with_pilots(QPSK, 4)
    assert_same_under_jit(lambda: smc.simulate(key, CHANNEL, inputs=source.sample(key, 21)))


@pytest.mark.parametrize("lag", [3, "full"])
def test_padding_changes_no_smoothed_or_predicted_estimate(key, lag):
    y = np.linspace(-1, 2, 21)
    y[[0, 20]] = np.nan
    options = {"method": smc.Bootstrap(8), "lag": lag, "horizon": 2, "history": True}
    assert_same_under_jit(lambda: smc.run_filter(key, Level(0.9, 0.5, 1), y, **options))


def test_gradient_reaches_a_tracer_in_a_closure(key):
    def compute_log_likelihood(offset):
        class Shifted(Level):
            def log_likelihood(self, state, x, y):
                return -((y - offset) ** 2) / 2

        model = Shifted(0.9, 0.5, 1)
        return smc.run_filter(key, model, np.ones(5), method=smc.Bootstrap(2)).log_likelihood

    assert jax.grad(compute_log_likelihood)(0.25) == pytest.approx(5 * 0.75)
