import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxsmc as smc
from jaxsmc.filters import convolution
from jaxsmc.filters.grid import step_probabilities
from jaxsmc.filters.kernel import Observation, drive
from jaxsmc.filters.methods import Setting
from tests import oracles
from tests.models import Drift, complex_normal, log_complex_normal

SKEW = smc.Constellation([1, 0.3 + 1j, -0.8 - 0.2j], [0.5, 0.3, 0.2])


def data(key, channel, source, n=200):
    x = source.sample(key, n)
    return x, *smc.simulate(key, channel, inputs=x)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("num_bins", "steps"),
    [(96, [0.1, 0.5, 3.0]), (301, [0.08, 0.5, 3.0]), (256, [0.1])],
    ids=["matrix", "FFT and low rank", "band"],
)
def test_matches_an_independent_recursion(key, num_bins, steps):
    for sigma_w in steps:
        channel, method = smc.WienerPhaseNoise(sigma_w, 8), smc.Grid(num_bins)
        x, _, y = data(key, channel, SKEW)
        for given, law in [
            ({"inputs": x}, {"x": x}),
            ({"source": SKEW}, {"points": SKEW.points, "probabilities": SKEW.probabilities}),
        ]:
            scores = oracles.phase_scores(y, oracles.circle(512), 8, **law)
            result = smc.run_filter(key, channel, y, method=method, **given)
            np.testing.assert_allclose(
                result.increments, oracles.wiener_increments(scores, sigma_w), atol=5e-3
            )


def test_symmetry_changes_no_value_and_is_checked(key):
    channel, source = smc.WienerPhaseNoise(0.2, 12), smc.qam(16)
    y = data(key, channel, source)[2]
    whole, folded = (
        smc.run_filter(key, channel, y, source=source, method=smc.Grid(64, symmetry=k))
        for k in (1, 4)
    )
    np.testing.assert_allclose(folded.increments, whole.increments, atol=1e-4)
    with pytest.raises(ValueError, match="symmetry"):
        smc.run_filter(key, channel, y, source=SKEW, method=smc.Grid(64, symmetry=4))


@pytest.mark.parametrize(
    "source",
    [None, smc.psk(2), smc.MarkovSource([[0.9, 0.1], [0.3, 0.7]], smc.psk(2))],
    ids=["known", "folded", "memory"],
)
def test_a_band_is_the_whole_matrix_even_where_the_phase_jumps(key, source):
    channel, steps = smc.WienerPhaseNoise(0.06, 25), jnp.arange(60)
    x, _, y = data(key, channel, smc.psk(2), 60)
    y *= jnp.exp(1j * (0.6 * (steps > 20) + 1.2 * (steps > 40)))  # inside the band, and beyond it
    method = smc.Grid(256, symmetry=1 if source and source.automaton() else 2)
    banded = method.prepare(Setting(channel, source, x[0], y[0])).build(channel, source)
    whole = method.replace(dense=True).build(channel, source)
    assert isinstance(banded.convolve, convolution.BandedConvolution)
    assert isinstance(whole.convolve, convolution.MatrixConvolution)

    @jax.jit
    def run(kernel):
        def total(y):
            seen = Observation(None if source else x, y)
            return drive(kernel, key, kernel.init(key), seen, steps)[1].sum()

        return jax.value_and_grad(total)(y)

    for ours, theirs in zip(run(banded), run(whole), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-3)


def test_a_finer_grid_widens_its_band():
    channel = smc.WienerPhaseNoise(0.06, 25)
    coarse = smc.Grid(256).prepare(Setting(channel, None, 0j, 0j))
    assert coarse.resized(512).build(channel, None).convolve.block.shape == (192, 64)


@pytest.mark.parametrize(("num_bins", "fold"), [(32, 1), (256, 1), (256, 4), (1024, 2), (768, 3)])
def test_every_convolution_equals_the_circulant_product(num_bins, fold):
    size = num_bins // fold
    probabilities = np.random.default_rng(0).dirichlet(np.full(size, 0.05), 2)

    @jax.jit(static_argnums=1)
    def convolve(steps, plan):
        return convolution.make_convolution(steps, fold, plan, False)(probabilities)

    for std in 0.016, 0.066, 0.096, 0.381, 3.0:  # the limits of several plans
        steps = np.asarray(step_probabilities(jnp.asarray(std), num_bins)).reshape(fold, -1).sum(0)
        plan = convolution.plan_convolution(convolution.get_step_scale(std), num_bins, False)
        expected = probabilities @ scipy.linalg.circulant(steps.astype(float)).T
        np.testing.assert_allclose(convolve(steps, plan), expected, atol=2e-6 * expected.max())


def test_no_automatic_grid_size_needs_an_fft():
    """Concurrent FFTs can deadlock on a CPU."""
    for std, num_bins in itertools.product(np.geomspace(1e-4, 5, 200), 2 ** np.arange(8, 14)):
        assert any(convolution.plan_convolution(convolution.get_step_scale(std), num_bins, False))


@pytest.mark.parametrize("steps_per_bin", [0, 0.01, 0.7, 0.71, 3])
def test_the_step_keeps_its_variance_however_coarse_the_bins(steps_per_bin):
    probabilities = step_probabilities(jnp.asarray(steps_per_bin * 2 * np.pi / 64), 64)
    distance = np.minimum(np.arange(64), 64 - np.arange(64))
    assert probabilities.sum() == pytest.approx(1, abs=1e-6)
    assert probabilities @ distance**2 == pytest.approx(steps_per_bin**2, rel=3e-3)


@pytest.mark.parametrize("method", [smc.Grid(128), smc.Guided(200)], ids=repr)
def test_the_mean_is_circular(key, method):
    x = smc.psk(4).sample(key, 100)
    result = smc.run_filter(key, smc.WienerPhaseNoise(0.1, 10), -x, inputs=x, method=method)
    assert np.abs(result.mean[10:]).min() > 3.0
    # The steady state of the linearised tracker: P^2 + Q P - Q R = 0, for Q = 0.01 and R = 0.05.
    assert result.variance[10:].mean() == pytest.approx(0.0179, rel=0.1)


def test_a_users_angle_walk_gets_the_grid(key):
    class Own(smc.AngleWalk):
        def emit(self, key, state, x):
            return x * jnp.exp(1j * state) + complex_normal(key, 0.1)

        def log_likelihood(self, state, x, y):
            return log_complex_normal(y - x * jnp.exp(1j * state), 0.1)

    rate = smc.information_rate(key, smc.psk(4), Own(0.5), tol=0.01)
    assert rate.method.startswith("Grid")
    assert rate.bits == pytest.approx(1.36298, abs=0.025)


def test_other_models_are_refused(key):
    class Faster(smc.WienerPhaseNoise):
        def transition(self, key, state, x):
            return state + 2 * self.sigma_w * jax.random.normal(key)

    for channel in (Drift(0.1, 0.1), Faster(0.1, 10)):
        with pytest.raises(smc.ModelError, match="Guided"):
            smc.information_rate(key, smc.psk(4), channel, method=smc.Grid(32))
