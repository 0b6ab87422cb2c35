import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.filters.schemes import SCHEMES, Kept, as_shares, comb
from jaxsmc.filters.weights import normalise

ALMOST_ONE = float(np.nextafter(np.float32(1), np.float32(0)))
systematic = jax.jit(comb)
pytestmark = pytest.mark.usefixtures("implementation")


def copies(weights, offset, kept=None):
    relative = jnp.asarray(weights / weights.max())
    ancestors, slot = systematic(jnp.float32(offset), as_shares(relative, relative.sum()), kept)
    assert ancestors.min() >= 0 and ancestors.max() < len(weights)
    return np.bincount(ancestors, minlength=len(weights)), ancestors, slot


@pytest.mark.parametrize("offset", [0, 0.37, ALMOST_ONE])
@pytest.mark.parametrize("size", [10_000, 1_000_000])
@pytest.mark.quick
def test_counts_follow_the_weights_and_the_dead_stay_dead(size, offset):
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=size) * (rng.random(size) < 0.5)
    weights[:3] = weights[-3:] = 0
    counts = copies(weights, offset)[0]
    assert counts[weights == 0].sum() == 0
    assert np.abs(counts - size * weights / weights.sum()).max() < 1.2


def test_equal_weights_give_one_copy_each():
    assert (copies(np.ones(1000), 0.5)[0] == 1).all()


def test_a_kept_particle_survives_even_with_no_weight():
    kept = Kept(jnp.int32(2), jnp.array(True))
    _, ancestors, slot = copies(np.array([1, 1, 1e-30, 1, 1]), 0.5, kept)
    assert ancestors[slot] == 2


@pytest.mark.parametrize("size", [50, 2048])
def test_a_batch_resamples_only_the_lanes_that_are_due(key, size):
    weights = jax.vmap(normalise)(jax.random.normal(key, (2, size)) * jnp.array([[9], [0.1]]))[0]
    ancestors, new, *_ = jax.vmap(smc.Resampling(), (None, 0))(key, weights)
    alone = smc.Resampling()(key, jax.tree.map(lambda a: a[0], weights))[0]
    np.testing.assert_array_equal(ancestors[0], alone)
    np.testing.assert_allclose(new[0], -np.log(size), rtol=1e-6)
    np.testing.assert_array_equal(ancestors[1], np.arange(size))
    np.testing.assert_array_equal(new[1], weights.log[1])


def count_copies(scheme, weights, key):
    relative = jnp.asarray(weights / weights.max())
    ancestors = SCHEMES[scheme](key, as_shares(relative, relative.sum()), None)[0]
    return jnp.bincount(ancestors, length=len(weights))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_copies_have_the_mean_and_the_variance_of_their_scheme(key, scheme):
    weights, runs = np.array([0, 0.02, 0.45, 0.13, 0, 0.4, 0]), 100_000
    counts = jax.jit(jax.vmap(lambda k: count_copies(scheme, weights, k)))(
        jax.random.split(key, runs)
    )
    counts, expected = np.asarray(counts), 7 * weights
    parts, edges = expected % 1, np.r_[0, expected.cumsum()]
    overlaps = np.diff(np.clip(edges[:, None] - np.arange(7), 0, 1), axis=0)
    variance = {
        "multinomial": expected * (1 - weights),
        "residual": parts * (1 - parts / parts.sum()),
        "stratified": (overlaps * (1 - overlaps)).sum(1),
        "systematic": parts * (1 - parts),
    }[scheme]
    assert (counts.sum(1) == 7).all()
    assert (np.abs(counts.mean(0) - expected) <= 4.5 * np.sqrt(variance / runs)).all()
    np.testing.assert_allclose(counts.var(0), variance, rtol=0.05, atol=1e-9)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.quick
def test_a_million_particles_of_which_half_are_dead(key, scheme):
    size, rng = 10**6, np.random.default_rng(0)
    weights = rng.exponential(size=size) * (rng.random(size) < 0.5)
    weights[:3] = weights[-3:] = 0
    counts = np.asarray(jax.jit(lambda k: count_copies(scheme, weights, k))(key))
    assert counts.sum() == size and counts[weights == 0].sum() == 0
    expected = size * weights / weights.sum()
    assert np.abs((counts - expected).cumsum()).max() < 2.5 * np.sqrt(size)
    if scheme == "multinomial":
        assert np.var(counts - expected) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("size", [1, 41, 1000])
@pytest.mark.quick
def test_residual_resampling_of_equal_weights_gives_one_copy_each(key, size):
    assert (jax.jit(lambda k: count_copies("residual", np.ones(size), k))(key) == 1).all()


def test_rejection_control_spares_all_above_its_level(key):
    weights = normalise(2 * jax.random.normal(key, (1000,)))[0]
    drawn = jax.jit(smc.Resampling(rejection=0.1, period=1).__call__)(key, weights)
    spared = np.flatnonzero(weights.log > np.log(0.1 / 1000))
    assert 300 < len(spared) < 700 and np.isin(spared, drawn.ancestors).all()
