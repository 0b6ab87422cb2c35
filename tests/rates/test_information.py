"""How `information_rate` behaves: budgets, limits, checks and failures."""

import _thread
import signal
import threading

import jax
import jax.numpy as jnp
import pytest

import jaxsmc as smc
from tests import oracles
from tests.models import Drift, Faulty, complex_normal, log_complex_normal

QPSK, CHANNEL, RATE = smc.psk(4), smc.WienerPhaseNoise(0.5, 10), 1.36298


def assert_wide_and_true(rate, bits, tol=0.005):
    assert not rate.converged and rate.upper - rate.lower > 2 * tol
    # Three more standard errors make the check hold for any key.
    assert rate.lower - 3 * rate.stderr <= bits <= rate.upper + 3 * rate.stderr


@pytest.mark.quick
def test_the_same_key_gives_the_same_rate_and_new_values_do_not_recompile(key, compilations):
    rate = smc.information_rate(key, QPSK, CHANNEL)
    assert rate.bits == pytest.approx(RATE, abs=0.011)
    compilations.clear()
    assert smc.information_rate(key, QPSK, CHANNEL) == rate
    assert smc.information_rate(jax.random.key(1), QPSK, CHANNEL).bits != rate.bits
    assert smc.information_rate(key, QPSK, smc.WienerPhaseNoise(0.6, 7)).converged
    assert not compilations


@pytest.mark.parametrize("channel", [CHANNEL, Drift(0.5, 0.1)], ids=["built in", "own"])
def test_a_small_budget_gives_a_wide_true_interval(key, channel):
    with pytest.warns(smc.AccuracyWarning, match="raise budget"):
        assert_wide_and_true(smc.information_rate(key, QPSK, channel, budget=1), RATE)


@pytest.mark.parametrize("method", [smc.Bootstrap(16), smc.Grid(8)], ids=repr)
def test_too_small_a_method_gives_a_wide_true_interval(key, method):
    with pytest.warns(smc.AccuracyWarning, match="bias of"):
        assert_wide_and_true(smc.information_rate(key, QPSK, CHANNEL, method=method), RATE)


def test_a_tolerance_out_of_reach_ends_with_the_budget(key):
    with pytest.warns(smc.AccuracyWarning):
        rate = smc.information_rate(key, QPSK, CHANNEL, tol=1e-9, budget=1e8)
    assert_wide_and_true(rate, RATE, tol=1e-9)
    assert rate.upper - rate.lower < 0.005


def test_a_time_limit_ends_work_that_the_budget_would_not(key):
    with pytest.warns(smc.AccuracyWarning, match="more time"):
        rate = smc.information_rate(key, QPSK, CHANNEL, tol=1e-9, budget=1e18, time_limit=1e-9)
    assert (rate.lower, rate.upper, rate.converged) == (0, 2, False)


def test_ctrl_c_ends_endless_work(key, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Timer(1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        smc.information_rate(key, QPSK, CHANNEL, tol=1e-9, budget=1e18)


def test_a_saturated_rate_is_projected_and_keeps_some_width(key):
    rate = smc.information_rate(key, QPSK, smc.WienerPhaseNoise(0.1, 20))
    assert rate.lower < 1.9999 and rate.bits <= rate.upper == 2


class Settling(smc.Model):
    """AWGN whose gain rises from 0 to 1 with a long time constant."""

    time_constant: float

    def initial(self, key):
        return 1.0

    def transition(self, key, state, x):
        return state * (1 - 1 / self.time_constant)

    def emit(self, key, state, x):
        return (1 - state) * x + complex_normal(key, 1.0)

    def log_likelihood(self, state, x, y):
        return log_complex_normal(y - (1 - state) * x, 1.0)


@pytest.mark.long
def test_a_start_far_from_the_stationary_law_is_outlasted(key):
    """benchmarks/slow_transient.py has longer time constants."""
    rate = smc.information_rate(key, QPSK, Settling(500), tol=0.01)
    assert rate.bits == pytest.approx(oracles.awgn_rate(QPSK.points, [0.25] * 4, 0), abs=0.02)


def test_filters_that_die_leave_the_interval_open(key):
    class Exact(Drift):
        """The state is uniform and seen almost exactly, so few particles ever match it."""

        def transition(self, key, state, x):
            return jax.random.uniform(key)

        def emit(self, key, state, x):
            return state + 1e-3 * jax.random.uniform(key)

        def log_likelihood(self, state, x, y):
            return jnp.where(jnp.abs(y - state - 5e-4) < 5.1e-4, jnp.log(1e3), -jnp.inf)

    with pytest.warns(smc.AccuracyWarning, match="bias"):
        rate = smc.information_rate(key, QPSK, Exact(0, 0), method=smc.Guided(8))
    assert (rate.lower, rate.upper) == (0, 2)


def test_faulty_models_raise(key):
    class Inconsistent(Drift):
        def log_likelihood(self, state, x, y):
            return jnp.where(jnp.abs(y) < 1, 0.0, -jnp.inf)

    with pytest.raises(smc.ModelError, match="Faulty gave NaN"):
        smc.information_rate(key, QPSK, Faulty(0.5, 0.1, 1.6))
    with pytest.raises(smc.ModelError, match="zero probability"):
        smc.information_rate(key, QPSK, Inconsistent(0.5, 0.1))


@pytest.mark.parametrize("method", [None, smc.Guided(16)], ids=repr)
@pytest.mark.long
def test_double_precision(key, method):
    with jax.enable_x64():
        channel = smc.WienerPhaseNoise(0.5, 10)
        assert channel.sigma_w.dtype == jnp.float64
        rate = smc.information_rate(key, smc.psk(4), channel, method=method, tol=0.03)
    assert rate.bits == pytest.approx(RATE, abs=0.06)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tol": 0}, "tol must be"),
        ({"tol": float("nan")}, "tol must be"),
        ({"budget": -1}, "budget must be"),
        ({"time_limit": -1}, "time_limit must be"),
        ({"method": "grid"}, "method must be"),
        ({"channel": smc.WienerPhaseNoise}, "call it with its parameters"),
        ({"channel": smc.WienerPhaseNoise(0.1, [0, 10])}, "snr_db must be one number.*sweep"),
        ({"source": smc.qam(4096), "method": smc.Guided(10**7)}, "GB"),
    ],
)
def test_bad_input(key, arguments, message):
    with pytest.raises(ValueError, match=message):
        smc.information_rate(key, **{"source": QPSK, "channel": CHANNEL} | arguments)


def test_tracing_is_refused_with_the_remedy(key):
    with pytest.raises(ValueError, match="estimate_rate"):
        jax.jit(lambda key: smc.information_rate(key, QPSK, CHANNEL).bits)(key)
