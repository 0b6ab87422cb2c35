"""Gradients and optima where a draw affects the channel for longer than a fixed window."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.rates.horizons import has_input_driven_state, run_horizon_probe
from jaxsmc.rates.link import Link
from tests.shaping.slow_channels import (
    Heating,
    Outage,
    compute_outage_rate,
    make_outage_channel,
)

BITS = smc.symbols(2)


def measure(key, channel):
    return run_horizon_probe(key, Link(BITS, channel), 64, 1)


@pytest.mark.parametrize("time_constant", [20, 100])
def test_horizon_is_a_few_time_constants_of_a_weak_slow_state(key, time_constant):
    horizons = measure(key, Heating(time_constant))
    assert 3 < horizons.input / time_constant < 8
    assert 2 < horizons.transient / time_constant < 14


def test_fast_state_has_no_horizon(key):
    assert max(measure(key, Heating(1.0))) <= 16


def test_input_horizon_ignores_a_slow_state_that_the_input_does_not_drive(key):
    horizons = measure(key, smc.GilbertElliott(0.005, 0.005))
    assert horizons.input == horizons.transient == 0 and 300 < horizons.state < 800


def test_only_an_input_driven_state_needs_a_measurement():
    x = jax.ShapeDtypeStruct((), jnp.complex64)
    fading = smc.GaussMarkovFading(0.999, 10)
    for channel in (
        smc.AWGN(0),
        smc.WienerPhaseNoise(0.01, 10),
        fading,
        smc.with_isi(fading, [1, 1]),
    ):
        assert not has_input_driven_state(channel, x)
    x = jax.ShapeDtypeStruct((), jnp.float32)
    assert has_input_driven_state(smc.with_isi(Heating(10.0), [1, 1]), x)


@pytest.mark.long
def test_rate_gradient_covers_a_time_constant_longer_than_a_chunk(key):
    """With a time constant of 500 steps, a window of 256 would miss 60% of each derivative."""
    failure, recovery = 0.002, 0.001

    def estimate(scales):
        channel = make_outage_channel(failure * scales[0], recovery * scales[1])
        options = {"method": smc.Exact(), "num_symbols": 2_000_000, "num_chains": 2000}
        return smc.estimate_rate(key, BITS, channel, **options).bits

    # The rate is r / (r + f / 2). The standard error of its derivatives is 0.02.
    gradient = jax.jit(jax.grad(estimate))(jnp.ones(2))
    np.testing.assert_allclose(gradient, [-0.25, 0.25], atol=0.09)


@pytest.mark.long
def test_optimize_input_reaches_the_optimum_of_a_users_outage_channel(key):
    """The time constant is 30 to 40 steps here; a window of 32 ends 0.011 bit short."""
    start = smc.symbols(2, [0.75, 0.25])  # 0.012 bit short
    result = smc.optimize_input(key, start, Outage(0.1, 0.01), tol=0.02, progress=False)
    optimum = compute_outage_rate(np.linspace(0, 1, 1001), 0.1, 0.01).max()
    reached = compute_outage_rate(float(result.source.probabilities[1]), 0.1, 0.01)
    assert result.converged and reached > optimum - 0.004
