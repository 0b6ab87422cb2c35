"""States that are slow, periodic or unbounded: which are shown to mix, and how soon."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.rates.adaptive.tasks import TaskFactory
from jaxsmc.rates.link import Link
from jaxsmc.rates.probes import clocks
from jaxsmc.rates.probes.mixing import probe_mixing
from tests import oracles
from tests.models import complex_normal, log_complex_normal

QPSK = smc.psk(4)


class Composite(smc.Model):
    """The gain is a product of independent factors. Each is constant at its default value.

    One class serves all cases, so that they share one compilation.
    """

    phase_std: float = 0.0
    rotation_std: float = 0.0
    rho: float = 1.0
    decay: float = 0.0
    walk_std: float = 0.0
    frame_length: float = 2.0
    slot_length: float = 2.0
    frequency: float = 0.0
    failure: float = 0.5
    recovery: float = 0.5

    def initial(self, key):
        return {
            "phase": 0.0,
            "phasor": 1 + 0j,
            "fading": complex_normal(key, 1.0),
            "level": 1.0,
            "angle": 0.0,
            "position": 0,
            "time": 0,
            "outage": 0,
        }

    def transition(self, key, state, x):
        normal_key, fading_key, outage_key = jax.random.split(key, 3)
        noise, uniform = jax.random.normal(normal_key), jax.random.uniform(outage_key)
        is_down = jnp.where(state["outage"] == 2, uniform >= self.recovery, uniform < self.failure)
        return {
            "phase": (state["phase"] + self.phase_std * noise) % (2 * np.pi),
            "phasor": state["phasor"] * jnp.exp(1j * self.rotation_std * noise),
            "fading": self.rho * state["fading"] + complex_normal(fading_key, 1 - self.rho**2),
            "level": state["level"] * (1 - self.decay),
            "angle": state["angle"] + self.frequency + self.walk_std * noise,
            "position": (state["position"] + 1) % self.frame_length.astype(int),
            "time": state["time"] + 1,
            "outage": jnp.where(is_down, 2, noise > 0),  # 0 and 1 mix at once
        }

    def get_gain(self, state):
        is_open = (state["position"] < self.frame_length / 2) | (self.frame_length == 2)
        is_open &= state["time"] % self.slot_length.astype(int) < 0.7 * self.slot_length
        is_open &= (state["outage"] < 2) | (self.failure == 0.5)
        amplitude = is_open * (1 + state["level"]) * jnp.cos(state["angle"])
        return amplitude * state["fading"] * state["phasor"] * jnp.exp(1j * state["phase"])

    def emit(self, key, state, x):
        return self.get_gain(state) * x + complex_normal(key, 0.25)

    def log_likelihood(self, state, x, y):
        return log_complex_normal(y - self.get_gain(state) * x, 0.25)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"phase_std": 1e-4},
        {"phase_std": 0.5},
        {"rotation_std": 3e-3},
        {"rho": 0.999},
        {"decay": 2e-3},
        {"walk_std": 0.3},
        {"frequency": 0.1},
        {"slot_length": 100},
        {"failure": 1e-9, "recovery": 0.01},
    ],
    ids=str,
)
def test_ordinary_state_needs_only_the_shortest_burn_in(parameters):
    assert probe_mixing(Link(QPSK, Composite(**parameters)))[:2] == (2048, "")


@pytest.mark.parametrize(
    ("parameters", "time_constant"),
    [({"decay": 1e-4}, 1e4), ({"failure": 1e-4, "recovery": 1e-4}, 5e3)],
    ids=str,
)
def test_burn_in_grows_with_the_time_constant(parameters, time_constant):
    mixing = probe_mixing(Link(QPSK, Composite(**parameters)))
    assert not mixing.fault and time_constant <= mixing.burn_in_steps <= 8 * time_constant


@pytest.mark.parametrize(
    "parameters",
    [
        {"frame_length": 1e6},
        {"slot_length": 1e8},
        {"decay": 1e-7},
        {"walk_std": 1e-5},
        {"frequency": 1e-7},
        {"failure": 1e-9, "recovery": 1e-9},
    ],
    ids=str,
)
def test_slow_state_is_not_shown_to_have_mixed(parameters, monkeypatch):
    monkeypatch.setattr("jaxsmc.rates.probes.mixing._HORIZONS", (2**14,))  # for speed
    assert probe_mixing(Link(QPSK, Composite(**parameters))).fault


@pytest.mark.parametrize("slot_length", [900, 1000, 7000])
def test_time_index_gives_the_period_of_its_effect(slot_length):
    mixing = probe_mixing(Link(QPSK, Composite(slot_length=slot_length)))
    assert (mixing.fault, mixing.period) == ("", slot_length)


def test_response_period_needs_no_exact_repetition():
    steps = np.arange(12288)[:, None]
    assert clocks.find_response_period(np.sin(0.007 * steps)) == 898
    assert clocks.find_response_period(1.0 * steps) == 1


class Oscillator(smc.Model):
    """One array holds a wrapped phase and its constant frequency."""

    can_hop: bool

    def initial(self, key):
        return jnp.array([0, jax.random.uniform(key)])

    def transition(self, key, state, x):
        noise = jax.random.normal(key)
        state = state.at[0].set((state[0] + state[1] + 0.1 * noise) % (2 * np.pi))
        return state.at[1].set(state[1] + (noise > 10)) if self.can_hop else state

    def emit(self, key, state, x):
        return state[1] * jnp.exp(1j * state[0]) * x + complex_normal(key, 0.25)

    def log_likelihood(self, state, x, y):
        return log_complex_normal(y - state[1] * jnp.exp(1j * state[0]) * x, 0.25)


@pytest.mark.long
@pytest.mark.parametrize("can_hop", [False, True])
def test_constant_element_beside_a_wrapped_one_is_accepted_unless_it_can_jump(can_hop, monkeypatch):
    monkeypatch.setattr("jaxsmc.rates.probes.mixing._HORIZONS", (2**14,))  # for speed
    assert ("could jump" in probe_mixing(Link(QPSK, Oscillator(can_hop))).fault) == can_hop


class Frames(smc.Model):
    """The signal is switched on or off after every `length` symbols."""

    length: float

    def initial(self, key):
        return 0, True

    def transition(self, key, state, x):
        position = (state[0] + 1) % self.length.astype(int)
        return position, state[1] ^ (position == 0)

    def emit(self, key, state, x):
        return state[1] * x + complex_normal(key, 1.0)

    def log_likelihood(self, state, x, y):
        return log_complex_normal(y - state[1] * x, 1.0)


@pytest.mark.long
def test_rate_with_a_long_frame_is_not_converged_and_says_why(key):
    with pytest.warns(smc.AccuracyWarning, match=r"mixed: state\[1\] could jump.*stationary"):
        rate = smc.information_rate(key, QPSK, Frames(1e7), tol=0.05)
    assert (rate.converged, rate.lower, rate.upper) == (False, 0, 2)


@pytest.mark.long
def test_rate_covers_all_phases_of_a_frame_that_divides_the_burn_in_check(key):
    rate = smc.information_rate(key, QPSK, Frames(896), tol=0.02)
    expected = oracles.awgn_rate(QPSK.points, [0.25] * 4, 0) / 2
    assert rate.bits == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("period", [100, 1000, 1792, 14336, 100_000])
def test_burn_in_is_whole_chunks_and_nearly_whole_periods(period):
    trajectory = np.stack(np.divmod(np.arange(3 * period) % period, 7), 1)
    assert clocks.find_period(trajectory) == period
    steps = clocks.align_burn_in(2048, period, 0.003)
    assert 2048 <= steps <= max(2 * period, 4096) and steps % 64 == 0
    assert abs(steps - period * round(steps / period)) < 0.003 * steps


class Outage(smc.Model):
    """It declares `stationary`, which is true only if `switching` is 0."""

    switching: float
    stationary = True

    def initial(self, key):
        return 0

    def transition(self, key, state, x):
        return jnp.where(jax.random.uniform(key) < self.switching, 1 - state, state)

    def emit(self, key, state, x):
        return (1 - state) * x + complex_normal(key, 0.1)

    def log_likelihood(self, state, x, y):
        return log_complex_normal(y - (1 - state) * x, 0.1)


def test_fixed_start_is_probed_though_declared_stationary(monkeypatch):
    monkeypatch.setattr("jaxsmc.rates.probes.mixing._HORIZONS", (2**14,))  # for speed
    assert probe_mixing(Link(QPSK, Outage(1e-5))).fault
    assert probe_mixing(Link(QPSK, Outage(0.1)))[:2] == (2048, "")
    assert probe_mixing(Link(QPSK, Outage(0.0)))[:2] == (0, "")


def test_state_with_a_key_is_not_shown_to_have_mixed(key):
    class Keyed(Outage):
        stationary = False

        def initial(self, key):
            return 0, key

        def transition(self, key, state, x):
            return state[0], key

        def emit(self, key, state, x):
            return super().emit(key, state[0], x)

        def log_likelihood(self, state, x, y):
            return super().log_likelihood(state[0], x, y)

    task = TaskFactory(smc.Bootstrap(16)).make_rate_task(QPSK, Keyed(0.0), "joint", False)
    assert "PRNG key" in task.mixing_fault
