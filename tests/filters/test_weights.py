import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jaxsmc.filters.weights import normalise

pytestmark = pytest.mark.usefixtures("implementation")


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("offset", [-500, 0, 500])
def test_normalise_matches_scipy(size, offset):
    log_weights = np.float32(offset + 3 * np.random.default_rng(size).normal(size=size))
    log_weights[1::2] = -np.inf
    weights, log_sum = jax.jit(normalise)(log_weights)
    expected = softmax(log_weights.astype(float))
    assert log_sum == pytest.approx(logsumexp(log_weights.astype(float)), abs=1e-4)
    assert weights.ess == pytest.approx(1 / (expected**2).sum(), rel=1e-4)
    np.testing.assert_allclose(np.exp(weights.log), expected, rtol=1e-4)
    np.testing.assert_allclose(weights.relative, expected / expected.max(), rtol=1e-4)


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.quick
def test_normalise_reports_one_invalid_weight_in_its_own_row(size, invalid_value):
    log_weights = np.zeros((4, size), np.float32)
    log_weights[[0, 1, 2], [0, size // 2, size - 1]] = invalid_value
    weights, log_sums = jax.jit(jax.vmap(normalise))(log_weights)
    np.testing.assert_allclose(log_sums, [np.nan] * 3 + [np.log(size)], rtol=1e-6)
    np.testing.assert_allclose(weights.log, -np.log(size), rtol=1e-6)


def test_zero_weights_give_negative_infinity_and_finite_gradients():
    log_weights = jnp.full(5, -jnp.inf)
    weights, log_sum = normalise(log_weights)
    assert log_sum == -np.inf and weights.ess == 5
    assert jax.grad(lambda values: normalise(values)[1])(log_weights).tolist() == [0] * 5


def test_normalise_has_the_gradients_of_softmax():
    log_weights = jnp.array([0.3, -jnp.inf, 1.2, -0.5])
    expected = softmax(np.asarray(log_weights))
    np.testing.assert_allclose(jax.grad(lambda a: normalise(a)[1])(log_weights), expected, 1e-6)
    gradient = jax.grad(lambda a: normalise(a)[0].log[0])(log_weights)
    np.testing.assert_allclose(gradient, np.eye(4)[0] - expected, 1e-6)
