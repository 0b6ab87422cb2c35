import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsmc.filters.prefix_sums import LARGEST_TERM, count_at_most, running_sum

pytestmark = pytest.mark.usefixtures("implementation")


@pytest.mark.parametrize("size", [1, 7, 1000, 1031, 100_000])
@pytest.mark.quick
def test_running_sum_is_exact(size):
    terms = np.random.default_rng(size).integers(0, min(LARGEST_TERM, 2**30 // size) + 1, size)
    np.testing.assert_array_equal(jax.jit(running_sum)(jnp.asarray(terms, float)), terms.cumsum())


@pytest.mark.parametrize("size", [1, 7, 32, 33, 1031])
def test_count_at_most_matches_numpy_under_nested_vmap(size):
    values = np.random.default_rng(size).integers(0, size + 2, (2, size, 3), np.int32)
    counts = jax.jit(jax.vmap(jax.vmap(count_at_most, 1)))(values)
    expected = (values[..., None] <= np.arange(size)).sum(1)
    np.testing.assert_array_equal(counts, expected)


def test_running_sum_runs_without_jit_and_has_zero_gradient():
    with jax.disable_jit():
        assert running_sum(jnp.ones(3)).tolist() == [1, 2, 3]
    gradient = jax.grad(lambda terms: (running_sum(terms) * terms).sum())(jnp.ones(3))
    assert gradient.tolist() == [1, 2, 3]
