"""Models that float32 cannot resolve are refused, and their remedy gives the right answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy.linalg import solve_discrete_lyapunov
from scipy.signal import lfilter
from scipy.special import entr

import jaxsmc as smc
from jaxsmc.rates.link import Link
from jaxsmc.rates.probes.resolution import check_resolution, is_clearly_resolved

BPSK = smc.pam(2)


class Memoryless(smc.Model):
    stationary = True

    def initial(self, key):
        return ()

    def transition(self, key, state, x):
        return ()


class Clipped(Memoryless):
    """y = offset + x + noise, with a probability mass where it is clipped."""

    offset: float
    std: float
    limit: float = 1e30

    def emit(self, key, state, x):
        return jnp.minimum(self.offset + x + self.std * jax.random.normal(key), self.limit)

    def log_likelihood(self, state, x, y):
        tail = stats.norm.logsf(self.limit, self.offset + x, self.std)
        return jnp.where(y == self.limit, tail, stats.norm.logpdf(y, self.offset + x, self.std))


class PhotonCounter(Memoryless):
    mean: float

    def emit(self, key, state, x):
        return jax.random.poisson(key, self.mean + self.mean**0.5 * x)

    def log_likelihood(self, state, x, y):
        return stats.poisson.logpmf(y, self.mean + self.mean**0.5 * x)


@pytest.mark.parametrize(
    "channel", [Clipped(0, 1e-5), Clipped(1e4, 1), Clipped(0, 1, 0.7), PhotonCounter(1e3)], ids=repr
)
def test_resolved_model_is_accepted(channel):
    assert check_resolution(Link(BPSK, channel), True) < 2e-4


@pytest.mark.parametrize(
    "channel", [Clipped(1e7, 1), Clipped(0, 1e-7), Clipped(0, 1e-12), PhotonCounter(3e6)], ids=repr
)
def test_unresolved_model_is_refused(key, channel):
    with pytest.raises(ValueError, match=r"float32 cannot resolve.*jax_enable_x64"):
        check_resolution(Link(BPSK, channel), True)


@pytest.mark.long
def test_rate_blames_rounding_and_not_the_likelihood_of_a_large_count(key):
    with pytest.raises(smc.ModelError, match=r"cannot resolve PhotonCounter.*Gaussian"):
        smc.information_rate(key, BPSK, PhotonCounter(3e6))


def test_rounding_error_has_the_size_of_the_true_one():
    """Rounding to a spacing d adds d^2 / 12 to the noise variance."""
    expected = 2.0**-8 / 12 / 2 / np.log(2)
    assert 0.8 < check_resolution(Link(BPSK, Clipped(1.2 * 2**19, 1)), True) / expected < 3


def test_entropy_counts_the_mean_of_the_rounding_error():
    link = Link(BPSK, PhotonCounter(2e4))
    assert check_resolution(link, True) < 1e-3
    with pytest.raises(ValueError, match="cannot resolve"):
        check_resolution(link, False)


@pytest.mark.parametrize(
    ("channel", "peak_energy", "expected"),
    [
        (smc.WienerPhaseNoise(0.1, 80), 3, True),
        (smc.AWGN(60), 32767**2, False),
        (smc.ISI("epr4", 60), 1, True),
        (smc.with_isi(smc.ISI([1e3, 1], 0), [1e4]), 1, False),
        (smc.MixtureNoise([0.9, 0.1], [1e-13, 1], 40), 1, False),
        (smc.GaussMarkovFading(0.9, 40, noise=smc.Mixture([0.9, 0.1], [1e-13, 1])), 1, False),
        (smc.ColoredNoise([0.99999], [1], 80), 1, False),
        (Clipped(0, 1), 1, False),
    ],
)
def test_only_moderate_built_in_channels_skip_the_probe(channel, peak_energy, expected):
    assert is_clearly_resolved(channel, peak_energy) == expected


def test_closed_form_is_kept_unless_the_points_were_rounded_together(key):
    far_apart = smc.Constellation([-32767, 32767], normalize=False)
    assert smc.information_rate(key, far_apart, smc.AWGN(60)).bits == pytest.approx(1)
    with pytest.raises(ValueError, match="cannot resolve AWGN"):
        smc.information_rate(key, smc.Constellation([1e7, 1e7 + 1.4], normalize=False), smc.AWGN(0))


@pytest.mark.long
def test_tiny_mixture_component_is_refused_in_float32_and_right_in_float64(key):
    weights, variances = np.array([0.9, 0.1]), np.array([1e-13, 1])
    powers, energies = variances / (weights @ variances) * 1e-4, np.exp(np.arange(-70, 10, 0.01))

    def compute_entropy(powers):
        densities = np.exp(-energies[:, None] / powers) @ (weights / powers) / np.pi
        return np.pi * 0.01 * energies @ entr(densities) / np.log(2)

    def compute_rate():
        channel = smc.MixtureNoise(weights, variances, 40)
        return smc.information_rate(key, smc.gaussian(), channel, tol=0.05).bits

    with pytest.raises(ValueError, match="cannot resolve MixtureNoise"):
        compute_rate()
    with jax.enable_x64():
        expected = compute_entropy(powers + 1) - compute_entropy(powers)
        assert compute_rate() == pytest.approx(expected, abs=0.12)


SLOW_FILTERS = {
    "doppler_1": lambda: smc.ARMAFading.from_doppler(1e-4, 0, order=1),
    "doppler_4": lambda: smc.ARMAFading.from_doppler(1e-5, 0),
    "doppler_16": lambda: smc.ARMAFading.from_doppler(1e-5, 0, order=16),
    "doppler_64": lambda: smc.ARMAFading.from_doppler(1e-5, 0, order=64),
    "resonator": lambda: smc.ARMAFading([2 * (1 - 1e-8) * np.cos(0.3), -((1 - 1e-8) ** 2)], [1], 0),
    "noise": lambda: smc.ColoredNoise([1 - 1e-8], [1], 0),
}


@pytest.mark.parametrize("name", SLOW_FILTERS)
def test_slow_filter_keeps_its_power_and_its_impulse_response(name):
    def describe(process):
        dynamics, noise, row = (np.asarray(leaf, float) for leaf in jax.tree.leaves(process))
        response = [row @ np.linalg.matrix_power(dynamics, n) @ noise for n in (0, 1, 5, 10**4)]
        return row @ solve_discrete_lyapunov(dynamics, noise @ noise.T, "bilinear") @ row, response

    power, response = describe(SLOW_FILTERS[name]().process)
    with jax.enable_x64():
        expected = describe(SLOW_FILTERS[name]().process)[1]
    assert power == pytest.approx(1, abs=0.003)
    np.testing.assert_allclose(response, expected, atol=0.003 * np.abs(expected).max())


def test_sharp_resonator_has_the_impulse_response_of_its_coefficients():
    dynamics, noise, row = jax.tree.leaves(jax.device_get(SLOW_FILTERS["resonator"]().process))
    response = np.ravel([row @ np.linalg.matrix_power(dynamics, n) @ noise for n in range(5)])
    expected = np.sin(0.3 * np.arange(1, 6)) / np.sin(0.3)
    np.testing.assert_allclose(response / response[0], expected, rtol=2e-3)


def test_arma_phase_whose_variance_is_rounded_away_is_refused_in_float32():
    ar = -np.poly([0.9995] * 2)[1:]
    with pytest.raises(ValueError, match=r"changes the variance.*jax_enable_x64"):
        smc.ARMAPhaseNoise(ar, [1], 1, 10)
    response = lfilter([1], np.r_[1, -ar], np.eye(1, 10**5)[0])
    with jax.enable_x64():
        variance = float(smc.ARMAPhaseNoise(ar, [1], 1, 10).phase_variance)
    assert variance == pytest.approx(response @ response, rel=1e-4)


def test_rounded_rho_is_refused_only_where_it_changes_a_rate():
    with pytest.raises(ValueError, match=r"rounds rho=0.9999999.*ARMAFading"):
        smc.GaussMarkovFading(0.9999999, 60)
    assert smc.GaussMarkovFading(0.9999999, 20).rho < 1
