"""Models whose short runs look settled and are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import entropy

import jaxsmc as smc
from jaxsmc.rates.adaptive.tasks import TaskFactory
from tests.models import complex_normal, log_complex_normal

BINARY = smc.pam(2)


class Flips(smc.Model):
    """A binary symmetric channel whose error rate the state sets."""

    def emit(self, key, state, x):
        return jnp.where(jax.random.bernoulli(key, self.error_rate(state)), -x, x)

    def log_likelihood(self, state, x, y):
        return jnp.log(jnp.where(x == y, 1 - self.error_rate(state), self.error_rate(state)))


def capacity(error_rate):
    return 1 - entropy([error_rate, 1 - error_rate], base=2)


def assert_covers(rate, bits):
    slack = 1.5 * max(rate.upper - rate.bits, rate.bits - rate.lower)  # to five standard errors
    assert rate.lower - slack <= bits <= rate.upper + slack


class Outage(Flips):
    def initial(self, key):
        return jax.random.bernoulli(key, 0.01)

    def transition(self, key, state, x):
        return state

    def error_rate(self, state):
        return jnp.where(state, 0.5, 1e-9)


def test_a_rare_lasting_regime_is_allowed_for():
    for seed in range(6):
        assert_covers(smc.information_rate(jax.random.key(seed), BINARY, Outage(), tol=0.05), 0.99)


@pytest.mark.parametrize(("error_rate", "tol"), [(3e-4, 0.005), (7e-4, 0.02)])
def test_rare_errors_that_cost_many_bits_are_allowed_for(error_rate, tol):
    """A third of the first rounds observe no error. Over 16 misses in 80 has odds of 1 in 10^6."""
    channel = smc.GilbertElliott(0.5, 0.5, error_rate, error_rate)
    keys = map(jax.random.key, range(80))
    rates = [smc.information_rate(key, smc.symbols(2), channel, tol=tol) for key in keys]
    assert sum(not rate.lower <= capacity(error_rate) <= rate.upper for rate in rates) <= 16


@pytest.mark.parametrize(
    ("source", "channel", "expected"),
    [
        (smc.qam(16), smc.WienerPhaseNoise(0.1, 20), True),
        (BINARY.with_probabilities([1 - 4e-4, 4e-4]), smc.WienerPhaseNoise(0.1, 20), False),
        (BINARY, smc.GaussMarkovFading(0.9, 20, noise=smc.Mixture((0.9, 0.1), (1, 30))), False),
        (BINARY, Outage(), False),
    ],
)
def test_only_gaussian_channels_with_no_rare_symbol_get_the_smaller_allowance(
    source, channel, expected
):
    task = TaskFactory(None).make_rate_task(source, channel, "joint", False)
    assert task.template.has_gaussian_tails == expected


class SlowSwitch(Flips):
    """Always starts in the good state, and leaves it once in 10,000 symbols."""

    def initial(self, key):
        return False

    def transition(self, key, state, x):
        uniform = jax.random.uniform(key)
        return jnp.where(state, uniform > 1e-4, uniform > 1 - 1e-4)

    def error_rate(self, state):
        return jnp.where(state, 0.2, 0.01)


@pytest.mark.filterwarnings("ignore::jaxsmc.AccuracyWarning")
@pytest.mark.parametrize("budget", [1, 1e9])
@pytest.mark.long
def test_a_slow_chain_is_not_judged_by_its_start(key, budget):
    rate = smc.information_rate(key, BINARY, SlowSwitch(), tol=0.02, budget=budget)
    assert_covers(rate, (capacity(0.2) + capacity(0.01)) / 2)  # the switches cost under 0.001


class Framed(Flips):
    def initial(self, key):
        return 0

    def transition(self, key, state, x):
        return (state + 1) % 4096

    def error_rate(self, state):
        return jnp.where(state >= 3072, 0.5, 0.01)


def test_a_periodic_state_is_seen_at_every_phase(key):
    assert_covers(smc.information_rate(key, BINARY, Framed(), tol=0.02), 0.75 * capacity(0.01))


@pytest.mark.long
def test_two_grids_that_are_both_too_coarse_do_not_vouch_for_each_other(key):
    with pytest.warns(smc.AccuracyWarning, match="bias of"):
        channel = smc.WienerPhaseNoise(5.5e-5, 30)
        rate = smc.information_rate(key, smc.gaussian(), channel, method=smc.Grid(64), budget=2e8)
    assert rate.lower < 9.9655 < rate.upper  # by a Kalman recursion


def test_a_mixin_that_changes_the_law_loses_the_quadrature(key):
    class Attenuated:
        def emit(self, key, state, x):
            return x / np.sqrt(10) + complex_normal(key, 0.1)

        def log_likelihood(self, state, x, y):
            return log_complex_normal(y - x / np.sqrt(10), 0.1)

    class Mixed(Attenuated, smc.AWGN):
        pass

    assert_covers(smc.information_rate(key, smc.psk(4), Mixed(10), tol=0.02), 0.97189)
