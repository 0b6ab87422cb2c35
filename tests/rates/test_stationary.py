"""Finite chains that mix slowly: their start, their draws and their control variates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.filters import branches
from jaxsmc.rates.stationary import compute_state_table

BITS = smc.symbols(2)


def make_channel(moves, initial=None):
    """`moves` has axes [state, x, next state]. State 0 is noiseless, and the others are useless."""
    emissions = np.full((2, np.shape(moves)[0], 2), 0.5)
    emissions[:, 0] = np.eye(2)
    return smc.FiniteStateChannel(np.asarray(moves)[..., None] * emissions, initial)


def ignore_input(transitions):
    return np.repeat(np.array(transitions, float)[:, None], 2, 1)


SLOW = ignore_input([[1 - 1e-9, 1e-9], [1e-8, 1 - 1e-8]])
WEAR = np.array([[[1, 0], [1 - 4e-9, 4e-9]], [[1e-9, 1 - 1e-9]] * 2])  # only x = 1 causes failures
COPY = np.array([np.eye(2)] * 2)  # the state is the last input


@pytest.mark.parametrize(
    ("source", "moves", "initial", "expected"),
    [
        (BITS, SLOW, [1, 0], [10 / 11, 1 / 11]),
        (BITS, WEAR, None, [1 / 3, 2 / 3]),
        (BITS.with_probabilities([0.75, 0.25]), WEAR, None, [0.5, 0.5]),
        (BITS.with_probabilities([1, 0]), WEAR, None, [1, 0]),
        (smc.with_pilots(BITS, 2), WEAR, [0, 1], [0.25, 0.75]),
        (smc.MarkovSource([[0.9, 0.1], [0.3, 0.7]]), WEAR, None, [0.5, 0.5]),
        (smc.MarkovSource([[0.9, 0.1], [0.3, 0.7]]), COPY, None, np.eye(2)),
        (smc.with_pilots(BITS, 3), COPY, None, [[[0.5, 0.5]], [[0, 1]], [[0.5, 0.5]]]),
        (BITS, ignore_input(np.roll(np.eye(3), 1, 1)), [1, 0, 0], [1 / 3] * 3),
        (BITS, ignore_input(np.eye(2)), [0.3, 0.7], [0.3, 0.7]),
        (
            BITS,
            ignore_input([[1, 0, 0], [1e-12, 1 - 4e-12, 3e-12], [0, 0, 1]]),
            [0.2, 0.8, 0],
            [0.4, 0, 0.6],
        ),
    ],
    ids=[
        *("slow", "input", "skewed", "one_symbol", "pilots", "markov", "memory", "clock"),
        *("periodic", "reducible", "transient"),
    ],
)
def test_state_table_is_the_long_run_distribution(source, moves, initial, expected):
    table = compute_state_table(source, make_channel(moves, initial))
    np.testing.assert_allclose(table, np.broadcast_to(expected, table.shape), atol=1e-6)


def test_state_table_of_traced_arguments():
    channel = make_channel(WEAR)
    table = jax.jit(compute_state_table)(smc.MarkovSource([[0.9, 0.1], [0.3, 0.7]]), channel)
    np.testing.assert_allclose(table, np.full((1, 2, 2), 0.5), atol=1e-5)


def test_subclass_with_another_transition_has_no_state_table():
    class Frozen(smc.FiniteStateChannel):
        def transition(self, key, state, x):
            return state

    assert compute_state_table(BITS, Frozen(make_channel(SLOW).law)) is None


@pytest.mark.parametrize(
    ("moves", "initial", "expected"),
    [(SLOW, [1, 0], 10 / 11), (SLOW, None, 10 / 11), (WEAR, [1, 0], 1 / 3)],
)
def test_rate_does_not_depend_on_initial(key, moves, initial, expected):
    rate = smc.information_rate(key, BITS, make_channel(moves, initial), tol=0.02)
    assert rate.converged and rate.bits == pytest.approx(expected, abs=0.05)


def test_run_filter_starts_from_initial(key):
    channel, x = make_channel(SLOW, [0.2, 0.8]), np.array([1, 0])
    result = smc.run_filter(key, channel, x, inputs=x, method=smc.Exact())
    assert float(result.log_likelihood) == pytest.approx(np.log(0.2 + 0.8 / 4), abs=1e-5)


@pytest.mark.parametrize(("to_bad", "to_good"), [(1e-7, 1e-7), (1e-7, 2e-7), (3e-9, 1e-9)])
def test_gilbert_elliott_with_slow_switching(key, to_bad, to_good):
    rate = smc.information_rate(key, BITS, smc.GilbertElliott(to_bad, to_good))
    assert rate.bits == pytest.approx(to_good / (to_bad + to_good), abs=0.01)


@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize("rare_index", [0, 1, -1])
def test_rare_index_has_its_probability(size, rare_index):
    """Count the 32-bit words that select it, among the lowest and the highest."""
    probabilities = np.full(size, 1 / (size - 1), np.float32)
    probabilities[rare_index] = 100 * 2.0**-32
    words = np.r_[0:4096, 2**32 - 4096 : 2**32]
    uniforms = jnp.asarray((words + 0.5) * 2.0**-32)
    indices = jax.jit(jax.vmap(branches.pick_index, (0, None)))(uniforms, probabilities)
    assert (np.asarray(indices) == rare_index % size).sum() == 100
