"""A rescued stretch is scored from the prior, so that it owes nothing to earlier symbols."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxsmc as smc
from jaxsmc.filters.fingerprint import compute_fingerprint
from jaxsmc.filters.particle_methods import ThinnedKalman
from jaxsmc.rates import rescue
from jaxsmc.rates.chain import Chain
from jaxsmc.rates.estimate import run_chains
from jaxsmc.rates.goals import rate_goal

RHO, N0, NUM_STEPS = 0.99, 0.01, 8
ESCAPE = 1 / 16  # so frequent that any which is not paid for shows
SOURCE, CHANNEL = smc.Constellation([1, 0.6j]), smc.GaussMarkovFading(RHO, snr_db=20)
POINTS = np.asarray(SOURCE.points, complex)


def log_joints(x, y, gain=0.0, variance=1.0):
    """log p(x^k, y^k) for each k along the last axis, by a scalar Kalman filter."""
    terms = []
    for x_k, y_k in zip(np.moveaxis(x, -1, 0), np.moveaxis(y, -1, 0), strict=True):
        gain, variance = RHO * gain, RHO**2 * variance + 1 - RHO**2
        error, spread = y_k - gain * x_k, variance * abs(x_k) ** 2 + N0
        terms.append(-(abs(error) ** 2) / spread - np.log(2 * np.pi * spread))
        gain, variance = gain + variance * x_k.conj() * error / spread, variance * N0 / spread
    return np.cumsum(np.stack(terms, -1), -1)


@pytest.fixture(scope="module")
def chain(request):
    method = getattr(request, "param", smc.MixtureKalman(2))
    return rate_goal(SOURCE, CHANNEL, method, "joint", False).chain


@pytest.fixture(scope="module")
def scores(chain):
    """x, y, the first gain, and the running score in nats of particles that start `shift` off."""
    steps = jnp.arange(NUM_STEPS)

    def run(key, shift, index):
        keys, place = chain.link.begin(key, index)
        path = chain.link.simulate(keys, place, steps)[1]
        wrong = place._replace(state=place.state._replace(z=place.state.z + shift))
        filters = [chain.start(keys, place, False)[0], chain.start(keys, wrong, False)[1]]
        bits = chain.score(keys, filters, path, steps, jnp.bool_(False))[1]
        return path.x, path.y, CHANNEL.gain(place.state), -np.log(2) * bits[1].cumsum()

    run = jax.jit(jax.vmap(run, (None, None, 0)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rescue, "_ESCAPE", ESCAPE)
        yield lambda key, shift: map(np.asarray, run(key, float(shift), jnp.arange(4096)))


def test_the_particles_go_on_from_the_fresh_filter(key, scores):
    x, y, _, nats = scores(key, shift=30)
    np.testing.assert_allclose(nats[:, 0], log_joints(x, y)[:, 0] + np.log(ESCAPE), atol=1e-3)
    either = [np.column_stack([x[:, 0], np.full(len(x), point)]) for point in POINTS]
    stays = logsumexp(log_joints(np.array(either), y[:, :2])[..., 1], 0) + np.log1p(-ESCAPE)
    escapes = sum(log_joints(x[:, [k]], y[:, [k]])[:, 0] for k in (0, 1)) + np.log(ESCAPE)
    misses = np.abs(nats[:, 1] - np.log(ESCAPE) - [stays, escapes])
    assert misses.min(0).max() < 1e-3 and (misses[0] < 1e-3).mean() > 0.9


def test_a_longer_stretch_is_given_back_whole(key, scores):
    x, y, _, nats = scores(key, shift=0.7)
    is_rescued = np.abs(nats - log_joints(x, y) - np.log(ESCAPE)) < 1e-4
    assert (is_rescued.any(1) & ~is_rescued[:, 0]).mean() > 0.1


@pytest.mark.parametrize("shift", [0, 0.5, 30])
@pytest.mark.parametrize("chain", [smc.MixtureKalman(2), ThinnedKalman(4)], indirect=True, ids=repr)
def test_the_score_is_at_most_a_density(key, scores, shift):
    """So its ratio to p(y) has a mean of 1 at most, even if it is cut off to have no long tail."""
    _, y, gain, nats = scores(key, shift)
    every = np.array(list(itertools.product(POINTS, repeat=NUM_STEPS)))[:, None]
    exact = logsumexp(log_joints(every, y, gain, 0.0)[..., -1], 0)
    ratios = np.minimum(np.exp(nats[:, -1] - exact), 4)
    assert ratios.mean() < 1 + 5 * ratios.std() / len(ratios) ** 0.5


def test_shaping_runs_the_plain_chain(key, chain):
    """`optimize_input` takes the chain of a rate, and runs it with no bracket."""
    assert isinstance(chain, rescue.Rescuing)
    ours, plain = (
        compute_fingerprint(
            partial(run_chains, chain=each, num_symbols=64, num_chains=2, warmup=4), key
        )
        for each in (chain, Chain(chain.link, chain.terms))
    )
    assert ours == plain


@pytest.mark.parametrize(("snr_db", "is_thinned"), [(10, False), (30, True)])
def test_many_points_at_a_high_snr_are_thinned_and_rescued(snr_db, is_thinned):
    chain = rate_goal(smc.qam(64), smc.GaussMarkovFading(RHO, snr_db), None, "joint", False).chain
    assert isinstance(chain, rescue.Rescuing)
    assert isinstance(chain.terms[1].method, ThinnedKalman) == is_thinned
