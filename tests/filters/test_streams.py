import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxsmc.filters.streams import normal, particle_keys, spare_key, two_keys

pytestmark = pytest.mark.quick


def test_draws_are_uniform_and_independent_across_particles_steps_and_subkeys(key):
    def particle(key):
        keys = [*two_keys(key), *two_keys(two_keys(key)[0]), jax.random.split(key, 3)[2]]
        return jnp.stack([*map(jax.random.uniform, keys), *jax.random.uniform(key, (2,))])

    steps = jax.random.split(key, 200)
    draws = np.asarray(jax.vmap(lambda k: jax.vmap(particle)(particle_keys(k, 1000)))(steps))
    columns = np.concatenate([draws[1:, 1:], draws[:-1, 1:, :1], draws[1:, :-1, :1]], -1)
    cells = (columns.reshape(-1, 9) * 16).astype(int)
    for i in range(9):
        for j in range(i):
            counts = np.bincount(16 * cells[:, i] + cells[:, j], minlength=256)
            assert stats.chisquare(counts).pvalue > 1e-8


@pytest.mark.parametrize("keys", [particle_keys, jax.random.split])
def test_normal(key, keys):
    draws = np.asarray(jax.vmap(normal)(keys(key, 1_000_000)), float)
    assert stats.kstest(draws, "norm").pvalue > 1e-6
    assert abs((np.abs(draws) > 3.5).sum() - 465) < 5 * 465**0.5


def test_other_samplers_accept_the_keys(key):
    draws = jax.random.gamma(spare_key(key), 3.0, (20_000,))
    assert stats.kstest(np.asarray(draws, float), stats.gamma(3).cdf).pvalue > 1e-6
