"""Whole filters, run on the CPU with the code that a GPU runs. `test_battery.py` has the CPU's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.filters.prefix_sums import running_sum
from tests import oracles
from tests.battery import LIMIT, conditional_z_scores, free_z_score
from tests.filters.test_battery import SKEW, exact_from_true_phase, phase_case
from tests.models import Level

pytestmark = [
    pytest.mark.usefixtures("implementation"),
    pytest.mark.parametrize("implementation", ["accelerator"], indirect=True),
]
# Ancestors are counted by comparisons up to 32 particles, and by a histogram beyond.
METHODS = [smc.Bootstrap(40), smc.Guided(4)]


def test_fixture_selects_the_accelerator_implementation():
    assert "dot_general" not in jax.jit(running_sum).lower(jnp.ones(64)).as_text()


@pytest.mark.parametrize("method", [*METHODS, smc.Auxiliary(8)], ids=repr)
def test_likelihood_is_unbiased(method):
    channel = smc.WienerPhaseNoise(0.3, 3)
    y, scores, given = phase_case(channel, SKEW, False, 6)
    exact = oracles.wiener_increments(scores(oracles.circle(256)), 0.3).sum()
    assert abs(free_z_score(channel, y, method, exact, **given)) < LIMIT


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_conditional_reciprocal_likelihood_is_unbiased(method):
    channel = smc.WienerPhaseNoise(0.5, 3)
    assert conditional_z_scores(SKEW, channel, method, exact_from_true_phase(0.5)).max() < LIMIT


def test_gradient_matches_the_grid_filter(key):
    x = SKEW.sample(key, 20)
    y = smc.simulate(key, smc.WienerPhaseNoise(0.3, 5), inputs=x)[1]

    def compute_log_likelihood(parameters, key, method):
        channel = smc.WienerPhaseNoise(*parameters)
        return smc.run_filter(key, channel, y, inputs=x, method=method).log_likelihood

    parameters, compute_gradient = jnp.array([0.5, 3.0]), jax.grad(compute_log_likelihood)
    expected = compute_gradient(parameters, key, smc.Grid(64))
    keys, method = jax.random.split(key, 100), smc.Guided(1000)
    draws = jax.jit(jax.vmap(lambda key: compute_gradient(parameters, key, method)))(keys)
    standard_error = draws.std(0) / np.sqrt(len(keys))
    assert (standard_error < 0.05 * abs(expected)).all()
    assert (abs(draws.mean(0) - expected) < LIMIT * standard_error).all()


class Failing(Level):
    """An output of 7 gives some particles NaN, and one of 8 gives all zero weight."""

    def log_likelihood(self, state, x, y):
        return jnp.select(
            [(y == 7) & (state > 1), y == 8], [jnp.nan, -jnp.inf], -((y - state) ** 2)
        )


def test_failed_steps_are_reported_and_stay_in_their_own_filter(key):
    def run(y):
        return smc.run_filter(key, Failing(), y, method=smc.Bootstrap(5000))

    result = jax.vmap(run)(jnp.array([[0.0, 7, 0], [0, 8, 0], [0, 0, 0]]))
    assert result.failed_step.tolist() == [1, 1, -1]
    assert np.isnan(result.increments[0, 1]) and result.increments[1, 1] == -np.inf
    assert np.isfinite(result.increments).sum() == 7
