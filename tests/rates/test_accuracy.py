"""Rates to a tolerance, against independent values. Twice the tolerance is four standard errors."""

import itertools

import jax
import numpy as np
import pytest
from scipy.stats import binom

import jaxsmc as smc
from jaxsmc.cli.parsing import source as named_source
from jaxsmc.paper import figure_4_channel
from tests import oracles
from tests.models import ColouredNoise, Drift
from tests.reference import ROWS, assert_meets

QPSK = smc.psk(4)
SKEW = smc.Constellation([1, 0.3 + 1j, -0.8 - 0.2j, 2j, 0], [0.4, 0.3, 0.2, 0, 0.1])
CHANNELS = {"wiener": smc.WienerPhaseNoise, "arma": figure_4_channel}


def name(row):
    return "-".join(map(str, row[:4]))


@pytest.mark.parametrize("row", ROWS, ids=name)
def test_reference_rates(key, row):
    channel = CHANNELS[row.channel](row.sigma_w, row.snr_db)
    rate = smc.information_rate(key, named_source(row.input), channel)
    assert_meets(rate, row.bits, row.uncertainty)


@pytest.mark.parametrize(
    "row", [r for r in ROWS if r.channel == "wiener" and 0 <= r.snr_db <= 20], ids=name
)
@pytest.mark.long
def test_reference_rates_by_particles(key, row):
    channel = smc.WienerPhaseNoise(row.sigma_w, row.snr_db)
    rate = smc.information_rate(key, named_source(row.input), channel, method=smc.Guided)
    assert rate.method.startswith("Guided")
    assert_meets(rate, row.bits, row.uncertainty)


@pytest.mark.parametrize(
    ("sigma_w", "snr_db", "bins"), [(3, -20, 16), (3, 25, 384), (0.2, 10, 96), (0.05, 20, 256)]
)
@pytest.mark.long
def test_asymmetric_points_with_unequal_probabilities(key, sigma_w, snr_db, bins):
    bits, stderr = oracles.wiener_rate(SKEW.points, SKEW.probabilities, sigma_w, snr_db, bins)
    rate = smc.information_rate(key, SKEW, smc.WienerPhaseNoise(sigma_w, snr_db))
    assert_meets(rate, bits, 4 * stderr)


def test_at_high_snr_a_fast_phase_leaves_the_amplitudes(key):
    assert_meets(smc.information_rate(key, smc.qam(16), smc.WienerPhaseNoise(6, 40)), 1.5)


@pytest.mark.quick
def test_particles_on_the_arma_phase(key):
    assert_meets(smc.information_rate(key, QPSK, figure_4_channel(0.5, 0)), 0.89974, 0.002)


@pytest.mark.long
def test_a_phase_too_slow_for_the_grid(key):
    rate = smc.information_rate(key, QPSK, smc.WienerPhaseNoise(1e-7, 0))
    assert rate.method.startswith("Guided")
    assert_meets(rate, 0.97189, 1e-5)


@pytest.mark.long
def test_an_independent_arma_phase_is_a_fast_random_walk(key):
    """Both are uniform and memoryless, which the ARMA proposal must see through its windings."""
    walk = smc.information_rate(key, SKEW, smc.WienerPhaseNoise(5, 10), tol=0.002)
    rate = smc.information_rate(key, SKEW, smc.ARMAPhaseNoise((), (1,), 5, 10), tol=0.01)
    assert_meets(rate, walk.bits, 0.004, tol=0.01)


@pytest.mark.long
def test_gaussian_input_by_grid_and_by_particles(key):
    channel = smc.WienerPhaseNoise(0.3, 5)
    grid = smc.information_rate(key, smc.gaussian(), channel, tol=0.002)
    own = smc.information_rate(jax.random.key(1), smc.gaussian(), Drift(0.3, 10**-0.5), tol=0.02)
    assert grid.method.startswith("Grid") and grid.upper < np.log2(1 + 10**0.5)
    assert_meets(own, grid.bits, 0.004, tol=0.02)


@pytest.mark.long
def test_a_users_model_with_a_gaussian_input(key):
    rate = smc.information_rate(key, smc.gaussian(), ColouredNoise(0.9, 0.3, 0.5), tol=0.02)
    assert_meets(rate, oracles.coloured_noise_rate(0.9, 0.3, 0.5), tol=0.02)


@pytest.mark.long
def test_the_papers_algorithm_is_corrected_for_its_bias(key):
    rate = smc.information_rate(
        key, QPSK, smc.WienerPhaseNoise(0.1, 5), method=smc.Bootstrap, tol=0.02
    )
    assert_meets(rate, 1.64063, 0.001, tol=0.02)


COVERAGE_CASES = [
    (QPSK, smc.WienerPhaseNoise(0.5, 10), 1.36298, 0.005, 100),
    (QPSK, smc.WienerPhaseNoise(0.5, 10), 1.36298, 0.02, 150),
    (QPSK, smc.WienerPhaseNoise(0.1, 10), 1.98457, 0.02, 50),
    (QPSK, smc.WienerPhaseNoise(0.01, -10), 0.13427, 0.02, 25),
    (QPSK, smc.GaussMarkovFading(0.99, 10), 1.60801, 0.02, 50),
    (smc.symbols(2), smc.GilbertElliott(0.1, 0.1), 0.280225, 0.02, 215),
    (QPSK, Drift(0.5, 1), 0.50525, 0.02, 10),
]


@pytest.mark.long
def test_intervals_cover():
    """Of 600 intervals, 95% coverage misses over 58 once in 10^6 runs; 80% misses about 120."""
    seeds, num_misses = itertools.count(), 0
    for source, channel, bits, tol, num_keys in COVERAGE_CASES:
        keys = map(jax.random.key, itertools.islice(seeds, num_keys))
        rates = [smc.information_rate(key, source, channel, tol=tol) for key in keys]
        case_misses = sum(not rate.lower <= bits <= rate.upper for rate in rates)
        assert case_misses <= binom.isf(1e-6, num_keys, 0.05), channel
        errors = np.array([rate.bits - bits for rate in rates])
        assert errors.std() < 2 * np.mean([rate.stderr for rate in rates]), channel
        num_misses += case_misses
    num_intervals = next(seeds)
    max_misses = binom.isf(1e-6, num_intervals, 0.05)
    assert binom.cdf(max_misses, num_intervals, 0.2) < 1e-6
    assert num_misses <= max_misses
